import { earliest, later } from "../../../core/base/duration.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";

/** A CA that a bundle holds. */
export interface BundleEntry {
  readonly certificate: Certificate;
  /** When it was first missed in the bundle's sources. Undefined while they supply it. */
  readonly leftAt?: Date | undefined;
}

/** When a member that has left the sources leaves the bundle too: after the overlap, or at its own end. */
export function dropAt({ certificate, leftAt }: BundleEntry, overlap: number): Date | undefined {
  return leftAt && earliest(later(leftAt, overlap), certificate.notAfter);
}

/** The members of a bundle whose sources now give `current`: those, and the former ones whose overlap still runs. */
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
