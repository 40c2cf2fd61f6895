import { lstatSync, symlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { formatTime } from "../../core/base/duration.ts";
import type { NodeFiles } from "../host/files.ts";
import { makeFolder } from "../host/make-folder.ts";
import { writeError } from "../host/write-error.ts";

/**
 * Makes a kubelet's `…-current.pem`, if there is none. The kubelet refuses to rotate a certificate whose path is not a
 * symbolic link. Until its target is written, a new link reads as a missing file, so it is safe to make outside the
 * transaction.
 */
export function linkCurrent(files: NodeFiles, path: string, now: Date): void {
  const folder = dirname(path);
  const link = join(files.hostPath(folder), basename(path));
  const stamp = formatTime(now).slice(0, -1).replace(/[T:]/g, "-");
  try {
    if (lstatSync(link, { throwIfNoEntry: false })) return;
    makeFolder(files.hostPath(folder));
    symlinkSync(path.replace(/current\.pem$/, `${stamp}.pem`), link);
  } catch (cause) {
    throw writeError(`cannot make ${path}`, cause);
  }
}
