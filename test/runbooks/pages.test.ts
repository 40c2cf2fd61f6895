// takes: 2s
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { test } from "node:test";
import { readBlocks } from "../harness/guide.ts";
import { repository } from "../harness/lab.ts";
import { abridge, matches } from "../harness/transcript.ts";

function sourcesIn(folder: string): string {
  const files = readdirSync(join(repository, folder));
  return files.map((file) => readFileSync(join(repository, folder, file), "utf8")).join("\n");
}

test("every runbook has a test, and a scenario if it has commands for real nodes", () => {
  const [tests, scenarios] = [sourcesIn("test/runbooks"), sourcesIn("test/machines")];
  for (const file of readdirSync(join(repository, "docs/runbooks"))) {
    const name = basename(file, ".md");
    assert.ok(tests.includes(`openRunbook("${name}")`), `no test opens ${file}`);
    const forRealNodes = readBlocks(`docs/runbooks/${file}`).filter(({ tags }) => tags.includes("real-node"));
    assert.ok(forRealNodes.length === 0 || scenarios.includes(`new Runbook("${name}")`), `no scenario opens ${file}`);
  }
});

for (const [situation, real, shown, expected] of [
  ["other times and widths", "ca   2027-01-02T03:04:05Z  364d 23h", "ca 2030-05-06T07:08:09Z 9y", true],
  ["another hash", "sha256:0123456789abcdef", "sha256:fedcba9876543210", true],
  ["restarts in another order", "restarting b\nrestarting a\ndone", "restarting a\nrestarting b\ndone", true],
  ["omitted lines", "a\nb\nc\nd\ne", "a\n...\nc\n...", true],
  ["another word", "renewed 11 certificates", "kept 11 certificates", false],
  ["another count", "renewed 11 certificates", "renewed 10 certificates", false],
  ["another address", "192.0.2.10", "192.0.2.11", false],
  ["one more line", "a\nb", "a", false],
  ["one more line after an omission", "a\nb\nc", "...\nb", false],
  ["other lines in another order", "a\nb", "b\n...\na", false],
] as const) {
  test(`output with ${situation} ${expected ? "matches" : "does not match"}`, () => {
    assert.equal(matches(real, shown), expected);
  });
}

test("an update keeps the omissions", () => {
  const real = "Plan\nfirst file\nthe key is kept\nlast file\nAll done.";
  assert.equal(abridge(real, "Plan:\n...\nkey is kept\n...\nDone."), "Plan\n...\nthe key is kept\n...\nAll done.");
});
