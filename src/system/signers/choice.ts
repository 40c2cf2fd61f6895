// Chooses a CA's signer from the setting and the node's record.
import type { Certificate } from "../../core/x509/certificate.ts";
import { type Signer, SignerError } from "../../core/x509/signer.ts";
import type { KeyRecord } from "./record.ts";
import { openSigner } from "./signer.ts";

/**
 * The record comes first, since a setting may still name the key from before a rotation. Such a setting is ignored if
 * the record shows that, and the CA has another key. Any other is used when the record's signer fails, as after a move.
 */
export function chooseSigner(
  ca: Certificate,
  record: KeyRecord,
  setting: string | undefined,
  hasKeyFile: boolean,
): Signer | undefined {
  const recorded = record.get(ca.keyId);
  const isOutdated = (hasKeyFile || recorded !== undefined) && [...record.values()].some((uri) => uri === setting);
  const uris = [recorded, isOutdated ? undefined : setting].filter((uri) => uri !== undefined);
  const [first, second] = uris.map((uri) => openSigner(uri, ca.publicKey));
  if (!first || !second) return first;
  return {
    publicKey: first.publicKey,
    uri: first.uri,
    sign: (data, digest) =>
      first.sign(data, digest).catch((error: unknown) => {
        if (!(error instanceof SignerError)) throw error;
        return second.sign(data, digest).catch((other: unknown) => {
          if (!(other instanceof SignerError)) throw other;
          throw new SignerError(error.uri, error.reason, `${error.detail}; and ${other.message}`, error);
        });
      }),
  };
}
