import type { Command } from "commander";
import { SECOND } from "../../../core/base/duration.ts";
import { printable } from "../../../core/base/text.ts";
import { readExtraAuthorities } from "../../../features/bundles/duty.ts";
import { requestFor } from "../../../features/renewal/plan/request.ts";
import { ineffectiveSettings, serviceOnlySettings, settingNotices } from "../../../features/renewal/settings.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { dueNotices } from "../../../system/layouts/custody.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { leftOverWork } from "../../../system/node/apply.ts";
import { isPreStart } from "../../../system/runtime/agent/duty.ts";
import { createLog } from "../../../system/runtime/log.ts";
import { runAgent } from "../../agent/agent.ts";
import { formatPlan } from "../options/change.ts";
import { addExamples } from "../options/common.ts";
import { printNotice, warn } from "../output/terminal.ts";
import { planForFlags } from "../renewal/kubelet-options.ts";
import { type AgentFlags, addAgentOptions, agentFlagsOf } from "./options.ts";

interface Options extends AgentFlags {
  readonly dryRun?: boolean;
}

export function define(command: Command): void {
  const settings = addAgentOptions(command);
  command
    .option("--once", "do what is due now, and exit")
    .option("--dry-run", "check the settings, print the renewal that is due now, and change nothing")
    .action(() => run(agentFlagsOf<Options>(command, settings)));
  addExamples(
    command,
    "kubetrust agent --validity 15m",
    "kubetrust agent --every 2h --validity 6h --lifetime admin.conf=3h --listen 127.0.0.1:9793",
    "kubetrust agent --config /etc/kubetrust/agent.yaml --dry-run",
  );
}

async function run(options: Options): Promise<void> {
  const files = new NodeFiles(options.root);
  if (options.dryRun) return await preview(files, options);
  const stop = new AbortController();
  for (const signal of ["SIGTERM", "SIGINT"]) {
    process.once(signal, () => {
      stop.abort();
      // If the process exits while it waits for a restart, that restart stays pending and its Lease expires.
      setTimeout(() => process.exit(), 10 * SECOND).unref();
    });
  }
  const log = createLog(options.logLevel);
  // The service runs `--once --no-restart` with all its settings before it starts, so that run gets no warnings. Other
  // runs only warn about unused settings, because an installed timer must keep renewing.
  const unused = isPreStart(options)
    ? []
    : [...(options.once ? serviceOnlySettings(options) : []), ...ineffectiveSettings(options)];
  for (const { message, fix } of unused) log.warn({ fix }, message);
  const isHealthy = await runAgent(files, options, log, stop.signal);
  if (!isHealthy && options.once) process.exitCode = 1;
}

async function preview(files: NodeFiles, options: Options): Promise<void> {
  const node = discoverNode(files, options);
  readExtraAuthorities(files, options.ca);
  const plan = node.custody?.isReadOnly
    ? { steps: [], errors: [] }
    : await planForFlags(node, requestFor(node, options, new Date(), true), options, undefined);
  for (const line of formatPlan(plan, leftOverWork(files, plan.steps, options)))
    process.stdout.write(`${printable(line)}\n`);
  const watched = [...(node.custody?.hazards ?? []), ...dueNotices(node, new Date())];
  for (const { message, fix } of [...ineffectiveSettings(options), ...settingNotices(node, options), ...watched])
    warn(message, fix);
  for (const error of plan.errors) printNotice(error);
  if (plan.errors.length > 0) process.exitCode = 1;
}
