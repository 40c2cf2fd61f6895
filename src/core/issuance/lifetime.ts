import { earliest, later, MINUTE, YEAR } from "../base/duration.ts";
import { issuersOf } from "../trust/bundle.ts";
import { type Authority, type Credential, find, type TrustGraph } from "../trust/model.ts";
import type { Certificate } from "../x509/certificate.ts";

/** New certificates are backdated by this much, as kubeadm's are, so that a peer whose clock is behind accepts them. */
export const BACKDATING: number = 5 * MINUTE;

/** The time left for a renewal to run and be retried, on top of a slow consumer's reload delay. */
export const RELOAD_MARGIN: number = MINUTE;

/** When this CA's certificates stop being accepted: the earliest notAfter in its chain. */
export function authorityExpiry({ certificate, chain }: Pick<Authority, "certificate" | "chain">): Date {
  return earliest(certificate.notAfter, ...chain.map((each) => each.notAfter));
}

/** The issuers of a credential, nearest first. */
function issuers(graph: TrustGraph, credential: Credential): Certificate[] {
  const authority = find(graph, "authority", credential.authority);
  if (authority && credential.certificate.isSignedBy(authority.certificate))
    return [authority.certificate, ...authority.chain];
  return issuersOf(credential.certificate, credential.chain);
}

/** When a credential stops working: the earliest notAfter in its chain. */
export function effectiveExpiry(graph: TrustGraph, credential: Credential): Date {
  return authorityExpiry({ certificate: credential.certificate, chain: issuers(graph, credential) });
}

/** When a certificate was issued, as far as its dates tell. */
export function issuedAt({ notBefore, notAfter }: Certificate, issuer?: Certificate): Date {
  const span = notAfter.getTime() - notBefore.getTime();
  // Up to 1.30, kubeadm gave each leaf its CA's notBefore, and a notAfter one year from the time of issue.
  const sharesStart = issuer !== undefined && issuer.notBefore.getTime() === notBefore.getTime();
  if (sharesStart && span > YEAR + 2 * BACKDATING && notAfter < issuer.notAfter && issuer.isSelfSigned) {
    return later(notAfter, -YEAR);
  }
  return span > BACKDATING ? later(notBefore, BACKDATING) : notBefore;
}

/**
 * When a certificate is due for renewal: after two thirds of its lifetime, not counting the backdating. It is due
 * earlier if a consumer needs `reloadDelay` to load the new one, but never in the first third of its lifetime, which
 * would cause continuous renewal.
 */
export function dueAt(certificate: Certificate, reloadDelay = 0, issuer?: Certificate): Date {
  const lifetime = certificate.notAfter.getTime() - issuedAt(certificate, issuer).getTime();
  return later(
    certificate.notAfter,
    -Math.min(Math.max(lifetime / 3, reloadLeadTime(reloadDelay)), (2 * lifetime) / 3),
  );
}

function reloadLeadTime(reloadDelay: number): number {
  return reloadDelay > RELOAD_MARGIN / 2 ? reloadDelay + RELOAD_MARGIN : 0;
}

/** The shortest lifetime at which `dueAt` leaves a consumer with this delay all the time that it needs. */
export function shortestSafeLifetime(reloadDelay: number): number {
  return (3 * reloadLeadTime(reloadDelay)) / 2;
}

/**
 * When a consumer that has loaded the graph's certificates stops working, unless it is restarted. That is `now` if it
 * holds a certificate that is not valid yet, as happens after a clock that was ahead has been corrected.
 */
export function restartDeadline(graph: TrustGraph, consumer: string, now: Date): Date | undefined {
  const reloads = graph.consumers.find(({ name }) => name === consumer)?.reloads ?? [];
  const [first, ...others] = [...reloads]
    .flatMap(([name, reload]) => (reload === "restart" ? (find(graph, "credential", name)?.certificate ?? []) : []))
    .map(({ notBefore, notAfter }) => (now < notBefore ? now : notAfter));
  return first && earliest(first, ...others);
}

/** The longest that any consumer which reloads by itself may go on using the old content of a material. */
export function reloadDelay(graph: TrustGraph, material: string | undefined): number {
  return graph.consumers.reduce((longest, { reloads }) => {
    const reload = material === undefined ? undefined : reloads.get(material);
    return typeof reload === "number" ? Math.max(longest, reload) : longest;
  }, 0);
}

/** When a credential is due for renewal, allowing for its consumers' reload delays. */
export function credentialDueAt(graph: TrustGraph, credential: Credential): Date {
  const issuer = find(graph, "authority", credential.authority)?.certificate;
  return dueAt(credential.certificate, reloadDelay(graph, credential.name), issuer);
}

/**
 * A kubelet rotates at 70 to 90 per cent of a lifetime, so any certificate in its last tenth is overdue for renewal.
 */
const OVERDUE_FRACTION = 0.1;

/** Whether an unexpired certificate expires within `horizon`, which is by default a tenth of its lifetime. */
export function endsSoon(certificate: Certificate, now: Date, horizon?: number, issuer?: Certificate): boolean {
  const end = certificate.notAfter.getTime();
  const left = end - now.getTime();
  return left >= 0 && left < (horizon ?? (end - issuedAt(certificate, issuer).getTime()) * OVERDUE_FRACTION);
}
