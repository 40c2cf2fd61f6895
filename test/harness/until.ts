import { setTimeout as sleep } from "node:timers/promises";
import { progress, watchForStall } from "./progress.ts";

/**
 * Waits until `condition` gives something truthy, and returns that. A condition that throws counts as "not yet";
 * the last such error is shown when `timeout` milliseconds have passed without progress.
 */
export async function until<T>(
  condition: () => T | Promise<T>,
  what: string,
  timeout = 60_000,
): Promise<Exclude<NonNullable<T>, false>> {
  const stalled = watchForStall(timeout);
  for (let pause = 10; ; pause = Math.min(pause * 1.5, 400)) {
    let detail = "";
    try {
      const value = await condition();
      if (value) {
        progress(`the wait for ${what}`);
        return value as Exclude<NonNullable<T>, false>;
      }
    } catch (error) {
      detail = `: ${(error as Error).message}`;
    }
    if (stalled()) throw new Error(`waited ${timeout / 1000} s in vain for ${what}${detail}`);
    await sleep(pause);
  }
}
