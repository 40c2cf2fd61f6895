import { isDeepStrictEqual } from "node:util";
import { later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { managedCredentials } from "../../../core/issuance/policy.ts";
import { applyPlan, type Outcome } from "../../node/apply.ts";
import { inBatches } from "../../node/restart/order.ts";
import { etcdRestartBlocker } from "../../node/restart/quorum.ts";
import { checkRecoveries, clearRecoveredRestarts } from "../../node/restart/recovery.ts";
import { mayBeRunning, RESTART_TIMEOUT } from "../../node/restart/request.ts";
import { restartFault } from "../../node/startup.ts";
import { pendingRestarts, type RecordedRestart } from "../../transaction/pending-restarts.ts";
import type { Duty, DutyContext, DutyResult } from "./duty.ts";
import { RestartLease } from "./restart-lease.ts";

/** A restart waits for at most half of the time that the process had left. The other half is for the restart itself. */
function isUrgent({ since, until }: RecordedRestart, now: Date): boolean {
  return until !== undefined && 2 * now.getTime() >= Math.min(Date.parse(since), now.getTime()) + Date.parse(until);
}

/** Performs the restarts that any duty or command has left pending. */
export function restartDuty(context: DutyContext): Duty {
  const { node, settings, log, metrics } = context;
  const lease = new RestartLease(context);
  /** For each component that is not healthy yet: its last restart, or the time when it was first seen unhealthy. */
  const recovering = new Map<string, { readonly since: number; readonly restarted?: RecordedRestart }>();
  let lastWait: string | undefined;

  /** Lists the pending restarts in the order in which they must run. */
  function orderedRestarts(): RecordedRestart[] {
    const owed = pendingRestarts(node.files);
    return node.graph.consumers.flatMap(({ name }) => owed.filter(({ consumer }) => consumer === name));
  }

  /** One component that does not come back must not use up the time of the others, or of the next renewal. */
  function timeoutFor(...consumers: readonly string[]): number {
    const ends = [
      ...orderedRestarts().flatMap((pending) =>
        !consumers.includes(pending.consumer) && pending.until ? Date.parse(pending.until) : [],
      ),
      ...managedCredentials(node.graph).map(({ certificate }) => certificate.notAfter.getTime()),
    ];
    const left = Math.min(...ends.map((end) => end - Date.now()).filter((time) => time > 0));
    return Math.min(settings.restartTimeout ?? RESTART_TIMEOUT, Math.max(left / 2, 10 * SECOND));
  }

  /** Restarts these together. Returns those that can't be restarted from here. */
  function restart(names: readonly string[]): Promise<Outcome["owed"]> {
    return node.locked(async (options) => {
      const { owed } = await applyPlan(
        node.graph,
        { steps: [] },
        {
          ...options,
          restartCommand: settings.restartCommand,
          restartTimeout: timeoutFor(...names),
          drain: settings.drain,
          inTurn: (batch, perform) => perform(batch.filter((consumer) => names.includes(consumer))),
          onRestart: ({ component, confirmed }) => {
            log.info({ component, confirmed }, "restarted");
            metrics.restarts.inc({ component });
          },
        },
      );
      return owed.filter(({ component }) => names.includes(component));
    });
  }

  async function waitReason(consumer: string): Promise<string | undefined> {
    return (await lease.tryAcquire()) ?? (consumer === "etcd" ? await etcdRestartBlocker(node.graph) : undefined);
  }

  /** Another restart would only interrupt a slow start, unless it sets different flags. */
  async function isStillStarting({ consumer, flags }: RecordedRestart): Promise<boolean> {
    const restarted = recovering.get(consumer)?.restarted;
    if (!restarted || !isDeepStrictEqual(restarted.flags, flags)) return false;
    return (await checkRecoveries(node.graph)).get(consumer) !== undefined;
  }

  /** Returns what to wait for while a component still has time to come back, and throws after that. */
  async function requireRecovered(): Promise<string | undefined> {
    const health = await checkRecoveries(node.graph);
    const healthy = [...health].flatMap(([consumer, error]) => (error ? [] : consumer));
    if (healthy.length > 0) await node.locked(async () => clearRecoveredRestarts(node.graph, healthy));
    for (const consumer of recovering.keys()) if (!health.get(consumer)) recovering.delete(consumer);
    let wait: string | undefined;
    for (const [consumer, error] of health) {
      if (!error) continue;
      const entry = recovering.get(consumer) ?? { since: performance.now() };
      recovering.set(consumer, entry);
      if (performance.now() - entry.since >= timeoutFor(consumer)) {
        throw new KubetrustError(`${consumer} has not recovered from its restart: ${error}`, {
          fix: `look at the log of ${consumer}`,
        });
      }
      wait ??= `${consumer} is not healthy yet`;
    }
    return wait;
  }

  async function run(): Promise<DutyResult> {
    const failures: unknown[] = [];
    const impossible: string[] = [];
    const unstartable: KubetrustError[] = [];
    let wait: string | undefined;
    let upgrade: string | undefined;
    const mayRestart = async (pending: RecordedRestart): Promise<boolean> => {
      const { consumer } = pending;
      const fault = restartFault(node.graph, consumer);
      if (fault) {
        unstartable.push(new KubetrustError(`${consumer} needs a restart, but ${fault.message}`, fault));
        return false;
      }
      if (await isStillStarting(pending)) return false;
      upgrade = node.graph.layout.upgradeEvidence?.(node.files, new Date());
      // Restarting a component that is not running causes no outage, so it needs no Lease.
      const needsLease = !upgrade && mayBeRunning(node.graph, consumer);
      const obstacle = upgrade
        ? `kubeadm is upgrading: ${upgrade}`
        : needsLease && (wait ?? (await waitReason(consumer)));
      if (obstacle && !isUrgent(pending, new Date())) {
        wait = obstacle;
        return false;
      }
      if (obstacle) log.warn({ component: consumer, obstacle }, "expiry is near, so the restart goes ahead");
      return true;
    };
    for (const batch of inBatches(settings.restart ? orderedRestarts() : [])) {
      const names: string[] = [];
      for (const pending of batch) {
        if (!(await mayRestart(pending))) continue;
        recovering.set(pending.consumer, { since: performance.now(), restarted: pending });
        names.push(pending.consumer);
      }
      if (names.length === 0) continue;
      const owed = await restart(names).catch((error: unknown) => void failures.push(error));
      for (const { component, obstacle } of owed ?? [])
        impossible.push(`${component} needs a restart, but ${obstacle}`);
    }
    // The Lease is kept after a failure, so that the other nodes postpone their restarts for as long as they can.
    if (failures.length > 0) throw failures[0];
    const recovery = settings.restart ? await requireRecovered() : undefined;
    wait ??= recovery;
    if (wait !== lastWait && wait) log.info({ reason: wait }, "holding restarts");
    lastWait = wait;
    if (!wait || upgrade) await lease.release();
    if (wait) return { next: later(new Date(), 2 * SECOND), unfinished: !upgrade };
    if (unstartable.length > 0) throw unstartable[0];
    if (impossible.length === 0) return {};
    throw new KubetrustError(impossible.join("; "), { fix: "restart it yourself, or give --restart-command" });
  }

  return { name: "restarts", run, close: () => lease.release() };
}
