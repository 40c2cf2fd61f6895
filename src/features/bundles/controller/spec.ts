// The TrustBundle resource. Its schema, with the descriptions, is deploy/chart/templates/trustbundles.yaml.

import { stringAt } from "../../../core/base/yaml.ts";
import type { ApiObject } from "../../../system/kube/resources.ts";
import type { CustomResourceObject } from "../../../system/runtime/controller/declared.ts";
import type { RenderTarget } from "../../bootstrap/plan/inputs.ts";

interface KeyRef {
  readonly name: string;
  readonly key?: string;
}

/** Exactly one field is set. */
export interface BundleSource {
  readonly configMap?: KeyRef;
  readonly secret?: KeyRef;
  readonly namedCertificate?: { readonly name: string };
  readonly inline?: string;
}

/** Exactly one of `configMap`, `secret` and `kubeconfig` is set. */
export interface BundleTarget {
  readonly configMap?: KeyRef;
  readonly secret?: KeyRef;
  readonly kubeconfig?: KeyRef & { readonly cluster?: string };
  /** If this is set, the target gets a rendered node config in place of the bundle's PEM. */
  readonly render?: RenderTarget & { readonly document: Required<KeyRef> };
}

interface Spec {
  readonly sources: readonly BundleSource[];
  readonly targets: readonly BundleTarget[];
  readonly overlap: string;
  readonly pinLeaf?: boolean;
}

/** A member of the bundle. The status is the only place where a CA that has left the sources is still known. */
export interface AuthorityStatus {
  readonly subject: string;
  readonly notAfter: string;
  readonly leftAt?: string | undefined;
  readonly dropAt?: string | undefined;
  /** DER, in base64. */
  readonly certificate: string;
}

interface Status {
  readonly authorities: readonly AuthorityStatus[];
  readonly count: number;
  readonly notAfter: string | undefined;
}

export type TrustBundle = CustomResourceObject<Spec, Status>;

/** The bytes under one key of a Secret or ConfigMap. An empty value counts as none. */
export function bytesAt(object: ApiObject, key: string): Buffer | undefined {
  const text = object.kind === "ConfigMap" ? stringAt(object, "data", key) : undefined;
  if (text !== undefined) return Buffer.from(text);
  const encoded = stringAt(object, object.kind === "ConfigMap" ? "binaryData" : "data", key);
  return encoded === undefined ? undefined : Buffer.from(encoded, "base64");
}
