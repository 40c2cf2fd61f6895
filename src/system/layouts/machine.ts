// One machine, as every layout describes it.

import type { Damage, TrustGraph } from "../../core/trust/model.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import type { ApiServer } from "./api-server.ts";
import type { Client } from "./clients.ts";
import type { Custody } from "./custody.ts";
import type { EtcdUnit } from "./etcd-unit.ts";
import type { OtherPod } from "./other-pods.ts";
import { type Component, type Flags, flagOf, type StaticPod } from "./static-pod.ts";

export interface DiscoveryOptions {
  readonly certDir?: string | undefined;
  /** For each CA whose key is in a signer, by its name: the URI of that key. */
  readonly caKeys?: Readonly<Record<string, string>> | undefined;
  /** The certificate folder is about to be filled. */
  readonly mayBeEmpty?: boolean | undefined;
  /** The unsigned certificates in a preview's files. They are passed here because a file can't mark one as unsigned. */
  readonly previews?: readonly Certificate[] | undefined;
  /** Users' kubeconfigs that hold a copy of the administrator's credential, and are updated with it. */
  readonly alsoUpdate?: readonly string[] | undefined;
}

/** The kubelet's settings that affect trust. All paths are node paths. */
export interface KubeletSettings {
  /** Undefined if the node has no kubelet configuration, and these are the layout's defaults. */
  readonly configPath: string | undefined;
  /** Where the kubelet looks for its configuration, whether or not that can be read. */
  readonly expectedConfigPath: string;
  readonly openShift: boolean;
  readonly kubeconfig: string;
  readonly bootstrapKubeconfig: string;
  readonly manifestsDir: string;
  readonly clientCaFile: string | undefined;
  readonly rotatesClient: boolean;
  /** Where the kubelet keeps the client certificate that it rotates, with its key. */
  readonly currentClient: string;
  readonly rotatesServing: boolean;
  readonly servingCertificate: string;
  readonly servingKey: string;
  readonly address: string | undefined;
  readonly port: number;
  /** From `--hostname-override`. */
  readonly hostnameOverride?: string | undefined;
  /** From `--node-ip`. */
  readonly nodeIps: readonly string[];
}

/** The settings for a machine that has no kubelet, such as a host of etcd alone. No file has any of these paths. */
export const NO_KUBELET: KubeletSettings = {
  configPath: undefined,
  expectedConfigPath: "/nonexistent",
  openShift: false,
  kubeconfig: "/nonexistent",
  bootstrapKubeconfig: "/nonexistent",
  manifestsDir: "/nonexistent",
  clientCaFile: undefined,
  rotatesClient: false,
  currentClient: "/nonexistent",
  rotatesServing: false,
  servingCertificate: "/nonexistent",
  servingKey: "/nonexistent",
  address: undefined,
  port: 10250,
  nodeIps: [],
};

/** A controller-manager flag that names a signing certificate. The process exits if that file holds more than one. */
export interface SigningFlag {
  readonly flag: string;
  readonly path: string;
  readonly keyPath: string | undefined;
}

/** What restarts a consumer. Several consumers may share a service. */
export type Service =
  | { readonly kind: "static-pod"; readonly manifest: string }
  /** A unit that `mayBeOff` is restarted only if it runs. */
  | { readonly kind: "systemd"; readonly unit: string; readonly mayBeOff?: boolean };

/** A machine's trust graph, with the processes that use it. */
export interface Machine extends TrustGraph {
  readonly certDir: string;
  /** `certDir` is not the node's own folder, so none of the node's kubeconfigs or processes are in the graph. */
  readonly isDetached: boolean;
  /** The service of each consumer, by name. A consumer without one can only be restarted by `--restart-command`. */
  readonly services: ReadonlyMap<string, Service>;
  readonly pods: ReadonlyMap<Component, StaticPod>;
  /** The components whose manifests can't be read, by their names as consumers. The kubelet may run them all the same. */
  readonly unreadManifests?: ReadonlyMap<string, Damage> | undefined;
  /** The unit of an etcd on this machine that seems to serve another program. It is not in the graph. */
  readonly foreignEtcd?: string | undefined;
  /** The flags of the components that are not static pods. They say where each listens. */
  readonly unitFlags?: ReadonlyMap<Component, Flags> | undefined;
  /** The etcd member that runs here, if it is not a static pod. */
  readonly etcdUnit?: EtcdUnit | undefined;
  /** The static pods of other programs that mount a material, by their names as consumers. */
  readonly otherPods: ReadonlyMap<string, OtherPod>;
  readonly kubelet: KubeletSettings;
  /** This is undefined on a worker. */
  readonly apiServer: ApiServer | undefined;
  readonly clients: readonly Client[];
  readonly signingFlags: readonly SigningFlag[];
  /** The file in which each of `unitFlags` is changed. */
  readonly flagFiles?: ReadonlyMap<Component, string> | undefined;
  /** What the distribution keeps to itself. Without it, kubetrust may change every file. */
  readonly custody?: Custody | undefined;
}

/** The manifest of the static pod that runs a consumer, if one does. */
export function manifestOf({ services }: Machine, consumer: string): string | undefined {
  const service = services.get(consumer);
  return service?.kind === "static-pod" ? service.manifest : undefined;
}

/** A component's command line, whether it runs as a static pod or under systemd. */
export function commandLineOf({ pods, unitFlags }: Machine, component: string): { readonly flags: Flags } | undefined {
  const flags = pods.get(component as Component)?.flags ?? unitFlags?.get(component as Component);
  return flags && { flags };
}

/** A component's static pod. A service with a file of flags is given as a pod that sees the node's whole disk. */
export function podOf({ pods, unitFlags, flagFiles }: Machine, name: string): StaticPod | undefined {
  const component = name as Component;
  const [flags, path] = [unitFlags?.get(component), flagFiles?.get(component)];
  return (
    pods.get(component) ??
    (flags && path ? { component, path, flags, version: undefined, mounts: [["", ""]] } : undefined)
  );
}

/** The socket of the program that signs service-account tokens for the API server, if no key file does. */
export function tokenSignerOf(machine: Machine): string | undefined {
  return flagOf(commandLineOf(machine, "kube-apiserver"), "service-account-signing-endpoint");
}
