import { mkdirSync } from "node:fs";
import { dirname } from "node:path";
import { codeOf } from "../../core/base/errors.ts";

/** Makes a folder and those above it. If that fails, the error names the true cause. */
export function makeFolder(folder: string, mode?: number): void {
  try {
    mkdirSync(folder, { recursive: true, mode });
  } catch (error) {
    // Node's recursive call reports a read-only file system as ENOENT. Its plain call reports EROFS.
    if (codeOf(error) !== "ENOENT" || dirname(folder) === folder) throw error;
    makeFolder(dirname(folder), mode);
    mkdirSync(folder, { mode });
  }
}
