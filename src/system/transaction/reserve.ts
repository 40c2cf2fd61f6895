// Disk space that is set aside, so that a renewal still fits once something else has filled the disk.

import { randomBytes } from "node:crypto";
import { appendFileSync, lstatSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { codeOf } from "../../core/base/errors.ts";
import type { NodeFiles } from "../host/files.ts";
import { layoutOf } from "../layouts/discover.ts";
import { pruneBackups } from "./pruning.ts";
import { makePrivateFolder, statePath } from "./state.ts";

/** Several renewals' worth. */
const SIZE = 1024 * 1024;

export function isDiskFull(error: unknown): boolean {
  return error instanceof Error && (codeOf(error) === "ENOSPC" || isDiskFull(error.cause));
}

/** One for each file system that a renewal writes to. */
function reserves(files: NodeFiles): string[] {
  const [state, config] = [makePrivateFolder(files, statePath(files)), files.hostPath(layoutOf(files).configDir)];
  const device = statSync(config, { throwIfNoEntry: false })?.dev;
  const isApart = device !== undefined && device !== statSync(state).dev;
  return [join(state, "reserve"), ...(isApart ? [join(config, ".kubetrust-reserve")] : [])];
}

const sizeOf = (path: string): number => statSync(path, { throwIfNoEntry: false })?.size ?? 0;

/** Takes as much of the reserve as there is room for. */
export function fillReserve(files: NodeFiles): void {
  for (const path of reserves(files)) {
    // Nothing is appended to what a link in its place leads to.
    if (lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink()) rmSync(path);
    try {
      // Random, so that a file system which compresses can't make it smaller.
      if (sizeOf(path) < SIZE) appendFileSync(path, randomBytes(SIZE - sizeOf(path)), { mode: 0o600 });
    } catch (error) {
      if (!isDiskFull(error)) throw error;
    }
  }
}

/** Frees the reserve and, once little is left of that, all backups but the last. */
export function spendReserve(files: NodeFiles): void {
  const paths = reserves(files);
  const [state = ""] = paths;
  if (sizeOf(state) < SIZE / 2) pruneBackups(files, 1);
  for (const path of paths) rmSync(path, { force: true });
}
