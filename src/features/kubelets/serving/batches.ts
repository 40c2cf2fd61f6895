// Changes kubelets a batch at a time, and puts a batch back if any of its nodes fails.

import { setTimeout as sleep } from "node:timers/promises";
import { chooseBatch, disturbedPods, STATUS_LAG } from "../../../core/base/batches.ts";
import { formatDuration, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { podsOn, serviceEndpoints } from "../../../system/kube/workloads.ts";
import { listed, type ServingNode } from "../plan/serving/nodes.ts";
import { type Orders, throughOutage } from "./orders.ts";
import { unreachedKubelets } from "./survey.ts";

/** How long the API server may take to reach a kubelet that has restarted. */
const RECONNECTING: number = 20 * SECOND;

export interface BatchContext {
  readonly client: ApiClient;
  readonly orders: Orders;
  readonly isOn: boolean;
  readonly timeout: number;
  /** False neither spares Services nor waits for pods. */
  readonly waitForPods: boolean;
  progress(message: string): void;
  warn(message: string): void;
}

export function describeFailures(failures: ReadonlyMap<string, string>): string {
  return listed([...failures].map(([name, why]) => `${name}: ${why}`).sort(), "; ");
}

/** Repeats `check` until it finds nothing or the time is up, and returns what it found last. */
async function remaining(timeout: number, check: () => Promise<Map<string, string>>): Promise<Map<string, string>> {
  const end: number = performance.now() + timeout;
  for (;;) {
    const found: Map<string, string> = await throughOutage(timeout, check);
    if (found.size === 0 || performance.now() >= end) return found;
    await sleep(2 * SECOND);
  }
}

/** Up to `size` workers, or else one control-plane node. Each Service keeps a ready endpoint elsewhere. */
export async function nextBatch(
  context: BatchContext,
  nodes: readonly ServingNode[],
  size: number,
): Promise<ServingNode[]> {
  const workers: ServingNode[] = nodes.filter(({ isControlPlane }) => !isControlPlane);
  const names: string[] = (workers.length > 0 ? workers : nodes).map(({ name }) => name);
  let chosen: ReadonlySet<string> = new Set();
  const blocked = await remaining(context.timeout, async () => {
    const services = context.waitForPods ? await serviceEndpoints(context.client) : [];
    const batch = chooseBatch([names], workers.length > 0 ? size : 1, services);
    chosen = new Set(batch.nodes);
    const obstacles = chosen.size > 0 ? [] : batch.obstacles;
    return new Map(obstacles.map(({ node, name }) => [node, `it has the last ready endpoint of Service ${name}`]));
  });
  if (blocked.size === 0) return nodes.filter(({ name }) => chosen.has(name));
  throw new KubetrustError(`no kubelet can restart: ${describeFailures(blocked)}`, {
    fix: "make the Service's other pods Ready and run this again, or give --no-wait-for-pods",
    failure: "refused",
  });
}

/** Notes which pods are Ready now. The returned function waits until a restart has left them so. */
async function watchPods(context: BatchContext, names: readonly string[]): Promise<() => Promise<Map<string, string>>> {
  const { client, timeout } = context;
  if (!context.waitForPods) return async () => new Map();
  const before = await throughOutage(timeout, () => podsOn(client, names));
  const unready: ReadonlySet<string> = new Set(before.flatMap(({ name, isReady }) => (isReady ? [] : name)));
  // A pod's times are rounded down to seconds.
  const start: number = (client.serverTime() ?? new Date()).getTime() - SECOND;
  return () => {
    const settled: number = performance.now() + STATUS_LAG;
    return remaining(STATUS_LAG + timeout, async () => {
      const times = { start, unready, isSettled: performance.now() >= settled };
      const { becameUnready, unconfirmed } = disturbedPods(await podsOn(client, names), times);
      const why = (pod: string): string => `pod ${pod} is not Ready again after ${formatDuration(timeout)}`;
      return new Map([...unconfirmed, ...becameUnready].map(({ node, name }) => [node, why(name)]));
    });
  };
}

export async function changeBatch(context: BatchContext, batch: readonly ServingNode[]): Promise<void> {
  const { client, orders, isOn } = context;
  const names: string[] = batch.map(({ name }) => name);
  const lostBefore: Map<string, string> = await unreachedKubelets(client, names);
  const awaitPods = await watchPods(context, names);
  let failures: Map<string, string> = await orders.give(isOn ? "bootstrap-on" : "bootstrap-off", names);
  const reached: string[] = names.filter((name: string) => !lostBefore.has(name));
  if (failures.size === 0) failures = await remaining(RECONNECTING, () => unreachedKubelets(client, reached));
  if (failures.size === 0) failures = await awaitPods();
  if (failures.size === 0) {
    const lost: Map<string, string> = await unreachedKubelets(client, [...lostBefore.keys()]);
    if (lost.size > 0)
      context.warn(`these kubelets were already unreachable before the change: ${describeFailures(lost)}`);
    return;
  }
  context.progress(`rolling back ${listed(names)}`);
  const changed: string[] = batch.flatMap(({ name, report }) => (report?.serverTlsBootstrap === isOn ? [] : name));
  const stuck: Map<string, string> = await orders.give(isOn ? "bootstrap-off" : "bootstrap-on", changed);
  const outcome: string =
    stuck.size === 0 ? "was rolled back" : `could not be rolled back (${describeFailures(stuck)})`;
  throw new KubetrustError(`a batch failed and ${outcome}: ${describeFailures(failures)}`, {
    fix: "look at the logs of the agent and the kubelet there, then run this again; earlier batches are kept",
    failure: stuck.size === 0 ? "rolled-back" : "restart-failed",
  });
}
