import assert from "node:assert/strict";
import { test } from "node:test";
import { reloadRule } from "./reload.ts";

test("an API server rereads its files never up to 1.16, each minute up to 1.22, and then at once", () => {
  for (const use of ["serving", "client-ca"] as const) {
    assert.deepEqual(
      [16, 17, 22, 23].map((minor) => reloadRule(use, [1, minor])),
      ["restart", 60_000, 60_000, 2000],
    );
  }
});
