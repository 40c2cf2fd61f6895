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

/** All that keeps a link from working with these two materials. The one rule that every feature is built on. */
export function faultsBetween(
  link: Link,
  shown: Material | undefined,
  trusted: Material | undefined,
  now: Date,
): LinkFault[] {
  if (link.usage === "token" && shown?.kind === "token-keys" && trusted?.kind === "token-keys") {
    const accepted = new Set(trusted.keys.map(keyId));
    if (shown.keys.every((key) => accepted.has(keyId(key)))) return [];
    return [
      { code: "key-mismatch", message: `${trusted.location.path} lacks the public key of ${shown.location.path}` },
    ];
  }
  if (link.usage === "token" || shown?.kind !== "credential" || trusted?.kind !== "bundle") {
    return [{ code: "missing", message: `${shown ? link.bundle : link.credential} is missing or unreadable` }];
  }
  const { certificate, chain, key } = shown;
  const { usage, name } = link;
  const { faults } = verifyChain(certificate, { intermediates: chain, roots: trusted.certificates, usage, name, now });
  if (!key || certificate.matchesKey(key)) return [...faults];
  const message = `the key in ${shown.keyLocation.path} is not the key of "${certificate.subject}"`;
  return [{ code: "key-mismatch", message, certificate }, ...faults];
}

/** The faults of a link with what is stored now. */
export function linkFaults(graph: TrustGraph, link: Link, now: Date): LinkFault[] {
  return faultsBetween(link, graph.materials.get(link.credential), graph.materials.get(link.bundle), now);
}
