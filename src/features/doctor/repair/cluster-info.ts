// Compares `cluster-info` with this node and with the server that it names, and plans `repair cluster-info`.

import { InputError, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { parseKubeconfig, parseServer, verifiedName } from "../../../core/kubeconfig/read.ts";
import { editKubeconfig, withServer } from "../../../core/kubeconfig/write.ts";
import { canonicalBundle, missingFrom } from "../../../core/trust/bundle.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { handshake } from "../../../system/host/handshake.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { CONFIG_MAPS, type ConfigMap } from "../../../system/kube/resources.ts";
import { outsideAuthorities } from "../../../system/layouts/client-trust.ts";
import { clusterTrust } from "../../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { GraphReader, sourceOf } from "../../../system/layouts/reader.ts";
import { CLUSTER_INFO } from "../../../system/node/cluster-steps.ts";

export const CLUSTER_INFO_PATH: string = `configmap:${CLUSTER_INFO.namespace}/${CLUSTER_INFO.name}`;

const LOOPBACK = /^(localhost$|127\.|::1$)/;

/** What a joining node is told. */
export interface ClusterInfo {
  readonly stored: ConfigMap;
  readonly entry: string;
  readonly server: string;
  readonly serverName: string;
  /** It is empty if the CA data is absent or can't be read. */
  readonly certificates: readonly Certificate[];
}

/** Returns undefined for a cluster that has no `cluster-info`, which nodes then join by other means. */
export async function readClusterInfo(client: ApiClient, node: NodeGraph): Promise<ClusterInfo | undefined> {
  const stored = await client.get<ConfigMap>(CONFIG_MAPS, CLUSTER_INFO);
  if (!stored) return undefined;
  const [cluster] = parseKubeconfig(stored.data?.kubeconfig ?? "", CLUSTER_INFO_PATH).clusters;
  if (!cluster) throw new InputError(`${CLUSTER_INFO_PATH} names no cluster`);
  const { name: entry, server, authorities } = cluster;
  const reader = new GraphReader(node.files);
  if (authorities && "data" in authorities)
    reader.bundle("ca", sourceOf(authorities, "certificate-authority", CLUSTER_INFO_PATH, entry));
  const certificates = find(reader.graph([]), "bundle", "ca")?.certificates ?? [];
  return { stored, entry, server, serverName: verifiedName(cluster), certificates };
}

export interface JoinFault {
  readonly message: string;
  /** The server did not answer this node, which says less than a refused certificate does. */
  readonly isUnanswered?: boolean;
}

/** Why a node that is told this could not connect, or undefined if it could. */
async function joinFault(
  { server, serverName, certificates }: Pick<ClusterInfo, "server" | "serverName" | "certificates">,
  timeout: number,
): Promise<JoinFault | undefined> {
  if (certificates.length === 0) return { message: "it holds no CA that can be read" };
  try {
    const [leaf, ...intermediates] = await handshake({ ...parseServer(server), serverName, timeout });
    const verification = {
      intermediates,
      roots: certificates,
      usage: "server",
      name: serverName,
      now: new Date(),
    } as const;
    const [fault] = verifyChain(leaf, verification).faults;
    return fault && { message: `it does not verify ${server}: ${fault.message}` };
  } catch (error) {
    return { message: `its server, ${server}, does not answer: ${messageOf(error)}`, isUnanswered: true };
  }
}

/** Like `joinFault`. An earlier CA may still verify the server through a cross-signed one, but is of no use to a kubelet. */
export async function staleness(node: NodeGraph, info: ClusterInfo, timeout: number): Promise<JoinFault | undefined> {
  const own = find(node, "authority", node.roles.serverCa);
  const lacksOwn = own && !info.certificates.some(({ keyId }) => keyId === own.certificate.keyId);
  const fault = await joinFault(info, timeout);
  return lacksOwn && (!fault || fault.isUnanswered) ? { message: `it lacks the CA in ${own.location.path}` } : fault;
}

/** The CAs of the cluster's own file. A joining node trusts all of them for clients, so outside CAs are left out. */
function clusterCas(node: NodeGraph): Certificate[] {
  const authority = find(node, "authority", node.roles.serverCa);
  const bundle = allOf(node, "bundle").find(({ location }) => location.path === authority?.location.path);
  if (!authority || !bundle)
    throw new KubetrustError("this node lacks its cluster's CA", { fix: "kubetrust doctor", failure: "damaged" });
  const outside = outsideAuthorities(node, bundle, clusterTrust(node, { clusterCa: [], named: [] }));
  const own = bundle.certificates.filter((each) => !outside.some(({ certificate }) => certificate === each));
  return canonicalBundle([authority.certificate, ...own]);
}

export interface ClusterInfoRepair {
  /** One sentence for each change. It is empty if joins work as they are. */
  readonly changes: readonly string[];
  readonly kubeconfig: string;
}

/** The new content is tried against the real server, as a joining node would, before it is returned. */
export async function planClusterInfo(
  node: NodeGraph,
  info: ClusterInfo,
  given: string | undefined,
  timeout: number,
): Promise<ClusterInfoRepair> {
  const text = info.stored.data?.kubeconfig ?? "";
  if ((given ?? info.server) === info.server && !(await staleness(node, info, timeout)))
    return { changes: [], kubeconfig: text };
  const certificates = clusterCas(node);
  const admin = node.clients.find(({ name }) => hasRole(node, name, "admin"))?.cluster.server;
  // Some installers point admin.conf at the loopback, which would lead a joining node to itself.
  const fallback = admin === undefined || LOOPBACK.test(parseServer(admin).host) ? info.server : admin;
  const faults: string[] = [];
  for (const server of new Set(given ? [given] : [info.server, fallback])) {
    const serverName = server === info.server ? info.serverName : parseServer(server).host;
    const fault = await joinFault({ server, serverName, certificates }, timeout);
    if (fault) {
      faults.push(fault.message);
      continue;
    }
    const describe =
      (verb: string) =>
      ({ subject, keyId }: Certificate): string =>
        `${verb} the CA "${subject}" with the key ${keyId.slice(0, 12)}`;
    const change = {
      entry: info.entry,
      field: "certificate-authority",
      pem: formatCertificates(certificates),
    } as const;
    return {
      changes: [
        ...(server === info.server ? [] : [`name the server ${server} in place of ${info.server}`]),
        ...missingFrom(info.certificates, certificates).map(describe("add")),
        ...missingFrom(certificates, info.certificates).map(describe("remove")),
      ],
      kubeconfig: withServer(editKubeconfig(text, CLUSTER_INFO_PATH, [change]), CLUSTER_INFO_PATH, server),
    };
  }
  throw new KubetrustError(
    `cluster-info was not changed, since no node could join with the result: ${faults.join("; ")}`,
    {
      fix: "give the cluster's address with --server, or first run: kubetrust doctor --live",
      failure: "would-break-trust",
    },
  );
}

/** The controller-manager signs the new content again for each bootstrap token. */
export async function writeClusterInfo(client: ApiClient, { stored }: ClusterInfo, kubeconfig: string): Promise<void> {
  const { resourceVersion } = stored.metadata;
  await client.mergePatch(CONFIG_MAPS, CLUSTER_INFO, { metadata: { resourceVersion }, data: { kubeconfig } });
}
