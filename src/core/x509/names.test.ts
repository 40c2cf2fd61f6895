import assert from "node:assert/strict";
import { test } from "node:test";
import { coversHost, firstAddress, parseSan } from "./names.ts";

test("a name is an address or a DNS name by its form, however it is typed", () => {
  const cases = [
    [" 10.0.0.1 ", "ip 10.0.0.1"],
    ["[2001:DB8:0::1]", "ip 2001:db8::1"],
    ["::ffff:10.0.0.1", "ip 10.0.0.1"],
    ["IP:10.0.0.1", "ip 10.0.0.1"],
    ["DNS:API.Example.com.", "dns api.example.com"],
    ["*.apps.example.com", "dns *.apps.example.com"],
    ["bücher.example", "dns xn--bcher-kva.example"],
  ];
  for (const [text, expected] of cases) assert.equal(Object.values(parseSan(text)).join(" "), expected);
  for (const text of ["", "10.0.0.256", "010.0.0.1", "api:6443", "10.0.0.0/8", "a b", "a.*.b", "::1::"]) {
    assert.throws(() => parseSan(text), /cannot be a SAN/, text);
  }
});

test("a wildcard covers one label, and a DNS name never an address", () => {
  const sans = [parseSan("*.example.com"), { type: "dns", value: "10.0.0.1" }];
  const covered = ["A.example.com.", "example.com", "a.b.example.com", "10.0.0.1"].map((host) =>
    coversHost(sans, host),
  );
  assert.deepEqual(covered, [true, false, false, false]);
});

test("the API server's Service has the address after its network's", () => {
  const cidrs = ["10.96.0.0/12", "10.100.3.7/12", "fd00:10:96::/112", "::/0", "10.0.0.1/32", "10.0.0.0", "x/8"];
  assert.deepEqual(cidrs.map(firstAddress), [
    "10.96.0.1",
    "10.96.0.1",
    "fd00:10:96::1",
    "::1",
    undefined,
    undefined,
    undefined,
  ]);
});
