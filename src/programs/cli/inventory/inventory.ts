import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { count } from "../../../core/base/text.ts";
import { itemsOf, unlistedIn } from "../../../features/inventory/list/items.ts";
import { caKeyOption } from "../options/ca-key.ts";
import { addExamples, addNodeOptions, durationOption, listOption, outputOption } from "../options/common.ts";
import { runDependsOn } from "./depends-on.ts";
import { type FleetFlags, inCluster, readFleet } from "./fleet.ts";
import { type InventoryFormat, printListing } from "./listing.ts";
import { itemColumns, itemTable } from "./rows.ts";

interface Flags extends FleetFlags {
  readonly dependsOn?: string;
  readonly output: InventoryFormat;
}

export function define(command: Command): void {
  command
    .description(
      "Lists the certificates and keys in Secrets, ConfigMaps and caBundles, and on the nodes. It prints no private key.",
    )
    .option("--kubeconfig <file>", "the kubeconfig (default: $KUBECONFIG, ~/.kube/config, the pod's or the node's own)")
    .addOption(listOption("--context <name>", "a context of the kubeconfig, by default the current one"))
    .option("-n, --namespace <name>", "list only this namespace, and leave out the nodes (default: all)")
    .option("--live", "also connect to each kubelet and webhook, and list the certificates that it serves")
    .addOption(durationOption("--timeout <duration>", "with --live, how long to wait for each server", "5s"))
    .option(
      "--depends-on <ca>",
      "list what would stop working without this CA: ca, etcd-ca, front-proxy-ca, a key id, a file or secret:NS/NAME",
    );
  addNodeOptions(command)
    .addOption(caKeyOption())
    .addOption(outputOption(["table", "json", "yaml", "csv", "html"]))
    .action(run);
  addExamples(
    command,
    "kubetrust inventory",
    "kubetrust inventory --context staging --context production -o html >inventory.html",
    "kubetrust inventory --live -o csv >inventory.csv",
    "kubetrust inventory --depends-on ca",
  );
}

async function run(flags: Flags): Promise<void> {
  const { dependsOn, output } = flags;
  if (dependsOn !== undefined && flags.namespace !== undefined)
    throw new InputError("--depends-on looks at the whole cluster, so it can't be combined with --namespace");
  if (dependsOn !== undefined) return await runDependsOn(dependsOn, flags, output);
  const graphs = (await readFleet(flags)).map(({ graph }) => graph);
  const now = new Date();
  const items = itemsOf(graphs, now);
  const isFleet = graphs.length > 1;
  const clusters = graphs.map(({ cluster, nodes }) => ({
    name: cluster,
    nodes: nodes.map(({ name, state }) => ({ name, state })),
  }));
  const flagged = items.filter((item) => item.flags.length > 0).length;
  const summary = `${count(items.length, "item")} in ${count(graphs.length, "cluster")}, ${flagged} flagged.`;
  await printListing(output, {
    kind: "Inventory",
    title: `Certificates and keys of ${graphs.map(({ cluster }) => cluster).join(", ")}`,
    summary,
    now,
    fields: { clusters },
    rowsName: "items",
    rows: items,
    columns: itemColumns(now),
    table: () => itemTable(items, isFleet, now),
    unchecked: graphs.flatMap((graph) => inCluster(graph, unlistedIn(graph))),
    isFleet,
  });
}
