// How a hang is told from slow work: by how long nothing has advanced, on a clock that allows for a busy machine.
import { writeFileSync } from "node:fs";
import { availableParallelism, loadavg } from "node:os";
import { join } from "node:path";
import { context } from "./context.ts";

/** However busy the machine is, a wait lasts at most this many times its limit. So a hang always ends. */
const LONGEST_STRETCH = 6;

const reached = new Set<string>();
let steps = 0;

/** Where a suite leaves its latest step for the runner. */
export function progressFile(folder: string): string {
  return join(folder, "progress");
}

/**
 * Says that the suite has advanced, which starts the runner's limit anew, and that of every wait under way.
 * A step counts once in a test, so a polling loop may report each state that it sees.
 */
export function progress(step: string): void {
  if (reached.has(step)) return;
  reached.add(step);
  writeFileSync(progressFile(context().folder), `${++steps} ${step}`);
}

export function testEnded(name: string): void {
  reached.clear();
  progress(`the end of "${name}"`);
}

/**
 * Gives a function to poll, which is true once `latest` has stayed the same for `limit` milliseconds. While more
 * processes want to run than there are cores, that time passes more slowly, as their work does.
 */
export function watchForStall(limit: number, latest: () => unknown = () => steps): () => boolean {
  let [seen, polled, waited] = [latest(), performance.now(), 0];
  return () => {
    const [step, now] = [latest(), performance.now()];
    const stretch = Math.min(LONGEST_STRETCH, Math.max(1, loadavg()[0]! / availableParallelism()));
    waited = step === seen ? waited + (now - polled) / stretch : 0;
    [seen, polled] = [step, now];
    return waited > limit;
  };
}
