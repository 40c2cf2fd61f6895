import assert from "node:assert/strict";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { NodeFiles } from "./files.ts";
import { owe, owedRestarts } from "./owed.ts";
import { makePrivateFolder, statePath } from "./state.ts";

test("the flags that several changes owe one component add up, and the later value wins", () => {
  const files = new NodeFiles(mkdtempSync(join(tmpdir(), "owed-")));
  makePrivateFolder(files, statePath(files));
  for (const flags of [{ a: "1", b: "1" }, undefined, { b: "2", c: null }]) {
    owe(files, [{ consumer: "kube-controller-manager", reason: "a change", flags }]);
  }
  assert.deepEqual(owedRestarts(files)[0]?.flags, { a: "1", b: "2", c: null });
});
