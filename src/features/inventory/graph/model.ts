// A cluster as one trust graph. Its materials hold no private key: the graph only records where one is.

import type { Unchecked } from "../../../core/trust/findings.ts";
import type { Damage, Link, Material, TrustGraph } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { KeyOutline } from "../../../core/x509/outline.ts";
import type { ApiError } from "../../../system/kube/client.ts";
import type { SecretRole } from "../../../system/kube/cluster-api/secrets.ts";
import type { Resource } from "../../../system/kube/resources.ts";
import type { WebhookTarget } from "../../webhook/plan/targets.ts";

export type Source = "secret" | "configmap" | "caBundle" | "node" | "issued" | "handshake";

/** An API object, a node or a server. */
export interface Holder {
  readonly source: Source;
  /** As findings name it, such as `Secret default/web` or `Node cp1`. */
  readonly title: string;
  readonly namespace?: string | undefined;
  readonly name: string;
  readonly node?: string | undefined;
  /** The holder is a node whose report is too old to be judged. */
  readonly isStale?: boolean | undefined;
  /** The holder is one of the Secrets in which Cluster API keeps a cluster's CAs and kubeconfig. */
  readonly isClusterApi?: boolean | undefined;
}

export interface ClusterApiSecret extends SecretRole {
  readonly holder: Holder;
}

/** Where in its holder a material or key is. */
export interface Origin {
  readonly holder: Holder;
  /** The key of a Secret or ConfigMap, a node's path, or the address that was dialled. */
  readonly field: string;
  /** The entry of a kubeconfig, such as `user admin`. */
  readonly entry?: string | undefined;
  /** It is undefined if no program is known to renew it. */
  readonly renewedBy: string | undefined;
  /** The field or path of the first certificate's private key, if the holder has that key. */
  readonly keyField?: string | undefined;
  /** The URI of that key, if a node signs with it in an HSM or Vault. */
  readonly signer?: string | undefined;
}

/** A key that is stored without its certificate. An encrypted or damaged key has no id. */
export interface LoneKey extends Partial<KeyOutline> {
  readonly origin: Origin;
  readonly isPrivate: boolean;
  /** Its object has its certificate too, as a first-boot config has for each of several CAs. */
  readonly isBesideCertificate?: boolean;
}

/** A Secret that has the usual fields for a certificate and its key, whatever they now hold. */
export interface KeyPairSecret {
  readonly holder: Holder;
  readonly isTlsType: boolean;
  readonly managedBy: string | undefined;
  /** The resources of kubetrust's controller that write it. */
  readonly declaredBy: string | undefined;
  readonly fields: { readonly certificate: string; readonly key: string };
  /** The leaf and what is sent after it. The list is empty if they can't be read. */
  readonly certificates: readonly Certificate[];
  /** Its `ca.crt` or `ca`. */
  readonly authorities: readonly Certificate[];
  readonly hasKey: boolean;
  /** Why a server could not load the pair. It is known only if the reader was asked to check pairs. */
  readonly fault: Pick<Damage, "code" | "message"> | undefined;
}

/** One context of a kubeconfig. `bundle` and `credential` are names of materials. */
export interface KubeconfigContext {
  readonly holder: Holder;
  readonly server: string;
  readonly bundle?: string | undefined;
  readonly credential?: string | undefined;
}

export interface CaBundle {
  readonly target: WebhookTarget;
  /** The name of its material, which is absent if it holds no certificate. */
  readonly name: string;
  readonly certificates: readonly Certificate[];
  /** Why it can't be read. */
  readonly damage: string | undefined;
}

/** What is known of a Service that a caBundle points at. */
export interface Backend {
  readonly clusterIp: string | undefined;
  /** The Secrets that its pods mount. */
  readonly mounts: readonly SecretMount[];
}

export interface SecretMount {
  readonly secret: string;
  /** The API server has said that it does not exist, and a pod can't start without it. */
  readonly isMissing: boolean;
}

