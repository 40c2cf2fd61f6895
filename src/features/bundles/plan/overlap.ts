import { earliest, later } from "../../../core/base/duration.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";

/** A CA that a bundle holds. */
export interface BundleEntry {
  readonly certificate: Certificate;
  /** When the CA was first found missing from the bundle's sources. It is undefined while they supply it. */
  readonly leftAt?: Date | undefined;
}

/** When a CA that has left the sources is dropped from the bundle: after the overlap, or when it expires if sooner. */
export function dropAt({ certificate, leftAt }: BundleEntry, overlap: number): Date | undefined {
  return leftAt && earliest(later(leftAt, overlap), certificate.notAfter);
}

/** The CAs of a bundle whose sources now give `current`, including the former CAs whose overlap has not ended. */
export function withOverlap(
  previous: readonly BundleEntry[],
  current: readonly Certificate[],
  overlap: number,
  now: Date,
): BundleEntry[] {
  const supplied = new Set(current.map(({ fingerprint }) => fingerprint));
  const former = previous
    .filter(({ certificate }) => !supplied.has(certificate.fingerprint))
    .map(({ certificate, leftAt = now }) => ({ certificate, leftAt }))
    .filter((member) => now < (dropAt(member, overlap) ?? now));
  return [...current.map((certificate) => ({ certificate })), ...former];
}
