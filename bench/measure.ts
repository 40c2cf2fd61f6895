// What a benchmark measures with, and how it hands its rows to bench/run.ts.
import { appendFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { context, program, scratch } from "../test/harness/context.ts";
import { ok, type RunOptions, run } from "../test/harness/process.ts";

/** A command line that must succeed, or a function. */
type Work = string[] | (() => unknown);

/** The value that `share` (0 to 1) of the samples do not exceed. */
export function percentile(samples: number[], share: number): number {
  if (samples.length === 0) throw new Error("no samples");
  return samples.toSorted((a, b) => a - b)[Math.max(0, Math.ceil(share * samples.length) - 1)]!;
}

/**
 * The median milliseconds of each piece of work. They take turns, in alternating order, so that a change in the
 * machine's load falls on all alike. One first round warms the caches and is not counted.
 */
export async function medians<Name extends string>(
  works: Record<Name, Work>,
  { runs = 9, before }: { runs?: number; before?: (name: Name) => unknown } = {},
): Promise<Record<Name, number>> {
  const names = Object.keys(works) as Name[];
  const samples = new Map(names.map((name) => [name, [] as number[]]));
  for (let round = 0; round <= runs; round++) {
    for (const name of round % 2 ? names.toReversed() : names) {
      const work: Work = works[name];
      await before?.(name);
      const started = performance.now();
      await (Array.isArray(work) ? ok(run(work)) : work());
      if (round > 0) samples.get(name)!.push(performance.now() - started);
    }
  }
  return Object.fromEntries(names.map((name) => [name, percentile(samples.get(name)!, 0.5)])) as Record<Name, number>;
}

const megabytes = (kibibytes: string) => (Number(kibibytes) * 1024) / 1e6;

/** The peak resident memory in MB of a command that must succeed. Needs `time`. */
export async function peakMemory(argv: string[], options?: RunOptions): Promise<number> {
  const file = join(scratch(), "peak");
  await ok(run([program("time"), "--format=%M", `--output=${file}`, ...argv], options));
  return megabytes(readFileSync(file, "utf8"));
}

/** What a running process holds now and at its peak in MB, and the processor time that it has used in seconds. */
export function usage(pid: number): { memory: number; peakMemory: number; cpuSeconds: number } {
  const status = readFileSync(`/proc/${pid}/status`, "utf8");
  const field = (name: string) => megabytes(new RegExp(`^${name}:\\s+(\\d+)`, "m").exec(status)![1]!);
  const [user, system] = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1)!.split(" ").slice(11, 13);
  // Linux counts these in hundredths of a second.
  return { memory: field("VmRSS"), peakMemory: field("VmHWM"), cpuSeconds: (Number(user) + Number(system)) / 100 };
}

export interface Row {
  what: string;
  ours: number;
  /** Of `ours`, the baseline and `max`; `ms` by default. */
  unit?: string;
  /** The peer or floor, measured in the same run. */
  baseline?: { name: string; value: number };
  /** The target, as the most that `ours` divided by the baseline may be. */
  maxRatio?: number;
  /** The target, as the most that `ours` may be. */
  max?: number;
}

/** Adds a row to the table that `npm run bench` prints. */
export function report(row: Row): void {
  if (!Number.isFinite(row.ours + (row.baseline?.value ?? 0))) throw new Error(`${row.what}: not a measurement`);
  if (row.maxRatio !== undefined && !row.baseline) throw new Error(`${row.what}: a ratio needs a baseline`);
  appendFileSync(join(context().folder, "report"), `${JSON.stringify(row)}\n`);
}
