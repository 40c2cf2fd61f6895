// Decides who owns the certificates and keys in a webhook's two Secrets, from their content and never from a label.
import { formatTime } from "../../../core/base/duration.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { SOON } from "../../../core/issuance/clock.ts";
import { authorityExpiry, dueAt } from "../../../core/issuance/lifetime.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import { dataOf, keysInSecret } from "../../../core/trust/secret-keys.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { coversHost } from "../../../core/x509/names.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { hasOwnIssuer, isOwnCa } from "./authority.ts";
import { isPlaceholderName } from "./convert/certificate-spec.ts";
import { SERVING_STATE } from "./key-names.ts";
import type { WebhookObjects, WriteRefusal } from "./model.ts";
import {
  authoritiesIn,
  certificatesIn,
  foreignCaSecretOf,
  type KeyPair,
  servingFields,
  type WebhookCa,
} from "./secrets.ts";
import { serviceKey, type WebhookSettings } from "./settings.ts";
import { describeTarget } from "./targets.ts";

const CERTIFICATE_FIELDS = ["ca.crt", "tls.crt", "ca", "cert"];

const allCertificatesIn = (secret: unknown): Certificate[] =>
  CERTIFICATE_FIELDS.flatMap((field) => certificatesIn(dataOf(secret)[field]));

/** Why a CA Secret with no usable CA may not be given a new one. Remnants of kubetrust's own CA may be overwritten. */
export function damagedCaRefusal(subject: string, fault: string, objects: WebhookObjects): WriteRefusal | undefined {
  const { caSecret, secret, targets } = objects;
  const certificates = allCertificatesIn(caSecret);
  const known = [
    ...certificates,
    ...authoritiesIn(secret),
    ...targets.flatMap((each) => certificatesIn(each.caBundle)),
  ];
  const ownKeys = known.filter(isOwnCa).map(({ keyId }) => keyId);
  const data = dataOf(caSecret);
  const hasKeyText = ["ca.key", "tls.key"].some((field) =>
    Buffer.from(data[field] ?? "", "base64")
      .toString()
      .trim(),
  );
  const isForeign =
    !certificates.every(isOwnCa) ||
    keysInSecret(caSecret).some(({ id }) => !ownKeys.includes(id)) ||
    (hasKeyText && certificates.length === 0 && data["state.json"] === undefined);
  if (!isForeign) return undefined;
  return {
    code: "unusable-ca",
    message: `${subject} holds a certificate or key that kubetrust did not make, and cannot sign: ${fault}`,
    fix: "store a CA and its unencrypted key there, as ca.crt and ca.key or as tls.crt and tls.key; or name another Secret with --ca-secret",
  };
}

const RENEW_CA = "have its issuer renew it, and store the result in that Secret; kubetrust then uses the renewed CA";

/** Why a CA that kubetrust did not make cannot sign now. The messages hold no time that changes from pass to pass. */
export function foreignCaRefusal(subject: string, ca: WebhookCa, now: Date): WriteRefusal | undefined {
  const end = authorityExpiry(ca);
  if (now > end) {
    const message = `the CA in ${subject} expired at ${formatTime(end)}, and kubetrust does not replace a CA that it did not make`;
    return { code: "unusable-ca", message, fix: RENEW_CA };
  }
  const early = [ca.certificate, ...ca.chain].find(({ notBefore }) => now < notBefore);
  if (!early) return undefined;
  return {
    code: "unusable-ca",
    message: `the CA in ${subject} cannot sign before ${formatTime(early.notBefore)}, when "${early.subject}" becomes valid`,
    fix: "check this machine's clock; if it is right, wait, or store a CA that is valid now",
  };
}

/** When to start warning about a foreign CA's expiry. That is when kubetrust would rotate its own CA, or earlier. */
export function expiryWarningTime(ca: WebhookCa): Date {
  const due = [ca.certificate, ...ca.chain].map((each) => dueAt(each).getTime());
  return new Date(Math.min(...due, authorityExpiry(ca).getTime() - SOON));
}

export function foreignCaWarning(subject: string, ca: WebhookCa, now: Date): Finding | undefined {
  if (now < expiryWarningTime(ca)) return undefined;
  const message = `the CA in ${subject} expires at ${formatTime(authorityExpiry(ca))}, and kubetrust does not replace a CA that it did not make`;
  return { code: "ca-ends-soon", severity: "warning", subject, message, fix: RENEW_CA };
}

/**
 * Why the serving Secret's content may not be replaced. Naming a Secret with `--secret` permits renewing this Service's
 * certificate in it. It does not permit overwriting another server's certificate or a CA's key.
 */
