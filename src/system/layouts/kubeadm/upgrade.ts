// Detects whether `kubeadm upgrade` is running on this node.
import { readdirSync, readFileSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { MINUTE } from "../../../core/base/duration.ts";
import type { NodeFiles } from "../../host/files.ts";
import { KUBERNETES_DIR } from "./names.ts";

const TEMP_DIR = join(KUBERNETES_DIR, "tmp");

/**
 * A running upgrade changes its temporary folder at least every five minutes. A killed one leaves the folder behind.
 */
const ABANDONED_AFTER = 15 * MINUTE;

/** The evidence that an upgrade is in progress, or undefined if there is none. */
export function upgradeEvidence(files: NodeFiles, now: Date): string | undefined {
  const folder = files
    .list(TEMP_DIR)
    .filter((name) => name.startsWith("kubeadm-upgraded-manifests"))
    .map((name) => join(TEMP_DIR, name))
    .find((path) => {
      const changed = statSync(files.hostPath(path), { throwIfNoEntry: false })?.mtimeMs ?? 0;
      return Math.abs(now.getTime() - changed) < ABANDONED_AFTER;
    });
  if (folder) return `${folder} is in use`;
  const pid = files.root === "/" ? readdirSync("/proc").find(isUpgrading) : undefined;
  return pid && `it is running as process ${pid}`;
}

function isUpgrading(pid: string): boolean {
  if (!/^\d+$/.test(pid)) return false;
  try {
    const [program = "", ...args] = readFileSync(`/proc/${pid}/cmdline`, "utf8").split("\0");
    const changes = args.includes("upgrade") && (args.includes("apply") || args.includes("node"));
    return changes && basename(program).startsWith("kubeadm");
  } catch {
    // The process has just exited.
    return false;
  }
}
