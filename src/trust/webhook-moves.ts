import type { KeyObject } from "node:crypto";
import { earliest, later } from "../input/duration.ts";
import { KubetrustError } from "../input/errors.ts";
import type { Certificate } from "../x509/certificate.ts";
import { authorityIdentity, leafIdentity } from "../x509/identity.ts";
import { describeKey } from "../x509/key.ts";
import { coversHost, type San, sameSan } from "../x509/names.ts";
import { type Fault, timeFault, verifyChain } from "../x509/verify.ts";
import { distinct, missingFrom } from "./bundle.ts";
import { issue, selfSign } from "./issuing.ts";
import { authorityEnd, BACKDATING, dueAt } from "./lifetime.ts";
import { caBundleOf, type KeyPair, type Progress, type Reading, type WebhookCa } from "./webhook-secrets.ts";
import { DEFAULT_CA_VALIDITY, DEFAULT_VALIDITY, type WebhookSettings } from "./webhook-settings.ts";
import type { Target } from "./webhook-targets.ts";

/** One write, or a pause. */
export type Move = { readonly reason: string } & (
  | {
      readonly action: "store-ca";
      readonly ca: WebhookCa;
      /** It records the time by which the moves before it were done. Whoever was slow with those plans again first. */
      readonly stamps?: boolean;
    }
  | { readonly action: "store-leaf"; readonly leaf: KeyPair; readonly caBundle: string; readonly issued: boolean }
  | { readonly action: "inject"; readonly targets: readonly Target[]; readonly caBundle: string }
  | { readonly action: "wait"; readonly duration: number }
);

/** One webhook certificate, as it is stored or as a plan would leave it. */
export interface WebhookState {
  readonly ca: Reading<WebhookCa>;
  readonly leaf: Reading<KeyPair>;
  /** The serving Secret's `ca.crt`, if nothing else in that Secret needs a write. */
  readonly leafBundle: string | undefined;
  /** The targets that may be written. */
  readonly targets: readonly Target[];
  /** The caBundle that this plan has given them all. */
  readonly injected?: string;
}

export interface Context {
  readonly settings: WebhookSettings;
  /** Those of the settings, and the hosts of the targets. */
  readonly names: readonly San[];
  /** The CAs that the targets and Secrets held at the start, among which is the issuer of whatever is being served. */
  readonly knownAuthorities: () => readonly Certificate[];
  readonly newKey: (owner: "ca" | "leaf") => Promise<KeyObject>;
  /** Neither start a CA rotation nor move one on. */
  readonly hold: boolean;
}

export function afterMove(state: WebhookState, move: Move): WebhookState {
  if (move.action === "store-ca") return { ...state, ca: { value: move.ca } };
  if (move.action === "store-leaf") return { ...state, leaf: { value: move.leaf }, leafBundle: move.caBundle };
  return move.action === "inject" ? { ...state, injected: move.caBundle } : state;
}

/**
 * The next thing to do, from what is stored and nothing else, so that any replica can resume any other's work.
 * Undefined at rest. A CA is stored before it is published, and published before it is used.
 */
