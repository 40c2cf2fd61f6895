import assert from "node:assert/strict";
import { generateKeyPairSync, sign } from "node:crypto";
import { test } from "node:test";
import { makeAuthority, newKey } from "../../../../test/harness/pki.ts";
import { DAY, HOUR, later, MINUTE, YEAR } from "../../../core/base/duration.ts";
import { SIGNER_NAMES } from "../../../core/trust/signer-names.ts";
import { EXTENSION_REQUEST } from "../../../core/x509/csr.ts";
import { element, objectId, sequence, TAGS, tagged } from "../../../core/x509/der.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { createCsr } from "../../../core/x509/issue.ts";
import { publicKeyInfo } from "../../../core/x509/key.ts";
import { formatPem, parsePem } from "../../../core/x509/pem.ts";
import { draftAnswer, lifetimeFor } from "./issuance.ts";
import { checkRequest, isWaiting } from "./requests.ts";

const identity = leafIdentity({ commonName: "ann", usages: ["client"] });
const pem = createCsr(identity, newKey());
const approved = { conditions: [{ type: "Approved", status: "True" }] };
const requestOf = (text = pem, signerName = SIGNER_NAMES.client) => ({
  metadata: { name: "r" },
  spec: { request: btoa(text), signerName, usages: ["client auth"] },
  status: approved,
});
const check = (text) => checkRequest(requestOf(text), SIGNER_NAMES.client);
const answerFrom = (authority) => draftAnswer(requestOf(), check(pem).content, authority, YEAR, new Date());

test("a request can shorten the cluster's lifetime, down to ten minutes", () => {
  assert.equal(lifetimeFor(undefined, HOUR), HOUR);
  assert.equal(lifetimeFor(2 * 3600, HOUR), HOUR);
  assert.equal(lifetimeFor(1800, HOUR), 30 * MINUTE);
  assert.equal(lifetimeFor(1, HOUR), 10 * MINUTE);
});

test("no certificate outlives its CA, and an expired CA answers nothing", () => {
  const ca = makeAuthority("ca", { notAfter: later(new Date(), DAY) });
  const [leaf, ...chain] = answerFrom(ca);
  assert.deepEqual([leaf.notAfter, chain], [ca.certificate.notAfter, []]);
  const dates = { notBefore: later(new Date(), -DAY), notAfter: later(new Date(), -HOUR) };
  assert.throws(() => answerFrom(makeAuthority("ca", dates)), /cannot sign with ca: .*expired/);
});

test("an intermediate CA follows the certificate, and its root does not", () => {
  const root = makeAuthority("root");
  const ca = { ...makeAuthority("ca", { issuer: root }), chain: [root.certificate] };
  assert.deepEqual(answerFrom(ca).slice(1), [ca.certificate]);
});

test("legacy-unknown is never taken up, nor a request that has failed", () => {
  const signers = Object.values(SIGNER_NAMES);
  assert.equal(isWaiting(requestOf(), signers), true);
  assert.equal(isWaiting(requestOf(pem, "kubernetes.io/legacy-unknown"), signers), false);
  const status = { conditions: [...approved.conditions, { type: "Failed", status: "True" }] };
  assert.equal(isWaiting({ ...requestOf(), status }, signers), false);
});

test("a request with CRLF or text around it is read, and an ambiguous or weak one is refused", () => {
  assert.equal(check(`a comment\r\n${pem.replaceAll("\n", "\r\n")}\r\n`).content.commonName, "ann");
  assert.match(check(pem + pem).fault, /exactly one/);
  assert.match(check(pem + " ".repeat(70_000)).fault, /larger than 64 KiB/);
  const weak = generateKeyPairSync("rsa", { modulusLength: 1024 }).privateKey;
  assert.match(check(createCsr(identity, weak)).fault, /key of the request is refused/);
});

test("a change to any byte of a request never changes what would be signed, and never throws", () => {
  const [{ der }] = parsePem(Buffer.from(pem), "request");
  const { content } = check(pem);
  for (let index = 0; index < der.length; index++) {
    const changed = Buffer.from(der);
    changed[index] ^= 1;
    const result = check(formatPem("CERTIFICATE REQUEST", changed));
    if (result.fault) continue;
    assert.deepEqual(result.content.rawSubject, content.rawSubject);
    assert.ok(result.content.publicKey.equals(content.publicKey));
  }
});

/** A request for one alternative name. `asSet` encodes the values of its attribute. */
function requestFor(name, asSet = (value) => element(TAGS.set, value)) {
  const { privateKey } = generateKeyPairSync("ed25519");
  const extensions = sequence(sequence(objectId("2.5.29.17"), element(TAGS.octets, sequence(name))));
  const attributes = tagged(0, sequence(objectId(EXTENSION_REQUEST), asSet(extensions)));
  const content = sequence(
    element(TAGS.integer, Buffer.of(0)),
    identity.rawSubject,
    publicKeyInfo(privateKey),
    attributes,
  );
  const signature = element(TAGS.bits, Buffer.of(0), sign(null, content, privateKey));
  return formatPem("CERTIFICATE REQUEST", sequence(content, sequence(objectId("1.3.101.112")), signature));
}

test("names in an attribute that Go skips, and so no approver sees, are refused", () => {
  const name = element(0x82, Buffer.from("kubernetes"));
  assert.deepEqual(check(requestFor(name)).content.dnsNames, ["kubernetes"]);
  for (const asSet of [
    (value) => Buffer.concat([Buffer.of(TAGS.set, 0x81, value.length), value]),
    (value) => element(TAGS.set, value, Buffer.of(TAGS.null, 0x81, 0)),
    (value) => element(TAGS.set, value, Buffer.of(0x1f, 0)),
  ])
    assert.match(check(requestFor(name, asSet)).fault ?? "accepted", /not strict DER/);
});

test("each IP address reaches the certificate with the bytes that were asked for", () => {
  const ca = makeAuthority("ca");
  const ipv6 = ["0", "1", "c0000214", "20010db8".padEnd(32, "0")].map((digits) => digits.padStart(32, "0"));
  for (const hex of ["c0000214", ...ipv6]) {
    const name = element(0x87, Buffer.from(hex, "hex"));
    const [leaf] = draftAnswer(requestOf(), check(requestFor(name)).content, ca, YEAR, new Date());
    assert.ok(leaf.draft.content.includes(sequence(name)), hex);
  }
});
