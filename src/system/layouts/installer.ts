// The tasks of a distribution's installer, such as kubeadm, that kubetrust also performs or must stay consistent with.

import type { Endpoint } from "../../core/kubeconfig/read.ts";
import type { ConfigEdit, FileWrite, Notice, Plan, SanChange } from "../../core/trust/plan.ts";
import type { KeyType } from "../../core/x509/key.ts";
import type { San } from "../../core/x509/names.ts";
import type { ApiClient } from "../kube/client.ts";
import type { Machine } from "./machine.ts";
import type { Version } from "./static-pod.ts";

export interface NodeIdentity {
  readonly nodeName: string;
  /** The endpoint of this node's API server. */
  readonly local: Endpoint;
  /** The control-plane endpoint of the whole cluster, if that differs. */
  readonly shared: Endpoint | undefined;
  readonly serviceCidr: string;
  readonly dnsDomain: string;
  readonly sans: readonly San[];
  /** The Kubernetes version. Undefined means the latest. */
  readonly version: Version | undefined;
}

export interface InitRequest extends NodeIdentity {
  readonly clusterName: string;
  readonly externalEtcd: boolean;
  /** The default is the cluster CA's key type, or RSA-2048. */
  readonly keyType: KeyType | undefined;
  readonly validity: number;
  readonly caValidity: number;
  readonly now: Date;
}

export interface InitItem {
  readonly name: string;
  readonly action: "kept" | "created" | "replaced";
  readonly reason?: string | undefined;
}

export interface InitPlan extends Plan {
  readonly items: readonly InitItem[];
}

/** `absent`: the cluster has no such configuration, so the installer does not manage it. */
export type ConfigResult = "changed" | "unchanged" | "absent";

/** How a kubelet's own files turn `serverTLSBootstrap` on and off. */
export interface ServingSwitch {
  /** The link by which a kubelet with that setting finds its certificate and key. */
  readonly store: string;
  /** The configuration files that must change. It throws if a flag or another setting is in the way. */
  edits(isOn: boolean): FileWrite[];
}

/** The configuration in the API from which the installer regenerates a node's files at an upgrade or a join. */
export interface StoredConfig {
  /** With `dryRun`, it only finds out whether the edit would change anything. */
  apply(client: ApiClient, edit: ConfigEdit, dryRun: boolean): Promise<ConfigResult>;
  /** The file against which a regenerated API server verifies kubelets, or else the cluster CA's file. */
  kubeletCaFile(client: ApiClient): Promise<string | undefined>;
  /** Whether the configuration has a list of extra SANs for this certificate. */
  holdsSans(certificate: string): boolean;
  /** Warns of the part of a change that no configuration can express. */
  sanLimits(node: Machine, change: SanChange): Notice[];
  /** Tells the user how to record by hand what `apply` could not. */
  sansNotRecorded(changes: readonly SanChange[], cause: string): Notice[];
}
