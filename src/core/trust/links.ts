import type { Certificate } from "../x509/certificate.ts";
import { keyId } from "../x509/key.ts";
import { type FaultCode, verifyChain } from "../x509/verify.ts";
import type { Link, Material, TrustGraph } from "./model.ts";

export interface LinkFault {
  readonly code: FaultCode | "key-mismatch" | "missing";
  readonly message: string;
  /** The certificate at fault. For `unknown-authority`, the highest one, whose issuer is missing. */
  readonly certificate?: Certificate;
}

/** Every fault that keeps a link from working with these two materials. All features check links with this function. */
export function faultsBetween(
  link: Link,
  presented: Material | undefined,
  trusted: Material | undefined,
  now: Date,
): LinkFault[] {
  if (link.usage === "token" && presented?.kind === "token-keys" && trusted?.kind === "token-keys") {
    const accepted = new Set(trusted.keys.map(keyId));
    if (presented.keys.every((key) => accepted.has(keyId(key)))) return [];
    return [
      { code: "key-mismatch", message: `${trusted.location.path} lacks the public key of ${presented.location.path}` },
    ];
  }
  if (link.usage === "token" || presented?.kind !== "credential" || trusted?.kind !== "bundle") {
    return [{ code: "missing", message: `${presented ? link.bundle : link.credential} is missing or unreadable` }];
  }
  const { certificate, chain, key } = presented;
  const { usage, name } = link;
  const { faults } = verifyChain(certificate, { intermediates: chain, roots: trusted.certificates, usage, name, now });
  if (!key || certificate.matchesKey(key)) return [...faults];
  const message = `the key in ${presented.keyLocation.path} is not the key of "${certificate.subject}"`;
  return [{ code: "key-mismatch", message, certificate }, ...faults];
}

/** The faults of a link, given the materials that are stored now. */
export function linkFaults(graph: TrustGraph, link: Link, now: Date): LinkFault[] {
  return faultsBetween(link, graph.materials.get(link.credential), graph.materials.get(link.bundle), now);
}
