// Whether this machine's clock can be believed, and what to say about a certificate that ends soon.
import { DAY, formatDuration, formatTime, SECOND } from "../base/duration.ts";
import { KubetrustError } from "../base/errors.ts";
import { allOf, type Credential, type TrustGraph } from "../trust/model.ts";
import type { Notice } from "../trust/plan.ts";
import type { Certificate } from "../x509/certificate.ts";

/** How a change alters the set of CAs that the clock is checked against. */
export interface CaChanges {
  /** CAs that the change is about to use, such as a rotation's new ones. */
  readonly incoming?: readonly Certificate[] | undefined;
  /** Certificates that the change takes out of use, as an abort does with the new CA. Their dates do not count. */
  readonly leaving?: readonly Certificate[] | undefined;
}

/** A certificate whose start is a time that has already been. */
interface Witness {
  readonly name: string;
  readonly certificate: Certificate;
  /** What to do if the clock is right, and so the certificate is wrong. */
  readonly otherwise: string;
}

/**
 * Why the clock seems to be behind, or undefined if nothing in the graph says so.
 *
 * The start of a CA counts, and so does the start of a certificate that another signer issued by its own clock.
 * The start of a leaf that this cluster issued does not: a clock that was ahead and has been corrected leaves the same
 * files, and those leaves must be replaced. No file can show that a clock is ahead, since a machine that was turned off
 * for years looks the same.
 */
export function clockFault(graph: TrustGraph, now: Date, changes: CaChanges = {}): Notice | undefined {
  const { incoming = [], leaving = [] } = changes;
  const [latest] = [...witnessesOf(graph), ...incoming.map(incomingWitness)]
    .filter(({ certificate }) => now < certificate.notBefore && !leaving.some((each) => each.equals(certificate)))
    .sort((a, b) => b.certificate.notBefore.getTime() - a.certificate.notBefore.getTime());
  if (!latest) return undefined;
  const { notBefore } = latest.certificate;
  const gap = formatDuration(notBefore.getTime() - now.getTime());
  return {
    message: `the clock seems to be behind: ${latest.name} is not valid for another ${gap}, until ${formatTime(notBefore)}`,
    fix: `check this machine's clock, which says ${formatTime(now)}; if it is right, ${latest.otherwise}`,
  };
}

/** Refuses to go on while `clockFault` finds one. */
export function requireSoundClock(graph: TrustGraph, now: Date, changes?: CaChanges): void {
  const fault = clockFault(graph, now, changes);
  if (fault) throw new KubetrustError(fault.message, fault);
}

function witnessesOf(graph: TrustGraph): Witness[] {
  const authorities = allOf(graph, "authority");
  const isForeign = ({ certificate, renewer }: Credential): boolean =>
    renewer === "external" && !authorities.some((each) => each.key && certificate.isSignedBy(each.certificate));
  return [
    ...authorities.flatMap(({ name, certificate, chain, key }): Witness[] => {
      const otherwise =
        key && certificate.isSelfSigned
          ? `give the CA an earlier start with: kubetrust repair ca-start ${name}`
          : `have the CA reissued with the same key, then run: kubetrust repair ca-start ${name} --new-cert FILE`;
      const above = chain.map((each) => ({ name: `"${each.subject}", above ${name},`, certificate: each, otherwise }));
      return [{ name, certificate, otherwise }, ...above];
    }),
    ...allOf(graph, "credential")
      .filter((credential) => !credential.copyOf && isForeign(credential))
      .map(({ name, certificate }) => ({
        name: `${name}, from "${certificate.issuer}",`,
        certificate,
        otherwise: "replace that certificate with: kubetrust import FILE",
      })),
  ];
}

function incomingWitness(certificate: Certificate): Witness {
  const otherwise = "a clock that was ahead made that CA; go back with: kubetrust rotate-ca --abort";
  return { name: `the new CA "${certificate.subject}"`, certificate, otherwise };
}

/** An end that is nearer than this is easy to forget about in time. */
export const SOON: number = 30 * DAY;

/** A certificate or CA that a command has installed or restored. */
export interface Expiry {
  readonly name: string;
  /** When it stops working: the earliest end in its chain. */
  readonly end: Date;
  /** How to give it a later end. */
  readonly fix?: string | undefined;
}

/** Rounded up, since a certificate's end is cut to whole seconds. */
function timeLeft(end: Date, now: Date): number {
  return Math.ceil((end.getTime() - now.getTime()) / SECOND) * SECOND;
}

/** `2027-12-25T09:00:00Z, in 364d23h`, or `2025-12-25T09:00:00Z, 1y ago`. */
export function describeEnd(end: Date, now: Date): string {
  const left = formatDuration(timeLeft(end, now));
  return `${formatTime(end)}, ${end < now ? `${left} ago` : `in ${left}`}`;
}

/** The warning for something that ends within `soon`, or that has ended. */
export function endNotice({ name, end, fix }: Expiry, now: Date, soon: number = SOON): Notice | undefined {
  if (timeLeft(end, now) >= soon) return undefined;
  return { message: `${name} ${end < now ? "ended" : "ends soon,"} at ${describeEnd(end, now)}`, fix };
}
