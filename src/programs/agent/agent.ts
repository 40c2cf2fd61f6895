// Runs the node agent's duties in a loop, and reports on them through metrics and probes.
import { formatDuration, MINUTE, SECOND } from "../../core/base/duration.ts";
import { shortestLifetime } from "../../core/issuance/policy.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import type { DiscoveryOptions } from "../../system/layouts/machine.ts";
import { RESTART_TIMEOUT } from "../../system/node/restart/request.ts";
import type { AgentSettings } from "../../system/runtime/agent/duty.ts";
import { runDuties } from "../../system/runtime/agent/loop.ts";
import { limitMemory } from "../../system/runtime/agent/memory.ts";
import { AgentMetrics } from "../../system/runtime/agent/metrics.ts";
import { WatchedNode } from "../../system/runtime/agent/watched-node.ts";
import type { Log } from "../../system/runtime/log.ts";
import { type ListenAddress, startServer } from "../../system/runtime/server.ts";
import { dutiesOf, type KubeletSettings } from "./duties.ts";

export interface AgentOptions extends AgentSettings, KubeletSettings, DiscoveryOptions {
  readonly once?: boolean | undefined;
  readonly listen?: ListenAddress | undefined;
  readonly textfile?: string | undefined;
}

/** Runs the agent, and returns whether every duty was succeeding at the end. */
export async function runAgent(
  files: NodeFiles,
  options: AgentOptions,
  log: Log,
  signal: AbortSignal,
): Promise<boolean> {
  const { once = false, listen, textfile, validity, every, restartTimeout = RESTART_TIMEOUT } = options;
  const collectGarbage = limitMemory();
  const node = new WatchedNode(files, options, log);
  const metrics = new AgentMetrics();
  metrics.observe(node.graph, new Date());
  const duties = dutiesOf({ node, settings: options, log, metrics });
  for (const { name } of duties) metrics.failures.inc({ duty: name }, 0);

  let fault: string | undefined = "the first round has not finished";
  let lastStamp = "";
  let lastRound = performance.now();
  // A round may wait for each of five components.
  const isStuck = (): boolean => performance.now() - lastRound > 5 * restartTimeout + 10 * MINUTE;
  const server =
    listen &&
    !once &&
    (await startServer({
      listen,
      registry: metrics.registry,
      unhealthy: () => (isStuck() ? "a round has not finished" : undefined),
      unready: () => fault,
    }).catch((error: unknown) => log.error({ error }, "renewal goes on without the metrics port")));
  const port = server ? server.port : undefined;
  log.info({ validity: formatDuration(validity), every: every && formatDuration(every), port }, "started");

  async function afterRound(failing: readonly string[]): Promise<void> {
    lastRound = performance.now();
    fault = failing.length > 0 ? `failing: ${failing.join(", ")}` : undefined;
    try {
      if (!fault) metrics.succeeded(new Date());
      metrics.observe(node.graph, new Date());
      if (textfile) await metrics.writeTo(files.hostPath(files.nodePath(textfile)));
    } catch (error) {
      log.error({ error }, "the metrics are out of date");
    }
    if (node.stamp() !== lastStamp) collectGarbage();
    lastStamp = node.stamp();
  }

  const isHealthy = await runDuties({
    duties,
    log,
    once,
    signal,
    afterRound,
    stamp: () => node.stamp(),
    // A renewal has a third of the lifetime in which to succeed. This limit allows ten attempts or more in that time.
    longestBackOff: Math.max(SECOND, Math.min(shortestLifetime(options) / 30, 5 * MINUTE)),
    onFailure: (duty) => metrics.failures.inc({ duty }),
  });
  if (server) await server.close();
  return isHealthy;
}
