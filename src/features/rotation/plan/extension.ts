// Extends a CA's validity, with the same key and subject. All that it has signed stays valid, so no phases are needed.

import { formatTime, later, YEAR } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { expiresWithAuthority } from "../../../core/issuance/due.ts";
import { canSign, reissueSelfSigned } from "../../../core/issuance/issuing.ts";
import { nextKey, reissue } from "../../../core/issuance/reissue.ts";
import { repairsFor } from "../../../core/issuance/repair.ts";
import { distinct } from "../../../core/trust/bundle.ts";
import {
  type Authority,
  allOf,
  type Bundle,
  type Credential,
  type Material,
  type TrustGraph,
  withMaterials,
} from "../../../core/trust/model.ts";
import { type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { containsCa } from "./model.ts";

export interface ExtensionRequest {
  readonly validity: number;
  /** The CA as another node, or its own issuer, has reissued it. */
  readonly brought?: { readonly source: string; readonly certificates: readonly Certificate[] } | undefined;
  readonly now: Date;
}

export interface ExtensionPlan extends Plan {
  readonly extended: readonly Authority[];
}

/** Leaves that have expired, or that ended with their CA, are renewed along with it. */
export async function planExtension(
  graph: TrustGraph,
  authorities: readonly Authority[],
  request: ExtensionRequest,
): Promise<ExtensionPlan> {
  const leaving = request.brought && authorities.map(({ certificate }) => certificate);
  requireCorrectClock(graph, request.now, { leaving });
  const extended = authorities.map((authority) => ({
    ...authority,
    certificate: extendedCertificate(authority, request),
  }));
  const bundles = allOf(graph, "bundle").flatMap((bundle) => withExtended(bundle, extended));
  const after = withMaterials(graph, [...extended, ...bundles]);
  const { now } = request;
  const isCutShort = (credential: Credential): boolean =>
    expiresWithAuthority(graph, credential) || credential.certificate.notAfter < now;
  // A CA signs nothing while a certificate of its chain is not valid.
  const issuers = extended.filter((each) => canSign(each) && !each.chain.some((above) => timeFault(above, now)));
  const due = allOf(graph, "credential").flatMap((credential) => {
    const issuer = issuers.find(({ certificate }) => credential.certificate.isSignedBy(certificate));
    return issuer && isCutShort(credential) ? { credential, issuer } : [];
  });
  const reissued = await Promise.all(
    due
      .filter(({ credential }) => !credential.copyOf)
      .map(async ({ credential, issuer }) => {
        const key = await nextKey(graph, credential, {});
        return reissue(credential, issuer, { key, validity: YEAR, now });
      }),
  );
  const names = new Set(due.map(({ credential }) => credential.name));
  const repaired = repairsFor(withMaterials(after, reissued), names, now).map(({ material }) => material);
  const renewed = [...reissued, ...repaired];
  const materials: Material[] = [...new Map([...bundles, ...renewed].map((each) => [each.name, each])).values()];
  return {
    steps: writeAndRestart(graph, materials, "the same CA, with a later expiry"),
    extended,
  };
}

/** `certificates` with each extended CA in the place of its earlier certificate. */
export function withExtendedCas(certificates: readonly Certificate[], extended: readonly Authority[]): Certificate[] {
  const replace = (old: Certificate): Certificate =>
    extended.find(({ certificate }) => containsCa([old], { certificate }) && certificate.notAfter > old.notAfter)
      ?.certificate ?? old;
  return distinct(certificates.map(replace));
}

function withExtended(bundle: Bundle, extended: readonly Authority[]): Bundle[] {
  const certificates = withExtendedCas(bundle.certificates, extended);
  return certificates.some((each) => !bundle.certificates.includes(each)) ? [{ ...bundle, certificates }] : [];
}

function extendedCertificate(authority: Authority, { brought, validity, now }: ExtensionRequest): Certificate {
  const { name, certificate: old, keyLocation } = authority;
  if (brought) {
    const certificate = brought.certificates.find((each) => each.keyId === old.keyId && each.subject === old.subject);
    if (!certificate?.isCA) throw new InputError(`${brought.source} holds no CA with the key and name of ${name}`);
    const fault = timeFault(certificate, now)?.message;
    if (fault || certificate.notAfter < old.notAfter)
      throw new InputError(`${brought.source}: ${fault ?? `it expires before the current ${name}`}`);
    return certificate;
  }
  if (!canSign(authority) || !old.isSelfSigned) {
    const cause = canSign(authority) ? `"${old.issuer}" has signed it` : `${keyLocation.path} is not on this node`;
    throw new KubetrustError(`cannot extend ${name} here: ${cause}`, {
      fix: `have it reissued with the same key, where the signing key is, then: kubetrust rotate-ca ${name} --extend --new-cert FILE`,
      failure: "ca-unusable",
    });
  }
  if (later(now, validity) <= old.notAfter) {
    throw new InputError(`${name} is already valid until ${formatTime(old.notAfter)}`, {
      fix: "give a longer --validity",
    });
  }
  return reissueSelfSigned(authority, validity, now);
}
