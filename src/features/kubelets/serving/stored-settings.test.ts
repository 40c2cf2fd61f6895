import assert from "node:assert/strict";
import { test } from "node:test";
import { kubeletEdit } from "./stored-settings.ts";

test("a step that removes a setting does not say that an upgrade must keep it", () => {
  assert.match(kubeletEdit(true).reason, /must keep it$/);
  assert.match(kubeletEdit(false).reason, /must not bring it back$/);
});
