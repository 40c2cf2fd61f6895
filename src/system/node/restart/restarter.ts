// Makes the restarts of one run, a batch at a time, and keeps the record of what is still owed.

import { isDeepStrictEqual } from "node:util";
import { formatTime } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { heldUntil } from "../../../core/issuance/lifetime.ts";
import type { Restart } from "../../../core/trust/plan.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { manifestOf } from "../../layouts/machine.ts";
import type { OtherPod } from "../../layouts/other-pods.ts";
import { endpointOf } from "../../layouts/servers.ts";
import {
  clearPendingRestart,
  markRestartUnneeded,
  type PendingRestart,
  pendingRestarts,
  recordPendingRestarts,
} from "../../transaction/pending-restarts.ts";
import { restartFault } from "../startup.ts";
import { whileDrained } from "./drain.ts";
import { KUBELET_STOPPED, kubeletState } from "./kubelet-unit.ts";
import { podHealthError, watchMirrorPod } from "./mirror-pod.ts";
import { kubeletFirst } from "./order.ts";
import { handOverLeadership, quorumLoss } from "./quorum.ts";
import {
  awaitHealth,
  awaitNewProcess,
  markForRestart,
  processOf,
  type RestartOptions,
  requestRestart,
  setFlags,
} from "./request.ts";

type RestartSome = (consumers: readonly string[]) => Promise<void>;

