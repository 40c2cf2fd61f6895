// When the agent's duties run.
import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, MINUTE, SECOND } from "../../../core/base/duration.ts";
import type { Log } from "../log.ts";
import type { Duty, DutyResult } from "./duty.ts";

/** No timer is set for longer: timers stand still while a machine is suspended, and know nothing of its clock. */
const TICK = SECOND;
const ROUTINE = MINUTE;
const JUMP = 5 * SECOND;

export interface LoopOptions {
  readonly duties: readonly Duty[];
  readonly log: Log;
  /** Differs whenever the node's files have changed. */
  readonly stamp: () => string;
  readonly longestBackOff: number;
  /** Ends after the first round that leaves nothing unfinished. */
  readonly once: boolean;
  readonly signal: AbortSignal;
  readonly onFailure: (duty: string) => void;
  /** `failing` names the duties whose last run failed. */
  readonly afterRound: (failing: readonly string[]) => Promise<void>;
}

interface State {
  readonly duty: Duty;
  progress: DutyResult;
  failures: number;
  /** The wait after its next failure. */
  backOff: number;
  /** On the monotonic clock. */
  retryAt: number;
}

/** Runs until `signal` aborts. Returns whether every duty's last run succeeded. */
export async function runDuties(options: LoopOptions): Promise<boolean> {
  const { duties, once, signal, stamp, afterRound } = options;
  const states = duties.map((duty): State => ({ duty, progress: {}, failures: 0, backOff: SECOND, retryAt: 0 }));
  const failing = (): string[] => states.filter(({ failures }) => failures > 0).map(({ duty }) => duty.name);
  let offset = clockOffset();
  while (!signal.aborted) {
    const jump = clockOffset() - offset;
    offset += jump;
    if (Math.abs(jump) > JUMP) startAfresh(states, jump, options.log);
    const seen = stamp();
    for (const state of states) {
      if (!signal.aborted && performance.now() >= state.retryAt) await attempt(state, options);
    }
    await afterRound(failing());
    if (once && !states.some(({ progress }) => progress.unfinished)) break;
    await rest(states, seen, offset, options);
  }
  for (const duty of duties) await duty.close?.();
  return failing().length === 0;
}

/** Changes only when the clock is set, or the machine has slept. */
function clockOffset(): number {
  return Date.now() - performance.now();
}

/** What failed under the earlier clock says nothing about this one. */
function startAfresh(states: readonly State[], jump: number, log: Log): void {
  log.warn({ by: `${jump < 0 ? "-" : ""}${formatDuration(jump)}` }, "the clock jumped, or the machine slept");
  for (const state of states) {
    state.retryAt = 0;
    state.backOff = SECOND;
    state.duty.onClockJump?.();
  }
}

async function attempt(state: State, { log, longestBackOff, onFailure }: LoopOptions): Promise<void> {
  const duty = state.duty.name;
  try {
    state.progress = await state.duty.run();
    if (state.failures > 0) log.info({ duty }, "recovered");
    state.failures = 0;
    state.backOff = SECOND;
  } catch (error) {
    const delay = Math.min(state.backOff, longestBackOff);
    state.failures++;
    state.backOff = 2 * delay;
    state.progress = {};
    state.retryAt = performance.now() + delay;
    log.error({ duty, error, retryIn: formatDuration(delay) }, "failed");
    onFailure(duty);
  }
}

/** Returns when there is a reason for another round. `seen` and `offset` are from before the last one. */
async function rest(states: readonly State[], seen: string, offset: number, options: LoopOptions): Promise<void> {
  const { stamp, signal } = options;
  const start = performance.now();
  const isDue = ({ duty, failures, retryAt, progress: { next } }: State): boolean =>
    failures > 0
      ? performance.now() >= retryAt
      : duty.hasNews?.() || (next !== undefined && Date.now() >= next.getTime());
  let previous = stamp();
  let unsettled = 0;
  while (await sleep(TICK, true, { signal }).catch(() => false)) {
    if (Math.abs(clockOffset() - offset) > JUMP) return;
    // Another program may be between a key and its certificate, so files that are still changing get a moment.
    const current = stamp();
    const isChanging = current !== previous && ++unsettled < 5;
    previous = current;
    if (!isChanging && (current !== seen || states.some(isDue) || performance.now() - start >= ROUTINE)) return;
  }
}
