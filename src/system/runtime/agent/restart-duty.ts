import { isDeepStrictEqual } from "node:util";
import { later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { managedCredentials } from "../../../core/issuance/policy.ts";
import { applyPlan, type Outcome } from "../../node/apply.ts";
import { inBatches } from "../../node/restart/order.ts";
import { quorumObstacle } from "../../node/restart/quorum.ts";
import { checkRecoveries, settleRecovered } from "../../node/restart/recovery.ts";
import { mayBeRunning, RESTART_TIMEOUT } from "../../node/restart/request.ts";
import { restartFault } from "../../node/startup.ts";
import { pendingRestarts, type RecordedRestart } from "../../transaction/pending-restarts.ts";
import type { Duty, DutyContext, DutyResult } from "./duty.ts";
import { RestartLease } from "./restart-lease.ts";

/** Half of the time that a process had left is spent on waiting, at most. The rest is for the restart. */
function isUrgent({ since, until }: RecordedRestart, now: Date): boolean {
  return until !== undefined && 2 * now.getTime() >= Math.min(Date.parse(since), now.getTime()) + Date.parse(until);
}

/** Makes the restarts that any duty or command has left owed. */
export function restartDuty(context: DutyContext): Duty {
  const { node, settings, log, metrics } = context;
  const turns = new RestartLease(context);
  /** The last restart that was asked of each component that is not healthy yet, or when it was first found so. */
  const recovering = new Map<string, { readonly since: number; readonly restarted?: RecordedRestart }>();
  let lastWait: string | undefined;

  /** In the order in which they are to be made. */
  function debts(): RecordedRestart[] {
    const owed = pendingRestarts(node.files);
    return node.graph.consumers.flatMap(({ name }) => owed.filter(({ consumer }) => consumer === name));
  }

  /** One component that does not come back must not use up the time of the others, or of the next renewal. */
  function timeoutFor(...consumers: readonly string[]): number {
    const ends = [
      ...debts().flatMap((debt) => (!consumers.includes(debt.consumer) && debt.until ? Date.parse(debt.until) : [])),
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

  async function turnFor(consumer: string): Promise<string | undefined> {
    return (await turns.tryAcquire()) ?? (consumer === "etcd" ? await quorumObstacle(node.graph) : undefined);
  }

  /** Another restart would only interrupt a slow start, unless it has other flags to bring. */
  async function isStillStarting({ consumer, flags }: RecordedRestart): Promise<boolean> {
    const restarted = recovering.get(consumer)?.restarted;
    if (!restarted || !isDeepStrictEqual(restarted.flags, flags)) return false;
    return (await checkRecoveries(node.graph)).get(consumer) !== undefined;
  }

  /** Returns what to wait for while a component still has time to come back, and throws after that. */
  async function requireRecovered(): Promise<string | undefined> {
    const health = await checkRecoveries(node.graph);
    const healthy = [...health].flatMap(([consumer, trouble]) => (trouble ? [] : consumer));
    if (healthy.length > 0) await node.locked(async () => settleRecovered(node.graph, healthy));
    for (const consumer of recovering.keys()) if (!health.get(consumer)) recovering.delete(consumer);
    let wait: string | undefined;
    for (const [consumer, trouble] of health) {
      if (!trouble) continue;
      const entry = recovering.get(consumer) ?? { since: performance.now() };
      recovering.set(consumer, entry);
      if (performance.now() - entry.since >= timeoutFor(consumer)) {
        throw new KubetrustError(`${consumer} has not recovered from its restart: ${trouble}`, {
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
    const mayRestart = async (debt: RecordedRestart): Promise<boolean> => {
      const { consumer } = debt;
      const fault = restartFault(node.graph, consumer);
      if (fault) {
        unstartable.push(new KubetrustError(`${consumer} needs a restart, but ${fault.message}`, fault));
        return false;
      }
      if (await isStillStarting(debt)) return false;
      upgrade = node.graph.layout.upgradeSign?.(node.files, new Date());
      // What is not running can't be missed, so it needs no turn.
      const needsTurn = !upgrade && mayBeRunning(node.graph, consumer);
      const obstacle = upgrade ? `kubeadm is upgrading: ${upgrade}` : needsTurn && (wait ?? (await turnFor(consumer)));
      if (obstacle && !isUrgent(debt, new Date())) {
        wait = obstacle;
        return false;
      }
      if (obstacle) log.warn({ component: consumer, obstacle }, "expiry is near, so the restart goes ahead");
      return true;
    };
    for (const batch of inBatches(settings.restart ? debts() : [])) {
      const names: string[] = [];
      for (const debt of batch) {
        if (!(await mayRestart(debt))) continue;
        recovering.set(debt.consumer, { since: performance.now(), restarted: debt });
        names.push(debt.consumer);
      }
      if (names.length === 0) continue;
      const owed = await restart(names).catch((error: unknown) => void failures.push(error));
      for (const { component, obstacle } of owed ?? [])
        impossible.push(`${component} is owed a restart, but ${obstacle}`);
    }
    // The turn is kept after a failure, so that the other nodes leave theirs running for as long as they can.
    if (failures.length > 0) throw failures[0];
    const recovery = settings.restart ? await requireRecovered() : undefined;
    wait ??= recovery;
    if (wait !== lastWait && wait) log.info({ reason: wait }, "holding restarts");
    lastWait = wait;
    if (!wait || upgrade) await turns.release();
    if (wait) return { next: later(new Date(), 2 * SECOND), unfinished: !upgrade };
    if (unstartable.length > 0) throw unstartable[0];
    if (impossible.length === 0) return {};
    throw new KubetrustError(impossible.join("; "), { fix: "restart it yourself, or give --restart-command" });
  }

  return { name: "restarts", run, close: () => turns.release() };
}
