// Tracks components that were healthy before a change, and that no run has seen healthy since their restart.
import type { NodeGraph } from "../../layouts/layout.ts";
import { COMPONENTS } from "../../layouts/static-pod.ts";
import {
  awaitedRestarts,
  clearPendingRestart,
  pendingRestarts,
  type RecordedRestart,
} from "../../transaction/pending-restarts.ts";
import { healthError } from "../health.ts";
import { processOf } from "./request.ts";

/**
 * Lists them in restart order. Under `--root` with nothing running there are none, since the tree is then a copy or the
 * disk of a stopped machine.
 */
export function awaitedComponents(node: NodeGraph): RecordedRestart[] {
  const awaited = awaitedRestarts(node.files);
  if (awaited.length === 0) return [];
  if (node.files.root !== "/" && !node.consumers.some(({ name }) => processOf(node, name))) return [];
  return node.consumers.flatMap(({ name }) => awaited.filter(({ consumer }) => consumer === name));
}

/** For each awaited component whose old process is gone: why it is not healthy, or undefined if it is. */
export async function checkRecoveries(node: NodeGraph): Promise<Map<string, string | undefined>> {
  const health = new Map<string, string | undefined>();
  for (const { consumer, process } of awaitedComponents(node)) {
    if (process === undefined || process !== processOf(node, consumer))
      health.set(consumer, await healthError(node, consumer));
  }
  return health;
}

/**
 * Clears the pending restart of another program's pod once its manifest is gone or mounts none of the managed files.
 * Needs the lock.
 */
export function clearRemovedPodRestarts(node: NodeGraph): void {
  if (node.isDetached) return;
  const known = new Set<string>([...COMPONENTS, ...node.services.keys()]);
  for (const { consumer } of [...pendingRestarts(node.files), ...awaitedRestarts(node.files)])
    if (!known.has(consumer)) clearPendingRestart(node.files, consumer);
}

/** Stops waiting for these healthy components, except for those that still need a restart. Needs the lock. */
export function clearRecoveredRestarts(node: NodeGraph, healthy: Iterable<string>): void {
  const pending = new Set(pendingRestarts(node.files).map(({ consumer }) => consumer));
  const awaited = new Set(awaitedRestarts(node.files).map(({ consumer }) => consumer));
  for (const consumer of healthy)
    if (awaited.has(consumer) && !pending.has(consumer)) clearPendingRestart(node.files, consumer);
}
