import type { Command } from "commander";
import { KubetrustError } from "../../../core/base/errors.ts";
import { afterSteps } from "../../../core/trust/plan.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { statePath } from "../../../system/host/state-folder.ts";
import { discoverNode, readNode } from "../../../system/layouts/discover.ts";
import { applyPlan, withNode } from "../../../system/node/apply.ts";
import { listChanges } from "../../../system/transaction/journal.ts";
import { changeToUndo, planRollback } from "../../../system/transaction/rollback.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "../options/change.ts";
import { addExamples, addNodeOptions, type NodeOptions, outputOption } from "../options/common.ts";
import { expiryFields, installedBy, reportExpiries } from "../output/ends.ts";
import { printResult } from "../output/result.ts";
import { formatTable, note, type OutputFormat, warn } from "../output/terminal.ts";
import { recordSans, sansBetween } from "./kubeadm-sans.ts";

interface Options extends NodeOptions, ChangeFlags {
  readonly list?: boolean;
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("[backup]", "a backup's id or number (default: the last change that is still in effect)")
    .option("--list", "list the backups");
  addNodeOptions(addChangeOptions(command)).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust rollback", "kubetrust rollback --list", "kubetrust rollback 7 --dry-run");
}

async function run(id: string | undefined, options: Options): Promise<void> {
  const files = new NodeFiles(options.root);
  if (!files.exists(statePath(files))) discoverNode(files, options);
  if (options.list) return list(files, options.output);
  const changeOptions = changeOptionsOf("rollback", options);
  await withNode(files, changeOptions, async () => {
    const change = changeToUndo(files, id);
    const node = readNode(files, { certDir: options.certDir ?? change.certDir });
    const plan = planRollback(node, change, new Date());
    const { restored, kept } = plan;
    for (const { path, reason } of kept) warn(`${path} is not restored: ${reason}`);
    if (restored.length === 0)
      throw new KubetrustError(`no file of change ${change.id} can be restored`, { failure: "refused" });
    const outcome = await applyPlan(node, plan, { ...changeOptions, undoes: plan, rollBack: false });
    const rows = restored.map((path) => [path, change.id]);
    const [now, installed] = [new Date(), installedBy(node, plan)];
    const { edits, ...sans } = await recordSans(node, sansBetween(node, afterSteps(node, plan.steps)), options.dryRun);
    const result = { undoes: change.id, restored, kept, ...expiryFields(installed, now, sans) };
    printChange(options, { ...plan, clusterSteps: edits }, outcome, result, formatTable(["FILE", "FROM BACKUP"], rows));
    reportExpiries(installed, now, sans);
  });
}

function list(files: NodeFiles, output: OutputFormat): void {
  const changes = listChanges(files);
  const backups = changes.map(({ id, time, command, files }) => ({
    id,
    time,
    command,
    files: files.map(({ path }) => path),
    purged: files.filter(({ purged }) => purged).map(({ path }) => path),
    undoneBy: changes.find(({ undoes }) => undoes === id)?.id ?? null,
  }));
  const rows = backups.map(({ id, command, files, undoneBy }) => [id, command, String(files.length), undoneBy ?? ""]);
  printResult(output, { backups }, () => formatTable(["BACKUP", "COMMAND", "FILES", "UNDONE BY"], rows));
  for (const { id, purged } of backups)
    if (purged.length > 0) note(`backup ${id} no longer holds ${purged.join(", ")}: a key in a signer has replaced it`);
}
