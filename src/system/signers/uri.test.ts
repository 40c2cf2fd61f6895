import assert from "node:assert/strict";
import { test } from "node:test";
import { InputError } from "../../core/base/errors.ts";
import { parseKeyUri } from "./uri.ts";

const QUERY = "?module-path=/lib/hsm.so&pin-source=file:/etc/pin";

test("a PKCS#11 URI is percent-decoded, and its id is bytes", () => {
  const uri = parseKeyUri(` pkcs11:token=My%20PKI;slot-id=0x10;object=a%3Bb;id=%00%Ff;type=private${QUERY}\n`);
  assert.deepEqual(Object.fromEntries(uri.token), { token: "My PKI", "slot-id": "16" });
  assert.deepEqual([uri.label, uri.id, uri.modulePath, uri.pinFile], ["a;b", "00ff", "/lib/hsm.so", "/etc/pin"]);
});

test("pin-source is a path or a file URI", () => {
  for (const source of ["/etc/pin", "file:/etc/pin", "file:///etc/pin", "file://localhost/etc/pin"])
    assert.equal(parseKeyUri(`pkcs11:object=a?module-path=/m.so&pin-source=${source}`).pinFile, "/etc/pin");
});

test("a Vault mount may have several parts", () => {
  const { mount, key } = parseKeyUri("vault://teams/a/transit/ca");
  assert.deepEqual([mount, key], [["teams", "a", "transit"], "ca"]);
});

test("a bad URI is refused with its cause, and no value is quoted", () => {
  for (const [text, cause] of [
    [`pkcs11:object=a${QUERY}&PIN-VALUE=s3cret`, /pin-value is refused/],
    [`pkcs11:object=a;pin=s3cret${QUERY}`, /does not read/],
    ["pkcs11:object=a?module-path=/m.so&pin-source=s3cret", /needs a pin-source/],
    ["pkcs11:object=a?module-path=/m.so&pin-source=|/bin/s3cret", /needs a pin-source/],
    ["pkcs11:token=pki", /names no key/],
    ["pkcs11:object=a?module-path=m.so", /needs a module-path/],
    [`pkcs11:object=a;object=b${QUERY}`, /object twice/],
    [`pkcs11:object=a;type=cert${QUERY}`, /must be private/],
    [`pkcs11:object=100%${QUERY}`, /two hex digits/],
    [`pkcs11:object=a%0A${QUERY}`, /control character/],
    ["pkcs11:object=a;module-path=/m.so", /does not belong before/],
    ["vault://ca", /not vault:\/\/MOUNT\/KEY/],
    ["vault://s3cret@host:8200/transit/ca", /not vault:\/\/MOUNT\/KEY/],
    ["vault://transit/../ca", /not vault:\/\/MOUNT\/KEY/],
    ["/etc/s3cret", /neither pkcs11: nor vault/],
    [`vault://transit/${"a".repeat(5000)}`, /limit of 4096/],
  ]) {
    assert.throws(
      () => parseKeyUri(text),
      (error) =>
        error instanceof InputError && cause.test(error.message) && !`${error.message}${error.fix}`.includes("s3cret"),
      text,
    );
  }
});
