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
  const failures = [];
  // A long run goes on after a failure, so that it shows more than one.
  for (let seed = first; seed < first + runs && failures.length < 5; seed++) {
    const result = await simulate(seed).catch((error) => void failures.push(error));
    if (!result) continue;
    const { ending, events, controlPlanes, workers } = result;
    const size = controlPlanes === 3 && workers === 20 ? ["3 control planes and 20 workers"] : [];
    for (const each of [ending, ...events, ...size]) counts.set(each, (counts.get(each) ?? 0) + 1);
    progress(`seed ${seed}`);
  }
  for (const [what, count] of [...counts].sort()) t.diagnostic(`${count} × ${what}`);
  if (failures.length > 0) throw new AggregateError(failures, failures.map(({ message }) => message).join("\n"));
  if (runs >= 25) assert.ok(counts.get("Rotated") > runs / 4 && counts.get("Aborted") > runs / 10);
});
