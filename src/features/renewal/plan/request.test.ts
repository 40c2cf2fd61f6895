import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { makeAuthority, makeCredential } from "../../../../test/harness/pki.ts";
import { DAY, HOUR, later, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { policyNotices, renewalTime, requireValidInterval } from "../../../core/issuance/policy.ts";
import { graphOf, withMaterials } from "../../../core/trust/model.ts";
import { planRenewal } from "./renewal.ts";
import { requestFor } from "./request.ts";

const ca = makeAuthority();
const leaf = makeCredential("leaf", ca);
const graphWith = (reload, credential = leaf, authority = ca) =>
  graphOf([authority, credential], [{ name: "server", reloads: new Map([["leaf", reload]]) }], []);
const renewedAt = async (graph, policy, now) =>
  (await planRenewal(graph, requestFor(graph, policy, now, true))).renewed;

test("whatever the settings, renewal comes at the announced time, and leaves a slow reader its delay", async () => {
  const seconds = (min, max) => fc.integer({ min, max }).map((each) => each * SECOND);
  const every = fc.option(seconds(2, 3600), { nil: undefined });
  const property = fc.asyncProperty(
    seconds(60, 3600),
    every,
    fc.constantFrom(0, 2000, MINUTE, 5 * MINUTE),
    async (validity, every, delay) => {
      const [policy, now] = [{ validity, every }, new Date()];
      const [{ after }] = await renewedAt(graphWith(delay), policy, now);
      const graph = withMaterials(graphWith(delay), [after]);
      const due = renewalTime(graph, policy, after);
      assert.ok(due > now && later(due, delay + 15 * SECOND) <= after.certificate.notAfter);
      assert.equal((await renewedAt(graph, policy, later(due, -1))).length, 0);
      assert.equal((await renewedAt(graph, policy, due)).length, 1);
    },
  );
  await fc.assert(property, { seed: 6, numRuns: 40 });
});

test("an interval must leave a minute, or a third of a very short lifetime", () => {
  for (const [validity, every] of [
    [HOUR, 59 * MINUTE],
    [90 * SECOND, MINUTE],
  ]) {
    requireValidInterval({ validity, every });
    assert.throws(() => requireValidInterval({ validity, every: every + SECOND }), /would let certificates expire/);
  }
});

test("a certificate that ends with its CA is not renewed ever faster", () => {
  const ending = makeAuthority("ca", { notAfter: later(new Date(), DAY) });
  const capped = makeCredential("leaf", ending, { notAfter: ending.certificate.notAfter });
  assert.equal(renewalTime(graphWith(0, capped, ending), { validity: 30 * DAY }, capped), undefined);
});

test("the user is told what will not be as asked", () => {
  const messages = (graph, policy) =>
    policyNotices(graph, policy)
      .map(({ message }) => message)
      .join("\n");
  assert.equal(messages(graphWith(5 * MINUTE), { validity: 15 * MINUTE, every: 10 * MINUTE }), "");
  assert.match(messages(graphWith(5 * MINUTE), { validity: 2 * MINUTE }), /gets 9m instead of 2m/);
  assert.match(messages(graphWith(0), { validity: 6 * HOUR, every: 5 * HOUR }), /sooner than every 5h: leaf/);
  assert.match(messages(graphWith(0, { ...leaf, renewer: "external" }), { validity: HOUR }), /^not renewed.*: leaf$/);
});
