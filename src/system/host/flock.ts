import { spawn } from "node:child_process";
import { once } from "node:events";
import { KubetrustError } from "../../core/base/errors.ts";
import { causeOf } from "./read-file.ts";

/**
 * Takes flock(2) on an open file, and returns false if another process holds it. The kernel releases it when the file
 * is closed or its holder dies. Node has no call for it, so flock(1) takes it on our descriptor.
 */
export async function flock(descriptor: number, ...options: readonly string[]): Promise<boolean> {
  const env = { PATH: `${process.env.PATH ?? ""}:/usr/bin:/bin` };
  const child = spawn("flock", [...options, "3"], { env, stdio: ["ignore", "ignore", "ignore", descriptor] });
  const [status] = await once(child, "exit").catch((cause: unknown) => {
    throw new KubetrustError(`cannot run flock: ${causeOf(cause)}`, { cause, fix: "install util-linux" });
  });
  if (status !== 0 && status !== 1) throw new KubetrustError(`flock failed with status ${status}`);
  return status === 0;
}
