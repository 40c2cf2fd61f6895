import assert from "node:assert/strict";
import { test } from "node:test";
import { MINUTE, SECOND } from "../../../core/base/duration.ts";
import { Rewrites } from "./rewrites.ts";

function repaired(times) {
  const rewrites = new Rewrites();
  for (let write = 0; write <= times; write++) rewrites.wrote("target", "ours", undefined, 0);
  return rewrites;
}

test("pauses start after five repairs, and grow from 30 seconds to 10 minutes", () => {
  const pauses = [4, 5, 6, 40].map((times) => repaired(times).pause("target", "ours", 0));
  assert.deepEqual(pauses, [0, 30 * SECOND, MINUTE, 10 * MINUTE]);
});

test("new content never waits", () => {
  assert.equal(repaired(9).pause("target", "rotated", 0), 0);
});

test("a rival is forgotten once the target has stayed right for 10 minutes", () => {
  const rewrites = repaired(9);
  rewrites.holds("target", "ours", 9 * MINUTE);
  assert.equal(rewrites.rival("target"), "another writer");
  rewrites.holds("target", "ours", 10 * MINUTE);
  assert.equal(rewrites.rival("target"), undefined);
});
