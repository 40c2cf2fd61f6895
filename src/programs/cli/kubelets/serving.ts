import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import type { Goal } from "../../../features/kubelets/plan/serving/move.ts";
import { listed } from "../../../features/kubelets/plan/serving/nodes.ts";
import { type MoveResult, moveCluster } from "../../../features/kubelets/serving/move.ts";
import { type NodeStatus, type ServingStatus, servingStatus } from "../../../features/kubelets/serving/survey.ts";
import { addClusterOptions, type ClusterOptions, openCluster } from "../options/cluster.ts";
import { addExamples, durationOption, listOption, outputOption, parsedOption } from "../options/common.ts";
import { changeFields, failOnErrors, failWith, printResult } from "../output/result.ts";
import { formatTable, note, type OutputFormat, paint, printNotice, warn } from "../output/terminal.ts";

interface StatusFlags extends ClusterOptions {
  readonly output: OutputFormat;
}

interface MoveFlags extends StatusFlags {
  readonly dryRun?: boolean;
  readonly maxUnavailable: string;
  readonly ignore?: readonly string[];
  readonly timeout: number;
  readonly waitForPods: boolean;
  readonly otherApprover?: boolean;
}

export function define(command: Command): void {
  const enable: Command = addMove(
    command,
    "enable",
    "give kubelets CA-signed serving certificates, then make API servers verify them",
  );
  enable.option("--other-approver", "another program, or a person, approves the kubelets' requests");
  addMove(command, "disable", "stop verifying kubelets, then let them sign their own certificates again");
  const status: Command = command
    .command("status")
    .description("show each kubelet's serving certificate, and which API servers verify it");
  addClusterOptions(status, false).addOption(outputOption()).action(showStatus);
  addExamples(status, "kubetrust kubelet-serving status");
  addExamples(command, "kubetrust kubelet-serving status", "kubetrust kubelet-serving enable --dry-run");
}

function parseMaxUnavailable(text: string): string {
  if (/^([1-9]\d{0,5}|([1-9]\d?|100)%)$/.test(text.trim())) return text.trim();
  throw new InputError(`"${text.slice(0, 64)}" is neither a number of nodes nor a percentage`, {
    fix: "write it like 5 or 10%",
  });
}

function addMove(parent: Command, goal: Goal, description: string): Command {
  const batch: string = "how many workers to change at once, as a number or a percentage";
  const command: Command = parent
    .command(goal)
    .description(description)
    .option("--dry-run", "check, print the plan and change nothing")
    .addOption(parsedOption("--max-unavailable <count>", batch, parseMaxUnavailable).default("10%", "10%"))
    .addOption(listOption("--ignore <node>", "a node to leave as it is, even if kubectl logs then fails for it"))
    .addOption(durationOption("--timeout <duration>", "how long one step may take", "10m"))
    .option(
      "--no-wait-for-pods",
      "do not protect a Service's last ready endpoint, and do not wait for pods to be Ready again",
    );
  addClusterOptions(command, false)
    .addOption(outputOption())
    .action((flags: MoveFlags) => move(goal, flags));
  return addExamples(command, `kubetrust kubelet-serving ${goal} --dry-run`, `kubetrust kubelet-serving ${goal}`);
}

async function move(goal: Goal, flags: MoveFlags): Promise<void> {
  const { client } = await openCluster(flags);
  const options = { ...flags, goal, dryRun: flags.dryRun === true, ignored: flags.ignore ?? [], progress: note };
  const result: MoveResult = await moveCluster(client, options).finally(() => client.close());
  for (const { message, fix } of result.warnings) warn(message, fix);
  printResult(flags.output, { ...result, ...changeFields(result.dryRun, result.steps.length > 0) }, () =>
    describeMove(result),
  );
  for (const notice of [...result.obstacles, ...result.held, result.failure ?? []].flat()) printNotice(notice);
  failOnErrors("incomplete", result.failure ? [result.failure] : []);
  failOnErrors("refused", result.obstacles);
  failOnErrors("incomplete", result.held);
}

function describeMove({ goal, dryRun, complete, steps }: MoveResult): string {
  const reached: string = goal === "enable" ? "the API servers verify kubelets" : "no API server verifies kubelets";
  if (steps.length === 0) return complete ? `nothing to do: ${reached}\n` : "";
  if (!dryRun) return complete ? `done: ${reached}\n` : "";
  return steps
    .map(
      ({ description, nodes }, index) => `${index + 1}. ${description}${nodes.length > 0 ? `: ${listed(nodes)}` : ""}`,
    )
    .map((line: string) => `${paint(undefined, line)}\n`)
    .join("");
}

async function showStatus(flags: StatusFlags): Promise<void> {
  const { client } = await openCluster(flags);
  const status: ServingStatus = await servingStatus(client).finally(() => client.close());
  const word = (value: boolean | undefined): string => (value === undefined ? "-" : value ? "yes" : "no");
  const row = (each: NodeStatus): string[] => [
    each.name,
    ...[each.ready, each.agent, each.serverTLSBootstrap, each.verifiable, each.verifiesKubelets, each.reachable].map(
      word,
    ),
  ];
  const header: string[] = ["NODE", "READY", "AGENT", "TLS-BOOTSTRAP", "VERIFIABLE", "VERIFIES", "REACHABLE"];
  printResult(flags.output, status, () => `${formatTable(header, status.nodes.map(row))}\nstate: ${status.state}\n`);
  if (!status.approver && status.nodes.some((each) => each.serverTLSBootstrap))
    warn("kubetrust's approver does not run, so kubelets renew their serving certificates only if another approves");
  for (const name of status.differingConfigs) {
    const fix: string = "finish the move with kubetrust kubelet-serving enable, or disable";
    warn(`${name} does not match the nodes' settings, so an upgrade or a join would change them`, fix);
  }
  for (const { name, problem } of status.nodes) if (problem) warn(`${name}: ${problem}`);
  const unreachable: string[] = status.nodes.filter(({ reachable }) => reachable === false).map(({ name }) => name);
  if (unreachable.length > 0)
    failWith("findings", { message: `the API server can't reach the kubelet of ${listed(unreachable)}` });
}
