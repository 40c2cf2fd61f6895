import { earliest, later } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { issue, selfSign } from "../../../core/issuance/issuing.ts";
import { authorityExpiry, BACKDATING, dueAt } from "../../../core/issuance/lifetime.ts";
import { distinct, missingFrom } from "../../../core/trust/bundle.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { forbiddenName } from "../../../core/x509/constraints.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { authorityIdentity, leafIdentity } from "../../../core/x509/identity.ts";
import { describeKey } from "../../../core/x509/key.ts";
import { coversHost, type San, sameSan } from "../../../core/x509/names.ts";
import { type Fault, verifyChain } from "../../../core/x509/verify.ts";
import { ownCaName } from "./authority.ts";
import type { WebhookPlanContext, WebhookState, WebhookStep } from "./model.ts";
import { caBundleOf, intermediatesOf, type KeyPair, trustAnchor, type WebhookCa } from "./secrets.ts";
import { DEFAULT_CA_VALIDITY, DEFAULT_VALIDITY, type WebhookSettings } from "./settings.ts";

/** Whether the certificate is from this CA, and is stored with the chain that leads to the CA's root. */
export const isIssuedBy = (leaf: KeyPair | undefined, ca: WebhookCa): boolean =>
  leaf?.certificate.isSignedBy(ca.certificate) === true && missingFrom(leaf.chain, intermediatesOf(ca)).length === 0;

function faultOf(certificate: Certificate, ca: WebhookCa, now: Date): Fault | undefined {
  return verifyChain(certificate, {
    intermediates: intermediatesOf(ca),
    roots: [trustAnchor(ca)],
    usage: "server",
    now,
  }).faults[0];
}

export function exceedsValidity({ notAfter }: Certificate, validity: number | undefined, now: Date): boolean {
  return validity !== undefined && notAfter > later(now, validity + BACKDATING);
}

function leafDueAt({ certificate }: KeyPair, ca: WebhookCa, { grace, propagation }: WebhookSettings): Date {
  // Renewal cannot extend a leaf that expires with its CA. The CA rotation replaces that leaf.
  if (certificate.notAfter >= authorityExpiry(ca)) return later(authorityExpiry(ca), 1);
  const [due, caDue] = [dueAt(certificate, grace), dueAt(ca.certificate)];
  // No leaf is issued while a new CA propagates, so a renewal that would fall in that time is made earlier.
  return due > caDue && due <= later(caDue, propagation) ? caDue : due;
}

/** When the next renewal or CA rotation is due, for a state that needs no change now. */
export function nextDue({ ca, leaf }: WebhookState, settings: WebhookSettings): Date | undefined {
  if (!ca.value || !leaf.value) return undefined;
  const leafDue = leafDueAt(leaf.value, ca.value, settings);
  return ca.value.isForeign ? leafDue : earliest(dueAt(ca.value.certificate), leafDue);
}

/**
 * The SANs to issue. The API server dials only `SERVICE.NAMESPACE.svc`, so the Service's other names are left out if a
 * foreign CA's name constraints forbid them.
 */
function namesUnder(ca: WebhookCa, { names, settings: { service, namespace } }: WebhookPlanContext): readonly San[] {
  if (!ca.isForeign) return names;
  const optional = [service, `${service}.${namespace}`, `${service}.${namespace}.svc.cluster.local`];
  const isForbidden = (dNSName: string): boolean =>
    [ca.certificate, ...ca.chain].some((each) => forbiddenName(detailsOf(each), [{ dNSName }]) !== undefined);
  return names.filter(({ value }) => !(optional.includes(value) && isForbidden(value)));
}

export async function renewLeaf(
  context: WebhookPlanContext,
  ca: WebhookCa,
  leaf: KeyPair,
  now: Date,
): Promise<WebhookStep | undefined> {
  const { validity, keyType } = context.settings;
  const { certificate } = leaf;
  const renew = (reason: string, kept: readonly San[] = []): Promise<WebhookStep> =>
    newLeaf(context, ca, kept, reason, now);
  const fault = faultOf(certificate, ca, now);
  if (fault) return await renew(fault.message);
  if (!isIssuedBy(leaf, ca)) return await renew("the CA or its chain has changed");
  const { sans } = certificate;
  const lacking = namesUnder(ca, context).find(({ value }) => !coversHost(sans, value));
  // The old names stay until the next renewal: a renamed Service is still being called by its old one.
  if (lacking) return await renew(`the certificate is not valid for ${lacking.value}`, sans);
  if (now >= leafDueAt(leaf, ca, context.settings)) return await renew("the certificate is due for renewal");
  if (exceedsValidity(certificate, validity, now))
    return await renew("the certificate's lifetime is longer than requested");
  return keyType && describeKey(leaf.key) !== keyType ? await renew(`its key is not ${keyType}`) : undefined;
}

export async function newCa(
  context: WebhookPlanContext,
  former: readonly Certificate[],
  previous: WebhookCa | undefined,
  why: string,
  now: Date,
): Promise<WebhookStep> {
  const { service, secretKeys, caValidity = DEFAULT_CA_VALIDITY } = context.settings;
  const key = await context.newKey("ca");
  const identity = authorityIdentity(ownCaName(service, now), 0);
  const certificate = await context.complete(selfSign({ identity, key, validity: caValidity, now }));
  const retiring = distinct(former).filter(({ notAfter }) => notAfter >= now);
  const ca = {
    certificate,
    chain: [],
    key,
    retiring,
    progress: undefined,
    superseded: previous?.superseded,
    secretKeys,
  };
  return { action: "store-ca", ca, reason: `make a new CA, since ${why}` };
}

export async function newLeaf(
  context: WebhookPlanContext,
  ca: WebhookCa,
  kept: readonly San[],
  why: string,
  now: Date,
): Promise<WebhookStep> {
  const { service, caSecret, validity = DEFAULT_VALIDITY } = context.settings;
  const key = await context.newKey("leaf");
  const names = namesUnder(ca, context);
  const sans = [...names, ...kept.filter((san) => !names.some((name) => sameSan(name, san)))];
  const identity = leafIdentity({ commonName: service, sans, usages: ["server"] });
  const certificate = await context.complete(issue({ identity, key, validity, now }, { ...ca, name: caSecret }));
  const fault = faultOf(certificate, ca, now);
  if (fault) {
    throw new KubetrustError(
      `the CA in Secret ${caSecret} cannot issue a valid certificate for this webhook: ${fault.message}`,
      {
        fix: "store a CA there that may issue this serving certificate, or name another Secret with --ca-secret",
      },
    );
  }
  const leaf = { certificate, chain: intermediatesOf(ca), key };
  return {
    action: "store-leaf",
    leaf,
    ca,
    caBundle: caBundleOf(ca),
    issued: true,
    reason: `issue a certificate, since ${why}`,
  };
}
