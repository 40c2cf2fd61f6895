// Options and output that are shared by the commands that change a node.

import { type Command, Option } from "commander";
import { formatDuration } from "../../../core/base/duration.ts";
import { count, printable } from "../../../core/base/text.ts";
import { describePlan, type Notice, type Plan } from "../../../core/trust/plan.ts";
import type { ChangeOptions, Outcome } from "../../../system/node/apply.ts";
import { KUBELET_STOPPED } from "../../../system/node/restart/kubelet-unit.ts";
import { RESTART_TIMEOUT } from "../../../system/node/restart/request.ts";
import { changeFields, printResult } from "../output/result.ts";
import { note, type OutputFormat, warn } from "../output/terminal.ts";
import { addGroup, durationOption, HELP_GROUPS } from "./common.ts";

export interface ChangeFlags {
  readonly dryRun?: boolean;
  readonly restart?: boolean;
  readonly restartCommand?: string;
  readonly restartTimeout?: number;
  readonly drain?: boolean;
}

export function addRestartOptions(command: Command): Command {
  return addGroup(
    command,
    HELP_GROUPS.restarts,
    new Option(
      "--restart-command <command>",
      "a shell command that restarts {component}, where the components are not kubeadm's static pods",
    ),
    durationOption(
      "--restart-timeout <duration>",
      "how long to wait for a restarted component",
      formatDuration(RESTART_TIMEOUT),
    ),
    new Option("--no-drain", "do not close the API server's port to new connections before it or etcd restarts"),
  );
}

export function addChangeOptions(command: Command): Command {
  return addRestartOptions(
    command
      .option("--dry-run", "print the plan and change nothing")
      .addOption(
        new Option("--no-restart", "restart nothing, and list the components that need a restart").helpGroup(
          HELP_GROUPS.restarts,
        ),
      ),
  );
}

export function changeOptionsOf(command: string, flags: ChangeFlags): ChangeOptions {
  const { dryRun, restart, restartCommand, restartTimeout, drain } = flags;
  return { command, dryRun, restart, restartCommand, restartTimeout, drain, progress: note };
}

/** The fields that every changing command has in its JSON. */
function changeResult(plan: Plan, outcome: Outcome, { dryRun }: ChangeFlags): object {
  const lines = describePlan(plan);
  const { changed, restarted, leftOver = [] } = outcome;
  const changes = dryRun ? [lines, leftOver] : [changed, restarted];
  return { ...changeFields(dryRun, changes.flat().length > 0), plan: lines, ...outcome };
}

/** The plan as a numbered list, for `--dry-run`. */
export function formatPlan(plan: Plan, leftOver: readonly string[] = []): string[] {
  const lines = [...describePlan(plan), ...leftOver];
  if (lines.length === 0) return ["Dry run: there is nothing to do."];
  return ["Dry run: nothing was changed. The plan:", ...lines.map((line, index) => `${index + 1}. ${line}`)];
}

/** Reports on standard error what was written, restarted and seen to be served, and which restarts are pending. */
export function reportOutcome({ changed, backup, restarted, served, owed }: Outcome): void {
  if (backup) note(`wrote ${count(changed.length, "file")}; the old content is in backup ${backup}`);
  for (const { component, confirmed } of restarted) {
    note(
      confirmed
        ? `${component} has restarted, and its credential is accepted`
        : `${component} was not healthy before this change, so kubetrust did not wait for it to restart`,
    );
  }
  for (const { component, certificate } of served) note(`${component} serves the new ${certificate}`);
  for (const { message, fix } of restartWarnings({ owed })) warn(message, fix);
}

/** A warning for each restart that is still pending. The last one has the fix. */
export function restartWarnings({ owed }: Pick<Outcome, "owed">): Notice[] {
  return owed.map(({ component, reason, obstacle }, index) => {
    const advice =
      obstacle === KUBELET_STOPPED
        ? "systemctl start kubelet && kubetrust restart"
        : "run kubetrust restart, with --restart-command where needed";
    const fix = index === owed.length - 1 ? advice : undefined;
    return { message: `${component} needs a restart (${obstacle}): ${reason}`, fix };
  });
}

/** Prints a command's own `result` or `table`, with the plan of a dry run or the outcome of a real one. */
export function printChange(
  flags: ChangeFlags & { readonly output: OutputFormat },
  plan: Plan,
  outcome: Outcome,
  result: object = {},
  table = "",
): void {
  const lines = flags.dryRun ? formatPlan(plan, outcome.leftOver).map((line) => `${printable(line)}\n`) : [];
  printResult(flags.output, { ...result, ...changeResult(plan, outcome, flags) }, () =>
    [table, lines.join("")].filter(Boolean).join("\n"),
  );
  reportOutcome(outcome);
}
