// The targets that can be rotated. The command line, `spec.targets` and the stored state use these names, so a layout
// that supports rotation must give them to its authorities.

/** The CA that signs for the API server, for its clients and for kubelets. It is the only one that workers trust. */
export const CLUSTER_CA = "ca";
export const ETCD_CA = "etcd-ca";
export const FRONT_PROXY_CA = "front-proxy-ca";
/** The key that signs service-account tokens. */
export const TOKEN_KEY = "sa";

export const TARGETS: readonly string[] = [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, TOKEN_KEY];

/** The entry for the cluster CA, if there is one. */
export function ofClusterCa<T extends { readonly name: string }>(entries: readonly T[]): T | undefined {
  return entries.find(({ name }) => name === CLUSTER_CA);
}
