// Names the CA that kubetrust creates for a webhook, and recognises such a CA later.
import { SECOND } from "../../../core/base/duration.ts";
import { BACKDATING } from "../../../core/issuance/lifetime.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";

const OWN_NAME = /^CN=[a-z0-9-]{1,40}-ca@(\d+)$/;

/** The common name of a new CA, which has at most 64 characters. It records the second in which the CA was made. */
export function ownCaName(service: string, now: Date): string {
  return `${service.slice(0, 40)}-ca@${Math.floor(now.getTime() / SECOND)}`;
}

/**
 * Whether kubetrust made this CA for a webhook. The proof is in the certificate, since a Secret keeps its labels and
 * state when somebody stores another CA in it. OpenShift's signers have names of the same form, but start one second
 * before the time in the name.
 */
export function isOwnCa(certificate: Certificate): boolean {
  const [, made] = OWN_NAME.exec(certificate.subject) ?? [];
  return Number(made) * SECOND - BACKDATING === certificate.notBefore.getTime() && certificate.isSelfSigned;
}

/** Whether a certificate names one of kubetrust's CAs as its issuer. This works even if that CA has been lost. */
export function hasOwnIssuer({ issuer }: Certificate): boolean {
  return OWN_NAME.test(issuer);
}
