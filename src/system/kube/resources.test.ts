import assert from "node:assert/strict";
import { test } from "node:test";
import { describeObject } from "./resources.ts";

test("an object without a name is described by its kind and namespace", () => {
  assert.equal(describeObject({ kind: "SubjectAccessReview" }, { name: "" }), "SubjectAccessReview");
  assert.equal(describeObject({ kind: "Event" }, { name: "", namespace: "default" }), "Event in default");
  assert.equal(describeObject({ kind: "Secret" }, { name: "tls", namespace: "web" }), "Secret web/tls");
});
