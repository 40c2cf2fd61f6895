// Adds what servers present to the graph. Each is sent a TLS handshake without a credential, and nothing more.

import { forEachLimited } from "../../../core/base/concurrency.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { groupBy } from "../../../core/base/group.ts";
import { count } from "../../../core/base/text.ts";
import { formatServer, parseServer } from "../../../core/kubeconfig/read.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import type { Certificates } from "../../../core/x509/certificate.ts";
import { type Dial, handshake } from "../../../system/host/handshake.ts";
import type { Connection } from "../../../system/kube/client.ts";
import { API_SERVER, CLUSTER_INFO_TITLE, clusterCas, clusterInfoOf, endpointAt, isIssuedBy } from "../graph/anchors.ts";
import type { GraphDraft, Holder } from "../graph/model.ts";
import { servedName } from "../graph/serving.ts";
import { someOf } from "./lists.ts";
import type { NodeFacts } from "./nodes.ts";

const CONCURRENCY = 32;

/** Returns what the server presents, or why that is not known. */
async function dialled(dial: Dial): Promise<Certificates | string> {
  // A Node's status may hold any number, and Node refuses one that is no port.
  if (!(dial.port > 0 && dial.port < 65_536)) return `${dial.port} is not a port`;
  try {
    return await handshake(dial);
  } catch (error) {
    if (error instanceof KubetrustError) return error.message;
    throw error;
  }
}

function addServed(graph: GraphDraft, holder: Omit<Holder, "source">, dial: Dial, sent: Certificates): void {
  const origin = {
    holder: { ...holder, source: "handshake" as const },
    field: formatServer(dial),
    renewedBy: undefined,
  };
  graph.add("credential", sent, origin, holder.title);
}

/**
 * Adds the certificate that the API server presents to joining nodes. Without `live`, only the caller's own address of
 * the API server is used, with the name from cluster-info. That may be a proxy's address, so its answer counts only if
 * it is the same address as in cluster-info, or if one of the cluster's own CAs has signed it.
 */
export async function readApiServer(
  graph: GraphDraft,
  connection: Connection,
  live: boolean,
  timeout: number,
): Promise<void> {
  const own = parseServer(connection.server);
  const clusterInfo = clusterInfoOf(graph);
  const joining = clusterInfo && endpointAt(clusterInfo.server);
  const holder = { title: API_SERVER, name: "kube-apiserver" };
  const isOwn: boolean = joining !== undefined && formatServer(joining) === formatServer(own);
  if (joining && (live || isOwn)) {
    const sent = await dialled({ ...joining, timeout, via: isOwn ? connection : undefined });
    if (typeof sent !== "string") return addServed(graph, holder, joining, sent);
    graph.skip(`the address in ${CLUSTER_INFO_TITLE}`, sent);
  }
  const sent = await dialled({
    ...own,
    serverName: joining?.host ?? connection.tlsServerName,
    timeout,
    via: connection,
  });
  if (typeof sent === "string") return graph.skip(API_SERVER, sent);
  const chain = [sent[0], ...issuersOf(sent[0], sent)];
  if (!joining || clusterCas(graph).some((ca) => chain.some((each) => isIssuedBy(each, ca))))
    return addServed(graph, holder, own, sent);
  graph.skip(
    CLUSTER_INFO_TITLE,
    `${formatServer(own)} may be a proxy, so the certificate that joining nodes see is not known; use --live`,
  );
}

export async function readServers(
  graph: GraphDraft,
  nodes: ReadonlyMap<string, NodeFacts> | undefined,
  { live, timeout }: { readonly live: boolean; readonly timeout: number },
): Promise<void> {
  const targets = groupBy(
    graph.caBundles.map(({ target }) => target),
    servedName,
  );
  if (!live) {
    const servers = [
      ...(nodes?.size ? [count(nodes.size, "kubelet")] : []),
      ...(targets.size > 0 ? [count(targets.size, "webhook server")] : []),
    ];
    if (servers.length > 0)
      graph.skip(
        `what is served by ${servers.join(" and ")}`,
        "not contacted; add --live to inventory or doctor --cluster",
      );
    return;
  }
  const dials: { holder: Omit<Holder, "source">; dial: Dial }[] = [];
  for (const [title, [target]] of targets) {
    if (!target) continue;
    const { service, host: serverName, port } = target;
    const [namespace, name] = service?.split("/") ?? [];
    const host = serverName === `${name}.${namespace}.svc` ? graph.backends.get(service ?? "")?.clusterIp : serverName;
    if (host === undefined) graph.skip(title, `no cluster IP is known for the Service ${service}`);
    else dials.push({ holder: { title, namespace, name: serverName }, dial: { host, port, serverName, timeout } });
  }
  const nowhere: string[] = [];
  for (const [node, { kubelet }] of nodes ?? []) {
    if (kubelet) dials.push({ holder: { title: `Kubelet ${node}`, name: node, node }, dial: { ...kubelet, timeout } });
    else nowhere.push(node);
  }
  if (nowhere.length > 0) graph.skip(count(nowhere.length, "kubelet"), `no address is known for ${someOf(nowhere)}`);
  await forEachLimited(dials, CONCURRENCY, async ({ holder, dial }) => {
    const sent = await dialled(dial);
    if (typeof sent === "string") graph.skip(holder.title, sent);
    else addServed(graph, holder, dial, sent);
  });
}
