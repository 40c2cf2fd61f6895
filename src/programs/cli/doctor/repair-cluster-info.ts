import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { formatServer, parseServer } from "../../../core/kubeconfig/read.ts";
import {
  CLUSTER_INFO_PATH,
  planClusterInfo,
  readClusterInfo,
  writeClusterInfo,
} from "../../../features/doctor/repair/cluster-info.ts";
import { withApi } from "../../../features/rotation/cluster/api.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { addExamples, addNodeOptions, durationOption, type NodeOptions, outputOption } from "../options/common.ts";
import { changeFields, printResult } from "../output/result.ts";
import type { OutputFormat } from "../output/terminal.ts";

interface Flags extends NodeOptions {
  readonly server?: string;
  readonly timeout: number;
  readonly dryRun?: boolean;
  readonly output: OutputFormat;
}

export function defineClusterInfo(repair: Command): void {
  const command = repair
    .command("cluster-info")
    .description("Correct the CA and the address in the cluster-info ConfigMap, which joining nodes read");
  addNodeOptions(command)
    .option("--server <url>", "the cluster's address (default: the present one if it works, or else admin.conf's)")
    .addOption(durationOption("--timeout <duration>", "how long to wait for that server", "5s"))
    .option("--dry-run", "print the changes and make none")
    .addOption(outputOption())
    .action(run);
  addExamples(command, "kubetrust repair cluster-info --dry-run");
}

async function run(flags: Flags): Promise<void> {
  const { dryRun = false } = flags;
  const node = discoverNode(new NodeFiles(flags.root), flags);
  requireAllowed(node.files, flags, "repair");
  if (!node.apiServer) throw new InputError("this is not a control-plane node", { fix: "run this on one" });
  // Only the host and port are tried, so nothing else of what was typed is published.
  const server = flags.server && formatServer(parseServer(flags.server));
  const changes = await withApi(node, async (client) => {
    const info = await readClusterInfo(client, node);
    if (!info)
      throw new InputError(`${CLUSTER_INFO_PATH} does not exist`, { fix: "kubeadm init phase bootstrap-token" });
    const { changes, kubeconfig } = await planClusterInfo(node, info, server, flags.timeout);
    if (changes.length > 0 && !dryRun) await writeClusterInfo(client, info, kubeconfig);
    return changes;
  });
  printResult(flags.output, { ...changeFields(dryRun, changes.length > 0), changes }, () => {
    if (changes.length === 0) return "cluster-info needs no repair.\n";
    const lead = dryRun ? "Dry run: nothing was changed. In cluster-info, this would:" : "Changed cluster-info to:";
    return `${[lead, ...changes.map((change) => `  ${printable(change)}`)].join("\n")}\n`;
  });
}
