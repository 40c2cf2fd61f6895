// Performs the restarts of one run, a batch at a time, and records those that are still pending.

import { isDeepStrictEqual } from "node:util";
import { formatTime, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { restartDeadline } from "../../../core/issuance/lifetime.ts";
import type { Restart } from "../../../core/trust/plan.ts";
import { hasExternalEtcd } from "../../layouts/etcd-unit.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { manifestOf } from "../../layouts/machine.ts";
import type { OtherPod } from "../../layouts/other-pods.ts";
import { endpointOf, etcdClient } from "../../layouts/servers.ts";
import {
  clearPendingRestart,
  markRestartUnneeded,
  type PendingRestart,
  pendingRestarts,
  recordPendingRestarts,
} from "../../transaction/pending-restarts.ts";
import { healthError } from "../health.ts";
import { restartFault } from "../startup.ts";
import { whileDrained } from "./drain.ts";
import { takeTurn } from "./etcd-turn.ts";
import { isEtcdUnitStopped, KUBELET_STOPPED, kubeletState } from "./kubelet-unit.ts";
import { podHealthError, watchMirrorPod } from "./mirror-pod.ts";
import { kubeletFirst } from "./order.ts";
import { etcdRestartBlocker, handOverLeadership, quorumLoss } from "./quorum.ts";
import {
  awaitHealth,
  awaitNewProcess,
  markForRestart,
  pollUntilHealthy,
  processOf,
  type RestartOptions,
  requestRestart,
  setFlags,
} from "./request.ts";

const ELECTION_TIME = 10 * SECOND;

type RestartSome = (consumers: readonly string[]) => Promise<void>;

export interface RestarterOptions extends RestartOptions {
  /** False leaves every restart pending. */
  readonly restart?: boolean | undefined;
  readonly progress?: ((message: string) => void) | undefined;
  /** Wraps each batch and its wait, so that nodes can restart one at a time. Restarts that it skips stay pending. */
  readonly inTurn?: ((batch: readonly string[], restart: RestartSome) => Promise<void>) | undefined;
  /** Called after each successful restart, even if another in the same batch fails later. */
  readonly onRestart?: ((restart: Restarts["restarted"][number]) => void) | undefined;
  /** Restarts etcd even if the cluster would lose quorum. With `inTurn`, the caller checks quorum instead. */
  readonly riskQuorum?: boolean | undefined;
  /** False keeps the new files when a component fails, as in a CA rotation, which has its own abort. */
  readonly rollBack?: boolean | undefined;
}

export interface Restarts {
  /** `confirmed`: a new process was seen, and its credential accepted. */
  readonly restarted: { readonly component: string; readonly confirmed: boolean }[];
  readonly owed: { readonly component: string; readonly reason: string; readonly obstacle: string }[];
}

export interface RestartFailure {
  readonly consumer: string;
  readonly message: string;
  /** It worked before this run, so this run's change may be the cause. */
  readonly wasHealthy: boolean;
}

export type DueRestart = PendingRestart & Pick<Restart, "isInterim">;
type Result = { readonly confirmed: boolean } | { readonly obstacle: string } | RestartFailure;

export class Restarter {
  /** The consumers that worked before this run. Only those are waited for. */
  readonly healthy: Set<string>;
  /**
   * The consumers that were healthy before an earlier change and are not now, each with the process that must be
   * replaced. This run did not break them, so they block no other restart and cause no rollback. But the run fails if
   * they stay down.
   */
  readonly unrecovered: Map<string, string | undefined> = new Map();
  /** The consumers whose restart this run has dealt with, and those of them that it has tried to restart. */
  readonly considered: Set<string> = new Set();
  readonly attempted: Set<string> = new Set();
  readonly #options: RestarterOptions;
  readonly #outcome: Restarts;
  #isKubeletStopped = false;

  constructor(options: RestarterOptions, healthy: Set<string>, outcome: Restarts) {
    this.#options = options;
    this.healthy = healthy;
    this.#outcome = outcome;
  }

  pendingRestart(node: NodeGraph, { consumer, reason, flags }: PendingRestart): PendingRestart {
    const end = restartDeadline(node, consumer, new Date());
    const [port, wasHealthy] = [endpointOf(node, consumer)?.port, this.healthy.has(consumer)];
    return { consumer, reason, flags, port, until: end && formatTime(end), wasHealthy };
  }

  /** Restarts one batch, and waits for all of it. */
  async restart(node: NodeGraph, all: readonly DueRestart[]): Promise<RestartFailure | undefined> {
    if (all.length === 0) return undefined;
    const { restart = true, inTurn } = this.#options;
    for (const pending of all) this.#record(node, pending);
    const batch = await this.#withoutStopped(node, await this.#withoutStoppedEtcd(node, all));
    const results = new Map<string, Result>();
    const run: RestartSome = (consumers) => {
      const chosen = batch.filter(({ consumer }) => consumers.includes(consumer));
      return this.#replaceAll(node, chosen, results);
    };
    const consumers = batch.map(({ consumer }) => consumer);
    if (restart && batch.length > 0) await (inTurn ? inTurn(consumers, run) : run(consumers));

    const failures: RestartFailure[] = [];
    for (const { consumer, reason, isInterim } of batch) {
      const result = results.get(consumer) ?? {
        obstacle: restart ? "the restart was postponed" : "restarts are turned off",
      };
      if ("message" in result) failures.push(result);
      else if (isInterim) continue;
      else if ("obstacle" in result) this.#outcome.owed.push({ component: consumer, reason, ...result });
      else this.#outcome.restarted.push({ component: consumer, ...result });
    }
    // Without its kubelet, no static pod restarts.
    const [first] = kubeletFirst(failures);
    if (!first || first.consumer === "kubelet") return first;
    const culprit = failures.find(({ wasHealthy }) => wasHealthy) ?? first;
    return { ...culprit, message: failures.map(({ message }) => message).join("; ") };
  }

  #record(node: NodeGraph, { consumer, reason, flags }: PendingRestart): void {
    const { restart = true } = this.#options;
    const pending = pendingRestarts(node.files).find((each) => each.consumer === consumer);
    const hasRecovered = pending?.wasHealthy === false && restart && this.healthy.has(consumer);
    if (!pending || hasRecovered || (flags && !isDeepStrictEqual(flags, pending.flags))) {
      recordPendingRestarts(node.files, [this.pendingRestart(node, { consumer, reason, flags })]);
    }
    // If the component is not running, its flags can be written now without causing a restart.
    if (flags && !restart && processOf(node, consumer) === undefined) setFlags(node, consumer, flags);
    this.considered.add(consumer);
  }

  /** Drops components that have yet to start, since they will read the new files then. Call it after the write. */
  async #withoutStopped(node: NodeGraph, batch: readonly DueRestart[]): Promise<readonly DueRestart[]> {
    const state = await this.#kubeletState(node);
    if (!state) return batch;
    if (!this.#isKubeletStopped) this.#options.progress?.(`${KUBELET_STOPPED}, and kubetrust does not start it`);
    this.#isKubeletStopped = true;
    return batch.filter(({ consumer }) => {
      const isPod = manifestOf(node, consumer) !== undefined;
      if (consumer !== "kubelet" && !(isPod && state === "not started")) return true;
      const flags = pendingRestarts(node.files).find((each) => each.consumer === consumer)?.flags;
      if (flags) setFlags(node, consumer, flags);
      markRestartUnneeded(node.files, consumer);
      return false;
    });
  }

  /** A member that was stopped on purpose, perhaps because it has left its cluster, starts only if it is named. */
  async #withoutStoppedEtcd(node: NodeGraph, batch: readonly DueRestart[]): Promise<readonly DueRestart[]> {
    const others = batch.filter(({ consumer }) => consumer !== "etcd");
    if (others.length === batch.length || this.#options.riskQuorum || this.healthy.has("etcd")) return batch;
    if (!(await isEtcdUnitStopped(node, this.#options))) return batch;
    this.#options.progress?.("etcd is stopped, and kubetrust does not start it");
    markRestartUnneeded(node.files, "etcd");
    return others;
  }

  /** A kubelet that was healthy when this run began does not count as stopped on purpose, even if it is down now. */
  async #kubeletState(node: NodeGraph): ReturnType<typeof kubeletState> {
    return this.healthy.has("kubelet") ? undefined : await kubeletState(node, this.#options);
  }

  /** Requests the restarts one by one, since restart commands may not be safe to run at once, then waits for all. */
  async #replaceAll(node: NodeGraph, batch: readonly DueRestart[], results: Map<string, Result>): Promise<void> {
    const waits: Promise<unknown>[] = [];
    for (const due of kubeletFirst(batch)) {
      const { consumer } = due;
      await new Promise<void>((onRequested) => {
        const pod = node.otherPods.get(consumer);
        const ended = (
          pod ? this.#replacePod(node, pod, due, onRequested) : this.#replaceInTurn(node, due, onRequested)
        ).catch((error: unknown) => failure(consumer, error, this.healthy.has(consumer)));
        waits.push(ended.then((result) => results.set(consumer, result)).then(() => onRequested()));
      });
      // Stop after a failure if a rollback is coming, or if no kubelet would be there to start the next pod again.
      const stopsBatch = consumer === "kubelet" || this.#options.rollBack !== false;
      if (stopsBatch && "message" in (results.get(consumer) ?? {})) break;
    }
    await Promise.all(waits);
  }

  /** The members of an external etcd take turns through etcd itself, since their hosts may have no API server. */
  async #replaceInTurn(node: NodeGraph, due: DueRestart, onRequested: () => void): Promise<Result> {
    const takesTurns = due.consumer === "etcd" && hasExternalEtcd(node) && !this.#options.riskQuorum;
    // A member also fails its health check during the election that follows another member's restart.
    const mayRecover = takesTurns && !this.healthy.has("etcd") && processOf(node, "etcd") !== undefined;
    if (mayRecover && !(await pollUntilHealthy(() => healthError(node, "etcd"), ELECTION_TIME)))
      this.healthy.add("etcd");
    if (!takesTurns || !this.healthy.has("etcd")) return await this.#replace(node, due, onRequested);
    const turn = await takeTurn(node, this.#options);
    if ("obstacle" in turn) return turn;
    // After a failure the turn is kept until it expires, so that no other member restarts on the same files.
    const result = await this.#replace(node, due, onRequested);
    await turn.end();
    return result;
  }

  async #replace(
    node: NodeGraph,
    { consumer, reason, flags, isInterim }: DueRestart,
    onRequested: () => void,
  ): Promise<Result> {
    const { progress, restartTimeout, onRestart } = this.#options;
    const isUnit = consumer === "etcd" && node.etcdUnit !== undefined;
    if (this.#isKubeletStopped && !isUnit && processOf(node, consumer) !== undefined)
      return { obstacle: KUBELET_STOPPED };
    let obstacle = restartFault(node, consumer)?.message ?? (await this.#quorumError(node, consumer));
    if (obstacle) return { obstacle };
    this.attempted.add(consumer);
    const confirmed = this.healthy.has(consumer);
    if (isInterim && flags) {
      setFlags(node, consumer, flags);
      return { confirmed: false };
    }
    // An API server that is not healthy has left its load balancer already.
    const drain = this.healthy.has("kube-apiserver") && this.#options.drain;
    await whileDrained(node, consumer, { ...this.#options, drain }, async () => {
      const old = processOf(node, consumer);
      if (consumer === "etcd" && old && confirmed) await handOverLeadership(node, progress);
      // A member is ready only once it has a quorum, which may take the restarts of the others.
      obstacle = await requestRestart(node, consumer, this.#options, isUnit && !confirmed);
      if (obstacle) return;
      progress?.(`restarting ${consumer}: ${reason}`);
      onRequested();
      if (confirmed) await awaitNewProcess(node, consumer, old, restartTimeout);
      else if (this.unrecovered.has(consumer)) this.unrecovered.set(consumer, old);
    });
    if (obstacle) return { obstacle };
    if (!this.unrecovered.has(consumer)) clearPendingRestart(node.files, consumer);
    onRestart?.({ component: consumer, confirmed });
    return { confirmed };
  }

  /** Restarts another program's static pod through its manifest. A restart command knows only Kubernetes components. */
  async #replacePod(
    node: NodeGraph,
    pod: OtherPod,
    { consumer, reason }: DueRestart,
    onRequested: () => void,
  ): Promise<Result> {
    const { progress, restartTimeout, onRestart } = this.#options;
    const check = await this.#replacementCheck(node, pod, consumer);
    try {
      markForRestart(node, consumer);
    } catch (error) {
      if (error instanceof KubetrustError) return { obstacle: error.message };
      throw error;
    }
    this.attempted.add(consumer);
    // A second annotation would not help a pod that stays down. But one that worked stays recorded until it recovers.
    if (check) recordPendingRestarts(node.files, [{ consumer, reason, wasHealthy: true }]);
    markRestartUnneeded(node.files, consumer);
    progress?.(`restarting ${consumer}: ${reason}`);
    onRequested();
    try {
      if (check) await awaitHealth(check, restartTimeout);
    } catch (error) {
      return failure(consumer, error, !this.unrecovered.has(consumer));
    }
    const confirmed = check !== undefined;
    if (confirmed) clearPendingRestart(node.files, consumer);
    onRestart?.({ component: consumer, confirmed });
    return { confirmed };
  }

  /** Returns undefined if the pod is not waited for. The kubelet's restart may just have made a healthy pod unready. */
  async #replacementCheck(node: NodeGraph, pod: OtherPod, consumer: string): ReturnType<typeof watchMirrorPod> {
    if (this.#isKubeletStopped) return undefined;
    const check = await watchMirrorPod(node, pod);
    if (check || !this.healthy.has(consumer)) return check;
    return (): Promise<string | undefined> => podHealthError(node, pod);
  }

  /** Why a healthy etcd member must keep running. If its peers can't be queried, only a static pod is restarted. */
  async #quorumError(node: NodeGraph, consumer: string): Promise<string | undefined> {
    const { inTurn, riskQuorum } = this.#options;
    if (consumer !== "etcd" || inTurn || riskQuorum) return undefined;
    const isUnseen = node.etcdUnit && !etcdClient(node) && processOf(node, consumer) !== undefined;
    const unchecked = isUnseen ? "this host has no client certificate with which to check etcd's quorum" : undefined;
    const check = node.etcdUnit ? etcdRestartBlocker : quorumLoss;
    const loss = this.healthy.has(consumer) ? await check(node).catch(() => undefined) : unchecked;
    return loss && `${loss}; to restart it anyway and accept the outage, run: kubetrust restart etcd`;
  }

  /** Waits for the components that an earlier run has left unhealthy. `kept` is appended to any error message. */
  async awaitRecoveries(node: NodeGraph, kept: string): Promise<void> {
    const { restarted, owed } = this.#outcome;
    for (const [consumer, old] of this.unrecovered) {
      if (owed.some(({ component }) => component === consumer)) continue;
      if (await this.#kubeletState(node)) {
        throw new KubetrustError(`${KUBELET_STOPPED}, so ${consumer} can't recover from its restart${kept}`, {
          fix: "systemctl start kubelet && kubetrust restart",
          failure: "restart-failed",
        });
      }
      this.#options.progress?.(`waiting for ${consumer}, which was healthy before an earlier change`);
      await awaitNewProcess(node, consumer, old, this.#options.restartTimeout).catch((cause: unknown) => {
        throw new KubetrustError(`${consumer} has not recovered from its restart: ${messageOf(cause)}${kept}`, {
          cause,
          fix: `look at the log of ${consumer}, then run: kubetrust restart ${consumer}`,
          failure: "restart-failed",
        });
      });
      clearPendingRestart(node.files, consumer);
      const index = restarted.findIndex(({ component }) => component === consumer);
      if (index >= 0) restarted[index] = { component: consumer, confirmed: true };
    }
  }
}

function failure(consumer: string, error: unknown, wasHealthy: boolean): RestartFailure {
  return { consumer, wasHealthy, message: `${consumer} did not restart: ${messageOf(error)}` };
}
