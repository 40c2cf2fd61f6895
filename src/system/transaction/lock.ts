import { closeSync, openSync } from "node:fs";
import { KubetrustError } from "../../core/base/errors.ts";
import type { NodeFiles } from "../host/files.ts";
import { flock } from "../host/flock.ts";
import { makePrivateFolder, statePath } from "../host/state-folder.ts";
import { writeError } from "../host/write-error.ts";

const WAIT_SECONDS = 30;

/**
 * Runs `use` while no other run can change this node. The lock is flock(2) on the state folder.
 */
export async function withLock<T>(files: NodeFiles, onWait: () => void, use: () => Promise<T>): Promise<T> {
  const folder = statePath(files);
  let descriptor: number;
  try {
    descriptor = openSync(makePrivateFolder(files, folder), "r");
  } catch (cause) {
    throw writeError(`cannot use ${folder}`, cause);
  }
  try {
    if (!(await flock(descriptor, "-n"))) {
      onWait();
      if (!(await flock(descriptor, "-w", String(WAIT_SECONDS)))) {
        throw new KubetrustError(`another kubetrust run still holds the lock on ${folder}`, {
          fix: "run this again when that run has finished",
          failure: "locked",
        });
      }
    }
    return await use();
  } finally {
    closeSync(descriptor);
  }
}
