import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeCredential } from "../../../test/harness/pki.ts";
import { DAY, later } from "../base/duration.ts";
import { graphOf } from "../trust/model.ts";
import { clockFault, expiryNotice } from "./clock.ts";

const now = new Date();
const future = { notBefore: later(now, 100 * DAY) };
const ca = makeAuthority();
const faultOf = (materials, time = now, changes = {}) => clockFault(graphOf(materials, [], []), time, changes)?.message;

test("the start of a CA, of a CA above it, or of an outside signer's certificate shows a clock to be behind", () => {
  assert.match(faultOf([ca], later(now, -DAY)), /ca is not valid for another 23h5\dm/);
  assert.match(faultOf([makeAuthority("ca", { issuer: makeAuthority("root", future) })]), /"CN=root", above ca,/);
  const foreign = { ...makeCredential("sni", makeAuthority("outside"), future), renewer: "external" };
  assert.match(faultOf([ca, foreign]), /sni, from "CN=outside",/);
});

test("neither the cluster's own leaves from the future nor a boot 400 days later is refused", () => {
  assert.equal(faultOf([ca, makeCredential("apiserver", ca, future)]), undefined);
  assert.equal(faultOf([ca, makeCredential("apiserver", ca)], later(now, 400 * DAY)), undefined);
});

test("a new CA from the future stops a rotation, but not its abort", () => {
  const next = makeAuthority("ca", future);
  assert.match(faultOf([ca], now, { incoming: [next.certificate] }), /the new CA/);
  assert.equal(faultOf([next], now, { leaving: [next.certificate] }), undefined);
});

test("an end is soon within 30 days, but not for a new certificate of 30 days", () => {
  const notice = (left) => expiryNotice({ name: "ca", end: later(now, left) }, now)?.message;
  assert.equal(notice(30 * DAY - 999), undefined);
  assert.match(notice(29 * DAY), /^ca expires soon, at .*Z, in 29d$/);
  assert.match(notice(-DAY), /^ca expired at .*Z, 1d ago$/);
});
