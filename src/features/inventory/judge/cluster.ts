// Computes the findings of `doctor --cluster`.

import { type Finding, orderFindings, type Unchecked } from "../../../core/trust/findings.ts";
import { linkFaults } from "../../../core/trust/links.ts";
import type { Link } from "../../../core/trust/model.ts";
import { API_SERVER, CLUSTER_INFO_TITLE, clusterInfoOf, endpointAt } from "../graph/anchors.ts";
import { type ClusterGraph, certificatesOf, type Origin } from "../graph/model.ts";
import { nodeTitle } from "../nodes/add.ts";
import { judgeClusterApi } from "./cluster-api.ts";
import { Fixes, onNode } from "./fixes.ts";
import { judgeHoldings } from "./holdings.ts";
import { judgeKubelets } from "./kubelets.ts";
import { findingsOf, guarded, type Judging, type Problem } from "./problems.ts";
import { judgeWebhooks } from "./webhooks.ts";

export interface ClusterVerdict {
  readonly findings: Finding[];
  readonly unchecked: Unchecked[];
}

const REPAIR_CLUSTER_INFO = "on a control-plane node, run: kubetrust repair cluster-info";

/** The graph must have been read with `checksPairs`. */
export function judgeCluster(graph: ClusterGraph, judging: Judging): ClusterVerdict {
  const fixes = new Fixes(graph, judging);
  const webhooks = judgeWebhooks(graph, fixes, judging);
  const findings = [
    ...webhooks.findings,
    ...judgeHoldings(graph, fixes, webhooks.served, judging),
    ...graph.links.flatMap((link) => judgeLink(graph, link, fixes, judging)),
    ...judgeClusterApi(graph, fixes, judging),
    ...judgeKubelets(graph),
    ...unusableClusterInfo(graph),
    ...graph.damage.flatMap(({ name, code, message }) =>
      findingsOf(nodeTitle(name), [{ code, message }], () => onNode(name, "kubetrust doctor")),
    ),
  ].sort((a, b) => (a.subject < b.subject ? -1 : Number(a.subject > b.subject)));
  return {
    findings: orderFindings([...webhooks.causes, ...findings]),
    unchecked: [...graph.unchecked, ...webhooks.unchecked],
  };
}

/** The links within a node, and those between a kubeconfig and the API server. */
function judgeLink(graph: ClusterGraph, link: Link, fixes: Fixes, { now }: Judging): Finding[] {
  const origin = graph.origins.get(link.credential === API_SERVER ? link.bundle : link.credential);
  // A material that is missing has been reported as damage.
  if (!origin || !graph.materials.has(link.bundle) || !graph.materials.has(link.credential)) return [];
  const [leaf] = certificatesOf(graph.materials.get(link.credential));
  const problems = guarded(() =>
    // The leaf's own dates are judged once, and not for each of its links.
    linkFaults(graph, link, now).filter(
      ({ code, certificate }) => certificate !== leaf || (code !== "expired" && code !== "not-yet-valid"),
    ),
  );
  const { holder } = origin;
  if (holder.title === CLUSTER_INFO_TITLE) {
    const stale = ({ message }: Problem): Problem => ({
      code: "stale-cluster-info",
      message: `a joining node can't verify the API server at ${link.name}: ${message}`,
    });
    return findingsOf(holder.title, problems.map(stale), () => REPAIR_CLUSTER_INFO);
  }
  const worded = problems.map(({ code, message }) => ({
    code,
    message: `${describeEnds(graph, link, origin)}: ${message}`,
  }));
  return findingsOf(holder.title, worded, () =>
    holder.node === undefined ? fixes.ofObject(origin) : onNode(holder.node, "kubetrust doctor"),
  );
}

function describeEnds(graph: ClusterGraph, { credential, bundle, verifier }: Link, { field }: Origin): string {
  if (credential === API_SERVER) return `${field} does not accept the API server`;
  return `${verifier} does not accept ${field}${verifier === API_SERVER ? "" : ` with the CAs in ${graph.origins.get(bundle)?.field}`}`;
}

function unusableClusterInfo(graph: ClusterGraph): Finding[] {
  const context = clusterInfoOf(graph);
  if (!context || (endpointAt(context.server) && graph.materials.has(context.bundle ?? ""))) return [];
  const message = "it lacks a readable CA or an https address, so no node can join with a token";
  return findingsOf(CLUSTER_INFO_TITLE, [{ code: "stale-cluster-info", message }], () => REPAIR_CLUSTER_INFO);
}
