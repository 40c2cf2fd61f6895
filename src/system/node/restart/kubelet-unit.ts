// Asks systemd for the kubelet's state. A closed port does not distinguish a stopped kubelet from a crashing one.
import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { SECOND } from "../../../core/base/duration.ts";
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
  const service = node.services.get("kubelet");
  if (service?.kind !== "systemd") return undefined;
  if (node.files.root !== "/" || restartCommand !== undefined || processOf(node, "kubelet")) return undefined;
  const args = ["show", service.unit, "--property=LoadState,ActiveState,InactiveExitTimestampMonotonic"];
  const shown = await promisify(execFile)("systemctl", args, { timeout: 5 * SECOND }).then(
    ({ stdout }) => stdout,
    () => "",
  );
  if (!/^LoadState=(loaded|masked)$/m.test(shown) || !/^ActiveState=(inactive|failed)$/m.test(shown)) return undefined;
  // systemd forgets the times of a unit that is stopped and disabled.
  const isNothingRunning = !node.consumers.some(({ name }) => processOf(node, name));
  return isNothingRunning && /^InactiveExitTimestampMonotonic=0$/m.test(shown) ? "not started" : "stopped";
}
