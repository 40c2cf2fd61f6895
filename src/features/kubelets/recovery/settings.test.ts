import assert from "node:assert/strict";
import { test } from "node:test";
import { InputError } from "../../../core/base/errors.ts";
import { parseRecoveryLimit, parseRecoveryServer, RECOVERY_PORT } from "./settings.ts";

test("a server is a name or an address, with or without a port", () => {
  for (const [text, host, port = RECOVERY_PORT] of [
    [" cp1.example.com\n", "cp1.example.com"],
    ["192.0.2.10:1", "192.0.2.10", 1],
    ["2001:db8::1", "2001:db8::1"],
    ["[2001:db8::1]:2", "2001:db8::1", 2],
  ])
    assert.deepEqual(parseRecoveryServer(text), { host, port });
  for (const text of ["", "https://cp1", "cp1:0", "cp1:65536", "[cp1]"])
    assert.throws(() => parseRecoveryServer(text), InputError, text);
});

test("a limit is a duration above zero", () => {
  assert.equal(parseRecoveryLimit("1h"), 3_600_000);
  for (const text of ["0s", "true", ""]) assert.throws(() => parseRecoveryLimit(text), InputError, text);
});
