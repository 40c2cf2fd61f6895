// All writes to a node's files go through here: back up, stage, sync, rename. Every step needs the lock.

import * as fs from "node:fs";
import { basename, dirname, join } from "node:path";
import { formatTime } from "../../core/base/duration.ts";
import { codeOf, KubetrustError } from "../../core/base/errors.ts";
import type { FileWrite } from "../../core/trust/plan.ts";
import { asUser, withOwnRights } from "../host/account.ts";
import type { NodeFiles } from "../host/files.ts";
import { makeFolder } from "../host/make-folder.ts";
import { noteChange, notePossibleChange } from "../host/run-record.ts";
import { createDurably, makePrivateFolder, statePath, syncFolder, writeState } from "../host/state-folder.ts";
import { writeError } from "../host/write-error.ts";
import type { ExpectedContents } from "./assumptions.ts";
import {
  backupFolder,
  type ChangeInfo,
  hashOf,
  JOURNAL,
  type Journal,
  type JournalFile,
  nextId,
  readJournal,
  removeChange,
} from "./journal.ts";
import { requireKeysKept } from "./key-guard.ts";
import { recordPendingRestarts } from "./pending-restarts.ts";
import { pruneBackups } from "./pruning.ts";
import { requireWritable } from "./write-guard.ts";

const pendingFolder = (files: NodeFiles): string => statePath(files, "pending");

/** A file is staged beside its target, since a rename can't cross file systems. The dot hides it from the kubelet. */
function stagedPath(files: NodeFiles, { path }: JournalFile): string {
  const target = files.hostPath(path);
  return join(dirname(target), `.${basename(target)}.kubetrust`);
}

/** Whether a run was interrupted in the middle of a change, or is making one now. */
export function isInterrupted(files: NodeFiles): boolean {
  return files.list(pendingFolder(files)).includes(JOURNAL);
}

/**
 * Writes all of these files or none. Returns undefined, and writes nothing, if they have that content already.
 * `assumptions` are what the writes were planned from. They are checked first, and again just before the renames.
 */
export function commit(
  files: NodeFiles,
  writes: readonly FileWrite[],
  info: ChangeInfo,
  assumptions?: ExpectedContents,
): Journal | undefined {
  assumptions?.require();
  const changes = writes.flatMap((write, index) => {
    const path = files.realPath(write.path);
    const old = asUser(write.user, () => files.read(path));
    const [before, after] = [hashOf(old), hashOf(write.content)];
    if (before === after) return [];
    const stats = old && asUser(write.user, () => fs.statSync(files.hostPath(path)));
    const file: JournalFile = {
      path,
      group: write.group ?? path,
      before,
      after,
      backup: old && `${index}-${basename(path)}`,
      mode: stats ? stats.mode & 0o7777 : (write.mode ?? 0o600),
      owner: stats && [stats.uid, stats.gid],
      user: write.user,
    };
    if (write.user !== undefined && stats?.uid !== write.user)
      throw new KubetrustError(`${path} no longer belongs to user ${write.user}`, {
        fix: "nothing was changed",
        failure: "changed-meanwhile",
      });
    return [{ file, old, content: write.content }];
  });
  if (changes.length === 0) return undefined;
  requireWritable(
    files,
    changes.map(({ file }) => file.path),
    info.certDir,
  );
  const replacements = changes.map(({ file, content }) => ({ path: file.path, content }));
  requireKeysKept(files, replacements, info.certDir);
  const now = new Date();
  const entries = changes.map(({ file }) => file);
  const journal: Journal = { version: 1, id: nextId(files, now), time: formatTime(now), ...info, files: entries };

  let subject = statePath(files);
  try {
    const pending = makePrivateFolder(files, pendingFolder(files));
    makePrivateFolder(files, statePath(files, "backups"));
    for (const { file, old } of changes) if (old && file.backup) createDurably(join(pending, file.backup), old);
    writeState(files, join(pendingFolder(files), JOURNAL), journal);
    syncFolder(dirname(pending));
    for (const { file, content } of changes) {
      subject = file.path;
      if (content !== undefined) stage(files, file, content);
    }
    syncFolders(files, entries);
    subject = "the new files";
    const foreign = entries.find((file) => hashOf(files.read(file.path)) !== file.before);
    if (foreign)
      throw new KubetrustError(`another program has just changed ${foreign.path}`, { failure: "changed-meanwhile" });
    assumptions?.require();
    install(files, entries);
  } catch (cause) {
    const isUndone = undo(files, journal);
    if (!isUndone) notePossibleChange();
    const fix = isUndone
      ? "nothing was changed; correct the cause and run this again"
      : "run kubetrust again: it finishes or undoes this interrupted change";
    throw writeError(`cannot write ${subject}`, cause, fix);
  }
  noteChange();
  assumptions?.written(writes);
  try {
    finish(files, journal);
  } catch (cause) {
    throw writeError(
      `the new files are in place, but ${statePath(files)} can't be written`,
      cause,
      "correct the cause, then finish with: kubetrust restart",
    );
  }
  return journal;
}

