import type { Command } from "commander";
import { installedCa } from "../../../core/issuance/installed.ts";
import { planSync, type SyncedEntry } from "../../../features/bundles/kubeconfig-sync.ts";
import { readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { addChangeOptions, type ChangeFlags, printChange } from "../options/change.ts";
import { addClusterOptions, type ClusterOptions } from "../options/cluster.ts";
import { addExamples, addNodeOptions, listOption, type NodeOptions, outputOption } from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { expiryFields, reportExpiries } from "../output/ends.ts";
import { formatTable, type OutputFormat } from "../output/terminal.ts";
import { changeFiles } from "./change-files.ts";

interface Flags extends NodeOptions, ChangeFlags, TrustSources, ClusterOptions {
  readonly entry?: string[];
  readonly prune?: boolean;
  readonly output: OutputFormat;
}

export function defineSync(command: Command): void {
  command
    .argument("[files...]", "kubeconfigs (default: the node's)")
    .addOption(listOption("--entry <name>", "a cluster entry to sync, in place of those that hold the cluster's CA"))
    .option("--prune", "also remove every other CA");
  addTrustOptions(command);
  addNodeOptions(addChangeOptions(addClusterOptions(command, false)))
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust kubeconfig sync",
    "kubetrust kubeconfig sync --named-cert api-chain.pem",
    "kubetrust kubeconfig sync ~/.kube/config --cluster-ca ca.crt --ca corporate-root.pem",
  );
}

function describeChange({ changed, added, removed }: SyncedEntry): string {
  const changes = [...added.map((subject) => `+ ${subject}`), ...removed.map((subject) => `- ${subject}`)];
  return changes.join("; ") || (changed ? "rewritten" : "none");
}

async function run(paths: readonly string[], flags: Flags): Promise<void> {
  const request = { paths, entries: flags.entry, prune: flags.prune, given: await readTrustSources(flags, flags) };
  const { node, plan, outcome } = await changeFiles("kubeconfig sync", flags, (node) => planSync(node, request));
  const { entries, gained, warnings } = plan;
  const [now, installed] = [new Date(), gained.map((certificate) => installedCa(certificate, node))];
  const rows = entries.map((each) => [each.path, each.entry, describeChange(each)]);
  printChange(
    flags,
    plan,
    outcome,
    { entries, ...expiryFields(installed, now, { warnings }) },
    formatTable(["FILE", "CLUSTER", "CHANGE"], rows),
  );
  reportExpiries(installed, now, { warnings });
  if (entries.length === 0) process.exitCode = 1;
}
