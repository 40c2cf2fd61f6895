import type { KeyObject } from "node:crypto";
import { earliest, formatTime, later } from "../base/duration.ts";
import { KubetrustError } from "../base/errors.ts";
import type { Authority } from "../trust/model.ts";
import type { Certificate } from "../x509/certificate.ts";
import type { Identity } from "../x509/identity.ts";
import { signCertificate } from "../x509/issue.ts";
import { timeFault } from "../x509/verify.ts";
import { authorityEnd, BACKDATING } from "./lifetime.ts";

export interface Order {
  readonly identity: Identity;
  /** The holder's key. */
  readonly key: KeyObject;
  /** Counted from `now`; the backdating comes on top. */
  readonly validity: number;
  readonly now: Date;
  readonly subjectKeyId?: ArrayBuffer | undefined;
}

export type Issuer = Pick<Authority, "name" | "certificate" | "chain" | "key">;

/** A self-signed certificate, usually for a new CA. */
export function selfSign(order: Order): Certificate {
  const { now, validity, key } = order;
  return signCertificate({ ...order, notBefore: later(now, -BACKDATING), notAfter: later(now, validity) }, { key });
}

/** The key of a CA that may sign now. One that is not valid now never does. */
export function signingKey({ name, certificate, chain, key }: Issuer, now: Date): KeyObject {
  if (!key) throw new KubetrustError(`cannot sign with ${name}: its key is not here`);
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
  return key;
}

/** A certificate from `issuer`, which it never outlives. */
export function issue(order: Order, issuer: Issuer): Certificate {
  const { now, validity } = order;
  const signer = { certificate: issuer.certificate, key: signingKey(issuer, now) };
  const notAfter = earliest(later(now, validity), authorityEnd(issuer));
  return signCertificate({ ...order, notBefore: later(now, -BACKDATING), notAfter }, signer);
}
