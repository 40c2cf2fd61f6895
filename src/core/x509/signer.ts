import { type KeyObject, sign } from "node:crypto";
import { publicHalf } from "./key.ts";

export type Digest = "sha256" | "sha384" | "sha512";

/** A signing key, whose private half need not be readable. */
export interface Signer {
  readonly publicKey: KeyObject;
  /** Returns the signature in X.509's format: PKCS#1 v1.5 for RSA, and DER for ECDSA. `data` is not hashed yet. */
  sign(data: Uint8Array, digest: Digest): Promise<Uint8Array>;
}

/** The signer for a private key that is in memory. */
export function keySigner(key: KeyObject): Signer {
  return { publicKey: publicHalf(key), sign: async (data, digest) => sign(digest, data, key) };
}
