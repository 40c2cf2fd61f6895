// Builds the warnings for a planned renewal.

import { earliest, formatDuration, formatTime, HOUR, later, YEAR } from "../../../core/base/duration.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { describeExpiry, SOON } from "../../../core/issuance/clock.ts";
import { expiresWithAuthority } from "../../../core/issuance/due.ts";
import { isUnattendedServing, servingRenewalFix } from "../../../core/issuance/kubelet-serving.ts";
import { authorityExpiry, RELOAD_MARGIN, reloadDelay } from "../../../core/issuance/lifetime.ts";
import { materialSharingKey, usableKey } from "../../../core/issuance/reissue.ts";
import { allOf, type Credential, hasMaterial, type TrustGraph } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { describeKey } from "../../../core/x509/key.ts";
import { coversHost } from "../../../core/x509/names.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import type { Renewal, RenewalRequest } from "./model.ts";

const TOKEN_STEPS =
  "get a new token on a control-plane node with: kubeadm token create --ttl 10m; " +
  "then run here: kubetrust renew kubelet --token TOKEN";

/** The fix for a worker whose kubelet the API server no longer accepts. */
export const REJOIN_FIX = `${TOKEN_STEPS} # agents that had --worker-recovery before the expiry need no token`;

/** Takes the place of `REJOIN_FIX` in an agent that asks for the certificate by itself. */
export const RECOVERY_FIX = `wait for worker recovery, whose progress is in the agent's log; if the request is permanently refused, ${TOKEN_STEPS}`;

const SERVING_REQUEST_FIX =
  "the kubelet asks for a new one once its client certificate works; if that request stays pending, approve it: kubectl get csr";

export function renewalWarnings(
  graph: TrustGraph,
  renewed: readonly Renewal[],
  selected: readonly Credential[],
  request: RenewalRequest,
): Notice[] {
  const { now } = request;
  const kept = selected.filter(({ name }) => !renewed.some(({ after }) => after.name === name));
  const unrenewed = kept.filter(({ certificate }) => timeFault(certificate, now));
  const watched = request.warnsOfUnmet ? kept.filter(({ renewer }) => renewer === "kubetrust") : [];
  const endWithCa = watched.filter((each) => expiresWithAuthority(graph, each));
  return [
    ...capped(graph, [...renewed.map(({ before }) => before), ...endWithCa], request),
    ...watched.flatMap((each) => (hasOtherKeyType(each, request) ? sharedKeyNotices(graph, each) : [])),
    ...renewed.flatMap((renewal) => [...keyNotices(graph, renewal, request), ...lostNames(graph, renewal)]),
    ...renewed.flatMap(({ after }) => slowReload(graph, after, now)),
    ...unrenewed
      .filter(({ name, renewer }) => renewer !== "kubetrust" && !request.decided?.has(name))
      .map((each) => unrenewedNotice(graph, each, now)),
    ...notYetValidCrossSigned(graph, now),
    ...shortLifetime(graph, renewed, now),
  ];
}

function unrenewedNotice(graph: TrustGraph, credential: Credential, now: Date): Notice {
  const { name, certificate, renewer, procedure } = credential;
  const fix = unrenewedFix(graph, credential);
  if (certificate.notAfter < now) {
    const kubeletAsks = renewer === "kubelet" && !procedure && hasRole(graph, name, "kubeletServing");
    return { message: `${name} has expired, and was not renewed`, fix: kubeletAsks ? SERVING_REQUEST_FIX : fix };
  }
  return {
    message: `${name} is not valid until ${formatTime(certificate.notBefore)}, and was not renewed`,
    fix: ifClockIsRight(fix),
  };
}

/** Qualifies the fix for a certificate that is not valid yet, where either this clock or the issuer's may be wrong. */
export function ifClockIsRight(fix: string): string {
  return `check this machine's clock; if it is right: ${fix}`;
}

/**
 * A CA rotation under a wrong clock leaves a cross-signed certificate that is not valid yet. Only the retired key could
 * sign it again.
 */
function notYetValidCrossSigned(graph: TrustGraph, now: Date): Notice[] {
  return allOf(graph, "authority").flatMap(({ name, certificate, crossSigned: [crossed] = [] }) => {
    if (!crossed || now >= crossed.notBefore || now < certificate.notBefore) return [];
    const message = `the cross-signed ${name} is not valid until ${formatTime(crossed.notBefore)}`;
    return {
      message: `${message}, so clients that trust only "${crossed.issuer}" refuse the API server`,
      fix:
        "restart those pods, and give each such kubeconfig the current CA with: kubetrust kubeconfig sync FILE; " +
        "then run: kubetrust rotate-ca --drop-cross-signed",
    };
  });
}

