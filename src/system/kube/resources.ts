/** A kind of API object, and where the API serves it. */
export interface Resource {
  readonly apiVersion: string;
  readonly kind: string;
  readonly plural: string;
}

export interface ObjectRef {
  readonly name: string;
  /** This is omitted for a cluster-scoped object. */
  readonly namespace?: string | undefined;
}

export interface OwnerReference {
  readonly apiVersion: string;
  readonly kind: string;
  readonly name: string;
  readonly uid: string;
  readonly controller?: boolean;
}

export interface Metadata extends ObjectRef {
  readonly uid?: string | undefined;
  readonly resourceVersion?: string | undefined;
  readonly generation?: number | undefined;
  readonly creationTimestamp?: string | undefined;
  readonly deletionTimestamp?: string | undefined;
  readonly labels?: Readonly<Record<string, string>> | undefined;
  readonly annotations?: Readonly<Record<string, string>> | undefined;
  readonly ownerReferences?: readonly OwnerReference[] | undefined;
}

/** Any API object. Read its other fields with `valueAt`, or give the client a narrower type. */
export interface ApiObject {
  readonly apiVersion?: string;
  readonly kind?: string;
  readonly metadata: Metadata;
  readonly [field: string]: unknown;
}

export interface Secret extends ApiObject {
  readonly type?: string;
  readonly immutable?: boolean;
  /** In base64. */
  readonly data?: Readonly<Record<string, string>>;
}

export interface ConfigMap extends ApiObject {
  readonly data?: Readonly<Record<string, string>>;
  readonly binaryData?: Readonly<Record<string, string>>;
}

export function resource(apiVersion: string, kind: string, plural = `${kind.toLowerCase()}s`): Resource {
  return { apiVersion, kind, plural };
}

export const SECRETS: Resource = resource("v1", "Secret");
export const CONFIG_MAPS: Resource = resource("v1", "ConfigMap");
export const NAMESPACES: Resource = resource("v1", "Namespace");
export const NODES: Resource = resource("v1", "Node");
export const PODS: Resource = resource("v1", "Pod");
export const ENDPOINT_SLICES: Resource = resource("discovery.k8s.io/v1", "EndpointSlice");
export const SERVICES: Resource = resource("v1", "Service");
export const MUTATING_WEBHOOKS: Resource = resource("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
export const VALIDATING_WEBHOOKS: Resource = resource(
  "admissionregistration.k8s.io/v1",
  "ValidatingWebhookConfiguration",
);
export const CRDS: Resource = resource("apiextensions.k8s.io/v1", "CustomResourceDefinition");
export const API_SERVICES: Resource = resource("apiregistration.k8s.io/v1", "APIService");

/** Such as `Secret kube-system/name`. */
export function describeObject({ kind }: Pick<Resource, "kind">, { name, namespace }: ObjectRef): string {
  // A review has no name, and neither has an object whose name the API server is to generate.
  if (!name) return namespace ? `${kind} in ${namespace}` : kind;
  return `${kind} ${namespace ? `${namespace}/` : ""}${name}`;
}

export function isOwnedBy({ metadata }: ApiObject, owner: ApiObject): boolean {
  return (metadata.ownerReferences ?? []).some(({ uid }) => uid === owner.metadata.uid);
}
