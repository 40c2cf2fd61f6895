import assert from "node:assert/strict";
import { test } from "node:test";
import { isAllowedKey, parseAllowedSigner } from "./allowed.ts";

const token = (path: string, module = "/lib/hsm.so", pin = "/etc/pin") =>
  `pkcs11:${path}?module-path=${module}&pin-source=file:${pin}`;

test("a key is allowed only if all of its URI but the end of its name is as in a pattern", () => {
  const allowed = ["vault://transit/prod-*", "vault://other/exact", token("token=pki;object=*")];
  for (const uri of ["vault://transit/prod-2", "vault://other/exact", token("object=ca;token=pki")])
    assert.ok(isAllowedKey(uri, allowed), uri);
  for (const uri of [
    "file",
    "vault://transit/test-2",
    "vault://transit/prod-2/key",
    "vault://other/exact-2",
    token("token=other;object=ca"),
    token("object=ca"),
    token("token=pki;object=ca", "/lib/other.so"),
    token("token=pki;object=ca", "/lib/hsm.so", "/etc/other"),
  ])
    assert.ok(!isAllowedKey(uri, allowed), uri);
  assert.ok(isAllowedKey("file", ["file"]));
  assert.ok(!isAllowedKey("vault://transit/file", ["file"]));
});

test("a pattern has one * at most, at the end of the key's name", () => {
  for (const text of ["vault://*/key", "vault://transit/*-ca", token("object=*", "/lib/*"), token("token=*;object=a")])
    assert.throws(() => parseAllowedSigner(text), /only at the end of the key's name/, text);
  assert.equal(parseAllowedSigner(" vault://transit/* \n"), "vault://transit/*");
});
