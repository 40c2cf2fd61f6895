import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeCredential } from "../../../test/harness/pki.ts";
import { selectNamed } from "./sni.ts";

const ca = makeAuthority();
const flag = (commonName: string, sans: string[], names: string[] = []) => ({
  certificate: makeCredential(commonName, ca, { sans }).certificate,
  names,
});

test("an exact name beats an earlier wildcard, which covers one label", () => {
  const [wildcard, exact] = [flag("w", ["*.corp.example"]), flag("e", ["api.corp.example"])];
  assert.equal(selectNamed([wildcard, exact], "API.corp.example"), exact);
  assert.equal(selectNamed([wildcard, exact], "db.corp.example"), wildcard);
  assert.equal(selectNamed([wildcard, exact], "eu.db.corp.example"), undefined);
});

test("of two flags for one name, the earlier counts, unless the later lists the name", () => {
  const flags = [flag("a", ["api.example"]), flag("b", ["api.example"])];
  assert.equal(selectNamed(flags, "api.example"), flags[0]);
  const listed = flag("c", [], ["api.example"]);
  assert.equal(selectNamed([...flags, listed], "api.example"), listed);
});

test("the common name selects a certificate, and an address only when the flag lists it", () => {
  const plain = flag("api.example", ["192.0.2.1"]);
  assert.equal(selectNamed([plain], "api.example"), plain);
  assert.equal(selectNamed([plain], "192.0.2.1"), undefined);
  const listed = { ...plain, names: ["192.0.2.1"] };
  assert.equal(selectNamed([listed], "192.0.2.1"), listed);
  assert.equal(selectNamed([listed], "api.example"), undefined);
});
