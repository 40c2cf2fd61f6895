// How a rotation crosses the API, whose readers and writers are not trusted with it.
//
// Every message is signed with the cluster CA's own key. A certificate from that CA would prove nothing, since each
// kubelet has one and the CSR API hands out more; nor would the service-account key, which signs tokens on request.
import { createHash, createPublicKey, type KeyObject } from "node:crypto";
import { CompactEncrypt, compactDecrypt, decodeJwt, jwtVerify, SignJWT } from "jose";
import { KubetrustError } from "../../input/errors.ts";
import { stringAt } from "../../input/yaml.ts";
import { encodeRotation } from "../../node/rotation/format.ts";
import type { Rotation } from "../../trust/rotation/model.ts";
import { describeKey, formatPublicKey, keyId } from "../../x509/key.ts";

type Purpose = "offer" | "successor" | "request" | "keys";

const SIGNATURES: Readonly<Record<string, string>> = {
  "ECDSA-P256": "ES256",
  "ECDSA-P384": "ES384",
  "ECDSA-P521": "ES512",
  ed25519: "EdDSA",
};
const SEAL = { alg: "ECDH-ES+A256KW", enc: "A256GCM" } as const;

/** Among an offer's key ids, that of the cluster CA which signed it. */
export const OLD_CA = "old-ca";

const typeOf = (purpose: Purpose): string => `kubetrust-${purpose}-v1`;
const algorithmOf = (key: KeyObject): string => SIGNATURES[describeKey(key)] ?? "PS256";

function sign(purpose: Purpose, id: string, claims: Record<string, unknown>, caKey: KeyObject): Promise<string> {
  return new SignJWT(claims)
    .setProtectedHeader({ alg: algorithmOf(caKey), typ: typeOf(purpose) })
    .setSubject(id)
    .sign(caKey);
}

/** The claims of a message for this purpose and this rotation, if one of `cas` (public keys) has signed it. */
async function verify(
  purpose: Purpose,
  id: string,
  message: string,
  cas: readonly KeyObject[],
): Promise<Record<string, unknown>> {
  for (const key of cas) {
    const expected = { algorithms: [algorithmOf(key)], typ: typeOf(purpose), subject: id };
    const verified = await jwtVerify(message, key, expected).catch(() => undefined);
    if (verified) return verified.payload;
  }
  throw new KubetrustError(`the ${purpose} in the API is not signed for this rotation by this node's cluster CA`, {
    fix: "find out who wrote it, and abort the rotation",
  });
}

/** The ids of the new keys, by the name of what they replace. */
export function newKeyIds({ authorities, tokens }: Rotation): Record<string, string> {
  const ids = authorities.map(({ name, next }) => [name, next.certificate.keyId]);
  return Object.fromEntries([...ids, ...(tokens ? [["sa", keyId(tokens.next)]] : [])]);
}

/** What every node may know: the ids of the new keys, and the cluster CA's certificates. */
export async function signOffer(rotation: Rotation, caKey: KeyObject): Promise<string> {
  const authorities = rotation.authorities.filter(({ name }) => name === "ca");
  const keys = { ...newKeyIds(rotation), [OLD_CA]: keyId(caKey) };
  const next = authorities[0]?.next.key;
  const successor = next && (await sign("successor", rotation.id, {}, next));
  const claims = { keys, successor, rotation: encodeRotation({ ...rotation, authorities }, "none") };
  return await sign("offer", rotation.id, claims, caKey);
}

/** The encoded rotation in an offer. */
export async function verifyOffer(id: string, offer: string, cas: readonly KeyObject[]): Promise<unknown> {
  return (await verify("offer", id, offer, cas)).rotation;
}

/** Throws unless `ca` is the offer's new CA. For a node that has never known the old one, and so can check no more. */
export async function verifySuccessor(id: string, offer: string, ca: KeyObject): Promise<void> {
  await verify("successor", id, stringAt(decodeJwt(offer), "successor") ?? "", [ca]);
}

/** The id that an offer gives for a key. Unverified: it may be compared with a key on disk, and no more. */
export function offeredKeyId(offer: string | undefined, name: string): string | undefined {
  try {
    return offer === undefined ? undefined : stringAt(decodeJwt(offer), "keys", name);
  } catch {
    return undefined;
  }
}

/** Asks for the new keys, sealed to `recipient`: an ECDH key that exists only in the memory of the asking agent. */
export function signRequest(id: string, recipient: KeyObject, caKey: KeyObject): Promise<string> {
  return sign("request", id, { key: formatPublicKey(recipient) }, caKey);
}

export function digestOf(request: string): string {
  return createHash("sha256").update(request).digest("hex");
}

/** The answer to a request from a holder of `caKey`. It is signed too, since anyone can encrypt to a public key. */
export async function sealKeys(rotation: Rotation, request: string, caKey: KeyObject): Promise<string> {
  if (rotation.compromised) throw new KubetrustError("a key that has leaked proves nothing, so none is sealed to it");
  const { key } = await verify("request", rotation.id, request, [createPublicKey(caKey)]);
  const signed = await sign("keys", rotation.id, { rotation: encodeRotation(rotation, "new") }, caKey);
  return await new CompactEncrypt(Buffer.from(signed)).setProtectedHeader(SEAL).encrypt(createPublicKey(String(key)));
}

/** The encoded rotation, with its new keys. */
export async function openKeys(id: string, sealed: string, recipient: KeyObject, ca: KeyObject): Promise<unknown> {
  const allowed = { keyManagementAlgorithms: [SEAL.alg], contentEncryptionAlgorithms: [SEAL.enc] };
  const { plaintext } = await compactDecrypt(sealed, recipient, allowed).catch(() => {
    throw new KubetrustError("the sealed keys in the API are damaged, or meant for another recipient");
  });
  return (await verify("keys", id, Buffer.from(plaintext).toString(), [ca])).rotation;
}
