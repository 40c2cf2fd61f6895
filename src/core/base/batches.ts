// The rules for restarting kubelets in batches. Before Kubernetes 1.35, a restart makes the node's pods that have a
// readiness probe not Ready until they are probed again.
import { SECOND } from "./duration.ts";

/** A running pod. Its times are by its node's clock. */
export interface PodReadiness {
  /** NAMESPACE/NAME. */
  readonly name: string;
  readonly node: string;
  readonly isReady: boolean;
  readonly hasProbe: boolean;
  readonly startTime: number;
  /** When the pod's Ready condition last changed. */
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
export interface BatchBlocker {
  readonly kind: "pod" | "service";
  readonly name: string;
  readonly node: string;
}

/** The limit is a tenth of the largest cluster that Kubernetes supports, because every agent receives the names. */
export const MAX_BATCH_SIZE = 500;
/** How long a restarted kubelet may take to report that its pods are not Ready. */
export const STATUS_LAG: number = 30 * SECOND;

/** `maxUnavailable` is a number, or a percentage of `workers`, which is rounded down. */
export function batchSize(workers: number, maxUnavailable: number | string = "10%"): number {
  const [, percentage] = /^(\d+)%$/.exec(String(maxUnavailable)) ?? [];
  const size = percentage === undefined ? Number(maxUnavailable) : (workers * Number(percentage)) / 100;
  return Math.min(Math.floor(size) || 1, MAX_BATCH_SIZE);
}

/**
 * Chooses up to `size` nodes from the first list that yields any. Each Service that spans several nodes keeps a ready
 * endpoint elsewhere.
 */
export function chooseBatch(
  lists: readonly (readonly string[])[],
  size: number,
  services: readonly ServiceEndpoints[],
): { nodes: string[]; obstacles: BatchBlocker[] } {
  const servedBy = new Map<string, { readonly name: string; left: number }[]>();
  for (const { name, nodes, ready } of services) {
    const service = { name, left: ready.size };
    for (const node of nodes.size > 1 ? ready : []) {
      const own = servedBy.get(node) ?? [];
      own.push(service);
      servedBy.set(node, own);
    }
  }
  const [nodes, obstacles]: [string[], BatchBlocker[]] = [[], []];
  for (const candidates of lists) {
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
  return { nodes, obstacles };
}

export interface BatchTimes {
  /** When the batch began. */
  readonly start: number;
  /** The pods that were not Ready then. */
  readonly unready: ReadonlySet<string>;
  /** Whether `STATUS_LAG` has passed since the restarts. */
  readonly isSettled: boolean;
}

/** The pods that a batch waits for: those that it took out of Ready, and those whose status may not show that yet. */
export function disturbedPods(
  pods: readonly PodReadiness[],
  { start, unready, isSettled }: BatchTimes,
): { becameUnready: PodReadiness[]; unconfirmed: PodReadiness[] } {
  const earlier = pods.filter(({ name, startTime }) => startTime < start && !unready.has(name));
  return {
    becameUnready: earlier.filter(({ isReady, transitionTime }) => !isReady && transitionTime >= start),
    unconfirmed: isSettled ? [] : earlier.filter(({ isReady, hasProbe }) => isReady && hasProbe),
  };
}
