import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeBundle, makeCredential } from "../../../test/harness/pki.ts";
import { graphOf } from "./model.ts";
import { brokenLinks, requireNoBrokenLinks } from "./plan.ts";

const now = new Date();
const [old, next] = [makeAuthority("old"), makeAuthority("next")];
const write = (...materials) => ({ action: "write", materials, reason: "test" });
const restart = (consumer) => ({ action: "restart", consumer, reason: "test" });
const wait = (duration) => ({ action: "wait", duration, reason: "test" });
const [both, reissue, retire] = [
  write(makeBundle("cas", old, next)),
  write(makeCredential("leaf", next)),
  write(makeBundle("cas", next)),
];

function graph({ leaf = makeCredential("leaf", old), rereads = false } = {}) {
  const consumers = [
    { name: "client", reloads: new Map([["leaf", 1000]]) },
    { name: "server", reloads: new Map([["cas", "restart"]]) },
  ];
  const link = { presenter: "client", credential: "leaf", verifier: "server", bundle: "cas", usage: "client", rereads };
  return graphOf([leaf, makeBundle("cas", old)], consumers, [link]);
}

const cases = [
  ["trust, restart, reissue, wait, retire", [both, restart("server"), reissue, wait(1000), retire], 0],
  ["a reissue before the verifier has restarted", [both, reissue], 1],
  ["a retirement before the presenter has reloaded", [both, restart("server"), reissue, wait(999), retire], 1],
  ["both files at once, while either process may hold the old", [write(...reissue.materials, ...retire.materials)], 1],
];
for (const [situation, steps, breaks] of cases) {
  test(`${situation}: ${breaks ? "refused" : "safe"}`, () =>
    assert.equal(brokenLinks(graph(), { steps }, now).length, breaks));
}

test("a restart of the verifier spares the wait only where the presenter rereads for each connection", () => {
  const steps = [both, restart("server"), reissue, restart("server"), retire];
  assert.deepEqual(
    [true, false].map((rereads) => brokenLinks(graph({ rereads }), { steps }, now).length),
    [0, 1],
  );
});

test("a refusal names the link and the step, unless the break is declared or was there before", () => {
  assert.throws(() => requireNoBrokenLinks(graph(), { steps: [retire] }, now), {
    message: /server \(trusting cas\) must accept client \(presenting leaf\)/,
    fix: /write cas/,
  });
  assert.deepEqual(brokenLinks(graph(), { steps: [retire], intends: () => true }, now), []);
  const expired = makeCredential("leaf", old, { notAfter: new Date(Date.now() - 1000) });
  assert.deepEqual(brokenLinks(graph({ leaf: expired }), { steps: [retire] }, now), []);
});
