// Signs and encrypts a rotation for transfer through the API, whose readers and writers are not trusted with it.
//
// Every message is signed with a key that only control-plane nodes hold: the cluster CA's own, or one of the new keys.
// A certificate from that CA would prove nothing, since each kubelet has one and the CSR API issues more.

import { createHash, createPublicKey, type KeyObject } from "node:crypto";
import { CompactEncrypt, compactDecrypt, decodeJwt, jwtVerify } from "jose";
import { KubetrustError } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { formatPublicKey, keyId } from "../../../core/x509/key.ts";
import { type MessageKey, messageKeyOf, publicKeyOf, signJwt, verifiableAlgorithms } from "../keys/jws.ts";
import { encodeRotation } from "../node/format.ts";
import type { Rotation } from "../plan/model.ts";
import { type KeyChange, keyChangesOf } from "../plan/observation.ts";
import { CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, TOKEN_KEY } from "../plan/targets.ts";

type Purpose = "offer" | "successor" | "request" | "keys" | "progress";

const SEAL = { alg: "ECDH-ES+A256KW", enc: "A256GCM" } as const;

/** In an offer's key ids, this entry is that of the cluster CA which signed the offer. */
const OLD_CA = "old-ca";

const typeOf = (purpose: Purpose): string => `kubetrust-${purpose}-v1`;

export function sign(
  purpose: Purpose,
  id: string,
  claims: Record<string, unknown>,
  caKey: MessageKey,
): Promise<string> {
  return signJwt(typeOf(purpose), { ...claims, sub: id }, caKey);
}

/** The claims of a message for this purpose and this rotation, if one of `keys` (public keys) has signed it. */
export async function verified(
  purpose: Purpose,
  id: string,
  message: string,
  keys: readonly KeyObject[],
): Promise<Record<string, unknown> | undefined> {
  for (const key of keys) {
    const expected = { algorithms: verifiableAlgorithms(key), typ: typeOf(purpose), subject: id };
    const result = await jwtVerify(message, key, expected).catch(() => undefined);
    if (result) return result.payload;
  }
  return undefined;
}

/** A message that anyone with write access to the API may have forged. It is refused, and is no fault of this node. */
export class UntrustedMessage extends KubetrustError {}

async function verify(
  purpose: Purpose,
  id: string,
  message: string,
  keys: readonly KeyObject[],
): Promise<Record<string, unknown>> {
  const claims = await verified(purpose, id, message, keys);
  if (claims) return claims;
  throw new UntrustedMessage(`the ${purpose} in the API is not signed for this rotation by this node's cluster CA`, {
    fix: "find out who wrote it, and abort the rotation",
  });
}

/** The claims of a message, without a check of its signature. */
export function unverified(message: string | undefined): Record<string, unknown> | undefined {
  try {
    return message === undefined ? undefined : decodeJwt(message);
  } catch {
    return undefined;
  }
}

/** The new key that signs a rotation's messages, which is that of its first target. A worker does not have it. */
export function newKeyOf({ authorities: [first], tokens }: Rotation): MessageKey | undefined {
  return first ? messageKeyOf(first.next) : tokens?.next;
}

/** Signs what every node may know: the ids of the old and new keys, and the cluster CA's certificates. */
export async function signOffer(rotation: Rotation, caKey: MessageKey): Promise<string> {
  const authorities = rotation.authorities.filter(({ name }) => name === CLUSTER_CA);
  const changes = keyChangesOf(rotation);
  const keys = {
    ...Object.fromEntries(changes.map(({ name, next }) => [name, next])),
    [OLD_CA]: keyId(publicKeyOf(caKey)),
  };
  const [next, newKey] = [messageKeyOf(authorities[0]?.next), newKeyOf(rotation)];
  const claims = {
    keys,
    oldKeys: Object.fromEntries(changes.map(({ name, old }) => [name, old])),
    signers: newKey && [caKey, newKey].map(publicKeyOf).map(formatPublicKey),
    // An earlier agent ignores `spec.newCAs`, and its offer lacks this.
    followsNewCas: true,
    successor: next && (await sign("successor", rotation.id, {}, next)),
    rotation: encodeRotation({ ...rotation, authorities }, "none"),
  };
  return await sign("offer", rotation.id, claims, caKey);
}

