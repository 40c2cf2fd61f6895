// Workers go in batches. Each stage restarts their kubelets, and before Kubernetes 1.35 that takes a node's pods with
// a readiness probe out of Ready until they are probed again.
import { formatTime, MINUTE, SECOND } from "../../../core/base/duration.ts";
import type { Stage } from "./model.ts";

/** The workers that may restart their kubelets. It stays in the status, empty, between two batches. */
export interface Batch {
  /** The stage that they go to. */
  readonly stage?: Stage | undefined;
  readonly nodes: readonly string[];
  /** When they were chosen. Without nodes, since when none could be. */
  readonly startTime?: string | undefined;
  /** Since when none of them may restart any more, and only their pods are waited for. */
  readonly restartTime?: string | undefined;
  /** Their pods that were not Ready when they were chosen, each as NAMESPACE/NAME. */
  readonly unreadyPods?: readonly string[] | undefined;
  /** Workers that did nothing while they were in a batch. They come last, in this order. */
  readonly passedOver?: readonly string[] | undefined;
}

/** A worker that has yet to complete the stage that workers may go to. */
export interface DueWorker {
  readonly name: string;
  /** It has a report that can be believed. */
  readonly hasReported: boolean;
  /** It has lately said what keeps it from going on. */
  readonly isHeld: boolean;
}

export interface BatchContext {
  /** How far workers may go. */
  readonly stage: Stage | undefined;
  readonly due: readonly DueWorker[];
  readonly isAborted: boolean;
  readonly now: Date;
}

/** A running pod. Its times are by its node's clock. */
export interface PodReadiness {
  /** NAMESPACE/NAME. */
  readonly name: string;
  readonly node: string;
  readonly isReady: boolean;
  readonly hasProbe: boolean;
  readonly startTime: number;
  /** When it last became Ready, or ceased to be. */
  readonly transitionTime: number;
}

export interface ServiceEndpoints {
  /** NAMESPACE/NAME. */
  readonly name: string;
  /** The nodes that have an endpoint, ready or not. */
  readonly nodes: ReadonlySet<string>;
  readonly ready: ReadonlySet<string>;
}

/** What keeps a batch from ending, or the next from beginning. */
export interface BatchObstacle {
  readonly kind: "pod" | "service";
  readonly name: string;
  readonly node: string;
}

export interface BatchStep {
  readonly batch: Batch;
  readonly obstacles: readonly BatchObstacle[];
}

/** Every agent is sent the names. This is a tenth of the largest cluster that Kubernetes supports. */
const LARGEST_BATCH = 500;
/** Every agent is sent these names too. Beyond them, only the time of a pod's condition tells whether it was Ready. */
const MOST_UNREADY_PODS = 200;
/** Longer than a worker waits for its certificate, or for its kubelet, before it reports why. */
const BATCH_PATIENCE = 6 * MINUTE;
/** How long a kubelet that has restarted may take to say that its pods are not Ready. */
export const STATUS_LAG: number = 30 * SECOND;

/** A time in the future is from a clock that was wrong, and must not make a wait endless. */
const hasPassed = (duration: number, time: string | undefined, now: Date): boolean =>
  time !== undefined && Math.abs(now.getTime() - Date.parse(time)) >= duration;

/** `maxUnavailable` is a number, or a percentage of `workers`, which is rounded down. */
export function batchSize(workers: number, maxUnavailable: number | string = "10%"): number {
  const [, percentage] = /^(\d+)%$/.exec(String(maxUnavailable)) ?? [];
  const size = percentage === undefined ? Number(maxUnavailable) : (workers * Number(percentage)) / 100;
  return Math.min(Math.floor(size) || 1, LARGEST_BATCH);
}

/** Whether a worker may begin the stages up to `stage`. A rotation that kubetrust 0.1.0 began has no batches. */
export function isInBatch(name: string, stage: Stage | undefined, batch: Batch | undefined): boolean {
  return !batch || (batch.stage === stage && !batch.restartTime && batch.nodes.includes(name));
}

/**
 * Ends a batch's restarts once its workers have made them. One that is silent is passed over in the end, if another
 * could use its place. One that says what holds it keeps its place, except in an abort.
 */
