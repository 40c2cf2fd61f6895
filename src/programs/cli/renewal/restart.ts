import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { changeNode } from "../../../system/node/apply.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { addRestartOptions, type ChangeFlags, changeOptionsOf, printChange } from "../options/change.ts";
import { addExamples, addNodeOptions, type NodeOptions, outputOption } from "../options/common.ts";
import { failOnErrors } from "../output/result.ts";
import { note, type OutputFormat } from "../output/terminal.ts";

interface Options extends NodeOptions, ChangeFlags {
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("[components...]", "etcd, kube-apiserver, kube-controller-manager, kube-scheduler or kubelet")
    .option("--dry-run", "print the plan and change nothing");
  addNodeOptions(addRestartOptions(command)).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust restart", "kubetrust restart kube-apiserver");
}

async function run(names: readonly string[], options: Options): Promise<void> {
  const files = new NodeFiles(options.root);
  requireAllowed(files, options, "restart");
  const planner = (node: NodeGraph): Plan => planRestarts(node, names);
  const { plan, outcome } = await changeNode(files, options, planner, {
    ...changeOptionsOf("restart", options),
    riskQuorum: names.includes("etcd"),
  });
  if (plan.steps.length === 0 && !options.dryRun) note("no component needs a restart");
  printChange(options, plan, outcome);
  const pending = outcome.owed.map(({ component, obstacle }) => ({
    message: `${component} needs a restart: ${obstacle}`,
  }));
  failOnErrors("restart-pending", pending);
}

function planRestarts(node: NodeGraph, names: readonly string[]): Plan {
  const known = node.consumers.map(({ name }) => name);
  const unknown = names.find((name) => !known.includes(name));
  if (unknown !== undefined)
    throw new InputError(`this node runs no "${unknown}"`, { fix: suggestion(unknown, known) });
  const pending = pendingRestarts(node.files);
  return {
    steps: known.flatMap((consumer) => {
      const reason = names.includes(consumer)
        ? "asked for"
        : pending.find((each) => each.consumer === consumer)?.reason;
      return reason === undefined ? [] : { action: "restart", consumer, reason };
    }),
  };
}
