// Reads where a cluster stands: its nodes' reports, its approver, and what its API server can reach.

import { forEachLimited } from "../../../core/base/concurrency.ts";
import { SECOND } from "../../../core/base/duration.ts";
import { type ApiClient, ApiError } from "../../../system/kube/client.ts";
import { NODES } from "../../../system/kube/resources.ts";
import { AUTHENTICATION, CLUSTER_INFO, readPublished } from "../../../system/node/cluster-steps.ts";
import { approverRanges } from "../approval/presence.ts";
import type { Survey } from "../plan/serving/move.ts";
import { type ServingNode, servingNodeOf } from "../plan/serving/nodes.ts";
import { CONCURRENCY, dialledFault, proxyPath } from "./handshakes.ts";
import { differingConfigs } from "./stored-settings.ts";

/** The reports of the `silent` nodes are left out, since their agents no longer run. */
export async function surveyCluster(client: ApiClient, silent: ReadonlySet<string> = new Set()): Promise<Survey> {
  const nodes: ServingNode[] = [];
  for await (const { items } of client.pages(NODES)) {
    for (const node of items.map(servingNodeOf))
      nodes.push(silent.has(node.name) ? { ...node, report: undefined } : node);
  }
  const types = nodes.find(({ isControlPlane, report }) => isControlPlane && report?.apiServer)?.report?.apiServer
    ?.addressTypes;
  const unknown: ServingNode[] = types ? nodes.filter(({ isReady, report }) => isReady && !report) : [];
  const { bundles } = await readPublished(client, unknown.length > 0 ? [CLUSTER_INFO, AUTHENTICATION] : []);
  const roots = bundles.flatMap(({ use, certificates }) => (use === "front-proxy" ? [] : certificates));
  const verifiable: Set<string> = new Set();
  await forEachLimited(unknown, CONCURRENCY, async (node: ServingNode) => {
    if (!(await dialledFault(node, types ?? [], roots))) verifiable.add(node.name);
  });
  return { nodes, verifiable, ranges: await approverRanges(client) };
}

/** Asks each kubelet for its health through the API server. Returns the API server's words for each that fails. */
export async function unreachedKubelets(
  client: ApiClient,
  names: readonly string[],
  timeout: number = 10 * SECOND,
): Promise<Map<string, string>> {
  const failures: Map<string, string> = new Map();
  await forEachLimited(names, CONCURRENCY, async (name: string) => {
    try {
      await client.text({ method: "GET", path: proxyPath(name), action: "reach its kubelet", timeout });
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      failures.set(name, error.message);
    }
  });
  return failures;
}

export interface NodeStatus {
  readonly name: string;
  readonly ready: boolean;
  /** Whether an agent has reported. The fields that only an agent knows are absent without one. */
  readonly agent: boolean;
  readonly serverTLSBootstrap?: boolean | undefined;
  /** Whether the kubelet's certificate verifies against the cluster CA. */
  readonly verifiable: boolean;
  /** Whether its API server verifies kubelets. */
  readonly verifiesKubelets?: boolean | undefined;
  /** Whether the API server reached the kubelet just now. A node that is not Ready is not tried. */
  readonly reachable?: boolean | undefined;
  readonly problem?: string | undefined;
}

export interface ServingStatus {
  readonly state: "enabled" | "disabled" | "partial" | "unknown";
  /** Whether kubetrust's approver runs. */
  readonly approver: boolean;
  /** The ConfigMaps that disagree with nodes that are all alike, so that an upgrade or a join would change a node. */
  readonly differingConfigs: readonly string[];
  readonly nodes: readonly NodeStatus[];
}

export async function servingStatus(client: ApiClient): Promise<ServingStatus> {
  const survey: Survey = await surveyCluster(client);
  const ready: string[] = survey.nodes.flatMap(({ name, isReady }) => (isReady ? name : []));
  const unreached: Map<string, string> = await unreachedKubelets(client, ready);
  const nodes: NodeStatus[] = survey.nodes.map(({ name, isReady, report }) => ({
    name,
    ready: isReady,
    agent: report !== undefined,
    serverTLSBootstrap: report?.serverTlsBootstrap,
    verifiable: report ? report.fault === undefined : survey.verifiable.has(name),
    verifiesKubelets: report?.apiServer?.verifies,
    reachable: isReady ? !unreached.has(name) : undefined,
    problem: unreached.get(name) ?? (report?.serverTlsBootstrap ? report.fault : undefined),
  }));
  const switches: boolean[] = nodes.flatMap((each) => [
    each.serverTLSBootstrap ?? each.verifiable,
    ...(each.verifiesKubelets === undefined ? [] : [each.verifiesKubelets]),
  ]);
  const isKnown: boolean =
    nodes.length > 0 && survey.nodes.every(({ isControlPlane, report }) => !isControlPlane || report?.apiServer);
  const isOn: boolean = switches.every(Boolean);
  const isMixed: boolean = !isOn && switches.some(Boolean);
  const differing: string[] = isKnown && !isMixed ? await differingConfigs(client, isOn) : [];
  const state = isMixed || differing.length > 0 ? "partial" : isOn ? "enabled" : "disabled";
  return {
    state: isKnown ? state : "unknown",
    differingConfigs: differing,
    approver: survey.ranges !== undefined,
    nodes,
  };
}
