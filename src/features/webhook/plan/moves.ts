import { isDeepStrictEqual } from "node:util";
import { later } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { authorityExpiry, BACKDATING, dueAt } from "../../../core/issuance/lifetime.ts";
import { missingFrom } from "../../../core/trust/bundle.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { isOwnCa } from "./authority.ts";
import { exceedsValidity, isIssuedBy, newCa, newLeaf, renewLeaf } from "./issuing.ts";
import type { WebhookPlanContext, WebhookState, WebhookStep } from "./model.ts";
import { anchorOf, caStillInUse, isSuperseded, stillNeeded, unreplacedCa } from "./retiring.ts";
import { caBundleOf, trustAnchor, type WebhookCa } from "./secrets.ts";
import type { WebhookTarget } from "./targets.ts";

/**
 * Returns the next step, or undefined if nothing is needed. It depends only on stored state, so that any replica can
 * resume another's work. A CA is stored before it is published, and published before it is used.
 */
export async function nextWebhookStep(
  state: WebhookState,
  context: WebhookPlanContext,
  now: Date,
): Promise<WebhookStep | undefined> {
  const move = await decide(state, context, now);
  if (move?.action !== "store-ca" || !move.ca.isForeign) return move;
  // A foreign CA's Secret is never written, so the rotation state is stored in the serving Secret.
  const leaf = state.leaf.value;
  if (!leaf) return await newLeaf(context, move.ca, [], state.leaf.fault, now);
  return { ...move, action: "store-leaf", leaf, caBundle: caBundleOf(move.ca), issued: false };
}

/** Why one of kubetrust's own CAs has to be replaced at once. */
function timeFaultOf(ca: WebhookCa, { serverTime, settings }: WebhookPlanContext, now: Date): string | undefined {
  if (now > authorityExpiry(ca)) return "the CA has expired";
  const early = timeFault(ca.certificate, now);
  if (!early) return undefined;
  // The local clock cannot show whether it is behind or the CA starts in the future. The API server's clock decides,
  // because the API server verifies the certificate.
  if (serverTime && serverTime < ca.certificate.notBefore) return "the CA was created while a clock was ahead";
  throw new KubetrustError(`the CA in Secret ${settings.caSecret} cannot sign yet: ${early.message}`, {
    fix: serverTime
      ? "set this machine's clock, which is behind the API server's"
      : "check this machine's clock; if it is right, run: kubetrust webhook ensure",
  });
}

async function decide(state: WebhookState, context: WebhookPlanContext, now: Date): Promise<WebhookStep | undefined> {
  const ca = state.ca.value;
  const { value: leaf, fault } = state.leaf;
  if (ca?.isForeign && now > authorityExpiry(ca)) return undefined;
  const why = ca ? !ca.isForeign && timeFaultOf(ca, context, now) : state.ca.fault;
  if (!ca || why) {
    return context.hold ? undefined : await newCa(context, context.knownAuthorities(), ca, String(why), now);
  }

  const { secretKeys } = context.settings;
  if (!ca.isForeign && !isDeepStrictEqual(ca.secretKeys, secretKeys)) {
    return { action: "store-ca", ca: { ...ca, secretKeys }, reason: "record the names of the serving Secret's keys" };
  }

  const inherited = leaf && !isIssuedBy(leaf, ca) ? leaf : undefined;
  const found = inherited && anchorOf(inherited, [...ca.retiring, ...context.knownAuthorities()], now);
  // A certificate from another intermediate under the same root needs no change of trust.
  const anchor = found?.equals(trustAnchor(ca)) ? undefined : found;
  const caBundle = caBundleOf(ca);
  const stale = staleTargets(state, caBundle);
  const untouched = state.injected === undefined ? stale : [];
  const inUse =
    anchor && missingFrom(ca.retiring, [anchor]).length > 0
      ? anchor
      : (caStillInUse(ca, untouched, context.presented(now), now) ?? unreplacedCa(ca, untouched, leaf, now));
  if (inUse) {
    const reason = "keep trusting the CA of the certificate in use";
    return { action: "store-ca", ca: { ...ca, retiring: [...ca.retiring, inUse], progress: undefined }, reason };
  }
  // The wait starts again if a target has lost its bundle, or if the leaf has reverted to an older one.
  if (anchor && ca.progress && stale.length > 0) {
    return { action: "store-ca", ca: { ...ca, progress: undefined }, reason: "a target has lost the new CA" };
  }
  if (!anchor && !isIssuedBy(leaf, ca) && ca.progress?.phase === "switched") {
    return { action: "store-ca", ca: { ...ca, progress: undefined }, reason: "the new certificate has been lost" };
  }
  if (stale.length > 0) return { action: "inject", targets: stale, caBundle, reason: "it differs from the stored CAs" };

  if (leaf === undefined) return await newLeaf(context, ca, [], fault, now);
  if (!anchor) {
    const renewal = await renewLeaf(context, ca, leaf, now);
    if (renewal) return renewal;
  }
  if (state.leafBundle !== caBundle) {
    return {
      action: "store-leaf",
      leaf,
      ca,
      caBundle,
      issued: false,
      reason: "update its ca.crt to match the stored CAs",
    };
  }
  if (context.hold) return undefined;
  return await rotate(context, ca, anchor, now);
}

