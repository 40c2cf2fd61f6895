import assert from "node:assert/strict";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { NodeFiles } from "../host/files.ts";
import { makePrivateFolder, statePath, writeState } from "../host/state-folder.ts";
import { awaitedRestarts, pendingRestarts, recordPendingRestarts } from "./pending-restarts.ts";

test("the flags that several changes owe one component add up, and the later value wins", () => {
  const files = new NodeFiles(mkdtempSync(join(tmpdir(), "owed-")));
  makePrivateFolder(files, statePath(files));
  for (const flags of [{ a: "1", b: "1" }, undefined, { b: "2", c: null }]) {
    recordPendingRestarts(files, [{ consumer: "kube-controller-manager", reason: "a change", flags }]);
  }
  assert.deepEqual(pendingRestarts(files)[0]?.flags, { a: "1", b: "2", c: null });
});

test("a restart that was owed before a boot is owed no more, and its component is still awaited", () => {
  const files = new NodeFiles(mkdtempSync(join(tmpdir(), "owed-")));
  makePrivateFolder(files, statePath(files));
  const debt = { consumer: "kube-scheduler", reason: "a change", since: "2026-01-01T00:00:00Z", process: "earlier/7" };
  writeState(files, statePath(files, "owed.json"), { version: 1, restarts: [debt] });
  assert.deepEqual([pendingRestarts(files), awaitedRestarts(files)], [[], [debt]]);
});
