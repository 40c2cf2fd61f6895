import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { looksLikeReference } from "../../../core/base/text.ts";
import { installedCa } from "../../../core/issuance/installed.ts";
import { writtenPaths } from "../../../core/trust/plan.ts";
import { syncSecret } from "../../../features/bundles/kubeconfig-secret.ts";
import {
  planSync,
  type SyncedEntry,
  type SyncPlan,
  type SyncRequest,
} from "../../../features/bundles/kubeconfig-sync.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { parseReference, readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { readNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { Outcome } from "../../../system/node/apply.ts";
import { addChangeOptions, type ChangeFlags, printChange } from "../options/change.ts";
import { addClusterOptions, type ClusterOptions, openCluster } from "../options/cluster.ts";
import { addExamples, addNodeOptions, listOption, type NodeOptions, outputOption } from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { expiryFields, reportExpiries } from "../output/ends.ts";
import { failWith } from "../output/result.ts";
import { formatTable, type OutputFormat } from "../output/terminal.ts";
import { changeFiles } from "./change-files.ts";

interface Flags extends NodeOptions, ChangeFlags, TrustSources, ClusterOptions {
  readonly entry?: string[];
  readonly prune?: boolean;
  readonly output: OutputFormat;
}

export function defineSync(command: Command): void {
  command
    .argument("[sources...]", "files, or one secret:NS/NAME[:KEY] (default: the node's)")
    .addOption(listOption("--entry <name>", "sync this cluster entry, instead of those that hold the cluster's CA"))
    .option("--prune", "also remove every other CA");
  addTrustOptions(command);
  addNodeOptions(addChangeOptions(addClusterOptions(command, false)))
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust kubeconfig sync",
    "kubetrust kubeconfig sync secret:default/demo-kubeconfig",
    "kubetrust kubeconfig sync --named-cert api-chain.pem",
    "kubetrust kubeconfig sync ~/.kube/config --cluster-ca ca.crt --ca corporate-root.pem",
  );
}

function describeChange({ changed, added, removed }: SyncedEntry): string {
  const changes = [...added.map((subject) => `+ ${subject}`), ...removed.map((subject) => `- ${subject}`)];
  return changes.join("; ") || (changed ? "rewritten" : "none");
}

async function changeSecret(
  request: SyncRequest,
  flags: Flags,
): Promise<{ node: NodeGraph; plan: SyncPlan; outcome: Outcome }> {
  const [reference, ...others] = request.paths.map(parseReference);
  if (reference?.kind !== "secret" || others.length > 0)
    throw new InputError("name either files or one Secret", { fix: "run the command once for each secret:NS/NAME" });
  const node = readNode(new NodeFiles(flags.root), { certDir: flags.certDir });
  const { client } = await openCluster(flags);
  const plan = await syncSecret(client, node, reference, { ...request, dryRun: flags.dryRun }).finally(() =>
    client.close(),
  );
  const changed = flags.dryRun ? [] : [...new Set(plan.steps.flatMap(writtenPaths))];
  return { node, plan, outcome: { changed, restarted: [], served: [], owed: [] } };
}

async function run(paths: readonly string[], flags: Flags): Promise<void> {
  const request = { paths, entries: flags.entry, prune: flags.prune, given: await readTrustSources(flags, flags) };
  const { node, plan, outcome } = paths.some(looksLikeReference)
    ? await changeSecret(request, flags)
    : await changeFiles("kubeconfig sync", flags, (node) => planSync(node, request));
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
  if (entries.length === 0) failWith("refused", warnings[0] ?? { message: "no cluster entry could be kept in step" });
}
