// The roles of a machine's CAs and credentials. Code looks them up by role, since each distribution has its own names.

/** One CA may have several of these roles, as kubeadm's cluster CA has the first two. */
export type AuthorityRole = "serverCa" | "clientCa" | "frontProxyCa" | "etcdServerCa" | "etcdPeerCa";

export type CredentialRole =
  /** The API server's default serving certificate. */
  | "apiServer"
  | "frontProxyClient"
  /** The administrator's kubeconfig, and the emergency kubeconfig that bypasses RBAC. */
  | "admin"
  | "superAdmin"
  /** The kubelet's kubeconfig, and the certificate that it embeds, if any. */
  | "kubeletKubeconfig"
  /** The kubeconfig with which the kubelet asks for its first certificate. */
  | "kubeletBootstrap"
  /** The client certificate that the kubelet rotates. */
  | "kubeletClient"
  | "kubeletServing"
  | "etcdServer"
  | "etcdPeer"
  /** The API server's client certificate for etcd. */
  | "etcdClient"
  /** A client certificate for etcd that no process uses, for health checks. */
  | "etcdProbe";

export type Role = AuthorityRole | CredentialRole;

/** The name of the material that has each role. The machine may lack that material, or its file may be damaged. */
export type Roles = Readonly<Partial<Record<Role, string>>>;

/** Whether the material of this name has one of these roles. */
export function hasRole(
  graph: { readonly roles: Roles },
  name: string | undefined,
  ...roles: readonly Role[]
): boolean {
  return name !== undefined && roles.some((role) => graph.roles[role] === name);
}
