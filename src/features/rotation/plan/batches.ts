// Workers rotate in batches. Each stage restarts their kubelets, and before Kubernetes 1.35 a restart makes the node's
// pods that have a readiness probe not Ready until they are probed again.
import {
  type BatchBlocker,
  chooseBatch,
  disturbedPods,
  MAX_BATCH_SIZE,
  type PodReadiness,
  type ServiceEndpoints,
  STATUS_LAG,
} from "../../../core/base/batches.ts";
import { formatTime, MINUTE } from "../../../core/base/duration.ts";
import type { Stage } from "./model.ts";

/** The workers that may restart their kubelets. It stays in the status, empty, between two batches. */
export interface Batch {
  /** The stage that these workers are to reach. */
  readonly stage?: Stage | undefined;
  readonly nodes: readonly string[];
  /** When the workers were chosen. If `nodes` is empty, the time since which no worker could be chosen. */
  readonly startTime?: string | undefined;
  /** When the batch's restarts ended. From then on no worker may restart, and the batch waits only for pods. */
  readonly restartTime?: string | undefined;
  /** Their pods that were not Ready when they were chosen, each as NAMESPACE/NAME. */
  readonly unreadyPods?: readonly string[] | undefined;
  /** Workers that made no progress while they were in a batch. They are tried last, in this order. */
  readonly passedOver?: readonly string[] | undefined;
}

/** A worker that has not yet completed the stage that is assigned to workers. */
export interface PendingWorker {
  readonly name: string;
  /** The worker has a report that the controller accepts. */
  readonly hasReported: boolean;
  /** The worker has recently reported a problem that blocks it. */
  readonly isHeld: boolean;
}

export interface BatchContext {
  /** The furthest stage that workers may enter. */
  readonly stage: Stage | undefined;
  readonly due: readonly PendingWorker[];
  readonly isAborted: boolean;
  readonly now: Date;
}

export interface BatchStep {
  readonly batch: Batch;
  readonly obstacles: readonly BatchBlocker[];
}

/** Every agent receives these names. For further pods, only the transition time shows whether they were Ready. */
const MAX_UNREADY_PODS = 200;
/** This is longer than a worker waits for its certificate, or for its kubelet, before it reports a problem. */
const BATCH_TIMEOUT = 6 * MINUTE;

/** A time in the future is from a clock that was wrong, and must not make a wait endless. */
const hasPassed = (duration: number, time: string | undefined, now: Date): boolean =>
  time !== undefined && Math.abs(now.getTime() - Date.parse(time)) >= duration;

/** Whether a worker may begin the stages up to `stage`. A rotation that kubetrust 0.1.0 began has no batches. */
export function isInBatch(name: string, stage: Stage | undefined, batch: Batch | undefined): boolean {
  return !batch || (batch.stage === stage && !batch.restartTime && batch.nodes.includes(name));
}

/**
 * Ends a batch's restart period once its workers have completed the stage. A silent worker is skipped after the timeout
 * if another worker is waiting. A worker that reports a problem stays in the batch, except in an abort.
 */
export function awaitRestarts(batch: Batch, { stage, due, isAborted, now }: BatchContext): Batch {
  if (batch.restartTime) return batch;
  const names = new Set(batch.nodes);
  const working = batch.stage === stage ? due.filter(({ name }) => names.has(name)) : [];
  const isSlotNeeded = isAborted || due.some(({ name, hasReported }) => hasReported && !names.has(name));
  const hasTimedOut = isSlotNeeded && hasPassed(BATCH_TIMEOUT, batch.startTime, now);
  if (working.some(({ isHeld }) => !hasTimedOut || (isHeld && !isAborted))) return batch;
  const late = new Set(working.map(({ name }) => name));
  const passedOver = [...(batch.passedOver ?? []).filter((name) => !names.has(name)), ...late];
  return { ...batch, restartTime: formatTime(now), passedOver: passedOver.slice(-MAX_BATCH_SIZE) };
}

/**
 * Records in a new batch the pods that are not Ready, which it will not wait for. Their conditions can't show that
 * later: a pod that crashes or fails its probe may be Ready for a moment when its kubelet starts.
 */
export function withUnreadyPods(batch: Batch, pods: readonly PodReadiness[]): Batch {
  const names = pods.filter(({ isReady }) => !isReady).map(({ name }) => name);
  return names.length > 0 ? { ...batch, unreadyPods: names.slice(0, MAX_UNREADY_PODS) } : batch;
}

/**
 * After the restarts, a node leaves the batch when its pods that were Ready are Ready again. In an abort, this wait
 * times out.
 */
export function awaitPods(batch: Batch, pods: readonly PodReadiness[], { isAborted, now }: BatchContext): BatchStep {
  const hasTimedOut = isAborted && hasPassed(BATCH_TIMEOUT, batch.restartTime, now);
  const { becameUnready, unconfirmed } = disturbedPods(hasTimedOut ? [] : pods, {
    start: Date.parse(batch.startTime ?? ""),
    unready: new Set(batch.unreadyPods),
    isSettled: hasPassed(STATUS_LAG, batch.restartTime, now),
  });
  const waiting = new Set([...becameUnready, ...unconfirmed].map(({ node }) => node));
  const nodes = batch.nodes.filter((name) => waiting.has(name));
  return {
    batch: nodes.length > 0 ? { ...batch, nodes } : { nodes, passedOver: batch.passedOver },
    obstacles: becameUnready.map(({ name, node }) => ({ kind: "pod", name, node })),
  };
}

/** The candidates for the next batch, in two lists: the workers that have not been skipped, and those that have. */
export function batchCandidates({ passedOver = [] }: Batch, due: readonly PendingWorker[]): [string[], string[]] {
  const eligible = new Set(due.filter(({ hasReported, isHeld }) => hasReported && !isHeld).map(({ name }) => name));
  const last = passedOver.filter((name) => eligible.delete(name));
  return [[...eligible].sort(), last];
}

/**
 * Chooses up to `size` workers, so that each Service that spans several nodes keeps a ready endpoint elsewhere. In an
 * abort, a worker that has a Service's last ready endpoint gets a batch of its own after the timeout.
 */
export function nextBatch(
  last: Batch,
  size: number,
  services: readonly ServiceEndpoints[],
  { stage, due, isAborted, now }: BatchContext,
): BatchStep {
  const { nodes, obstacles } = chooseBatch(batchCandidates(last, due), size, services);
  const { passedOver } = last;
  const [blocked] = obstacles;
  const since = (last.stage === stage && last.startTime) || formatTime(now);
  if (nodes.length === 0 && blocked && isAborted && hasPassed(BATCH_TIMEOUT, since, now)) nodes.push(blocked.node);
  if (nodes.length > 0) return { batch: { stage, nodes, startTime: formatTime(now), passedOver }, obstacles: [] };
  return { batch: { nodes, passedOver, ...(blocked && { stage, startTime: since }) }, obstacles };
}
