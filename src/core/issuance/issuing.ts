// Every certificate is issued through this module. It returns drafts, which are signed when their plan is applied.

import type { KeyObject } from "node:crypto";
import { earliest, formatTime, later } from "../base/duration.ts";
import { KubetrustError } from "../base/errors.ts";
import type { Authority } from "../trust/model.ts";
import type { Certificate } from "../x509/certificate.ts";
import { detailsOf } from "../x509/details.ts";
import type { Identity } from "../x509/identity.ts";
import { identityOf } from "../x509/identity.ts";
import { draftCertificate } from "../x509/issue.ts";
import type { Signer } from "../x509/signer.ts";
import { keySigner } from "../x509/signer.ts";
import { timeFault } from "../x509/verify.ts";
import { authorityExpiry, BACKDATING } from "./lifetime.ts";

export interface CertificateOrder {
  readonly identity: Identity;
  /** The subject's key. */
  readonly key: KeyObject;
  /** The lifetime, counted from `now`. Backdating is added to it. */
  readonly validity: number;
  readonly now: Date;
  readonly subjectKeyId?: ArrayBuffer | undefined;
}

export type Issuer = Pick<Authority, "name" | "certificate" | "chain" | "key" | "signer">;

/** Whether this machine can sign as this CA. */
export function canSign(issuer: Pick<Issuer, "key" | "signer"> | undefined): boolean {
  return (issuer?.signer ?? issuer?.key) !== undefined;
}

/** A self-signed certificate, usually for a new CA. `signer` is needed only if the order's key is a public one. */
export function selfSign(order: CertificateOrder, signer: Signer = keySigner(order.key)): Certificate {
  const { now, validity } = order;
  return draftCertificate({ ...order, notBefore: later(now, -BACKDATING), notAfter: later(now, validity) }, { signer });
}

/** The signer of a CA. It throws if the key is absent, or if the CA or one of its issuers is not valid at `now`. */
export function signerOf({ name, certificate, chain, key, signer = key && keySigner(key) }: Issuer, now: Date): Signer {
  if (!signer)
    throw new KubetrustError(`cannot sign with ${name}: its private key is not available`, { failure: "ca-unusable" });
  for (const each of [certificate, ...chain]) {
    const fault = timeFault(each, now);
    if (!fault) continue;
    throw new KubetrustError(`cannot sign with ${name}: ${fault.message}`, {
      fix:
        fault.code === "expired"
          ? `extend the CA first: kubetrust rotate-ca ${name} --extend`
          : `check this machine's clock, which says ${formatTime(now)}`,
      failure: "ca-unusable",
    });
  }
  return signer;
}

/** Drafts a certificate from `issuer`. It never expires later than the issuer. */
export function issue(order: CertificateOrder, issuer: Issuer): Certificate {
  const { now, validity } = order;
  const signer = signerOf(issuer, now);
  const notAfter = earliest(later(now, validity), authorityExpiry(issuer));
  return draftCertificate(
    { ...order, notBefore: later(now, -BACKDATING), notAfter },
    { certificate: issuer.certificate, signer },
  );
}

/**
 * Reissues a self-signed CA's certificate with new dates. The key, subject and key identifier do not change, so every
 * certificate that the CA has signed stays valid.
 */
export function reissueSelfSigned(authority: Issuer, validity: number, now: Date): Certificate {
  const { certificate, key, signer = key && keySigner(key) } = authority;
  if (!signer)
    throw new KubetrustError(`cannot sign with ${authority.name}: its private key is not available`, {
      failure: "ca-unusable",
    });
  const { subjectKeyId } = detailsOf(certificate);
  return selfSign(
    { identity: identityOf(certificate), key: certificate.publicKey, validity, now, subjectKeyId },
    signer,
  );
}