export async function nextMove(state: WebhookState, context: Context, now: Date): Promise<Move | undefined> {
  const ca = state.ca.value;
  const { value: leaf, fault } = state.leaf;
  if (!ca || now > authorityEnd(ca)) {
    if (context.hold) return undefined;
    const why = state.ca.fault ?? "the CA has expired";
    return await newCa(context, context.knownAuthorities(), why, now);
  }
  const early = timeFault(ca.certificate, now);
  if (early) {
    throw new KubetrustError(`the CA in Secret ${context.settings.caSecret} cannot sign yet: ${early.message}`, {
      fix: "check this machine's clock; if it is right, delete that Secret",
    });
  }

  const inherited = leaf && !leaf.certificate.isSignedBy(ca.certificate) ? leaf : undefined;
  const anchor = inherited && anchorOf(inherited, [...ca.retiring, ...context.knownAuthorities()], now);
  if (anchor && missingFrom(ca.retiring, [anchor]).length > 0) {
    const reason = "keep trusting the CA of the certificate in use";
    return { action: "store-ca", ca: { ...ca, retiring: [...ca.retiring, anchor], progress: undefined }, reason };
  }
  // A wait that was counted before a target lost its bundle, or before the leaf went back, counts for nothing.
  const caBundle = caBundleOf(ca);
  const stale = staleTargets(state, caBundle);
  if (anchor && ca.progress && stale.length > 0) {
    return { action: "store-ca", ca: { ...ca, progress: undefined }, reason: "a target has lost the new CA" };
  }
  if (!anchor && !isOwn(leaf, ca) && ca.progress?.phase === "switched") {
    return { action: "store-ca", ca: { ...ca, progress: undefined }, reason: "the new certificate has been lost" };
  }
  if (stale.length > 0) return { action: "inject", targets: stale, caBundle, reason: "it differs from the stored CAs" };

  if (leaf === undefined) return await newLeaf(context, ca, [], fault, now);
  if (!anchor) {
    const renewal = await renewLeaf(context, ca, leaf, now);
    if (renewal) return renewal;
  }
  if (state.leafBundle !== caBundle) {
    return { action: "store-leaf", leaf, caBundle, issued: false, reason: "its ca.crt follows the stored CAs" };
  }
  if (context.hold) return undefined;
  return await rotate(context, ca, anchor !== undefined, now);
}

const isOwn = (leaf: KeyPair | undefined, ca: WebhookCa): boolean =>
  leaf?.certificate.isSignedBy(ca.certificate) ?? false;

/** The steps of a CA rotation, once the targets and the serving Secret agree with the stored CAs. */
async function rotate(context: Context, ca: WebhookCa, servingOld: boolean, now: Date): Promise<Move | undefined> {
  const { propagation, grace, caValidity } = context.settings;
  if (servingOld) {
    const waiting = waitFor(ca, "published", propagation, now);
    return waiting ?? (await newLeaf(context, ca, [], "every target now trusts the new CA", now));
  }
  if (ca.retiring.length > 0) {
    const done = { ...ca, retiring: [], progress: undefined };
    const reason = "drop the old CA, whose certificates are no longer served";
    return waitFor(ca, "switched", grace, now) ?? { action: "store-ca", ca: done, reason };
  }
  if (now >= dueAt(ca.certificate)) return await newCa(context, [ca.certificate], "the CA is due for rotation", now);
  if (!outlasts(ca.certificate, caValidity, now)) return undefined;
  return await newCa(context, [ca.certificate], "the CA lasts longer than was asked for", now);
}

const PHASES = {
  published: ["every target holds the new CA", "until every API server has seen the new CA"],
  switched: ["the new certificate is stored", "until every server has loaded the new certificate"],
} as const;

function waitFor(ca: WebhookCa, phase: Progress["phase"], duration: number, now: Date): Move | undefined {
  const [fact, purpose] = PHASES[phase];
  // A time far in the future came from a wrong clock, and would stall the rotation.
  if (ca.progress?.phase !== phase || ca.progress.since > later(now, BACKDATING)) {
    const progress = { phase, since: now };
    return { action: "store-ca", ca: { ...ca, progress }, stamps: true, reason: `record that ${fact}` };
  }
  const left = ca.progress.since.getTime() + duration - now.getTime();
  return left > 0 ? { action: "wait", duration: left, reason: purpose } : undefined;
}

function staleTargets({ targets, injected }: WebhookState, caBundle: string): readonly Target[] {
  if (injected !== undefined) return injected === caBundle ? [] : targets;
  return targets.filter((target) => target.caBundle !== caBundle || target.injector !== undefined);
}

/** The CA through which clients accept a certificate today, if there is one. */
function anchorOf(leaf: KeyPair, roots: readonly Certificate[], now: Date): Certificate | undefined {
  const { chain, faults } = verifyChain(leaf.certificate, { intermediates: leaf.chain, roots, usage: "server", now });
  return faults.length === 0 ? chain.at(-1) : undefined;
}

/** The CAs that a plan has made, and their leaves. Only a stored CA can have constraints that a new leaf breaks. */
const madeHere = new WeakSet<Certificate>();

