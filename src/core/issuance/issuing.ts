// The one way to issue a certificate. Each function here returns a draft, which is signed when its plan is carried out.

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
import { authorityEnd, BACKDATING } from "./lifetime.ts";

export interface CertificateOrder {
  readonly identity: Identity;
  /** The holder's key. */
  readonly key: KeyObject;
  /** Counted from `now`; the backdating comes on top. */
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

/** The signer of a CA that may sign now. One that is not valid now never does. */
export function signerOf({ name, certificate, chain, key, signer = key && keySigner(key) }: Issuer, now: Date): Signer {
  if (!signer) throw new KubetrustError(`cannot sign with ${name}: its key is not here`);
  for (const each of [certificate, ...chain]) {
    const fault = timeFault(each, now);
    if (!fault) continue;
    throw new KubetrustError(`cannot sign with ${name}: ${fault.message}`, {
      fix:
        fault.code === "expired"
          ? `give the CA a later end first: kubetrust rotate-ca ${name} --extend`
          : `check this machine's clock, which says ${formatTime(now)}`,
    });
  }
  return signer;
}

/** A certificate from `issuer`, which it never outlives. */
export function issue(order: CertificateOrder, issuer: Issuer): Certificate {
  const { now, validity } = order;
  const signer = signerOf(issuer, now);
  const notAfter = earliest(later(now, validity), authorityEnd(issuer));
  return draftCertificate(
    { ...order, notBefore: later(now, -BACKDATING), notAfter },
    { certificate: issuer.certificate, signer },
  );
}

/** A self-signed CA's certificate with new dates. Its key, name and key identifier stay, so all that it has signed stays valid. */
export function redate(authority: Issuer, validity: number, now: Date): Certificate {
  const { certificate, key, signer = key && keySigner(key) } = authority;
  if (!signer) throw new KubetrustError(`cannot sign with ${authority.name}: its key is not here`);
  const { subjectKeyId } = detailsOf(certificate);
  return selfSign(
    { identity: identityOf(certificate), key: certificate.publicKey, validity, now, subjectKeyId },
    signer,
  );
}
