// Removes old backups. A backup that holds the last copy of a key in use is kept, however old it is.
import { join } from "node:path";
import type { NodeFiles } from "../host/files.ts";
import { backupFolder, backupIds, readJournal, removeChange } from "./journal.ts";
import { keysLostBy } from "./key-guard.ts";

const KEPT_BACKUPS = 10;

/** Removes all backups but the newest `kept`. Needs the lock. */
export function pruneBackups(files: NodeFiles, kept: number = KEPT_BACKUPS): void {
  const saved = new Set<string>();
  for (const id of backupIds(files).reverse().slice(kept)) {
    const folder = backupFolder(files, id);
    const copies = files.list(folder).map((name) => ({ path: files.realPath(join(folder, name)) }));
    const lost = keysLostBy(files, copies, certDirOf(files, folder)).filter((key) => !saved.has(key.id));
    if (lost.length === 0) removeChange(files, folder);
    for (const key of lost) saved.add(key.id);
  }
}

function certDirOf(files: NodeFiles, folder: string): string | undefined {
  try {
    return readJournal(files, folder)?.certDir;
  } catch {
    // A damaged journal must not stop every later change. The node's own keys are guarded without it.
    return undefined;
  }
}
