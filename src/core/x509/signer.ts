import { type KeyObject, sign } from "node:crypto";
import { type ErrorDetails, KubetrustError } from "../base/errors.ts";
import { publicHalf } from "./key.ts";

export type Digest = "sha256" | "sha384" | "sha512";

/** A signing key, whose private half need not be readable. */
export interface Signer {
  readonly publicKey: KeyObject;
  /** Where the key is, if it is in an HSM or Vault. It never holds a secret. */
  readonly uri?: string | undefined;
  /** Returns the signature in X.509's format: PKCS#1 v1.5 for RSA, and DER for ECDSA. `data` is not hashed yet. */
  sign(data: Uint8Array, digest: Digest): Promise<Uint8Array>;
}

/** The signer for a private key that is in memory. */
export function keySigner(key: KeyObject): Signer {
  return { publicKey: publicHalf(key), sign: async (data, digest) => sign(digest, data, key) };
}

export type SignerFailure =
  "unreachable" | "timeout" | "sealed" | "forbidden" | "pin" | "missing-key" | "wrong-key" | "settings" | "failed";

/** A key in an HSM or Vault can't be used now. */
export class SignerError extends KubetrustError {
  readonly uri: string;
  readonly reason: SignerFailure;
  /** The message without the URI. */
  readonly detail: string;

  constructor(uri: string, reason: SignerFailure, detail: string, details: ErrorDetails = {}) {
    super(`cannot use the key ${uri}: ${detail}`, { fix: details.fix, failure: "signer-unavailable" });
    this.uri = uri;
    this.reason = reason;
    this.detail = detail;
  }
}
