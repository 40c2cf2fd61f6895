// Reads the cluster's Nodes, and the reports that their agents have published.

import { formatDuration, HOUR } from "../../../core/base/duration.ts";
import { count } from "../../../core/base/text.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { BACKDATING } from "../../../core/issuance/lifetime.ts";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import type { ApiObject } from "../../../system/kube/resources.ts";
import { NODES } from "../../../system/kube/resources.ts";
import { annotationOf, isControlPlane } from "../../rotation/cluster/peers.ts";
import type { ContentReader } from "../graph/content.ts";
import type { GraphDraft } from "../graph/model.ts";
import { addNode, nodeTitle } from "../nodes/add.ts";
import { MAX_REPORT_LENGTH, NODE_INVENTORIES, REPORT_VERSION } from "../nodes/report.ts";
import type { NodeReport } from "../nodes/schema.ts";
import { type Lister, someOf } from "./lists.ts";

/** An agent publishes at least hourly. */
const STALE_AFTER = 3 * HOUR;

export interface NodeFacts {
  readonly uid: string | undefined;
  readonly isControlPlane: boolean;
  /** It has completed `switch` of a rotation, and not yet `retire`. */
  readonly hasSwitched: boolean;
  /** This is known only if the whole object was read. */
  readonly kubelet: Endpoint | undefined;
}

function factsOf(node: ApiObject): NodeFacts {
  const addresses = listAt(node, "status", "addresses");
  const [host] = ["InternalIP", "ExternalIP", "Hostname"].flatMap(
    (type) =>
      stringAt(
        addresses.find((each) => valueAt(each, "type") === type),
        "address",
      ) ?? [],
  );
  const port = Number(valueAt(node, "status", "daemonEndpoints", "kubeletEndpoint", "Port")) || 10250;
  return {
    uid: node.metadata.uid,
    isControlPlane: isControlPlane(node.metadata),
    hasSwitched: annotationOf(node.metadata)?.stage === "switch",
    kubelet: host === undefined ? undefined : { host, port },
  };
}

/** The Nodes by name, or undefined if the caller may not list them. */
export async function listNodes(lister: Lister, withAddresses: boolean): Promise<Map<string, NodeFacts> | undefined> {
  const nodes = new Map<string, NodeFacts>();
  const add = (node: ApiObject): unknown => nodes.set(node.metadata.name, factsOf(node));
  return (await lister.list(NODES, { metadataOnly: !withAddresses }, add)) ? nodes : undefined;
}

export interface ReportContext {
  readonly graph: GraphDraft;
  readonly content: ContentReader;
  readonly lister: Lister;
  readonly nodes: ReadonlyMap<string, NodeFacts> | undefined;
  /** False if the cluster is known to lack the kind. */
  readonly mayHaveReports: boolean;
  /** The API server's time, by which agents date their reports too. */
  readonly now: Date;
}

/** Adds each node's report, except that of a node which is in the graph already. */
export async function readReports({
  graph,
  content,
  lister,
  nodes,
  mayHaveReports,
  now,
}: ReportContext): Promise<void> {
  const seen = new Set(graph.nodes.map(({ name }) => name));
  // The schema's library takes a while to load, and most clusters have no reports.
  const schema = mayHaveReports ? await import("../nodes/schema.ts") : undefined;

  /** The report and its age, or why it can't be used. */
  function open(object: ApiObject, facts: NodeFacts | undefined): { report: NodeReport; age: number } | string {
    if (nodes && !(facts && object.metadata.ownerReferences?.some(({ uid }) => uid === facts.uid)))
      return "its report is from a Node that no longer exists";
    const version = valueAt(object, "report", "version");
    if (version !== REPORT_VERSION)
      return `its report has version ${Number(version)}, and this kubetrust reads version ${REPORT_VERSION}`;
    const text = stringAt(object, "report", "content") ?? "";
    const report = text.length > MAX_REPORT_LENGTH ? undefined : schema?.parseReport(text);
    const age = now.getTime() - Date.parse(stringAt(object, "report", "publishedTime") ?? "");
    return report && !Number.isNaN(age) ? { report, age } : "its report is damaged, or past the limits of the format";
  }

  function add(object: ApiObject): void {
    const { name } = object.metadata;
    if (seen.has(name)) return;
    seen.add(name);
    const facts = nodes?.get(name);
    const node = { name, isControlPlane: facts?.isControlPlane };
    const opened = open(object, facts);
    if (typeof opened === "string") {
      graph.skip(nodeTitle(name), opened);
      if (facts) graph.nodes.push({ ...node, state: "silent" });
      return;
    }
    const { report, age } = opened;
    const isStale = age > STALE_AFTER || age < -BACKDATING;
    if (isStale) {
      const when = age > 0 ? `${formatDuration(age)} old` : "dated in the future";
      graph.skip(nodeTitle(name), `its report is stale (${when}), so it is listed but not checked; check its agent`);
    }
    addNode(graph, content, { ...node, state: isStale ? "stale" : "current" }, report);
  }

  if (mayHaveReports && !(await lister.listIfInstalled(NODE_INVENTORIES, { pageSize: 50 }, add))) return;
  const silent = [...(nodes ?? [])].filter(([name]) => !seen.has(name));
  for (const [name, facts] of silent) graph.nodes.push({ name, isControlPlane: facts.isControlPlane, state: "silent" });
  if (silent.length === 0) return;
  graph.skip(
    `the files of ${count(silent.length, "node")}`,
    `nothing is published by ${someOf(silent.map(([name]) => name))}; run kubetrust doctor there, or the agent with --publish-inventory`,
  );
}
