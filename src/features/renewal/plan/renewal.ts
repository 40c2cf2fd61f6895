// Plans the renewal of a node's certificates, without any I/O.

import { formatTime, YEAR } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { clockFault } from "../../../core/issuance/clock.ts";
import { expiresWithAuthority, renewalReason } from "../../../core/issuance/due.ts";
import { canSign, signerOf } from "../../../core/issuance/issuing.ts";
import { credentialDueAt, issuedAt } from "../../../core/issuance/lifetime.ts";
import { foreignKeyFault, nextKey, reissue } from "../../../core/issuance/reissue.ts";
import { type Repair, repairsFor } from "../../../core/issuance/repair.ts";
import { dialsRemoved, hasSan, sanTargets, selectNames } from "../../../core/issuance/selection.ts";
import {
  type Authority,
  allOf,
  type Credential,
  find,
  type TrustGraph,
  withMaterials,
} from "../../../core/trust/model.ts";
import { type Notice, type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import type { Renewal, RenewalRequest } from "./model.ts";
import { renewalWarnings } from "./warnings.ts";

export interface RenewalPlan extends Plan {
  readonly renewed: readonly Renewal[];
  /** What changes without a new certificate. */
  readonly repaired: readonly Repair[];
  readonly skipped: readonly { readonly name: string; readonly reason: string }[];
  readonly warnings: readonly Notice[];
  /** The certificates that need renewal but can't be renewed. The rest of the plan is still valid. */
  readonly errors: readonly Notice[];
}

/**
 * While the clock seems to be behind, a replacement expires no sooner than the certificate that it replaces. It then
 * works whether the clock is wrong or the files are.
 */
export function lifetimeWithDoubtfulClock({ certificate }: Credential, validity: number, now: Date): number {
  return Math.max(validity, certificate.notAfter.getTime() - now.getTime());
}

/** The host that is given a spare certificate may renew nothing, so the next one lasts as long as this one. */
function lifetimeOfSpare({ certificate }: Credential): number {
  return certificate.notAfter.getTime() - issuedAt(certificate).getTime();
}

type Decision = { readonly renew: string; readonly authority: Authority } | { readonly skip: string } | Notice;

/** If `clockError` is set, only the renewals that can't wait are planned. */
function decide(
  graph: TrustGraph,
  credential: Credential,
  request: RenewalRequest,
  selection: Selection,
  clockError: Notice | undefined,
): Decision {
  const { name, renewer, certificate } = credential;
  const { now, ifDue } = request;
  const authority = find(graph, "authority", credential.authority);
  const damage = graph.damage.find((each) => each.name === credential.authority && each.code !== "malformed-pem");
  // Nothing else, not even the kubelet, replaces a certificate issued while the clock was ahead, so this must.
  const isOutsideValidity = timeFault(certificate, now) !== undefined;
  const isHalfRotated = renewer === "kubelet" && hasRole(graph, name, "kubeletKubeconfig");

  if (credential.procedure) {
    const cause =
      authority && !canSign(authority)
        ? `${authority.keyLocation.path} is not on this node`
        : "its distribution issues it";
    return selection.named || selection.sans
      ? { message: `cannot renew ${name}: ${cause}`, fix: credential.procedure, failure: "unsupported-layout" }
      : { skip: `${cause} (fix: ${credential.procedure})` };
  }
  if (!selection.named && !isOutsideValidity && renewer === "kubelet") {
    return { skip: `the kubelet renews it${isHalfRotated ? " once it runs" : ""}; to renew it now, give its name` };
  }
  if (!selection.named && !isOutsideValidity && renewer === "nobody") {
    return { skip: "it is self-signed; to get one from the cluster CA, give its name" };
  }
  if (damage && (renewer !== "external" || !authority)) {
    return {
      message: `cannot renew ${name}: ${damage.message}`,
      fix: damage.fix ?? "kubetrust doctor",
      failure: "damaged",
    };
  }
  const need = renewalReason(graph, credential, now);
  if (!authority || !canSign(authority) || (renewer === "external" && !selection.named)) {
    const cause =
      authority && !canSign(authority)
        ? `${authority.keyLocation.path} is not on this node`
        : `it is from "${certificate.issuer}"`;
    const isWanted = selection.named && (!ifDue || need !== undefined || request.alsoDue?.(credential) !== undefined);
    if (!isWanted && !selection.sans) return { skip: `its CA is external: ${cause}` };
    return {
      message: `cannot renew ${name}: ${cause}`,
      fix: `write a request for its CA with: kubetrust csr ${shellQuote(name)}`,
      failure: "ca-unusable",
    };
  }
  if (credential.isSpare && !selection.named && !need)
    return { skip: "it is a copy of another host's, and is not due" };
  const reason = need ?? selection.sans ?? (ifDue ? request.alsoDue?.(credential) : "asked for");
  if (reason === undefined) {
    return {
      skip: expiresWithAuthority(graph, credential)
        ? `it is already valid until ${authority.name} expires`
        : `not due until ${formatTime(credentialDueAt(graph, credential))}`,
    };
  }
  const isEarly = [authority.certificate, ...authority.chain].some(({ notBefore }) => now < notBefore);
  if (clockError && (need === undefined || isEarly)) return clockError;
  try {
    signerOf(authority, now);
  } catch (error) {
    if (error instanceof KubetrustError) return { message: error.message, fix: error.fix, failure: error.failure };
    throw error;
  }
  return foreignKeyFault(graph, credential) ?? { renew: reason, authority };
}

interface Selection {
  readonly named: boolean;
  /** The reason for renewal, if the certificate's SANs must change. */
  readonly sans: string | undefined;
}

export async function planRenewal(graph: TrustGraph, request: RenewalRequest): Promise<RenewalPlan> {
  const { now, keyType, addSans = [], removeSans = [] } = request;
  const names = selectNames(graph, request.names ?? []);
  const targets = sanTargets(graph, names, request);
  const absent = removeSans.find((san) => !targets.some((target) => hasSan(target, san)));
  if (absent && !request.ifDue) {
    throw new InputError(`${targets.map(({ name }) => name).join(", ")} has no SAN ${absent.value}`, {
      fix: `its SANs are ${targets.flatMap(({ certificate }) => certificate.sans.map(({ value }) => value)).join(", ")}`,
    });
  }

  const selected = allOf(graph, "credential").filter(({ name, copyOf }) => !copyOf && (names?.has(name) ?? true));
  const skipped: RenewalPlan["skipped"][number][] = [];
  const clockError = clockFault(graph, now);
  const errors: Notice[] = clockError ? [clockError] : [];
  const pending = selected.flatMap((before): Promise<Renewal>[] => {
    const sans = targets.includes(before) ? { addSans, removeSans } : undefined;
    const differs = addSans.some((san) => !hasSan(before, san)) || removeSans.some((san) => hasSan(before, san));
    const selection = { named: names !== undefined, sans: sans && differs ? "its names change" : undefined };
    const decision = request.decided?.get(before.name) ?? decide(graph, before, request, selection, clockError);
    if ("skip" in decision) skipped.push({ name: before.name, reason: decision.skip });
    if ("message" in decision) errors.push(decision);
    if ("after" in decision) return [Promise.resolve(decision)];
    if (!("renew" in decision)) return [];
    const least = before.isSpare ? lifetimeOfSpare(before) : 0;
    const asked = Math.max(request.validity?.(before) ?? YEAR, least);
    const validity = clockError ? lifetimeWithDoubtfulClock(before, asked, now) : asked;
    return [
      nextKey(graph, before, { keepKey: request.keepKey?.(before), keyType }).then((key) => ({
        before,
        after: reissue(before, decision.authority, { key, validity, now, ...sans }),
        reason: decision.renew,
      })),
    ];
  });
  const renewed = await Promise.all(pending);

  const fresh = renewed.map(({ after }) => after);
  const repaired = repairsFor(withMaterials(graph, fresh), names, now);
  const materials = [...fresh, ...repaired.map(({ material }) => material)];
  const reason = [...new Set([...renewed, ...repaired].map((each) => each.reason))].join("; ");
  const unread = graph.damage.filter(
    ({ name, code }) => code !== "malformed-pem" && !graph.materials.has(name) && (names?.has(name) ?? true),
  );
  const unreported = unread
    .filter(({ message }) => !errors.some((error) => error.message.endsWith(message)))
    .map(({ message, fix = "kubetrust doctor" }): Notice => ({ message, fix, failure: "damaged" }));
  return {
    steps: writeAndRestart(graph, materials, reason),
    intends: (link, fault) => dialsRemoved(link, fault, removeSans),
    renewed,
    repaired,
    skipped,
    warnings: [
      ...renewalWarnings(graph, renewed, selected, request),
      ...graph.damage
        .filter((each) => each.hidesConsumer && materials.length > 0 && !unread.includes(each))
        .map(({ message, fix }) => ({ message, fix })),
    ],
    errors: [
      ...new Map(
        [...errors, ...unreported].map(({ message, fix, failure }) => [message, { message, fix, failure }]),
      ).values(),
    ],
  };
}
