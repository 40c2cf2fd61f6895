// The seam between kubetrust and a distribution. Code outside this folder learns paths, units and names from here.
import type { KeyObject } from "node:crypto";
import type { NodeFiles } from "../host/files.ts";
import type { InitPlan, InitRequest, StoredConfig } from "./installer.ts";
import type { DiscoveryOptions, Machine } from "./machine.ts";
import type { GraphReader } from "./reader.ts";
import type { Version } from "./static-pod.ts";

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
  detect(files: NodeFiles): boolean;
  read(reader: GraphReader, options: DiscoveryOptions): Machine;
  /** The name of the authority that signs a credential of this name. */
  expectedAuthority(credential: string): string;
  /** Where one of `names.authorities` is unless a flag says otherwise. */
  usualAuthorityFiles(certDir: string, name: string): { readonly certificate: string; readonly key: string };
  /** What shows that the distribution is upgrading this machine, if it is. */
  upgradeSign?(files: NodeFiles, now: Date): string | undefined;
  /** Throws if this version of the distribution could not use a new service-account key. */
  requireUsableTokenKey?(key: KeyObject, version: Version | undefined): void;
  /** Plans the certificates and kubeconfigs of a new control-plane node. */
  planInit?(node: NodeGraph, request: InitRequest): Promise<InitPlan>;
  /** The name of the object in the API from which the distribution writes a node's files anew, if it has one. */
  readonly storedConfigName?: string;
  /** It is loaded on demand, since most commands never reach the API. */
  loadStoredConfig?(): Promise<StoredConfig>;
}

/** One machine's trust graph, with where it came from. */
export interface NodeGraph extends Machine {
  readonly files: NodeFiles;
  readonly layout: Layout;
  /** What each file held when it was read, by node path. Undefined is a file that was looked for and missing. */
  readonly contents: ReadonlyMap<string, Buffer | undefined>;
  readonly options: DiscoveryOptions;
}
