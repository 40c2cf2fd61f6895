import { type KeyObject, sign } from "node:crypto";
import { publicHalf } from "./key.ts";

export type Digest = "sha256" | "sha384" | "sha512";

/** A key that can sign, whether or not it can be read. */
export interface Signer {
  readonly publicKey: KeyObject;
  /** The signature as X.509 has it: PKCS#1 v1.5 for RSA, and DER for ECDSA. `data` is not hashed yet. */
  sign(data: Uint8Array, digest: Digest): Promise<Uint8Array>;
}

/** The signer for a private key that is in memory. */
export function keySigner(key: KeyObject): Signer {
  return { publicKey: publicHalf(key), sign: async (data, digest) => sign(digest, data, key) };
}
