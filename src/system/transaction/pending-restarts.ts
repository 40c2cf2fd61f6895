// Restarts that a change has made necessary and that have not happened yet.
import { rmSync } from "node:fs";
import { formatTime } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import type { FlagChanges } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { isOfThisBoot, listenerOn } from "../host/listeners.ts";
import { causeOf } from "../host/read-file.ts";
import { readState, statePath, writeState } from "./state.ts";

export interface PendingRestart {
  readonly consumer: string;
  readonly reason: string;
  /** What the restart is to write to its manifest. */
  readonly flags?: FlagChanges | undefined;
  /** Where the consumer listens, to tell one of its processes from the next. */
  readonly port?: number | undefined;
  /** When the first certificate ends that the consumer holds and does not reload. */
  readonly until?: string | undefined;
  /** It was healthy before the change, so it must be seen healthy again. Where this is missing, `process` tells. */
  readonly wasHealthy?: boolean | undefined;
}

export interface RecordedRestart extends PendingRestart {
  readonly since: string;
  /** The process that holds the old content, if one was running. */
  readonly process?: string | undefined;
  /** The change that it has not loaded, if that is the only one. */
  readonly change?: string | undefined;
}

interface OwedFile {
  readonly version: 1;
  readonly restarts: readonly RecordedRestart[];
}

const owedPath = (files: NodeFiles): string => statePath(files, "owed.json");

function recorded(files: NodeFiles): readonly RecordedRestart[] {
  return readState<OwedFile>(files, owedPath(files), 1)?.restarts ?? [];
}

/** A restart that someone else has made meanwhile, or a reboot, counts, unless it had flags to bring. */
function isOwed({ port, process, flags }: RecordedRestart): boolean {
  if (flags !== undefined || process === undefined) return true;
  return isOfThisBoot(process) && (listenerOn(port) ?? process) === process;
}

function isAwaited({ wasHealthy, process }: RecordedRestart): boolean {
  return wasHealthy ?? process !== undefined;
}

export function pendingRestarts(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter(isOwed);
}

/** The restarts, made or not, of components that were healthy. A new process is not enough to end one of these. */
export function awaitedRestarts(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter(isAwaited);
}

function unsettled(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter((each) => isOwed(each) || isAwaited(each));
}

function save(files: NodeFiles, restarts: readonly RecordedRestart[]): void {
  const state: OwedFile = { version: 1, restarts };
  try {
    if (restarts.length > 0) writeState(files, owedPath(files), state);
    else rmSync(files.hostPath(owedPath(files)), { force: true });
  } catch (cause) {
    throw new KubetrustError(`cannot write ${owedPath(files)}: ${causeOf(cause)}`, { cause });
  }
}

/** Call this after the files have changed: a process that started before then may hold the old content. */
export function recordPendingRestarts(files: NodeFiles, debts: readonly PendingRestart[], change?: string): void {
  if (debts.length === 0) return;
  const owed = new Map(unsettled(files).map((each) => [each.consumer, each]));
  const now = formatTime(new Date());
  for (const debt of debts) {
    const entry = owed.get(debt.consumer);
    const earlier = entry && isOwed(entry) ? entry : undefined;
    owed.set(debt.consumer, {
      ...debt,
      flags: debt.flags ? { ...earlier?.flags, ...debt.flags } : earlier?.flags,
      // An earlier time lies ahead if the clock has been set back since.
      since: earlier && earlier.since < now ? earlier.since : now,
      until: [earlier?.until, debt.until].sort()[0],
      wasHealthy: (entry && isAwaited(entry)) || debt.wasHealthy,
      process: listenerOn(debt.port),
      change: earlier ? undefined : change,
    });
  }
  save(files, [...owed.values()]);
}

/** For a consumer whose next start reads the new files. If it was healthy, it must still be seen so again. */
export function markRestartUnneeded(files: NodeFiles, consumer: string): void {
  const excused = (each: RecordedRestart): RecordedRestart => ({
    ...each,
    flags: undefined,
    wasHealthy: isAwaited(each),
    process: "none",
  });
  const restarts = unsettled(files).map((each) => (each.consumer === consumer ? excused(each) : each));
  save(
    files,
    restarts.filter((each) => each.consumer !== consumer || each.wasHealthy),
  );
}

export function clearPendingRestart(files: NodeFiles, consumer: string): void {
  if (!files.exists(owedPath(files))) return;
  save(
    files,
    unsettled(files).filter((each) => each.consumer !== consumer),
  );
}