export interface RestarterOptions extends RestartOptions {
  /** False leaves every restart owed. */
  readonly restart?: boolean | undefined;
  readonly progress?: ((message: string) => void) | undefined;
  /** Wraps each batch of restarts and its wait, so that nodes can take turns. What it does not restart stays owed. */
  readonly inTurn?: ((batch: readonly string[], restart: RestartSome) => Promise<void>) | undefined;
  /** Told of each restart as it ends well, though another of its batch may yet fail. */
  readonly onRestart?: ((restart: Restarts["restarted"][number]) => void) | undefined;
  /** Restarts etcd though the cluster can't spare its member. With `inTurn`, that is the caller's to judge. */
  readonly riskQuorum?: boolean | undefined;
  /** False keeps the new files when a component fails: a rotation has its own way back. */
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
   * The consumers that worked before an earlier change and do not now, each with the process that must go. This run did
   * not break them, so they hold up no other restart and cause no rollback. But it can't succeed while they are down.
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
    const end = heldUntil(node, consumer, new Date());
    const [port, wasHealthy] = [endpointOf(node, consumer)?.port, this.healthy.has(consumer)];
    return { consumer, reason, flags, port, until: end && formatTime(end), wasHealthy };
  }

  /** Restarts one batch, and waits for all of it. */
  async restart(node: NodeGraph, all: readonly DueRestart[]): Promise<RestartFailure | undefined> {
    if (all.length === 0) return undefined;
    const { restart = true, inTurn } = this.#options;
    for (const debt of all) this.#record(node, debt);
    const batch = await this.#withoutStopped(node, all);
    const results = new Map<string, Result>();
    const run: RestartSome = (consumers) => {
      const chosen = batch.filter(({ consumer }) => consumers.includes(consumer));
      return this.#replaceAll(node, chosen, results);
    };
    const consumers = batch.map(({ consumer }) => consumer);
    if (restart && batch.length > 0) await (inTurn ? inTurn(consumers, run) : run(consumers));

    const failures: RestartFailure[] = [];
    for (const { consumer, reason, isInterim } of batch) {
      const result = results.get(consumer) ?? { obstacle: restart ? "it is held back" : "restarts are turned off" };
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
    const debt = pendingRestarts(node.files).find((each) => each.consumer === consumer);
    const hasRecovered = debt?.wasHealthy === false && restart && this.healthy.has(consumer);
    if (!debt || hasRecovered || (flags && !isDeepStrictEqual(flags, debt.flags))) {
      recordPendingRestarts(node.files, [this.pendingRestart(node, { consumer, reason, flags })]);
    }
    // Where nothing runs, new flags restart nothing.
    if (flags && !restart && processOf(node, consumer) === undefined) setFlags(node, consumer, flags);
    this.considered.add(consumer);
  }

  /** Leaves out what has yet to start, and will read the new files when it does. Call it after the write. */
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

  /** A kubelet that this run has brought down is not one that someone has stopped. */
  async #kubeletState(node: NodeGraph): ReturnType<typeof kubeletState> {
    return this.healthy.has("kubelet") ? undefined : await kubeletState(node, this.#options);
  }

  /** Asks for one restart after the other, since two restart commands may not bear each other, and waits for all. */
  async #replaceAll(node: NodeGraph, batch: readonly DueRestart[], results: Map<string, Result>): Promise<void> {
    const waits: Promise<unknown>[] = [];
    for (const due of kubeletFirst(batch)) {
      const { consumer } = due;
      await new Promise<void>((onAsked) => {
        const pod = node.otherPods.get(consumer);
        const ended = (pod ? this.#replacePod(node, pod, due, onAsked) : this.#replace(node, due, onAsked)).catch(
          (error: unknown) => failure(consumer, error, this.healthy.has(consumer)),
        );
        waits.push(ended.then((result) => results.set(consumer, result)).then(() => onAsked()));
      });
      // The change is about to be rolled back, or a pod would be stopped that no kubelet starts again.
      const isDecisive = consumer === "kubelet" || this.#options.rollBack !== false;
      if (isDecisive && "message" in (results.get(consumer) ?? {})) break;
    }
    await Promise.all(waits);
  }

  async #replace(
    node: NodeGraph,
    { consumer, reason, flags, isInterim }: DueRestart,
    onAsked: () => void,
  ): Promise<Result> {
    const { progress, restartTimeout, onRestart } = this.#options;
    if (this.#isKubeletStopped && processOf(node, consumer) !== undefined) return { obstacle: KUBELET_STOPPED };
    let obstacle = restartFault(node, consumer)?.message ?? (await this.#needed(node, consumer));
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
      obstacle = await requestRestart(node, consumer, this.#options);
      if (obstacle) return;
      progress?.(`restarting ${consumer}: ${reason}`);
      onAsked();
      if (confirmed) await awaitNewProcess(node, consumer, old, restartTimeout);
      else if (this.unrecovered.has(consumer)) this.unrecovered.set(consumer, old);
    });
    if (obstacle) return { obstacle };
    if (!this.unrecovered.has(consumer)) clearPendingRestart(node.files, consumer);
    onRestart?.({ component: consumer, confirmed });
    return { confirmed };
  }

  /** Another program's static pod. A restart command knows only Kubernetes' own components, so its manifest serves. */
  async #replacePod(
    node: NodeGraph,
    pod: OtherPod,
    { consumer, reason }: DueRestart,
    onAsked: () => void,
  ): Promise<Result> {
    const { progress, restartTimeout, onRestart } = this.#options;
    const check = await this.#successorCheck(node, pod, consumer);
    try {
      markForRestart(node, consumer);
    } catch (error) {
      if (error instanceof KubetrustError) return { obstacle: error.message };
      throw error;
    }
    this.attempted.add(consumer);
    // A second mark would not help a pod that does not come back. But one that worked stays on record until it has.
    if (check) recordPendingRestarts(node.files, [{ consumer, reason, wasHealthy: true }]);
    markRestartUnneeded(node.files, consumer);
    progress?.(`restarting ${consumer}: ${reason}`);
    onAsked();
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

  /** Undefined if the pod is not waited for. The kubelet's own restart may just have taken a healthy one out of Ready. */
  async #successorCheck(node: NodeGraph, pod: OtherPod, consumer: string): ReturnType<typeof watchMirrorPod> {
    if (this.#isKubeletStopped) return undefined;
    const check = await watchMirrorPod(node, pod);
    if (check || !this.healthy.has(consumer)) return check;
    return (): Promise<string | undefined> => podHealthError(node, pod);
  }

  /** Why a working etcd member must go on running. One whose peers can't be asked is restarted. */
  async #needed(node: NodeGraph, consumer: string): Promise<string | undefined> {
    const { inTurn, riskQuorum } = this.#options;
    if (consumer !== "etcd" || inTurn || riskQuorum || !this.healthy.has(consumer)) return undefined;
    const loss = await quorumLoss(node).catch(() => undefined);
    return loss && `${loss}; "kubetrust restart etcd" accepts that outage`;
  }

  /** Waits for the components that an earlier run has left unhealthy. `kept` is said after a failure. */
  async awaitRecoveries(node: NodeGraph, kept: string): Promise<void> {
    const { restarted, owed } = this.#outcome;
    for (const [consumer, old] of this.unrecovered) {
      if (owed.some(({ component }) => component === consumer)) continue;
      if (await this.#kubeletState(node)) {
        throw new KubetrustError(`${KUBELET_STOPPED}, so ${consumer} can't recover from its restart${kept}`, {
          fix: "systemctl start kubelet && kubetrust restart",
        });
      }
      this.#options.progress?.(`waiting for ${consumer}, which was healthy before an earlier change`);
      await awaitNewProcess(node, consumer, old, this.#options.restartTimeout).catch((cause: unknown) => {
        throw new KubetrustError(`${consumer} has not recovered from its restart: ${messageOf(cause)}${kept}`, {
          cause,
          fix: `look at the log of ${consumer}, then run: kubetrust restart ${consumer}`,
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