/** Whether the agent that made an offer knows of `spec.newCAs`. */
export function followsNewCas(offer: string): boolean {
  return unverified(offer)?.followsNewCas === true;
}

/** The encoded rotation in an offer. */
export async function verifyOffer(id: string, offer: string, cas: readonly KeyObject[]): Promise<unknown> {
  return (await verify("offer", id, offer, cas)).rotation;
}

/** Throws unless `ca` is the offer's new CA. A node that does not have the old CA can check no more than this. */
export async function verifySuccessor(id: string, offer: string, ca: KeyObject): Promise<void> {
  await verify("successor", id, stringAt(unverified(offer), "successor") ?? "", [ca]);
}

/** The last result is cached, because a rotation has one offer and every step reads it. */
let lastOffer: { readonly offer: string | undefined; readonly changes: readonly KeyChange[] } | undefined;

/**
 * The key ids in an offer, in the order of its targets. They are unverified, so use them only to compare with keys on
 * disk.
 */
export function offeredChanges(offer: string | undefined): readonly KeyChange[] {
  if (lastOffer && lastOffer.offer === offer) return lastOffer.changes;
  const claims = unverified(offer);
  const changes = [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, TOKEN_KEY].flatMap((name) => {
    const next = stringAt(claims, "keys", name);
    const old = name === CLUSTER_CA ? stringAt(claims, "keys", OLD_CA) : stringAt(claims, "oldKeys", name);
    return next ? [{ name, old, next }] : [];
  });
  lastOffer = { offer, changes };
  return changes;
}

/**
 * The public keys of the cluster CA that signed an offer, and of its new key. They are unverified, and an offer of
 * kubetrust 0.1.0 lacks them.
 */
export function offeredSigners(offer: string | undefined): { cluster: KeyObject; next: KeyObject } | undefined {
  try {
    const [cluster, next] = listAt(unverified(offer), "signers").map((pem) => createPublicKey(String(pem)));
    return cluster && next && { cluster, next };
  } catch {
    return undefined;
  }
}

/**
 * Signs a request for the keys, sealed to `recipient`: an ECDH key that exists only in the requesting agent's memory. A
 * node that joined the cluster after switch has the new keys, and asks for the old ones too, so that it can abort.
 */
export function signKeyRequest(id: string, recipient: KeyObject, key: MessageKey, withOld?: boolean): Promise<string> {
  return sign("request", id, { key: formatPublicKey(recipient), withOld }, key);
}

export function digestOf(request: string): string {
  return createHash("sha256").update(request).digest("hex");
}

/**
 * The answer to a request from a holder of `caKey` or of the new key. It is signed with that same key, since anyone
 * can encrypt to a public key.
 */
export async function sealKeys(rotation: Rotation, request: string, caKey: MessageKey | undefined): Promise<string> {
  for (const key of [newKeyOf(rotation), rotation.compromised ? undefined : caKey]) {
    const claims = key && (await verified("request", rotation.id, request, [publicKeyOf(key)]));
    if (!key || !claims) continue;
    const scope = valueAt(claims, "withOld") === true ? "all" : "new";
    const signed = await sign("keys", rotation.id, { rotation: encodeRotation(rotation, scope) }, key);
    const recipient = createPublicKey(String(claims.key));
    return await new CompactEncrypt(Buffer.from(signed)).setProtectedHeader(SEAL).encrypt(recipient);
  }
  throw new UntrustedMessage(
    rotation.compromised
      ? "the old key has leaked, so the new keys are sent only for a request that is signed with the new key"
      : "the request in the API is not signed for this rotation by this node's cluster CA",
  );
}

/** The encoded rotation, with its new keys. */
export async function openKeys(id: string, sealed: string, recipient: KeyObject, ca: KeyObject): Promise<unknown> {
  const allowed = { keyManagementAlgorithms: [SEAL.alg], contentEncryptionAlgorithms: [SEAL.enc] };
  const { plaintext } = await compactDecrypt(sealed, recipient, allowed).catch(() => {
    throw new UntrustedMessage("the sealed keys in the API are damaged, or meant for another recipient");
  });
  return (await verify("keys", id, Buffer.from(plaintext).toString(), [ca])).rotation;
}