function faultOf(certificate: Certificate, ca: WebhookCa, now: Date): Fault | undefined {
  if (madeHere.has(certificate) && certificate.isSignedBy(ca.certificate)) return timeFault(certificate, now);
  return verifyChain(certificate, { intermediates: [], roots: [ca.certificate], usage: "server", now }).faults[0];
}

function outlasts({ notAfter }: Certificate, validity: number | undefined, now: Date): boolean {
  return validity !== undefined && notAfter > later(now, validity + BACKDATING);
}

function leafDueAt({ certificate }: KeyPair, ca: WebhookCa, { grace, propagation }: WebhookSettings): Date {
  // A leaf that ends with its CA gains nothing from renewal: the CA's rotation replaces it.
  if (certificate.notAfter >= authorityEnd(ca)) return later(authorityEnd(ca), 1);
  const [due, caDue] = [dueAt(certificate, grace), dueAt(ca.certificate)];
  // Nothing is issued while a new CA spreads, so a renewal that would fall in that time comes before it.
  return due > caDue && due <= later(caDue, propagation) ? caDue : due;
}

/** When a state that is at rest next needs a move. */
export function nextDue({ ca, leaf }: WebhookState, settings: WebhookSettings): Date | undefined {
  return ca.value && leaf.value && earliest(dueAt(ca.value.certificate), leafDueAt(leaf.value, ca.value, settings));
}

async function renewLeaf(context: Context, ca: WebhookCa, leaf: KeyPair, now: Date): Promise<Move | undefined> {
  const { validity, keyType } = context.settings;
  const { certificate } = leaf;
  const renew = (reason: string, kept: readonly San[] = []): Promise<Move> => newLeaf(context, ca, kept, reason, now);
  const fault = faultOf(certificate, ca, now);
  if (fault) return await renew(fault.message);
  const { sans } = certificate;
  const lacking = context.names.find(({ value }) => !coversHost(sans, value));
  // The old names stay until the next renewal: a renamed Service is still being called by its old one.
  if (lacking) return await renew(`the certificate is not valid for ${lacking.value}`, sans);
  if (now >= leafDueAt(leaf, ca, context.settings)) return await renew("the certificate is due for renewal");
  if (outlasts(certificate, validity, now)) return await renew("the certificate lasts longer than was asked for");
  return keyType && describeKey(leaf.key) !== keyType ? await renew(`its key is not ${keyType}`) : undefined;
}

async function newCa(context: Context, former: readonly Certificate[], why: string, now: Date): Promise<Move> {
  const { service, caValidity = DEFAULT_CA_VALIDITY } = context.settings;
  const key = await context.newKey("ca");
  // A common name has at most 64 characters.
  const identity = authorityIdentity(`${service.slice(0, 40)}-ca@${Math.floor(now.getTime() / 1000)}`, 0);
  const certificate = selfSign({ identity, key, validity: caValidity, now });
  madeHere.add(certificate);
  const retiring = distinct(former).filter(({ notAfter }) => notAfter >= now);
  const ca = { certificate, chain: [], key, retiring, progress: undefined };
  return { action: "store-ca", ca, reason: `make a new CA, since ${why}` };
}

async function newLeaf(context: Context, ca: WebhookCa, kept: readonly San[], why: string, now: Date): Promise<Move> {
  const { service, caSecret, validity = DEFAULT_VALIDITY } = context.settings;
  const key = await context.newKey("leaf");
  const sans = [...context.names, ...kept.filter((san) => !context.names.some((name) => sameSan(name, san)))];
  const identity = leafIdentity({ commonName: service, sans, usages: ["server"] });
  const certificate = issue({ identity, key, validity, now }, { ...ca, name: caSecret });
  if (madeHere.has(ca.certificate)) madeHere.add(certificate);
  const fault = faultOf(certificate, ca, now);
  if (fault) {
    throw new KubetrustError(`the CA in Secret ${caSecret} cannot vouch for this webhook: ${fault.message}`, {
      fix: "delete that Secret to have a new CA made",
    });
  }
  const leaf = { certificate, chain: [], key };
  return {
    action: "store-leaf",
    leaf,
    caBundle: caBundleOf(ca),
    issued: true,
    reason: `issue a certificate, since ${why}`,
  };
}
