// What systemd says of the kubelet. Its port does not tell one that was stopped from one that keeps failing.
import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { SECOND } from "../../../core/base/duration.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { processOf, type RestartOptions } from "./request.ts";

export const KUBELET_STOPPED = "the kubelet is stopped";

/**
 * "not started" means not since the boot, so that no static pod runs either. Undefined if the kubelet runs, if systemd
 * is about to start it again, or if that can't be told from here.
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
  const isQuiet = !node.consumers.some(({ name }) => processOf(node, name));
  return isQuiet && /^InactiveExitTimestampMonotonic=0$/m.test(shown) ? "not started" : "stopped";
}
