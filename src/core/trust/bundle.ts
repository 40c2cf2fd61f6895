import type { Certificate } from "../x509/certificate.ts";

/**
 * The first certificate stays first, since kubeadm reads only that one. The others follow in the order
 * of their fingerprints, without duplicates, so the same CAs always give the same bytes.
 */
export function canonicalBundle(certificates: readonly Certificate[]): Certificate[] {
  const [primary, ...others] = distinct(certificates);
  return primary ? [primary, ...others.sort((a, b) => (a.fingerprint < b.fingerprint ? -1 : 1))] : [];
}

/** Removes certificates with the same DER, keeping the order of first appearance. */
export function distinct(certificates: readonly Certificate[]): Certificate[] {
  return [...new Map(certificates.map((certificate) => [certificate.fingerprint, certificate])).values()];
}

/** The certificates of `wanted` that `bundle` lacks. */
export function missingFrom(bundle: readonly Certificate[], wanted: readonly Certificate[]): Certificate[] {
  const present = new Set(bundle.map((certificate) => certificate.fingerprint));
  return wanted.filter((certificate) => !present.has(certificate.fingerprint));
}

/** The issuers of `certificate` in `pool`, nearest first. If a CA has two certificates, the later to expire is used. */
export function issuersOf(certificate: Certificate, pool: readonly Certificate[]): Certificate[] {
  const chain = [certificate];
  for (const child of chain) {
    const [parent] = pool
      .filter((each) => child.isSignedBy(each) && !chain.some((member) => member.keyId === each.keyId))
      .sort((a, b) => b.notAfter.getTime() - a.notAfter.getTime());
    if (parent) chain.push(parent);
  }
  return chain.slice(1);
}
