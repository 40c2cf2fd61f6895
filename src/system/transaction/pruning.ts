// Removes old backups. A backup that holds the last copy of a key in use is kept, however old it is.
import { keyId, privateKeysIn } from "../../core/x509/key.ts";
import { rmSync } from "node:fs";
import { join } from "node:path";
import type { NodeFiles } from "../host/files.ts";
import { backupFolder, backupIds, type Journal, readJournal, removeChange } from "./journal.ts";
import { keysLostBy } from "./key-guard.ts";

const KEPT_BACKUPS = 10;

/** Removes all backups but the newest `kept`. Needs the lock. */
export function pruneBackups(files: NodeFiles, kept: number = KEPT_BACKUPS): void {
  const saved = new Set<string>();
  for (const id of backupIds(files).reverse().slice(kept)) {
    const folder = backupFolder(files, id);
    const copies = files.list(folder).map((name) => ({ path: files.realPath(join(folder, name)) }));
    const lost = keysLostBy(files, copies, journalOf(files, folder)?.certDir).filter((key) => !saved.has(key.id));
    if (lost.length === 0) removeChange(files, folder);
    for (const key of lost) saved.add(key.id);
  }
}

/**
 * Removes each backup that holds one of these keys, or any earlier content of these key files. Of a backup that also
 * holds the last copy of a key in use, only those other keys are removed. Needs the lock.
 */
export function purgeBackups(files: NodeFiles, keyIds: readonly string[], keyPaths: readonly string[]): void {
  const originals = keyPaths.map((path) => files.realPath(path));
  for (const id of backupIds(files)) {
    const folder = backupFolder(files, id);
    const journal = journalOf(files, folder);
    const ofKeyFiles = (journal?.files ?? []).filter(({ path }) => originals.includes(path)).map(({ backup }) => backup);
    const copies = files.list(folder).map((name) => ({ name, path: files.realPath(join(folder, name)) }));
    const unwanted = copies.filter(
      ({ name, path }) =>
        ofKeyFiles.includes(name) || privateKeysIn(files.read(path) ?? "").some((key) => keyIds.includes(keyId(key))),
    );
    if (unwanted.length === 0) continue;
    const needed = keysLostBy(files, copies, journal?.certDir).map(({ path }) => path);
    if (needed.length === 0) removeChange(files, folder);
    else for (const { path } of unwanted) if (!needed.includes(path)) rmSync(files.hostPath(path));
  }
}

function journalOf(files: NodeFiles, folder: string): Journal | undefined {
  try {
    return readJournal(files, folder);
  } catch {
    // A damaged journal must not stop every later change. The node's own keys are guarded without it.
    return undefined;
  }
}
