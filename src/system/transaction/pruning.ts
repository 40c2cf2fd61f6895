// Removes old backups, and keys from backups. A backup that holds the last copy of a key in use is kept, however old it is.

import { rmSync } from "node:fs";
import { join } from "node:path";
import { keyId, privateKeysIn } from "../../core/x509/key.ts";
import type { NodeFiles } from "../host/files.ts";
import { noteChange } from "../host/run-record.ts";
import { writeState } from "../host/state-folder.ts";
import {
  backupFolder,
  backupIds,
  JOURNAL,
  type Journal,
  type JournalFile,
  readJournal,
  removeChange,
} from "./journal.ts";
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
 * Deletes from the backups each copy of these keys, and each earlier content of these key files, unless it is the last
 * copy of a key in use. The rest of a backup stays, and its journal says what is gone. Returns the deleted paths. Needs
 * the lock.
 */
export function purgeBackups(files: NodeFiles, keyIds: readonly string[], keyPaths: readonly string[]): string[] {
  const originals = keyPaths.map((path) => files.realPath(path));
  return backupIds(files).flatMap((id) => {
    const folder = backupFolder(files, id);
    const journal = journalOf(files, folder);
    const isUnwanted = (name: string, path: string): boolean =>
      journal?.files.some((file) => file.backup === name && originals.includes(file.path)) ||
      privateKeysIn(files.read(path) ?? "").some((key) => keyIds.includes(keyId(key)));
    const copies = files
      .list(folder)
      .map((name) => ({ name, path: files.realPath(join(folder, name)) }))
      .filter(
        ({ name, path }) => isUnwanted(name, path) && keysLostBy(files, [{ path }], journal?.certDir).length === 0,
      );
    if (journal && copies.length > 0) {
      const isPurged = ({ backup }: JournalFile): boolean => copies.some(({ name }) => name === backup);
      const marked: Journal = {
        ...journal,
        files: journal.files.map((file) => (isPurged(file) ? { ...file, purged: true } : file)),
      };
      writeState(files, join(folder, JOURNAL), marked);
    }
    for (const { path } of copies) {
      rmSync(files.hostPath(path));
      noteChange();
    }
    return copies.map(({ path }) => path);
  });
}

function journalOf(files: NodeFiles, folder: string): Journal | undefined {
  try {
    return readJournal(files, folder);
  } catch {
    // A damaged journal must not stop every later change. The node's own keys are guarded without it.
    return undefined;
  }
}
