// A journal records one change, and is kept with that change's backup. docs/reference/node.md describes the format.
import { createHash } from "node:crypto";
import { rmSync } from "node:fs";
import { join } from "node:path";
import { formatStamp } from "../../core/base/duration.ts";
import type { NodeFiles } from "../host/files.ts";
import { readState, statePath } from "../host/state-folder.ts";
import type { PendingRestart } from "./pending-restarts.ts";

export const JOURNAL = "journal.json";

export interface JournalFile {
  /** The path, with every symbolic link resolved. */
  readonly path: string;
  readonly group: string;
  /** The SHA-256 of the content; absent where the file did not, or will not, exist. */
  readonly before?: string | undefined;
  readonly after?: string | undefined;
  /** The name of the old content's copy, beside the journal. */
  readonly backup?: string | undefined;
  /** That copy held a CA key, and was deleted when a key in a signer replaced it. */
  readonly purged?: boolean | undefined;
  readonly mode: number;
  readonly owner?: readonly [number, number] | undefined;
  /** The user with whose rights the file is read and replaced. */
  readonly user?: number | undefined;
}

/** What a change is, apart from its files. */
export interface ChangeInfo {
  /** The command that made it. */
  readonly command: string;
  readonly reason: string;
  /** False for a change that leaves no backup. */
  readonly keep: boolean;
  /** For a rollback, the change that it undid. */
  readonly undoes?: string | undefined;
  /** The discovery options with which the node was read. */
  readonly certDir?: string | undefined;
  readonly alsoUpdate?: readonly string[] | undefined;
  /** The restarts that are needed once the files are in place. */
  readonly restarts: readonly PendingRestart[];
}

export interface Journal extends ChangeInfo {
  readonly version: 1;
  /** A serial number and the time. The number orders changes, since the clock may go back. */
  readonly id: string;
  readonly time: string;
  readonly files: readonly JournalFile[];
}

export function hashOf(content: Buffer | string | undefined): string | undefined {
  return content === undefined ? undefined : createHash("sha256").update(content).digest("hex");
}

export function readJournal(files: NodeFiles, folder: string): Journal | undefined {
  return readState<Journal>(files, join(folder, JOURNAL), 1);
}

export function backupFolder(files: NodeFiles, id: string): string {
  return statePath(files, "backups", id);
}

/** Lists the backup ids, oldest first. */
export function backupIds(files: NodeFiles): string[] {
  return files
    .list(statePath(files, "backups"))
    .filter((name) => /^\d+-\d{8}T\d{6}Z$/.test(name))
    .sort((a, b) => Number.parseInt(a, 10) - Number.parseInt(b, 10));
}

export function nextId(files: NodeFiles, now: Date): string {
  const serial = Number.parseInt(backupIds(files).at(-1) ?? "0", 10) + 1;
  return `${String(serial).padStart(4, "0")}-${formatStamp(now)}`;
}

/** The changes whose backups are kept, newest first. */
export function listChanges(files: NodeFiles): Journal[] {
  return backupIds(files)
    .reverse()
    .flatMap((id) => readJournal(files, backupFolder(files, id)) ?? []);
}

/** Removes a change's folder. The journal is removed first, so that a partial backup never looks complete. */
export function removeChange(files: NodeFiles, folder: string): void {
  rmSync(join(files.hostPath(folder), JOURNAL), { force: true });
  rmSync(files.hostPath(folder), { recursive: true, force: true });
}
