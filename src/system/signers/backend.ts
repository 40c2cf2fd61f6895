// What PKCS#11 and Vault have in common.
import type { KeyObject } from "node:crypto";
import { SECOND } from "../../core/base/duration.ts";
import { describeKey, type KeyType, keyId } from "../../core/x509/key.ts";
import { type Digest, SignerError } from "../../core/x509/signer.ts";

/** How long one request to a signer may take, unless a variable says otherwise. */
export const SIGNER_TIMEOUT: number = 20 * SECOND;

/** Signs a hash, and gives the signature in X.509's format. */
export type SignHash = (hash: Buffer, digest: Digest) => Promise<Buffer>;

/** In milliseconds: the time that a signer's access token has left, and the time that it was issued for. */
export interface TokenLife {
  readonly left: number;
  readonly lifetime: number;
}

/** One key in a signer. Every failure is a `SignerError`. */
export interface Backend {
  /** Finds the private half of `publicKey`. The result is for one run of signatures, and is not kept for later. */
  locate(publicKey: KeyObject): Promise<SignHash>;
  /** The newest public key, or undefined if the signer answers that it has no such key. */
  readPublicKey(): Promise<KeyObject | undefined>;
  /** Call it only for a key that does not exist. */
  create(type: KeyType): Promise<void>;
  /** Extends the access token's life where that is allowed. The result is undefined for one that does not expire. */
  renewToken?(): Promise<TokenLife | undefined>;
}

export function wrongKey(uri: string, wanted: KeyObject): SignerError {
  const key = `the ${describeKey(wanted)} key sha256:${keyId(wanted).slice(0, 16)}`;
  return new SignerError(uri, "wrong-key", `its key does not match the CA's certificate, which has ${key}`, {
    fix: "check the URI, and the CA's name before it; to replace the CA with that key, use: kubetrust rotate-ca",
  });
}
