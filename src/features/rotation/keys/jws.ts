// Signs a JWT with a key in memory or in a signer. jose takes only the first kind.
import { KeyObject } from "node:crypto";
import { SignJWT } from "jose";
import { elementsOf } from "../../../core/x509/der.ts";
import { describeKey, publicHalf } from "../../../core/x509/key.ts";
import type { Digest, Signer } from "../../../core/x509/signer.ts";
import type { Generation } from "../plan/model.ts";

/** A private key, or the signer that holds it. */
export type MessageKey = KeyObject | Signer;

/** `size` is the length in bytes of each half of a signature. */
const CURVES: Readonly<Record<string, { readonly alg: string; readonly digest: Digest; readonly size: number }>> = {
  "ECDSA-P256": { alg: "ES256", digest: "sha256", size: 32 },
  "ECDSA-P384": { alg: "ES384", digest: "sha384", size: 48 },
  "ECDSA-P521": { alg: "ES512", digest: "sha512", size: 66 },
};

export function messageKeyOf(ca: Pick<Generation, "key" | "signer"> | undefined): MessageKey | undefined {
  return ca?.key ?? ca?.signer;
}

export function publicKeyOf(key: MessageKey): KeyObject {
  return key instanceof KeyObject ? publicHalf(key) : key.publicKey;
}

/** Earlier releases accept only PS256 from an RSA key, so a key in memory keeps to that. */
function algorithmOf(key: KeyObject): string {
  return CURVES[describeKey(key)]?.alg ?? (key.asymmetricKeyType === "ed25519" ? "EdDSA" : "PS256");
}

/** A signer pads as X.509 does, which for an RSA key is RS256. */
export function verifiableAlgorithms(key: KeyObject): string[] {
  return [algorithmOf(key), ...(key.asymmetricKeyType === "rsa" ? ["RS256"] : [])];
}

export async function signJwt(typ: string, claims: Record<string, unknown>, key: MessageKey): Promise<string> {
  if (key instanceof KeyObject)
    return await new SignJWT(claims).setProtectedHeader({ alg: algorithmOf(key), typ }).sign(key);
  const curve = CURVES[describeKey(key.publicKey)];
  const content = [{ alg: curve?.alg ?? "RS256", typ }, claims]
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  const signature = Buffer.from(await key.sign(Buffer.from(content), curve?.digest ?? "sha256"));
  return `${content}.${(curve ? sideBySide(signature, curve.size) : signature).toString("base64url")}`;
}

/** X.509 has the two numbers of an ECDSA signature in DER, and a JWS has them side by side at a fixed length. */
function sideBySide(der: Buffer, size: number): Buffer {
  const numbers = elementsOf(elementsOf(der)[0]?.content);
  return Buffer.concat(numbers.map(({ content }) => Buffer.concat([Buffer.alloc(size), content]).subarray(-size)));
}
