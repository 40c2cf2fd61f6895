// Whether a working certificate differs from the lifetime and key type that were asked for.
import { formatDuration, HOUR, later } from "../base/duration.ts";
import { type Credential, find, type TrustGraph } from "../trust/model.ts";
import type { Certificate } from "../x509/certificate.ts";
import { describeKey, type KeyType } from "../x509/key.ts";
import { expiresWithAuthority } from "./due.ts";
import { issuedAt } from "./lifetime.ts";
import { materialSharingKey } from "./reissue.ts";

/** What a certificate should be like. A field that is absent is not compared. */
export interface Desired {
  readonly validity?: number | undefined;
  /** The difference in lifetime that still counts as none, if the issuer needs more than the usual. */
  readonly tolerance?: number | undefined;
  readonly keyType?: KeyType | undefined;
}

/** Issuers round their dates, and their clocks differ. */
function usualTolerance(validity: number): number {
  return Math.min(validity / 10, HOUR);
}

/** Whether a certificate ends later than one would that is issued at `now` for `validity`. */
export function outlasts(
  { notAfter }: Certificate,
  validity: number,
  now: Date,
  tolerance: number = usualTolerance(validity),
): boolean {
  return notAfter > later(now, validity + tolerance);
}

/**
 * How a credential differs from what is desired, or undefined if it does not. A difference that renewal would not
 * remove does not count, because the certificate would then be renewed in every run.
 */
export function deviation(graph: TrustGraph, credential: Credential, desired: Desired, now: Date): string | undefined {
  const reasons = [lifetimeDeviation(graph, credential, desired, now), keyDeviation(graph, credential, desired)];
  return reasons.filter((reason) => reason !== undefined).join(", and ") || undefined;
}

function lifetimeDeviation(graph: TrustGraph, credential: Credential, desired: Desired, now: Date): string | undefined {
  const { validity } = desired;
  if (validity === undefined) return undefined;
  const { certificate, isSpare } = credential;
  const tolerance = Math.max(usualTolerance(validity), desired.tolerance ?? 0);
  const differs = (how: string): string => `its lifetime is ${how} than ${formatDuration(validity)}`;
  // Renewal never shortens a spare certificate.
  const tooLong = isSpare ? undefined : differs("longer");
  if (outlasts(certificate, validity, now, tolerance)) return tooLong;
  if (expiresWithAuthority(graph, credential)) return undefined;
  const excess = (issuer?: Certificate): number =>
    certificate.notAfter.getTime() - issuedAt(certificate, issuer).getTime() - validity;
  // A certificate that starts in the same second as its CA may be an old kubeadm's or not, so either reading may fit.
  const likely = excess(find(graph, "authority", credential.authority)?.certificate);
  if ([likely, excess()].some((each) => Math.abs(each) <= tolerance)) return undefined;
  return likely > 0 ? tooLong : differs("shorter");
}

function keyDeviation(graph: TrustGraph, credential: Credential, { keyType }: Desired): string | undefined {
  const actual = describeKey(credential.certificate.publicKey);
  if (keyType === undefined || actual === keyType || materialSharingKey(graph, credential)) return undefined;
  return `its key is ${actual} instead of ${keyType}`;
}
