import assert from "node:assert/strict";
import { test } from "node:test";
import { HOUR, MINUTE, SECOND } from "../../core/base/duration.ts";
import { atMost, ConflictBackoff, DOUBLING } from "./conflict-backoff.ts";

function repaired(times) {
  const backoff = new ConflictBackoff(DOUBLING);
  for (let write = 0; write <= times; write++) backoff.recordWrite("target", 0, "ours");
  return backoff;
}

test("pauses start after five repairs, and grow from 30 seconds to 10 minutes", () => {
  const pauses = [4, 5, 6, 40].map((times) => repaired(times).pause("target", 0, "ours"));
  assert.deepEqual(pauses, [0, 30 * SECOND, MINUTE, 10 * MINUTE]);
});

test("new content never waits", () => {
  assert.equal(repaired(9).pause("target", 0, "rotated"), 0);
});

test("another writer is forgotten once the target has stayed right for 10 minutes", () => {
  const backoff = repaired(9);
  backoff.recordIntact("target", 9 * MINUTE, "ours");
  assert.equal(backoff.otherWriter("target"), "another writer");
  backoff.recordIntact("target", 10 * MINUTE, "ours");
  assert.equal(backoff.otherWriter("target"), undefined);
});

test("with a limit for each window, a repair waits until the oldest has left the window", () => {
  const backoff = new ConflictBackoff(atMost(3, HOUR));
  const pauses = [0, 10, 20, 60].map((minute) => {
    backoff.recordWrite("target", minute * MINUTE);
    return backoff.pause("target", minute * MINUTE) / MINUTE;
  });
  assert.deepEqual(pauses, [0, 0, 40, 10]);
  assert.equal(backoff.pause("another target", 60 * MINUTE), 0);
});