/** Recovers from an interrupted change. It is undone if it had replaced no file yet, and finished otherwise. */
export function recover(files: NodeFiles): string | undefined {
  const pending = pendingFolder(files);
  if (!files.exists(pending)) return undefined;
  const journal = readJournal(files, pending);
  try {
    if (!journal?.files.some((file) => isReplaced(files, file))) {
      discard(files, journal);
      return journal && `undid the interrupted ${journal.command} of ${journal.time}`;
    }
    noteChange();
    for (const name of new Set(journal.files.map(({ group }) => group))) {
      const group = journal.files.filter((file) => file.group === name);
      const waiting = group.filter((file) => !isReplaced(files, file));
      // If another program has since written a file of this group, the group is left alone.
      if (waiting.some((file) => hashOf(files.read(file.path)) !== file.before)) continue;
      if (waiting.every((file) => isStaged(files, file))) install(files, waiting);
      else restore(files, group);
    }
    unstage(files, journal);
    finish(files, journal);
    return `finished the interrupted ${journal.command} of ${journal.time}`;
  } catch (cause) {
    throw writeError(`cannot finish the interrupted change in ${pending}`, cause);
  }
}

function isReplaced(files: NodeFiles, file: JournalFile): boolean {
  return hashOf(files.read(file.path)) === file.after;
}

function stage(files: NodeFiles, file: JournalFile, content: Buffer | string): void {
  const staged = stagedPath(files, file);
  const { owner } = file;
  asUser(file.user, () => {
    makeFolder(dirname(staged));
    fs.rmSync(staged, { force: true });
    createDurably(staged, content, (descriptor) => {
      const { uid, gid } = fs.fstatSync(descriptor);
      if (owner && (owner[0] !== uid || owner[1] !== gid)) withOwnRights(() => fs.fchownSync(descriptor, ...owner));
    });
  });
}

/** The folder may be another user's, so a staged file is never reached through a link. */
function withStaged<T>(files: NodeFiles, file: JournalFile, use: (descriptor: number) => T): T {
  const { O_RDONLY, O_NOFOLLOW, O_NONBLOCK } = fs.constants;
  return asUser(file.user, () => {
    const descriptor = fs.openSync(stagedPath(files, file), O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    try {
      return use(descriptor);
    } finally {
      fs.closeSync(descriptor);
    }
  });
}

function isStaged(files: NodeFiles, file: JournalFile): boolean {
  if (file.after === undefined) return true;
  try {
    return withStaged(files, file, (descriptor) => hashOf(fs.readFileSync(descriptor)) === file.after);
  } catch (error) {
    if (codeOf(error) === "ENOENT") return false;
    throw error;
  }
}

/** Sets all modes first, so that a key and its certificate are renamed back to back. */
function install(files: NodeFiles, entries: readonly JournalFile[]): void {
  const renames = entries.map((file) => {
    if (file.after !== undefined) withStaged(files, file, (descriptor) => fs.fchmodSync(descriptor, file.mode));
    return { staged: file.after && stagedPath(files, file), target: files.hostPath(file.path), user: file.user };
  });
  for (const { staged, target, user } of renames)
    asUser(user, () => (staged ? fs.renameSync(staged, target) : fs.rmSync(target, { force: true })));
}

/** Puts back the old content of those files that have the new one. */
function restore(files: NodeFiles, entries: readonly JournalFile[]): void {
  const reversed = entries.filter((file) => isReplaced(files, file)).map((file) => ({ ...file, after: file.before }));
  for (const file of reversed) {
    if (!file.backup) continue;
    const old = files.read(join(pendingFolder(files), file.backup));
    if (!old || hashOf(old) !== file.before)
      throw new KubetrustError(`the backup of ${file.path} is damaged`, { failure: "damaged" });
    stage(files, file, old);
  }
  install(files, reversed);
  syncFolders(files, reversed);
}

/** Returns false if the undo fails too. The journal is then kept for the next run. */
function undo(files: NodeFiles, journal: Journal): boolean {
  try {
    restore(files, journal.files);
    discard(files, journal);
    return true;
  } catch {
    return false;
  }
}

function unstage(files: NodeFiles, journal: Journal): void {
  for (const file of journal.files) asUser(file.user, () => fs.rmSync(stagedPath(files, file), { force: true }));
}

function discard(files: NodeFiles, journal: Journal | undefined): void {
  if (journal) unstage(files, journal);
  removeChange(files, pendingFolder(files));
}

function finish(files: NodeFiles, journal: Journal): void {
  syncFolders(files, journal.files);
  recordPendingRestarts(files, journal.restarts, journal.id);
  if (!journal.keep) {
    removeChange(files, pendingFolder(files));
    return;
  }
  // A restored state folder may lack the backups folder, or may already contain this change.
  makePrivateFolder(files, statePath(files, "backups"));
  removeChange(files, backupFolder(files, journal.id));
  fs.renameSync(files.hostPath(pendingFolder(files)), files.hostPath(backupFolder(files, journal.id)));
  pruneBackups(files);
}

function syncFolders(files: NodeFiles, entries: readonly JournalFile[]): void {
  for (const folder of new Set(entries.map(({ path }) => dirname(files.hostPath(path))))) syncFolder(folder);
}
