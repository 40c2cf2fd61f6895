// The work of a distribution's own installer, such as kubeadm, that kubetrust can do too or must keep in step with.

import type { Endpoint } from "../../core/kubeconfig/read.ts";
import type { Notice, Plan } from "../../core/trust/plan.ts";
import type { KeyType } from "../../core/x509/key.ts";
import type { San } from "../../core/x509/names.ts";
import type { ApiClient } from "../kube/client.ts";
import type { Machine } from "./machine.ts";
import type { Component, Version } from "./static-pod.ts";

export interface NodeIdentity {
  readonly nodeName: string;
  /** Where this node's API server is reached. */
  readonly local: Endpoint;
  /** Where the whole cluster is reached, if that differs. */
  readonly shared: Endpoint | undefined;
  readonly serviceCidr: string;
  readonly dnsDomain: string;
  readonly sans: readonly San[];
  /** Undefined for the current one. */
  readonly version: Version | undefined;
}

export interface InitRequest extends NodeIdentity {
  readonly clusterName: string;
  readonly externalEtcd: boolean;
  /** By default that of the cluster CA, or RSA-2048. */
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

/** By flag name, without the dashes. Undefined or null removes the flag. */
export type ArgChanges = Readonly<Record<string, string | null | undefined>>;

/** `absent`: the cluster has no such configuration, so the installer does not manage it. */
export type ConfigResult = "changed" | "unchanged" | "absent";

/** The names that one certificate has gained and lost. */
export interface SanChange {
  /** The certificate's name in the graph. */
  readonly name: string;
  readonly added: readonly San[];
  readonly removed: readonly San[];
}

/** The configuration in the API from which the installer writes a node's files anew, at an upgrade or a join. */
export interface StoredConfig {
  /** The object that holds it, as plans and messages name it. */
  readonly name: string;
  setFlags(client: ApiClient, component: Component, changes: ArgChanges): Promise<ConfigResult>;
  /** Whether it lists further names for this certificate. */
  holdsSans(certificate: string): boolean;
  setSans(client: ApiClient, changes: readonly SanChange[]): Promise<ConfigResult>;
  /** Warns of the part of a change that no configuration can express. */
  sanLimits(node: Machine, change: SanChange): Notice[];
  /** Tells the user how to record by hand what `setSans` could not. */
  sansNotRecorded(changes: readonly SanChange[], cause: string): Notice[];
}
