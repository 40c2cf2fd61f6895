// Decides when the agent's duties run.
import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, MINUTE, SECOND } from "../../../core/base/duration.ts";
import type { Log } from "../log.ts";
import type { Duty, DutyResult } from "./duty.ts";

/** No timer is set for longer, because timers pause while a machine is suspended and ignore changes to its clock. */
const TICK = SECOND;
const ROUND_INTERVAL = MINUTE;
const CLOCK_JUMP = 5 * SECOND;

export interface LoopOptions {
  readonly duties: readonly Duty[];
  readonly log: Log;
  /** Returns a value that changes whenever the node's files do. */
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
  /** The time of the next retry, on the monotonic clock. */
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
    if (Math.abs(jump) > CLOCK_JUMP) resetAfterClockJump(states, jump, options.log);
    const seen = stamp();
    for (const state of states) {
      if (!signal.aborted && performance.now() >= state.retryAt) await attempt(state, options);
    }
    await afterRound(failing());
    if (once && !states.some(({ progress }) => progress.unfinished)) break;
    await waitForNextRound(states, seen, offset, options);
  }
  for (const duty of duties) await duty.close?.();
  return failing().length === 0;
}

/** The offset changes only when the clock is set or the machine has been suspended. */
function clockOffset(): number {
  return Date.now() - performance.now();
}

/** Resets the back-off after a clock jump, since earlier failures may have been caused by the old time. */
function resetAfterClockJump(states: readonly State[], jump: number, log: Log): void {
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

/** Resolves when another round is needed. `seen` and `offset` were taken before the last round. */
async function waitForNextRound(
  states: readonly State[],
  seen: string,
  offset: number,
  options: LoopOptions,
): Promise<void> {
  const { stamp, signal } = options;
  const start = performance.now();
  const isDue = ({ duty, failures, retryAt, progress: { next } }: State): boolean =>
    failures > 0
      ? performance.now() >= retryAt
      : duty.hasPendingEvent?.() || (next !== undefined && Date.now() >= next.getTime());
  let previous = stamp();
  let unsettled = 0;
  while (await sleep(TICK, true, { signal }).catch(() => false)) {
    if (Math.abs(clockOffset() - offset) > CLOCK_JUMP) return;
    // Another program may have written a key but not yet its certificate, so wait briefly while files keep changing.
    const current = stamp();
    const isChanging = current !== previous && ++unsettled < 5;
    previous = current;
    if (!isChanging && (current !== seen || states.some(isDue) || performance.now() - start >= ROUND_INTERVAL)) return;
  }
}
