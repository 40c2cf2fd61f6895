// The refusals that a running cluster can't easily be made to show.
import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeCredential } from "../../../../test/harness/pki.ts";
import { DAY, later } from "../../../core/base/duration.ts";
import { Certificate } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { recordingRefusal, recoveryRefusal, standingOf } from "./rules.ts";

const now = new Date();
const [old, ca] = ["old", "ca"].map((name) => makeAuthority(name, { notBefore: later(now, -100 * DAY) }));
const trust = { roots: [ca.certificate], intermediates: [], leaked: [], now };
const node = { metadata: { name: "w", uid: "1" } };

function certificateOf(issuer, days, name = "w") {
  const dates = { notBefore: later(now, (days - 2) * DAY), notAfter: later(now, days * DAY) };
  return makeCredential(`system:node:${name}`, issuer, {
    organizations: ["system:nodes"],
    usages: ["client"],
    ...dates,
  }).certificate;
}

function reasonFor(recorded, { leaked = [], ...known } = {}) {
  const claim = {
    certificate: certificateOf(ca, -1),
    node,
    record: { certificate: recorded, leaked },
    hasRecordedKey: true,
  };
  return recoveryRefusal(claim, undefined, 30 * DAY, { ...trust, leaked, ...known })?.reason;
}

test("a record counts only while its CA is in use, and only for its own node", () => {
  assert.equal(reasonFor(certificateOf(old, -2), { roots: [old.certificate, ca.certificate] }), undefined);
  assert.equal(reasonFor(certificateOf(old, -2)), "retired-ca");
  assert.equal(reasonFor(certificateOf(ca, -2, "other")), "retired-ca");
});

test("a leaked CA that is still trusted during its rotation proves nothing", () => {
  const during = { roots: [old.certificate, ca.certificate], leaked: [old.certificate.keyId] };
  assert.equal(reasonFor(certificateOf(old, -2), during), "compromised");
  const claim = (issuer) => ({ certificate: certificateOf(issuer, 1), node, record: undefined, hasRecordedKey: false });
  assert.equal(recordingRefusal(claim(old), { ...trust, ...during })?.reason, "compromised");
  assert.equal(recordingRefusal(claim(ca), { ...trust, ...during }), undefined);
});

test("the extensions of a certificate that no trusted CA has signed are never decoded", () => {
  const der = Buffer.from(certificateOf(old, 1).der);
  // The tag of the list of extended key usages becomes that of an integer, so decoding would throw.
  der[der.indexOf(Buffer.from("300a06082b06010505070302", "hex"))] = 0x02;
  const certificate = new Certificate(der);
  assert.throws(() => detailsOf(certificate), /damaged extension/);
  assert.equal(standingOf(certificate, trust), "unknown");
});

test("a control plane whose clock is before the recorded certificate signs nothing", () => {
  assert.equal(reasonFor(certificateOf(ca, 10)), "clock");
});
