// takes: 25s
// Random lives of a CARotation. ROTATION_RUNS sets how many, and ROTATION_SEED the first seed.
import assert from "node:assert/strict";
import { test } from "node:test";
import { progress } from "../harness/progress.ts";
import { simulate } from "./simulation/scenario.ts";

const first = Number(process.env.ROTATION_SEED ?? 0);
const runs = Number(process.env.ROTATION_RUNS ?? 80);

test("through joins, deaths, restarts and lost writes, no link breaks and a rotation ends truthfully", async (t) => {
  const counts = new Map<string, number>();
  for (let seed = first; seed < first + runs; seed++) {
    const { ending, events, controlPlanes, workers } = await simulate(seed);
    const size = controlPlanes === 3 && workers === 20 ? ["3 control planes and 20 workers"] : [];
    for (const each of [ending, ...events, ...size]) counts.set(each, (counts.get(each) ?? 0) + 1);
    progress(`seed ${seed}`);
  }
  for (const [what, count] of [...counts].sort()) t.diagnostic(`${count} × ${what}`);
  if (runs >= 25) assert.ok(counts.get("Rotated") > runs / 4 && counts.get("Aborted") > runs / 10);
});
