// Records the restarts that a change has made necessary and that have not happened yet.
import { rmSync } from "node:fs";
import { formatTime } from "../../core/base/duration.ts";
import type { FlagChanges } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { isOfThisBoot, listenerOn } from "../host/listeners.ts";
import { readState, statePath, writeState } from "../host/state-folder.ts";
import { writeError } from "../host/write-error.ts";

export interface PendingRestart {
  readonly consumer: string;
  readonly reason: string;
  /** The flags that the restart must write to the consumer's manifest. */
  readonly flags?: FlagChanges | undefined;
  /** The consumer's port, which is used to tell its old process from a new one. */
  readonly port?: number | undefined;
  /** The earliest expiry among the certificates that the consumer holds and does not reload. */
  readonly until?: string | undefined;
  /**
   * The consumer was healthy before the change, so it must be seen healthy again. If this is absent, a recorded
   * `process` implies it.
   */
  readonly wasHealthy?: boolean | undefined;
}

export interface RecordedRestart extends PendingRestart {
  readonly since: string;
  /** The process that holds the old content, if one was running. */
  readonly process?: string | undefined;
  /** The id of the change that the consumer has not loaded, if there is only one. */
  readonly change?: string | undefined;
}

interface PendingRestartsFile {
  readonly version: 1;
  readonly restarts: readonly RecordedRestart[];
}

const pendingPath = (files: NodeFiles): string => statePath(files, "owed.json");

function recorded(files: NodeFiles): readonly RecordedRestart[] {
  return readState<PendingRestartsFile>(files, pendingPath(files), 1)?.restarts ?? [];
}

/** A reboot, or a restart by someone else, completes a pending restart, unless that restart has flags to set. */
function isPending({ port, process, flags }: RecordedRestart): boolean {
  if (flags !== undefined || process === undefined) return true;
  return isOfThisBoot(process) && (listenerOn(port) ?? process) === process;
}

function isAwaited({ wasHealthy, process }: RecordedRestart): boolean {
  return wasHealthy ?? process !== undefined;
}

export function pendingRestarts(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter(isPending);
}

/** The restarts, done or not, of components that were healthy. A new process clears one only once it is healthy. */
export function awaitedRestarts(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter(isAwaited);
}

function unsettled(files: NodeFiles): RecordedRestart[] {
  return recorded(files).filter((each) => isPending(each) || isAwaited(each));
}

function save(files: NodeFiles, restarts: readonly RecordedRestart[]): void {
  const state: PendingRestartsFile = { version: 1, restarts };
  try {
    if (restarts.length > 0) writeState(files, pendingPath(files), state);
    else rmSync(files.hostPath(pendingPath(files)), { force: true });
  } catch (cause) {
    throw writeError(`cannot write ${pendingPath(files)}`, cause);
  }
}

/** Call this after the files have changed: a process that started before then may hold the old content. */
export function recordPendingRestarts(files: NodeFiles, restarts: readonly PendingRestart[], change?: string): void {
  if (restarts.length === 0) return;
  const byConsumer = new Map(unsettled(files).map((each) => [each.consumer, each]));
  const now = formatTime(new Date());
  for (const restart of restarts) {
    const entry = byConsumer.get(restart.consumer);
    const earlier = entry && isPending(entry) ? entry : undefined;
    byConsumer.set(restart.consumer, {
      ...restart,
      flags: restart.flags ? { ...earlier?.flags, ...restart.flags } : earlier?.flags,
      // The earlier time is in the future if the clock has since been set back.
      since: earlier && earlier.since < now ? earlier.since : now,
      until: [earlier?.until, restart.until].sort()[0],
      wasHealthy: (entry && isAwaited(entry)) || restart.wasHealthy,
      process: listenerOn(restart.port),
      change: earlier ? undefined : change,
    });
  }
  save(files, [...byConsumer.values()]);
}

/** Cancels the restart of a consumer whose next start reads the new files. If it was healthy, it is still awaited. */
export function markRestartUnneeded(files: NodeFiles, consumer: string): void {
  const cancelled = (each: RecordedRestart): RecordedRestart => ({
    ...each,
    flags: undefined,
    wasHealthy: isAwaited(each),
    process: "none",
  });
  const restarts = unsettled(files).map((each) => (each.consumer === consumer ? cancelled(each) : each));
  save(
    files,
    restarts.filter((each) => each.consumer !== consumer || each.wasHealthy),
  );
}

export function clearPendingRestart(files: NodeFiles, consumer: string): void {
  if (!files.exists(pendingPath(files))) return;
  save(
    files,
    unsettled(files).filter((each) => each.consumer !== consumer),
  );
}