export function servingSecretRefusal(
  subject: string,
  settings: WebhookSettings,
  objects: WebhookObjects,
  { ca, leaf }: { readonly ca: WebhookCa | undefined; readonly leaf: KeyPair | undefined },
  now: Date,
): WriteRefusal | undefined {
  const { secret } = objects;
  const refuse = (
    what: string,
    fix = "name this Service's own Secret with --secret, or one that does not exist",
  ): WriteRefusal => ({
    code: "foreign-secret",
    message: `${subject} ${what}, and is left alone`,
    fix,
  });
  const hosts = [`${settings.service}.${settings.namespace}.svc`, ...objects.targets.map(({ host }) => host)];
  const isForService = ({ sans }: Certificate): boolean =>
    hosts.some((host) => coversHost(sans, host)) ||
    (settings.fromCertManager === true && sans.length > 0 && sans.every(({ value }) => isPlaceholderName(value)));
  const fields = servingFields(secret, settings.secretKeys);
  const keys = keysInSecret(secret);

  for (const { id, field } of keys) {
    const isServingKey = fields.some(({ key }) => key === field);
    const authority = allCertificatesIn(secret).find(({ isCA, keyId }) => isCA && keyId === id);
    // A copy of the signing CA's key may be overwritten, because the CA Secret still holds that key.
    if (!authority || (isServingKey && id === ca?.certificate.keyId)) continue;
    const what = `holds the key of the CA "${authority.subject}" in ${field}`;
    if (!isServingKey || !isForService(authority)) {
      return refuse(what, "to sign with that CA, name its Secret with --ca-secret, and another one with --secret");
    }
    // `openssl req -x509` marks a self-signed serving certificate as a CA.
    if (!settings.takeOver && !settings.fromCertManager)
      return refuse(what, "if it only serves this webhook, ask for a take-over (--take-over)");
  }

  const ownCas = ca && !ca.isForeign ? [ca.certificate, ...ca.retiring.filter(isOwnCa)] : [];
  for (const { certificate: certificateField, key } of fields) {
    const [certificate] = certificatesIn(dataOf(secret)[certificateField]);
    // If kubetrust's own CA issued the certificate, a different name means that the Service was renamed.
    if (certificate && !isForService(certificate) && !ownCas.some((each) => certificate.isSignedBy(each))) {
      const name = certificate.sans[0]?.value ?? `"${certificate.subject}"`;
      return refuse(`holds a certificate for ${name}, not for the Service ${serviceKey(settings)}`);
    }
    const isKept = authoritiesIn(secret).some((each) => isOwnCa(each) || isIn(ca, each));
    if (!certificate && !isKept && keys.some(({ field }) => field === key)) {
      return refuse(`holds a private key in ${key} that kubetrust did not make`);
    }
  }

  if (!leaf) return undefined;
  const other = objects.otherTargets?.find(({ caBundle, host }) => {
    const trust = { roots: certificatesIn(caBundle), intermediates: leaf.chain };
    return verifyChain(leaf.certificate, { ...trust, usage: "server", name: host, now }).faults.length === 0;
  });
  if (!other) return undefined;
  // Nothing calls this Service, so a change could only harm the one that works. The name is most likely mistyped.
  if (objects.targets.length === 0) {
    return refuse(
      `serves ${other.host}, while nothing in the cluster points at the Service ${serviceKey(settings)}`,
      "check --service; for a new Service, name Secrets of its own with --secret and --ca-secret; to rename one, first add its new name with --san",
    );
  }
  // Another Service's targets would not be given the new CA.
  if (hasOwnIssuer(leaf.certificate) || (ca && leaf.certificate.isSignedBy(ca.certificate))) return undefined;
  return refuse(
    `also serves ${other.host}, for ${describeTarget(other)}`,
    "give each Service a Secret of its own, and name this one's with --secret",
  );
}

/** Why kubetrust's own CA may not replace a CA that the user supplied. Omitting a flag must not change the issuer. */
export function issuerChangeRefusal(
  subject: string,
  { namespace, secret, caSecret }: WebhookSettings,
  servingSecret: unknown,
  ca: WebhookCa | undefined,
): WriteRefusal | undefined {
  const issuer = foreignCaSecretOf(servingSecret);
  if (issuer === undefined || issuer === caSecret || ca?.isForeign) return undefined;
  return {
    code: "foreign-secret",
    message: `the certificate in ${subject} is issued by the CA in the Secret ${issuer}, which kubetrust did not make, and ${caSecret} holds no such CA`,
    fix: `name that Secret with --ca-secret ${shellQuote(issuer)}; or, to move to a CA that kubetrust makes, first run: ${forgetForeignCaCommand(namespace, secret)}`,
  };
}

/** Returns the kubectl command that removes the serving Secret's record of its foreign CA. */
export function forgetForeignCaCommand(namespace: string, secret: string): string {
  return `kubectl patch secret -n ${namespace} ${secret} -p '{"data":{"${SERVING_STATE}":null}}'`;
}

function isIn(ca: WebhookCa | undefined, certificate: Certificate): boolean {
  return ca !== undefined && [ca.certificate, ...ca.chain].some((each) => each.equals(certificate));
}

/** The ids of the keys that renewal and rotation may replace, in Secrets that have passed the checks above. */
export function replaceableKeys(
  { caSecret, secret }: WebhookObjects,
  ca: WebhookCa | undefined,
  { secretKeys }: WebhookSettings,
): string[] {
  const serving = servingFields(secret, secretKeys).map(({ key }) => key);
  const ofCa = ca?.isForeign ? [] : keysInSecret(caSecret);
  return [
    ...keysInSecret(secret).filter(({ field }) => serving.includes(field)),
    ...ofCa.filter(({ id, field }) => field === "ca.key" && (!ca || id === ca.certificate.keyId)),
  ].map(({ id }) => id);
}
