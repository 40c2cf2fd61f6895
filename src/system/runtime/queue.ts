import { HOUR, MINUTE } from "../../core/base/duration.ts";

export interface QueueOptions {
  /** Handles one key. It may return the milliseconds after which the key is due again. */
  readonly work: (key: string) => Promise<number | undefined>;
  readonly onError: (key: string, error: unknown, retryIn: number) => void;
  /** How many keys are handled at once; 1 by default. */
  readonly concurrency?: number;
}

const FIRST_RETRY = 100;
const LONGEST_RETRY = 5 * MINUTE;
/** All keys together get one retry in this many milliseconds, after a burst. */
const RETRY_SPACING = 50;
const RETRY_BURST = 100;

/**
 * A queue of keys to reconcile. A key is queued once however often it is added, and no two workers ever hold the same
 * key. A key that is added while it is being handled is handled again afterwards.
 */
export class WorkQueue {
  readonly #options: QueueOptions;
  readonly #waiting = new Set<string>();
  readonly #background = new Set<string>();
  readonly #running = new Map<string, Promise<void>>();
  readonly #again = new Set<string>();
  readonly #timers = new Map<string, { readonly at: number; readonly timer: NodeJS.Timeout }>();
  readonly #failures = new Map<string, number>();
  #nextRetry = -Infinity;
  #stopped = false;

  constructor(options: QueueOptions) {
    this.#options = options;
  }

  /** The keys that wait for a worker. */
  get depth(): number {
    return this.#waiting.size + this.#background.size + this.#again.size;
  }

  add(key: string): void {
    if (this.#stopped) return;
    this.#background.delete(key);
    (this.#running.has(key) ? this.#again : this.#waiting).add(key);
    this.#dispatch();
  }

  /** Queues the key behind every key from `add`, so that a resync of thousands never delays a repair. */
  addInBackground(key: string): void {
    if (this.#stopped || this.#waiting.has(key)) return;
    (this.#running.has(key) ? this.#again : this.#background).add(key);
    this.#dispatch();
  }

  /** If a key is given several delays, the one that ends first applies. */
  addAfter(key: string, delay: number): void {
    // Timers overflow after 24 days, and pause while a machine is suspended.
    const wait = Math.min(Math.max(delay, 0), HOUR);
    const at = performance.now() + wait;
    if (this.#stopped || (this.#timers.get(key)?.at ?? Infinity) <= at) return;
    this.#cancelTimer(key);
    const timer = setTimeout(() => {
      this.#timers.delete(key);
      this.add(key);
    }, wait);
    this.#timers.set(key, { at, timer });
  }

  /** Drops the queued keys, and resolves when the work in progress is done. */
  async stop(): Promise<void> {
    this.#stopped = true;
    for (const keys of [this.#waiting, this.#background, this.#again]) keys.clear();
    for (const key of this.#timers.keys()) this.#cancelTimer(key);
    await Promise.all(this.#running.values());
  }

  #cancelTimer(key: string): void {
    clearTimeout(this.#timers.get(key)?.timer);
    this.#timers.delete(key);
  }

  #dispatch(): void {
    while (this.#running.size < (this.#options.concurrency ?? 1)) {
      const keys = this.#waiting.size > 0 ? this.#waiting : this.#background;
      const [key] = keys;
      if (key === undefined) return;
      keys.delete(key);
      this.#running.set(key, this.#handle(key));
    }
  }

  async #handle(key: string): Promise<void> {
    // Work that needs no I/O would otherwise starve watches and lease renewals.
    await new Promise(setImmediate);
    this.#again.delete(key);
    this.#cancelTimer(key);
    try {
      const delay = this.#stopped ? undefined : await this.#options.work(key);
      this.#failures.delete(key);
      if (delay !== undefined) this.addAfter(key, delay);
    } catch (error) {
      const delay = this.#retryDelay(key);
      this.addAfter(key, delay);
      this.#options.onError(key, error, delay);
    }
    this.#running.delete(key);
    if (this.#again.delete(key)) this.#waiting.add(key);
    this.#dispatch();
  }

  #retryDelay(key: string): number {
    const failures = this.#failures.get(key) ?? 0;
    this.#failures.set(key, failures + 1);
    const now = performance.now();
    this.#nextRetry = Math.max(this.#nextRetry, now - RETRY_BURST * RETRY_SPACING) + RETRY_SPACING;
    return Math.max(Math.min(FIRST_RETRY * 2 ** failures, LONGEST_RETRY), this.#nextRetry - now);
  }
}
