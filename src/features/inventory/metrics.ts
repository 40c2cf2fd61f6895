// Exports the cluster's inventory and findings from the controller. The number of series is bounded, whatever the size
// of the cluster, and no label holds a subject, a serial number or a path.

import { SECOND } from "../../core/base/duration.ts";
import { groupBy } from "../../core/base/group.ts";
import type { Connection } from "../../system/kube/client.ts";
import { addGauge } from "../../system/runtime/controller/metrics.ts";
import type { ReconcileHandler, Reconciler, ReconcilerContext } from "../../system/runtime/controller/reconciler.ts";
import type { ClusterGraph } from "./graph/model.ts";
import { judgeCluster } from "./judge/cluster.ts";
import { FLAGS } from "./list/flags.ts";
import { type Item, itemsOf } from "./list/items.ts";
import { readCluster } from "./read/cluster.ts";

/** This many objects and nodes have series of their own. They are those that expire first. */
const MAX_HOLDERS = 500;
const HOLDER_LABELS = ["source", "namespace", "name"];

const GAUGES = {
  items: { help: "Certificates and keys, by where they are and what they are.", labelNames: ["source", "type"] },
  flagged_items: { help: "Certificates and keys that have this flag.", labelNames: ["flag"] },
  findings: { help: "The findings of doctor --cluster.", labelNames: ["severity", "code"] },
  unchecked: { help: "The entries that doctor --cluster lists as not checked.", labelNames: [] },
  refused_kinds: { help: "Kinds that the controller may not list in full.", labelNames: [] },
  nodes: { help: "Nodes, by the state of their report: current, stale or silent.", labelNames: ["state"] },
  not_after_timestamp_seconds: {
    help: "When the first certificate of an object or node expires.",
    labelNames: HOLDER_LABELS,
  },
  not_before_timestamp_seconds: { help: "When that certificate became valid.", labelNames: HOLDER_LABELS },
  omitted_holders: {
    help: "Objects and nodes whose certificates expire later, and have no series of their own.",
    labelNames: [],
  },
  last_success_timestamp_seconds: { help: "When the cluster was last read, or 0 until then.", labelNames: [] },
};

type Sample = readonly [labels: Record<string, string>, value: number];
type Samples = Partial<Record<keyof typeof GAUGES, readonly Sample[]>>;

function counted<T>(values: readonly T[], labelsOf: (value: T) => Record<string, string>): Sample[] {
  const groups = groupBy(values.map(labelsOf), (labels) => Object.values(labels).join());
  return [...groups.values()].map((group) => [group[0] ?? {}, group.length]);
}

function samplesOf(graph: ClusterGraph, now: Date): Samples {
  const items = itemsOf([graph], now);
  const { findings, unchecked } = judgeCluster(graph, { now });
  // The items are in the order of their ends, so the first of each group is the one to watch.
  const inUse = items.filter(
    ({ type, privateKey, stale }) => (type === "certificate" || type === "ca") && privateKey && !stale,
  );
  const firsts = [...groupBy(inUse, ({ holder }) => holder).values()].flatMap(([first]) => first ?? []);
  const times = (timeOf: (item: Item) => string | null): Sample[] =>
    firsts
      .slice(0, MAX_HOLDERS)
      .map((item) => [
        { source: item.source, namespace: item.namespace ?? "", name: item.name },
        Date.parse(timeOf(item) ?? "") / SECOND,
      ]);
  return {
    items: counted(items, ({ source, type }) => ({ source, type })),
    flagged_items: FLAGS.map((flag) => [{ flag }, items.filter(({ flags }) => flags.includes(flag)).length]),
    findings: counted(findings, ({ severity, code }) => ({ severity, code })),
    unchecked: [[{}, unchecked.length]],
    refused_kinds: [[{}, graph.refused.length]],
    nodes: ["current", "stale", "silent"].map((state) => [
      { state },
      graph.nodes.filter((node) => node.state === state).length,
    ]),
    not_after_timestamp_seconds: times(({ notAfter }) => notAfter),
    not_before_timestamp_seconds: times(({ notBefore }) => notBefore),
    omitted_holders: [[{}, Math.max(0, firsts.length - MAX_HOLDERS)]],
    last_success_timestamp_seconds: [[{}, Math.floor(now.getTime() / SECOND)]],
  };
}

/** It reads the cluster at each resync, and keeps only the samples in between. It dials no webhook and no kubelet. */
export function inventoryMetrics(connection: Connection): Reconciler {
  function start({ client, registry, namespace }: ReconcilerContext): ReconcileHandler {
    let samples: Samples = { last_success_timestamp_seconds: [[{}, 0]] };
    for (const [name, gauge] of Object.entries(GAUGES))
      addGauge(registry, { name: `kubetrust_inventory_${name}`, ...gauge }, () => samples[name as keyof Samples] ?? []);
    return {
      keys: (): string[] => ["cluster"],
      async reconcile(): Promise<undefined> {
        const graph = await readCluster({ name: "", client, connection }, { namespace, checksPairs: true });
        samples = samplesOf(graph, new Date());
      },
    };
  }
  return { name: "Inventory", start };
}
