import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { makeAuthority, makeCredential, newKey } from "../../../test/harness/pki.ts";
import { DAY, later, MINUTE, SECOND, YEAR } from "../base/duration.ts";
import { graphOf } from "../trust/model.ts";
import { deviation } from "./convergence.ts";
import { reissue } from "./reissue.ts";

const now = new Date();
const days = (count) => later(now, count * DAY);
const deviationOf = (ca, leaf, validity, at = now) => deviation(graphOf([ca, leaf], [], []), leaf, { validity }, at);

test("a certificate that was just issued fits for its whole life, whatever the CA's dates", () => {
  const span = fc.oneof(fc.integer({ min: 60, max: 7200 }), fc.integer({ min: 7200, max: (5 * YEAR) / SECOND }));
  const property = fc.property(span, span, fc.constantFrom(5 * MINUTE, YEAR), (asked, caLeft, caAge) => {
    const ca = makeAuthority("ca", { notBefore: later(now, -caAge), notAfter: later(now, caLeft * SECOND) });
    const validity = asked * SECOND;
    const leaf = reissue(makeCredential("leaf", ca), ca, { key: newKey(), validity, now });
    for (const at of [now, later(now, validity / 2)]) assert.equal(deviationOf(ca, leaf, validity, at), undefined);
  });
  fc.assert(property, { seed: 1, numRuns: 60 });
});

test("the whole lifetime is compared, and not the time that is left", () => {
  const ca = makeAuthority("ca", { notBefore: days(-1000) });
  const leaf = makeCredential("leaf", ca, { notBefore: days(-165), notAfter: days(200) });
  assert.equal(deviationOf(ca, leaf, YEAR), undefined);
  assert.equal(deviationOf(ca, leaf, 200 * DAY), "its lifetime is longer than 200d");
});

test("a certificate of an old kubeadm, which starts with its CA, has a lifetime of one year", () => {
  const ca = makeAuthority("ca", { notBefore: days(-1000) });
  const leaf = makeCredential("leaf", ca, { notBefore: days(-1000), notAfter: days(300) });
  assert.equal(deviationOf(ca, leaf, YEAR), undefined);
  assert.equal(deviationOf(ca, leaf, 2 * YEAR), "its lifetime is shorter than 2y");
});

test("a capped certificate is lengthened once its CA has been extended", () => {
  const ca = makeAuthority("ca", { notAfter: days(40) });
  const leaf = makeCredential("leaf", ca, { notAfter: ca.certificate.notAfter });
  assert.equal(deviationOf(ca, leaf, YEAR), undefined);
  assert.equal(deviationOf(ca, leaf, 10 * DAY), "its lifetime is longer than 10d");
  assert.equal(deviationOf(makeAuthority("ca", { key: ca.key }), leaf, YEAR), "its lifetime is shorter than 1y");
});

test("a spare certificate is never too long, since renewal would not shorten it", () => {
  const ca = makeAuthority();
  assert.equal(deviationOf(ca, { ...makeCredential("leaf", ca), isSpare: true }, DAY), undefined);
});
