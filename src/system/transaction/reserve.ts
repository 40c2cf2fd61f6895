// Reserves disk space, so that a renewal still fits after something else has filled the disk.

import { randomBytes } from "node:crypto";
import { appendFileSync, lstatSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { codeOf } from "../../core/base/errors.ts";
import type { NodeFiles } from "../host/files.ts";
import { makePrivateFolder, statePath } from "../host/state-folder.ts";
import { layoutOf } from "../layouts/discover.ts";
import { pruneBackups } from "./pruning.ts";

/** This is enough for several renewals. */
const SIZE = 1024 * 1024;

export function isDiskFull(error: unknown): boolean {
  return error instanceof Error && (codeOf(error) === "ENOSPC" || isDiskFull(error.cause));
}

/** Returns one reserve file for each file system that a renewal writes to. */
function reserves(files: NodeFiles): string[] {
  const [state, config] = [makePrivateFolder(files, statePath(files)), files.hostPath(layoutOf(files).configDir)];
  const device = statSync(config, { throwIfNoEntry: false })?.dev;
  const isApart = device !== undefined && device !== statSync(state).dev;
  return [join(state, "reserve"), ...(isApart ? [join(config, ".kubetrust-reserve")] : [])];
}

const sizeOf = (path: string): number => statSync(path, { throwIfNoEntry: false })?.size ?? 0;

/** Grows each reserve file to its full size, or as far as there is room. */
export function fillReserve(files: NodeFiles): void {
  for (const path of reserves(files)) {
    // A symbolic link at this path is removed, so that nothing is appended to its target.
    if (lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink()) rmSync(path);
    try {
      // The bytes are random, so that a compressing file system can't make the file smaller.
      if (sizeOf(path) < SIZE) appendFileSync(path, randomBytes(SIZE - sizeOf(path)), { mode: 0o600 });
    } catch (error) {
      if (!isDiskFull(error)) throw error;
    }
  }
}

/** Frees the reserve. If less than half of it was left, this also removes all backups but the last. */
export function freeReserve(files: NodeFiles): void {
  const paths = reserves(files);
  const [state = ""] = paths;
  if (sizeOf(state) < SIZE / 2) pruneBackups(files, 1);
  for (const path of paths) rmSync(path, { force: true });
}
