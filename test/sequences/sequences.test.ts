// needs: kubernetes
// takes: 60s
// Random sequences of commands and accidents on a real kubeadm tree. docs/design/testing.md says how to run more of them.
import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { createNode } from "../harness/lab.ts";
import { progress } from "../harness/progress.ts";
import { event, happen, recover } from "./events.ts";
import { World } from "./world.ts";

const count = Number(process.env.SEQUENCES ?? 60);
const seed = Number(process.env.SEQUENCES_SEED ?? 1);
const only = process.env.SEQUENCES_ONLY;

/** Each is a list of commands. A sequence begins after any of them, so that few events reach a deep state. */
const OPENINGS = [
  [
    "renew",
    "rotate-ca ca --until prepare",
    "rotate-ca --until trust",
    "rotate-ca --until switch",
    "rotate-ca --resume",
  ],
  ["rotate-ca all --compromised --until trust", "rotate-ca --until switch", "rotate-ca --abort"],
  [
    "rotate-ca etcd-ca sa --until prepare",
    "rotate-ca --until switch",
    "rotate-ca --resume",
    "rotate-ca sa --until trust",
  ],
];

test(`${count} random sequences lose no live key, trust no retired CA, and report no false success`, async (t) => {
  const node = await createNode({ kubelet: true });
  const stock = { disk: World.read(node), savedStates: [], retired: [] };
  const starts = [{ name: "a stock tree", checkpoint: stock }];
  for (const lines of OPENINGS) {
    const world = new World(node, stock);
    for (const line of lines) {
      await world.run(`${line}${line.startsWith("rotate-ca") ? " --yes" : ""}`.split(" "));
      starts.push({ name: world.story.join("\n  "), checkpoint: structuredClone(world.checkpoint()) });
    }
  }

  const sequence = fc.record({
    start: fc.constantFrom(...starts),
    events: fc.array(event, { minLength: 3, maxLength: 7 }),
    recovers: fc.boolean(),
  });
  const commands = { ok: 0, failed: 0, killed: 0 };
  const failures: string[] = [];
  const sequences = fc.sample(fc.noBias(sequence), { seed, numRuns: count });
  for (const [index, { start, events, recovers }] of sequences.entries()) {
    if (only !== undefined && index !== Number(only)) continue;
    const world = new World(node, start.checkpoint);
    try {
      for (const each of events) await happen(world, each);
      if (recovers) await recover(world);
    } catch (error) {
      const cause = error instanceof assert.AssertionError ? error.message : error.stack;
      failures.push([`sequence ${index} of seed ${seed}:`, start.name, "then:", ...world.story, cause].join("\n  "));
      if (failures.length >= 10) break;
    }
    for (const status of world.statuses) commands[status]++;
    progress(`sequence ${index}`);
  }
  t.diagnostic(`seed ${seed}, commands: ${JSON.stringify(commands)}`);
  assert.ok(failures.length === 0, failures.join("\n\n"));
  assert.ok(only !== undefined || Object.values(commands).every((each) => each > 0));
});
