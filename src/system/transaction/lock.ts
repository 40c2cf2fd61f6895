import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { KubetrustError } from "../../core/base/errors.ts";
import type { NodeFiles } from "../host/files.ts";
import { causeOf } from "../host/read-file.ts";
import { makePrivateFolder, statePath } from "./state.ts";

const WAIT_SECONDS = 30;

/**
 * Runs `use` while no other run can change this node. The lock is flock(2) on the state folder, so the kernel
 * releases it when its holder dies. Node has no call for it: flock(1) takes it on a descriptor that we keep open.
 */
export async function withLock<T>(files: NodeFiles, onWait: () => void, use: () => Promise<T>): Promise<T> {
  const folder = statePath(files);
  let descriptor: number;
  try {
    descriptor = openSync(makePrivateFolder(files, folder), "r");
  } catch (cause) {
    throw new KubetrustError(`cannot use ${folder}: ${causeOf(cause)}`, { cause });
  }
  try {
    if (!(await flock(descriptor, "-n"))) {
      onWait();
      if (!(await flock(descriptor, "-w", String(WAIT_SECONDS)))) {
        throw new KubetrustError(`another kubetrust run still holds the lock on ${folder}`, {
          fix: "run this again when that one has ended",
        });
      }
    }
    return await use();
  } finally {
    closeSync(descriptor);
  }
}

async function flock(descriptor: number, ...options: readonly string[]): Promise<boolean> {
  const env = { PATH: `${process.env.PATH ?? ""}:/usr/bin:/bin` };
  const child = spawn("flock", [...options, "3"], { env, stdio: ["ignore", "ignore", "ignore", descriptor] });
  const [status] = await once(child, "exit").catch((cause: unknown) => {
    throw new KubetrustError(`cannot run flock: ${causeOf(cause)}`, { cause, fix: "install util-linux" });
  });
  if (status !== 0 && status !== 1) throw new KubetrustError(`flock failed with status ${status}`);
  return status === 0;
}
