// Whether a credential needs a new certificate, and why.
import type { Authority, Credential, TrustGraph } from "../trust/model.ts";
import { find } from "../trust/model.ts";
import { timeFault } from "../x509/verify.ts";
import { authorityExpiry, credentialDueAt } from "./lifetime.ts";
import { usableKey } from "./reissue.ts";

/** Why `credential` can't work as it is, or undefined if it can. */
export function defectOf(credential: Credential, authority: Authority | undefined, now: Date): string | undefined {
  const fault = timeFault(credential.certificate, now);
  if (fault) return fault.code === "expired" ? "it has expired" : "it is not valid yet";
  if (!usableKey(credential)) return "its key is missing or does not match";
  const hasOtherIssuer = authority && !credential.certificate.isSignedBy(authority.certificate);
  return hasOtherIssuer ? `it is not signed by the current ${authority.name}` : undefined;
}

/** Why `credential` needs a new certificate, or undefined while it is fine. */
export function renewalReason(graph: TrustGraph, credential: Credential, now: Date): string | undefined {
  const authority = find(graph, "authority", credential.authority);
  const defect = defectOf(credential, authority, now);
  if (defect || expiresWithAuthority(graph, credential)) return defect;
  return now >= credentialDueAt(graph, credential) ? "it is due" : undefined;
}

/**
 * Whether a certificate lasts as long as its CA. Renewal can't extend it, and would repeat at ever shorter intervals.
 */
export function expiresWithAuthority(graph: TrustGraph, { certificate, authority: name }: Credential): boolean {
  const authority = find(graph, "authority", name);
  return authority !== undefined && certificate.notAfter >= authorityExpiry(authority);
}
