// Detects a clock that is behind, and warns about certificates that expire soon.

import { DAY, formatDuration, formatTime, SECOND } from "../base/duration.ts";
import { KubetrustError } from "../base/errors.ts";
import { allOf, type Credential, type TrustGraph } from "../trust/model.ts";
import type { Notice } from "../trust/plan.ts";
import type { Certificate } from "../x509/certificate.ts";
import { canSign } from "./issuing.ts";

/** How a change alters the set of CAs that the clock is checked against. */
export interface CaChanges {
  /** CAs that the change is about to use, such as a rotation's new ones. */
  readonly incoming?: readonly Certificate[] | undefined;
  /** Certificates that the change takes out of use, as an abort does with the new CA. Their dates are ignored. */
  readonly leaving?: readonly Certificate[] | undefined;
}

/** A certificate whose notBefore must be in the past if the clock is right. */
interface ClockEvidence {
  readonly name: string;
  readonly certificate: Certificate;
  /** What to do if the clock is right, and so the certificate is wrong. */
  readonly otherwise: string;
}

/**
 * Why the clock seems to be behind, or undefined if nothing in the graph suggests that.
 *
 * The evidence is the notBefore of each CA, and of each certificate that an external signer issued by its own clock.
 * Leaves that this cluster issued are not evidence: a clock that was ahead and has been corrected leaves the same
 * files, and those leaves must be replaced. No file can show that a clock is ahead, since a machine that was turned off
 * for years looks the same.
 */
export function clockFault(graph: TrustGraph, now: Date, changes: CaChanges = {}): Notice | undefined {
  const { incoming = [], leaving = [] } = changes;
  const [latest] = [...clockEvidenceIn(graph), ...incoming.map(newCaEvidence)]
    .filter(({ certificate }) => now < certificate.notBefore && !leaving.some((each) => each.equals(certificate)))
    .sort((a, b) => b.certificate.notBefore.getTime() - a.certificate.notBefore.getTime());
  if (!latest) return undefined;
  const { notBefore } = latest.certificate;
  const gap = formatDuration(notBefore.getTime() - now.getTime());
  return {
    message: `the clock seems to be behind: ${latest.name} is not valid for another ${gap}, until ${formatTime(notBefore)}`,
    fix: `check this machine's clock, which says ${formatTime(now)}; if it is right, ${latest.otherwise}`,
    failure: "clock-wrong",
  };
}

/** Throws if `clockFault` finds that the clock is behind. */
export function requireCorrectClock(graph: TrustGraph, now: Date, changes?: CaChanges): void {
  const fault = clockFault(graph, now, changes);
  if (fault) throw new KubetrustError(fault.message, fault);
}

function clockEvidenceIn(graph: TrustGraph): ClockEvidence[] {
  const authorities = allOf(graph, "authority");
  const isExternal = ({ certificate, renewer }: Credential): boolean =>
    renewer === "external" && !authorities.some((each) => canSign(each) && certificate.isSignedBy(each.certificate));
  return [
    ...authorities.flatMap((authority): ClockEvidence[] => {
      const { name, certificate, chain } = authority;
      const otherwise =
        canSign(authority) && certificate.isSelfSigned
          ? `backdate the CA with: kubetrust repair ca-start ${name}`
          : `have the CA reissued with the same key, then run: kubetrust repair ca-start ${name} --new-cert FILE`;
      const above = chain.map((each) => ({ name: `"${each.subject}", above ${name},`, certificate: each, otherwise }));
      return [{ name, certificate, otherwise }, ...above];
    }),
    ...allOf(graph, "credential")
      .filter((credential) => !credential.copyOf && isExternal(credential))
      .map(({ name, certificate }) => ({
        name: `${name}, from "${certificate.issuer}",`,
        certificate,
        otherwise: "replace that certificate with: kubetrust import FILE",
      })),
  ];
}

function newCaEvidence(certificate: Certificate): ClockEvidence {
  const otherwise = "that CA was created while a clock was ahead; roll back with: kubetrust rotate-ca --abort";
  return { name: `the new CA "${certificate.subject}"`, certificate, otherwise };
}

/** By default, a certificate that expires within this time gets a warning. */
export const SOON: number = 30 * DAY;

/** A certificate or CA that a command has installed or restored. */
export interface Expiry {
  readonly name: string;
  /** When it stops working: the earliest notAfter in its chain. */
  readonly end: Date;
  /** How to renew or extend it. */
  readonly fix?: string | undefined;
}

/** The result is rounded up, since notAfter is truncated to whole seconds. */
function timeLeft(end: Date, now: Date): number {
  return Math.ceil((end.getTime() - now.getTime()) / SECOND) * SECOND;
}

/** `2027-12-25T09:00:00Z, in 364d23h`, or `2025-12-25T09:00:00Z, 1y ago`. */
export function describeExpiry(end: Date, now: Date): string {
  const left = formatDuration(timeLeft(end, now));
  return `${formatTime(end)}, ${end < now ? `${left} ago` : `in ${left}`}`;
}

/** The warning for a certificate that expires within `soon`, or that has expired. */
export function expiryNotice({ name, end, fix }: Expiry, now: Date, soon: number = SOON): Notice | undefined {
  if (timeLeft(end, now) >= soon) return undefined;
  return { message: `${name} ${end < now ? "expired" : "expires soon,"} at ${describeExpiry(end, now)}`, fix };
}
