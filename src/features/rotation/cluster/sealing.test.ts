import assert from "node:assert/strict";
import { createPublicKey } from "node:crypto";
import { test } from "node:test";
import { decodeJwt } from "jose";
import { makeAuthority, makeCredential, newKey } from "../../../../test/harness/pki.ts";
import { YEAR } from "../../../core/base/duration.ts";
import { generateKey, keyId } from "../../../core/x509/key.ts";
import { decodeRotation } from "../node/format.ts";
import { keyChangesOf } from "../plan/observation.ts";
import { createSuccessorCa, signSuccessors } from "../plan/succession.ts";
import {
  offeredChanges,
  openKeys,
  sealKeys,
  signKeyRequest,
  signOffer,
  verifyOffer,
  verifySuccessor,
} from "./sealing.ts";

const id = "one";
const ca = makeAuthority("ca");
const trusted = ca.certificate.publicKey;
const kubelet = makeCredential("system:node:worker1", ca);
const succession = await createSuccessorCa(ca, { validity: YEAR, crossSign: true, now: new Date() });
await signSuccessors({ authorities: [succession] });
const rotation = { id, compromised: false, authorities: [succession], tokens: { old: newKey(), next: newKey() } };
const UNSIGNED = /is not signed for this rotation by this node's cluster CA/;

for (const type of ["RSA-2048", "ECDSA-P256", "ECDSA-P384"] as const) {
  test(`holders of an ${type} CA key exchange the new keys, and none of the old`, async () => {
    const [caKey, recipient] = [await generateKey(type), newKey()];
    const sealed = await sealKeys(rotation, await signKeyRequest(id, recipient, caKey), caKey);
    const opened = await openKeys(id, sealed, recipient, createPublicKey(caKey));
    const { authorities, tokens } = decodeRotation(opened, "the seal", rotation.tokens.old);
    assert.deepEqual(
      [authorities[0].next.key, tokens.next].map(keyId),
      [succession.next.key, rotation.tokens.next].map(keyId),
    );
    assert.deepEqual([authorities[0].old.key, opened.tokens.old], [undefined, undefined]);
    await assert.rejects(openKeys(id, sealed, newKey(), createPublicKey(caKey)), /meant for another recipient/);
  });
}

test("an offer names the new keys and holds none", async () => {
  const offer = await signOffer(rotation, ca.key);
  assert.doesNotMatch(JSON.stringify(decodeJwt(offer)), /PRIVATE/);
  assert.deepEqual(offeredChanges(offer), keyChangesOf(rotation));
  const { authorities } = decodeRotation(await verifyOffer(id, offer, [trusted]), "the offer");
  assert.ok(authorities[0].next.certificate.equals(succession.next.certificate));
});

test("the key of a certificate from the cluster CA, or the token key, proves nothing", async () => {
  for (const key of [kubelet.key, rotation.tokens.old]) {
    const recipient = newKey();
    const request = await signKeyRequest(id, recipient, key);
    await assert.rejects(sealKeys(rotation, request, ca.key), UNSIGNED);
    await assert.rejects(verifyOffer(id, await signOffer(rotation, key), [trusted]), UNSIGNED);
    await assert.rejects(openKeys(id, await sealKeys(rotation, request, key), recipient, trusted), UNSIGNED);
  }
});

test("a message is good for one rotation and one purpose, and only as it was signed", async () => {
  const [offer, request] = [await signOffer(rotation, ca.key), await signKeyRequest(id, newKey(), ca.key)];
  await assert.rejects(verifyOffer("two", offer, [trusted]), UNSIGNED);
  await assert.rejects(sealKeys({ ...rotation, id: "two" }, request, ca.key), UNSIGNED);
  await assert.rejects(verifyOffer(id, request, [trusted]), UNSIGNED);
  const [header, , signature] = request.split(".");
  const [, otherKey] = (await signKeyRequest(id, newKey(), kubelet.key)).split(".");
  await assert.rejects(sealKeys(rotation, [header, otherKey, signature].join("."), ca.key), UNSIGNED);
});

test("a node that knows only one CA can tell whether that is the new one", async () => {
  const offer = await signOffer(rotation, ca.key);
  await verifySuccessor(id, offer, succession.next.certificate.publicKey);
  await assert.rejects(verifySuccessor(id, offer, trusted), UNSIGNED);
});

test("nothing is sealed when the old key has leaked", async () => {
  const request = await signKeyRequest(id, newKey(), ca.key);
  await assert.rejects(sealKeys({ ...rotation, compromised: true }, request, ca.key), /has leaked/);
});

test("a holder of the new key is given the old ones too, also when those have leaked", async () => {
  const [recipient, key] = [newKey(), succession.next.key];
  const sealed = await sealKeys(
    { ...rotation, compromised: true },
    await signKeyRequest(id, recipient, key, true),
    ca.key,
  );
  const { authorities, tokens } = decodeRotation(
    await openKeys(id, sealed, recipient, createPublicKey(key)),
    "the seal",
  );
  assert.deepEqual([authorities[0].old.key, tokens.old].map(keyId), [ca.key, rotation.tokens.old].map(keyId));
});