export interface ClusterNode {
  readonly name: string;
  /** For a node that reports, this comes from a label that its kubelet may not set, if Nodes may be listed. */
  readonly isControlPlane: boolean | undefined;
  readonly state: "current" | "stale" | "silent";
  /** Its files were read directly, since this runs on it. */
  readonly isLocal?: boolean | undefined;
}

export interface ClusterGraph extends TrustGraph {
  /** The name of the context. */
  readonly cluster: string;
  /** The origin of each material, by its name. */
  readonly origins: ReadonlyMap<string, Origin>;
  readonly keys: readonly LoneKey[];
  /** These are by their titles. */
  readonly pairs: ReadonlyMap<string, KeyPairSecret>;
  readonly contexts: readonly KubeconfigContext[];
  readonly clusterApi: readonly ClusterApiSecret[];
  readonly caBundles: readonly CaBundle[];
  /** These are by `NAMESPACE/NAME`. */
  readonly backends: ReadonlyMap<string, Backend>;
  /** The name of the WebhookCertificate for each Service that has one. */
  readonly declared: ReadonlyMap<string, string>;
  readonly nodes: readonly ClusterNode[];
  /** The API server's words for each node with whose kubelet its TLS handshake failed. */
  readonly refusedKubelets: ReadonlyMap<string, string>;
  /** The CAs that no longer sign, and that `retire` will drop. */
  readonly retiring: readonly Certificate[];
  readonly unchecked: readonly Unchecked[];
  /** The kinds that the caller may not list in full. They are among `unchecked` too. */
  readonly refused: readonly { readonly resource: Resource; readonly error: ApiError }[];
}

export function materialName({ holder, field, entry }: Pick<Origin, "holder" | "field" | "entry">): string {
  return `${holder.title}: ${field}${entry === undefined ? "" : ` (${entry})`}`;
}

/** A graph that is being read. */
export class GraphDraft implements ClusterGraph {
  readonly cluster: string;
  readonly materials: Map<string, Material> = new Map();
  readonly origins: Map<string, Origin> = new Map();
  readonly consumers = [];
  readonly roles = {};
  readonly links: Link[] = [];
  readonly damage: Damage[] = [];
  readonly keys: LoneKey[] = [];
  readonly pairs: Map<string, KeyPairSecret> = new Map();
  readonly contexts: KubeconfigContext[] = [];
  readonly clusterApi: ClusterApiSecret[] = [];
  readonly caBundles: CaBundle[] = [];
  readonly backends: Map<string, Backend> = new Map();
  readonly declared: Map<string, string> = new Map();
  readonly nodes: ClusterNode[] = [];
  readonly refusedKubelets: Map<string, string> = new Map();
  readonly retiring: Certificate[] = [];
  readonly unchecked: Unchecked[] = [];
  readonly refused: { resource: Resource; error: ApiError }[] = [];

  constructor(cluster: string) {
    this.cluster = cluster;
  }

  /** Adds a material unless it has no certificate, and returns its name. */
  add(
    kind: "credential" | "authority" | "bundle",
    certificates: readonly Certificate[],
    origin: Origin,
    name: string = materialName(origin),
  ): string {
    const [certificate, ...chain] = certificates;
    if (!certificate) return name;
    const location = { path: name };
    const pair = { name, location, certificate, chain, keyLocation: location };
    if (kind === "bundle") this.materials.set(name, { kind, name, location, certificates });
    else if (kind === "authority") this.materials.set(name, { kind, ...pair });
    else this.materials.set(name, { kind, ...pair, renewer: origin.renewedBy === "nobody" ? "nobody" : "external" });
    this.origins.set(name, origin);
    return name;
  }

  skip(subject: string, reason: string): void {
    this.unchecked.push({ subject, reason });
  }
}

export function certificatesOf(material: Material | undefined): readonly Certificate[] {
  if (!material || material.kind === "token-keys") return [];
  return material.kind === "bundle" ? material.certificates : [material.certificate, ...material.chain];
}

/** Each material with its origin. */
export function* holdingsOf(graph: ClusterGraph): Generator<{ material: Material; origin: Origin }> {
  for (const [name, origin] of graph.origins) {
    const material = graph.materials.get(name);
    if (material) yield { material, origin };
  }
}
