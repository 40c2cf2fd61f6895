import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority } from "../../../test/harness/pki.ts";
import { chooseSigner } from "./choice.ts";

const { certificate } = makeAuthority();
const [OLD, NEW] = ["vault://transit/old", "vault://transit/new"];
const chosen = (record, setting, hasKeyFile) =>
  chooseSigner(certificate, new Map(Object.entries(record)), setting, hasKeyFile)?.uri;

test("the record wins over a setting from before a rotation", () => {
  assert.equal(chosen({ [certificate.keyId]: NEW, earlier: OLD }, OLD, false), NEW);
});

test("a CA that a rotation has brought back to a file ignores the earlier signer", () => {
  assert.equal(chosen({ earlier: OLD }, OLD, true), undefined);
});

test("without a record the setting counts, even beside a key file", () => {
  assert.equal(chosen({}, NEW, true), NEW);
  assert.equal(chosen({}, undefined, false), undefined);
});
