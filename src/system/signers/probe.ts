// Asks a node's signers whether they can sign.
import { randomUUID } from "node:crypto";
import { KubetrustError } from "../../core/base/errors.ts";
import { type Authority, allOf, type TrustGraph } from "../../core/trust/model.ts";
import type { Signer } from "../../core/x509/signer.ts";

export type RemoteAuthority = Authority & { readonly signer: Signer & { readonly uri: string } };

/** The CAs whose keys are in an HSM or Vault. */
export function remoteAuthorities(graph: TrustGraph): RemoteAuthority[] {
  return allOf(graph, "authority").filter((each): each is RemoteAuthority => each.signer?.uri !== undefined);
}

/**
 * Why the signer can't sign now, or undefined if it can. Only a signature shows that, so it signs a line of text, which
 * can't be read as a certificate or a token.
 */
export function probeSigner(signer: Signer): Promise<KubetrustError | undefined> {
  return signingError(() => signer.sign(Buffer.from(`kubetrust checks this signer: ${randomUUID()}`), "sha256"));
}

/** Why `sign` failed, if it did. */
export async function signingError(sign: () => Promise<unknown>): Promise<KubetrustError | undefined> {
  try {
    await sign();
    return undefined;
  } catch (error) {
    if (error instanceof KubetrustError) return error;
    throw error;
  }
}
