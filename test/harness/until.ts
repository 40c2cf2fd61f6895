import { setTimeout as sleep } from "node:timers/promises";

/**
 * Waits until `condition` gives something truthy, and returns that. A condition that throws counts as "not yet";
 * the last such error is shown when `timeout` milliseconds have passed.
 */
export async function until<T>(
  condition: () => T | Promise<T>,
  what: string,
  timeout = 60_000,
): Promise<Exclude<NonNullable<T>, false>> {
  const deadline = performance.now() + timeout;
  for (let pause = 10; ; pause = Math.min(pause * 1.5, 400)) {
    let detail = "";
    try {
      const value = await condition();
      if (value) return value as Exclude<NonNullable<T>, false>;
    } catch (error) {
      detail = `: ${(error as Error).message}`;
    }
    if (performance.now() > deadline) throw new Error(`waited ${timeout / 1000} s in vain for ${what}${detail}`);
    await sleep(pause);
  }
}