/**
 * Returns the next step of a CA rotation, once the targets and the serving Secret agree with the stored CAs. `former`
 * is the CA of the stored certificate, if that is not the current CA.
 */
async function rotate(
  context: WebhookPlanContext,
  ca: WebhookCa,
  former: Certificate | undefined,
  now: Date,
): Promise<WebhookStep | undefined> {
  const { propagation, caValidity } = context.settings;
  if (former) {
    const isKnown = isSuperseded(ca, former);
    const superseded = isKnown ? ca.superseded : [...(ca.superseded ?? []), former.fingerprint];
    // Only this record lets a foreign CA be dropped without a handshake, so it is stored before the leaf is replaced.
    const progress = isKnown || isOwnCa(former) ? ca.progress : undefined;
    const waiting = waitFor({ ...ca, superseded, progress }, "published", propagation, now);
    return waiting ?? (await newLeaf(context, ca, [], "every target now trusts the new CA", now));
  }
  const retirement = retire(context, ca, now);
  if (retirement || ca.isForeign) return retirement;
  const trusted = [ca.certificate, ...ca.retiring];
  if (now >= dueAt(ca.certificate)) return await newCa(context, trusted, ca, "the CA is due for rotation", now);
  if (!exceedsValidity(ca.certificate, caValidity, now)) return undefined;
  return await newCa(context, trusted, ca, "the CA's lifetime is longer than requested", now);
}

/**
 * Drops the retiring CAs that are no longer needed. A CA in the `held` phase gets a full grace period after it is first
 * seen to be unused, because other replicas of the server may still need it.
 */
function retire({ settings, presented }: WebhookPlanContext, ca: WebhookCa, now: Date): WebhookStep | undefined {
  if (ca.retiring.length === 0) return undefined;
  const retiring = stillNeeded(ca, presented(now), settings, now);
  const keepsAll = retiring.length === ca.retiring.length;
  if (keepsAll && ca.progress?.phase === "held") return undefined;
  const superseded = retiring.filter((each) => isSuperseded(ca, each)).map(({ fingerprint }) => fingerprint);
  const progress = retiring.length > 0 ? ({ phase: "held", since: now } as const) : undefined;
  const reason = keepsAll
    ? "keep the old CA, whose certificate may still be served"
    : "drop the old CA, whose certificates are no longer served";
  const done: WebhookStep = { action: "store-ca", ca: { ...ca, retiring, superseded, progress }, reason };
  // With --drop-foreign-cas the user confirms what the server presents, so a held CA needs no second grace period.
  const isConfirmedByUser = settings.dropForeignCas && ca.progress?.phase === "held";
  return isConfirmedByUser ? done : (waitFor(ca, "switched", settings.grace, now) ?? done);
}

const PHASES = {
  published: ["every target holds the new CA", "until every API server has seen the new CA"],
  switched: ["the new certificate is stored", "until every server has loaded the new certificate"],
} as const;

function waitFor(ca: WebhookCa, phase: keyof typeof PHASES, duration: number, now: Date): WebhookStep | undefined {
  const [fact, purpose] = PHASES[phase];
  // A time far in the future came from a wrong clock, and would stall the rotation.
  if (ca.progress?.phase !== phase || ca.progress.since > later(now, BACKDATING)) {
    const progress = { phase, since: now };
    return { action: "store-ca", ca: { ...ca, progress }, stamps: true, reason: `record that ${fact}` };
  }
  const left = ca.progress.since.getTime() + duration - now.getTime();
  return left > 0 ? { action: "wait", duration: left, reason: purpose } : undefined;
}

function staleTargets({ targets, injected }: WebhookState, caBundle: string): readonly WebhookTarget[] {
  if (injected !== undefined) return injected === caBundle ? [] : targets;
  return targets.filter((target) => target.caBundle !== caBundle || target.injector !== undefined);
}
