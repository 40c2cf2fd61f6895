// Whether `kubeadm upgrade` is at work on this node.
import { readdirSync, readFileSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { MINUTE } from "../../../core/base/duration.ts";
import type { NodeFiles } from "../../host/files.ts";
import { KUBERNETES_DIR } from "./names.ts";

const SCRATCH = join(KUBERNETES_DIR, "tmp");

/** kubeadm moves a manifest out of its folder at least every five minutes. One that was killed leaves the folder. */
const ABANDONED = 15 * MINUTE;

/** What shows that an upgrade is under way, if one is. */
export function upgradeSign(files: NodeFiles, now: Date): string | undefined {
  const folder = files
    .list(SCRATCH)
    .filter((name) => name.startsWith("kubeadm-upgraded-manifests"))
    .map((name) => join(SCRATCH, name))
    .find((path) => {
      const changed = statSync(files.hostPath(path), { throwIfNoEntry: false })?.mtimeMs ?? 0;
      return Math.abs(now.getTime() - changed) < ABANDONED;
    });
  if (folder) return `${folder} is in use`;
  const pid = files.root === "/" ? readdirSync("/proc").find(isUpgrading) : undefined;
  return pid && `process ${pid} runs it`;
}

function isUpgrading(pid: string): boolean {
  if (!/^\d+$/.test(pid)) return false;
  try {
    const [program = "", ...args] = readFileSync(`/proc/${pid}/cmdline`, "utf8").split("\0");
    const changes = args.includes("upgrade") && (args.includes("apply") || args.includes("node"));
    return changes && basename(program).startsWith("kubeadm");
  } catch {
    // It has just ended.
    return false;
  }
}
