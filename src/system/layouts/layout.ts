// The interface to a distribution. Code outside this folder gets its paths, units and names from here.
import type { KeyObject } from "node:crypto";
import type { NodeFiles } from "../host/files.ts";
import type { InitPlan, InitRequest, ServingSwitch, StoredConfig } from "./installer.ts";
import type { DiscoveryOptions, Machine } from "./machine.ts";
import type { GraphReader } from "./reader.ts";
import type { StaticPod, Version } from "./static-pod.ts";

/** How one distribution lays out a machine. `discover.ts` has the list of layouts. */
export interface Layout {
  readonly name: string;
  /** The folder with the machine's kubeconfigs and manifests. */
  readonly configDir: string;
  /** The usual names of a control-plane node's materials, whether or not this machine has them. */
  readonly names: {
    readonly authorities: readonly string[];
    readonly certificates: readonly string[];
    readonly kubeconfigs: readonly string[];
    readonly kubelet: readonly string[];
  };
  /** Whether the machine is laid out in this way. */
  detect(files: NodeFiles, options?: DiscoveryOptions): boolean;
  /**
   * Whether a folder has this distribution's own names, so that `--cert-dir` selects this layout. A layout has this if,
   * and only if, its machines have a `custody`.
   */
  keepsFolder?(files: NodeFiles, folder: string): boolean;
  read(reader: GraphReader, options: DiscoveryOptions): Machine;
  /** The name of the authority that signs a credential of this name. */
  expectedAuthority(credential: string): string;
  /** The default files of one of `names.authorities`. A flag may name others. */
  usualAuthorityFiles(certDir: string, name: string): { readonly certificate: string; readonly key: string };
  /** The flags of this machine's static pods that name certificates and keys, with their usual values. */
  trustFlags?(node: NodeGraph): TrustFlag[];
  /** The user and groups that the distribution gives a client certificate of this name. */
  usualSubject?(node: NodeGraph, credential: string): Subject | undefined;
  /** The evidence that the distribution is upgrading this machine, or undefined if there is none. */
  upgradeEvidence?(files: NodeFiles, now: Date): string | undefined;
  /** Throws if this version of the distribution could not use a new service-account key. */
  requireUsableTokenKey?(key: KeyObject, version: Version | undefined): void;
  /** Plans the certificates and kubeconfigs of a new control-plane node. */
  planInit?(node: NodeGraph, request: InitRequest): Promise<InitPlan>;
  /** The name of the API object from which the distribution regenerates a node's files, if it has one. */
  readonly storedConfigName?: string;
  /** A layout has this if kubetrust may change its kubelet's configuration. */
  servingSwitch?(files: NodeFiles): ServingSwitch;
  /** It is loaded on demand, since most commands never reach the API. */
  loadStoredConfig?(): Promise<StoredConfig>;
}

/** A flag that names a certificate or a key. */
export interface TrustFlag {
  readonly pod: StaticPod;
  readonly flag: string;
  /** The value that the distribution writes. */
  readonly usual: string;
  /** The flag of the key that goes with this certificate. */
  readonly keyFlag?: string | undefined;
  /** What goes wrong on this machine if the flag is not set. It is undefined if the flag is optional here. */
  readonly whenUnset?: string | undefined;
}

/** A client certificate's subject, as Kubernetes reads it. */
export interface Subject {
  readonly commonName: string;
  readonly organizations: readonly string[];
}

/** One machine's trust graph, with where it came from. */
export interface NodeGraph extends Machine {
  readonly files: NodeFiles;
  readonly layout: Layout;
  /** The content of each file when it was read, by node path. Undefined means that the file was missing. */
  readonly contents: ReadonlyMap<string, Buffer | undefined>;
  readonly options: DiscoveryOptions;
}
