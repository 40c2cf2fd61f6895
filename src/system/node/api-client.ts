// Connects to the API server with the credentials on a node's own disk.

import { SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { usableKey } from "../../core/issuance/reissue.ts";
import { type Credential, find } from "../../core/trust/model.ts";
import type { Role } from "../../core/trust/roles.ts";
import { hasRole } from "../../core/trust/roles.ts";
import { formatCertificates } from "../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../core/x509/key.ts";
import { timeFault } from "../../core/x509/verify.ts";
import { ApiClient, type Connection } from "../kube/client.ts";
import type { Client } from "../layouts/clients.ts";
import type { NodeGraph } from "../layouts/layout.ts";

export type NodeRole = "administrator" | "kubelet";

/** Node commands work offline, so they do not wait long for an API server that may be down. */
const TIMEOUT = 5 * SECOND;

/** In order of preference. super-admin.conf is for emergencies, such as an admin.conf that has expired. */
const KUBECONFIGS: Readonly<Record<NodeRole, readonly [Role, ...Role[]]>> = {
  administrator: ["admin", "superAdmin"],
  kubelet: ["kubeletKubeconfig"],
};

/**
 * Returns a client that authenticates as this node's administrator or kubelet. It opens no connection yet, and throws
 * if the node has no such credential that is valid now. The client keeps the credential in `node`, so after a renewal
 * create another from the new graph.
 */
export function nodeClient(node: NodeGraph, role: NodeRole, overrides: Partial<Connection> = {}): ApiClient {
  return new ApiClient({ ...nodeConnection(node, role), ...overrides });
}

export function nodeConnection(node: NodeGraph, role: NodeRole): Connection {
  const now = new Date();
  const candidates = KUBECONFIGS[role].flatMap((kubeconfig) => {
    const client = node.clients.find(({ name }) => hasRole(node, name, kubeconfig));
    const own = find(node, "credential", client?.credential);
    // The kubelet prefers the file that it rotates to what kubelet.conf embeds.
    const credentials = [find(node, "credential", own?.copyOf), own].flatMap((each) => each ?? []);
    return client ? credentials.map((credential) => ({ client, credential })) : [];
  });
  const faultOf = (credential: Credential): string | undefined =>
    credential.certificate.draft
      ? "it is not signed yet"
      : usableKey(credential)
        ? timeFault(credential.certificate, now)?.message
        : "its key is missing or does not match";
  const chosen = candidates.find(({ credential }) => !faultOf(credential)) ?? candidates[0];
  if (!chosen)
    throw new KubetrustError(
      `this node has no ${node.roles[KUBECONFIGS[role][0]] ?? "kubeconfig"} with a client certificate`,
      { failure: "api-denied" },
    );
  const { client, credential } = chosen;
  const fault = faultOf(credential);
  if (fault || !credential.key)
    throw new KubetrustError(`cannot use ${credential.name}: ${fault}`, { failure: "api-denied" });
  return {
    ...serverOf(node, client),
    certificate: formatCertificates([credential.certificate, ...credential.chain]),
    key: formatPrivateKey(credential.key),
  };
}

/** A kubeconfig's server and the CAs that it trusts, without a credential. It is the node's own cluster, so no proxy is used. */
export function serverOf(node: NodeGraph, { path, cluster, bundle }: Client): Connection {
  const trusted = find(node, "bundle", bundle);
  if (bundle && !trusted) {
    const damage = node.damage.find(({ name }) => name === bundle);
    throw new KubetrustError(`cannot use ${path}: ${damage?.message ?? "its CAs can't be read"}`, {
      fix: damage?.fix,
      failure: "damaged",
    });
  }
  const { server, tlsServerName, insecureSkipTlsVerify } = cluster;
  const ca = trusted && formatCertificates(trusted.certificates);
  return { server, tlsServerName, insecureSkipTlsVerify, ca, timeout: TIMEOUT };
}