function unrenewedFix(graph: TrustGraph, credential: Credential): string {
  const { name, renewer, procedure } = credential;
  if (procedure) return procedure;
  const isWorker = !hasMaterial(graph, "apiServer");
  const isOwnServing = hasRole(graph, name, "kubeletServing") && renewer !== "external";
  if (isOwnServing || isUnattendedServing(graph, credential)) return servingRenewalFix(graph, credential);
  return !isWorker || renewer === "external" ? `kubetrust csr ${shellQuote(name)}` : REJOIN_FIX;
}

function capped(graph: TrustGraph, credentials: readonly Credential[], { now, validity }: RenewalRequest): Notice[] {
  return allOf(graph, "authority").flatMap((authority) => {
    const end = authorityExpiry(authority);
    const names = credentials
      .filter((each) => each.authority === authority.name && later(now, validity?.(each) ?? YEAR) > end)
      .map(({ name }) => name);
    if (names.length === 0) return [];
    return {
      message: `${authority.name} expires at ${describeExpiry(end, now)}, which caps the lifetime of ${names.join(", ")}`,
      fix: `extend the CA with: kubetrust rotate-ca ${authority.name} --extend`,
    };
  });
}

function hasOtherKeyType({ certificate }: Credential, { keyType }: RenewalRequest): boolean {
  return keyType !== undefined && describeKey(certificate.publicKey) !== keyType;
}

function sharedKeyNotices(graph: TrustGraph, credential: Credential): Notice[] {
  const sharer = materialSharingKey(graph, credential);
  return sharer ? [{ message: `${credential.name} keeps its key, because ${sharer} uses that file too` }] : [];
}

function keyNotices(graph: TrustGraph, { before, after }: Renewal, { keepKey, keyType }: RenewalRequest): Notice[] {
  const { name } = before;
  const [was, is] = [describeKey(before.certificate.publicKey), describeKey(after.certificate.publicKey)];
  if (!usableKey(before)) return keepKey?.(before) ? [{ message: `${name} gets a new key: it had no usable one` }] : [];
  const shared = keepKey?.(before) ? [] : sharedKeyNotices(graph, before);
  if (shared.length > 0) return shared;
  return keyType === undefined && was !== is ? [{ message: `${name} had a ${was} key, and gets a ${is} one` }] : [];
}

function lostNames(graph: TrustGraph, { before, after }: Renewal): Notice[] {
  const brokenLinks = graph.links.filter(
    ({ credential, name }) =>
      credential === before.name &&
      name !== undefined &&
      coversHost(before.certificate.sans, name) &&
      !coversHost(after.certificate.sans, name),
  );
  if (brokenLinks.length === 0) return [];
  const who = brokenLinks.map(({ verifier, name }) => `${verifier} dials ${name}`).join(", ");
  return [
    {
      message: `${before.name} loses a name that is in use, and those connections will fail: ${who}`,
      fix: "point them at another name, or go back with: kubetrust rollback",
    },
  ];
}

function slowReload(graph: TrustGraph, { name, certificate }: Credential, now: Date): Notice[] {
  const delay = reloadDelay(graph, name);
  if (delay < RELOAD_MARGIN || certificate.notAfter > later(now, delay + RELOAD_MARGIN)) return [];
  return [{ message: `${name} is reread only every ${formatDuration(delay)}, so it may expire before it is loaded` }];
}

const MINUTES = ". In a duration, m is minutes: if you meant months, renew again now, as with --validity 180d";

function shortLifetime(graph: TrustGraph, renewed: readonly Renewal[], now: Date): Notice[] {
  const short = renewed
    .map(({ after }) => after)
    .filter(({ certificate, renewer }) => renewer !== "kubelet" && certificate.notAfter < later(now, SOON));
  const vital = short.filter(
    ({ name }) => !hasRole(graph, name, "kubeletServing") && graph.consumers.some(({ reloads }) => reloads.has(name)),
  );
  const [first, ...others] = (vital.length > 0 ? vital : short).map(({ certificate }) => certificate.notAfter);
  if (!first) return [];
  const end = earliest(first, ...others);
  const what = vital.length > 0 ? "the cluster" : short.map(({ name }) => name).join(", ");
  return [
    {
      message: `${what} will stop working at ${describeExpiry(end, now)}, unless renewal runs again before then`,
      fix: `renew unattended: see kubetrust schedule --help${end < later(now, HOUR) ? MINUTES : ""}`,
    },
  ];
}