export function awaitRestarts(batch: Batch, { stage, due, isAborted, now }: BatchContext): Batch {
  if (batch.restartTime) return batch;
  const names = new Set(batch.nodes);
  const working = batch.stage === stage ? due.filter(({ name }) => names.has(name)) : [];
  const isWanted = isAborted || due.some(({ name, hasReported }) => hasReported && !names.has(name));
  const isOver = isWanted && hasPassed(BATCH_PATIENCE, batch.startTime, now);
  if (working.some(({ isHeld }) => !isOver || (isHeld && !isAborted))) return batch;
  const late = new Set(working.map(({ name }) => name));
  const passedOver = [...(batch.passedOver ?? []).filter((name) => !names.has(name)), ...late];
  return { ...batch, restartTime: formatTime(now), passedOver: passedOver.slice(-LARGEST_BATCH) };
}

/**
 * A new batch, with a record of the pods that it will not wait for. Their conditions can't tell that afterwards: a pod
 * that crashes or fails its probe may be Ready for a moment when its kubelet starts.
 */
export function withUnreadyPods(batch: Batch, pods: readonly PodReadiness[]): Batch {
  const names = pods.filter(({ isReady }) => !isReady).map(({ name }) => name);
  return names.length > 0 ? { ...batch, unreadyPods: names.slice(0, MOST_UNREADY_PODS) } : batch;
}

/** After its restarts, a node leaves the batch when its pods that were Ready are Ready again. No pod stops an abort. */
export function awaitPods(batch: Batch, pods: readonly PodReadiness[], { isAborted, now }: BatchContext): BatchStep {
  const isOver = isAborted && hasPassed(BATCH_PATIENCE, batch.restartTime, now);
  const start = Date.parse(batch.startTime ?? "");
  const unready = new Set(batch.unreadyPods);
  const earlier = isOver ? [] : pods.filter(({ name, startTime }) => startTime < start && !unready.has(name));
  const lost = earlier.filter(({ isReady, transitionTime }) => !isReady && transitionTime >= start);
  const isSettled = hasPassed(STATUS_LAG, batch.restartTime, now);
  const doubted = isSettled ? [] : earlier.filter(({ isReady, hasProbe }) => isReady && hasProbe);
  const waiting = new Set([...lost, ...doubted].map(({ node }) => node));
  const nodes = batch.nodes.filter((name) => waiting.has(name));
  return {
    batch: nodes.length > 0 ? { ...batch, nodes } : { nodes, passedOver: batch.passedOver },
    obstacles: lost.map(({ name, node }) => ({ kind: "pod", name, node })),
  };
}

/** The workers that the next batch is chosen from: first those that have not been passed over, and else those that have. */
export function batchCandidates({ passedOver = [] }: Batch, due: readonly DueWorker[]): [string[], string[]] {
  const able = new Set(due.filter(({ hasReported, isHeld }) => hasReported && !isHeld).map(({ name }) => name));
  const last = passedOver.filter((name) => able.delete(name));
  return [[...able].sort(), last];
}

/**
 * Up to `size` workers, which leave each Service that spans several nodes a ready endpoint elsewhere.
 * In an abort, a worker that has the last one goes alone in the end.
 */
export function nextBatch(
  last: Batch,
  size: number,
  services: readonly ServiceEndpoints[],
  { stage, due, isAborted, now }: BatchContext,
): BatchStep {
  const servedBy = new Map<string, { readonly name: string; left: number }[]>();
  for (const { name, nodes, ready } of services) {
    const service = { name, left: ready.size };
    for (const node of nodes.size > 1 ? ready : []) {
      const own = servedBy.get(node) ?? [];
      own.push(service);
      servedBy.set(node, own);
    }
  }
  const [nodes, obstacles]: [string[], BatchObstacle[]] = [[], []];
  for (const candidates of batchCandidates(last, due)) {
    for (const node of nodes.length > 0 ? [] : candidates) {
      if (nodes.length === size) break;
      const own = servedBy.get(node) ?? [];
      const alone = own.find(({ left }) => left === 1);
      if (alone) obstacles.push({ kind: "service", name: alone.name, node });
      else {
        nodes.push(node);
        for (const service of own) service.left--;
      }
    }
  }
  const { passedOver } = last;
  const [blocked] = obstacles;
  const since = (last.stage === stage && last.startTime) || formatTime(now);
  if (nodes.length === 0 && blocked && isAborted && hasPassed(BATCH_PATIENCE, since, now)) nodes.push(blocked.node);
  if (nodes.length > 0) return { batch: { stage, nodes, startTime: formatTime(now), passedOver }, obstacles: [] };
  return { batch: { nodes, passedOver, ...(blocked && { stage, startTime: since }) }, obstacles };
}
