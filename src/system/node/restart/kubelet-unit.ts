// Asks systemd for a unit's state. A closed port does not distinguish a stopped kubelet or etcd from a crashing one.

import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { SECOND } from "../../../core/base/duration.ts";
import { childEnvironment } from "../../host/child-environment.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { processOf, type RestartOptions } from "./request.ts";

export const KUBELET_STOPPED = "the kubelet is stopped";

/**
 * "not started" means not since boot, so no static pod runs either. Returns undefined if the kubelet runs, if systemd
 * is about to restart it, or if its state can't be determined from here.
 */
export async function kubeletState(
  node: NodeGraph,
  { restartCommand }: RestartOptions,
): Promise<"stopped" | "not started" | undefined> {
  if (restartCommand !== undefined) return undefined;
  const shown = await showUnit(node, "kubelet");
  if (!/^LoadState=(loaded|masked)$/m.test(shown) || !/^ActiveState=(inactive|failed)$/m.test(shown)) return undefined;
  // systemd forgets the times of a unit that is stopped and disabled.
  const isNothingRunning = !isAnyPodRunning(node);
  return isNothingRunning && /^InactiveExitTimestampMonotonic=0$/m.test(shown) ? "not started" : "stopped";
}

/** What systemd says of a kubelet that is stopped or keeps exiting, or undefined if it runs or that can't be told. */
export async function kubeletUnitFault(node: NodeGraph): Promise<string | undefined> {
  const shown = await showUnit(node, "kubelet");
  const state = /^LoadState=(loaded|masked)$/m.test(shown) ? /^ActiveState=(.+)$/m.exec(shown)?.[1] : undefined;
  return state && state !== "active" ? `its unit is ${state}` : undefined;
}

/** Whether a consumer runs that only the kubelet could start again. */
export function isAnyPodRunning(node: NodeGraph): boolean {
  return node.consumers.some(({ name }) => node.services.get(name)?.kind !== "systemd" && processOf(node, name));
}

/** Whether someone has stopped etcd's unit, or never started it. One that has failed does not count. */
export async function isEtcdUnitStopped(node: NodeGraph, { restartCommand }: RestartOptions): Promise<boolean> {
  return restartCommand === undefined && /^ActiveState=inactive$/m.test(await showUnit(node, "etcd"));
}

/** The unit's properties, or nothing if the consumer listens, or systemd can't be asked. */
async function showUnit(node: NodeGraph, consumer: string): Promise<string> {
  const service = node.services.get(consumer);
  if (service?.kind !== "systemd" || node.files.root !== "/" || processOf(node, consumer)) return "";
  const args = ["show", service.unit, "--property=LoadState,ActiveState,InactiveExitTimestampMonotonic"];
  return await promisify(execFile)("systemctl", args, { env: childEnvironment(), timeout: 5 * SECOND }).then(
    ({ stdout }) => stdout,
    () => "",
  );
}
