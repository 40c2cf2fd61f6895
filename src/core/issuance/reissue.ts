// Issues a credential's next certificate, with its key, chain and copies. Renewal and rotation share this code.
import type { KeyObject } from "node:crypto";
import { KubetrustError } from "../base/errors.ts";
import { distinct, issuersOf } from "../trust/bundle.ts";
import { type Authority, type Credential, locationsOf, type TrustGraph } from "../trust/model.ts";
import type { Notice } from "../trust/plan.ts";
import type { Certificate } from "../x509/certificate.ts";
import { detailsOf } from "../x509/details.ts";
import { identityOf, withSans } from "../x509/identity.ts";
import { generateKey, type KeyType, successorType } from "../x509/key.ts";
import { issue } from "./issuing.ts";
import type { SanChanges } from "./selection.ts";

export interface KeyChoice {
  readonly keepKey?: boolean | undefined;
  readonly keyType?: KeyType | undefined;
}

/** The credential's key, unless it is missing or does not match the certificate. */
export function usableKey({ certificate, key }: Credential): KeyObject | undefined {
  return key && certificate.matchesKey(key) ? key : undefined;
}

/** The name of another material that uses this credential's key file, and would break if the key changed. */
export function materialSharingKey(graph: TrustGraph, credential: Credential): string | undefined {
  const { name, keyLocation } = credential;
  const sharer = [...graph.materials.values()].find(
    (other) =>
      other.name !== name &&
      other.kind !== "bundle" &&
      locationsOf(other).some(({ path, entry }) => path === keyLocation.path && entry === keyLocation.entry),
  );
  return sharer?.name;
}

/** Why a new key can't be written: the credential's key file holds the key of another certificate, which needs it. */
export function foreignKeyFault(graph: TrustGraph, credential: Credential): Notice | undefined {
  const owner = graph.materials.get(materialSharingKey(graph, credential) ?? "");
  if (!owner || usableKey(credential) || (owner.kind === "credential" && !usableKey(owner))) return undefined;
  return {
    message: `cannot renew ${credential.name}: its key file, ${credential.keyLocation.path}, holds the key of ${owner.name}`,
    fix: "a component's flag names the wrong file; find it with: kubetrust doctor",
  };
}

export async function nextKey(graph: TrustGraph, credential: Credential, choice: KeyChoice): Promise<KeyObject> {
  const fault = foreignKeyFault(graph, credential);
  if (fault) throw new KubetrustError(fault.message, { fix: fault.fix, failure: "refused" });
  const kept = choice.keepKey || materialSharingKey(graph, credential) ? usableKey(credential) : undefined;
  return kept ?? generateKey(choice.keyType ?? successorType(credential.certificate.publicKey));
}

/**
 * The chain to send after a leaf: the certificates of its earlier chain that are still its issuers and, for a server,
 * the CA's cross-signed certificates. Expired certificates are left out.
 */
export function chainFor(
  leaf: Certificate,
  earlier: readonly Certificate[],
  authority: Pick<Authority, "crossSigned">,
  now: Date,
): Certificate[] {
  const serves = detailsOf(leaf).usages.includes("server");
  const chain = distinct([...(serves ? (authority.crossSigned ?? []) : []), ...issuersOf(leaf, earlier)]);
  return chain.filter(({ notAfter }) => notAfter > now);
}

export interface Reissue extends SanChanges {
  readonly key: KeyObject;
  readonly validity: number;
  readonly now: Date;
}

/** Issues a new certificate with the same identity from `authority`. */
export function reissue(credential: Credential, authority: Authority, order: Reissue): Credential {
  const { key, validity, now, addSans = [], removeSans = [] } = order;
  const identity = withSans(identityOf(credential.certificate), addSans, removeSans);
  const certificate = issue({ identity, key, validity, now }, authority);
  return { ...credential, certificate, key, chain: chainFor(certificate, credential.chain, authority, now) };
}

/**
 * Updates a copy from its source. If the kubelet rotates the source, the copy refers to that file and embeds nothing.
 */
export function copyFrom(copy: Credential, source: Credential): Credential {
  const { certificate, chain, key, location, keyLocation } = source;
  return { ...copy, certificate, chain, key, ...(source.renewer === "kubelet" && { location, keyLocation }) };
}
