// Backdates a CA that was created while the clock was ahead. Its key, subject and notAfter stay the same.

import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { canSign, reissueSelfSigned } from "../../../core/issuance/issuing.ts";
import { distinct } from "../../../core/trust/bundle.ts";
import { type Authority, allOf, type Credential, type Material, withMaterials } from "../../../core/trust/model.ts";
import type { CertificateFile } from "../../../core/trust/plan.ts";
import { type Plan, restartsFor } from "../../../core/trust/plan.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import { lifetimeWithDoubtfulClock, planRenewal, type RenewalPlan } from "../../renewal/plan/renewal.ts";

export interface CaStartRequest {
  /** The CA certificates as reissued by another node or by their own issuer. */
  readonly brought?: { readonly source: string; readonly certificates: readonly Certificate[] } | undefined;
  readonly now: Date;
}

export interface CaStartPlan extends Plan, Pick<RenewalPlan, "warnings"> {
  /** The CAs, each with a certificate that is valid now. */
  readonly authorities: readonly Authority[];
}

/**
 * No new certificate expires sooner than the one that it replaces. So if the clock was behind after all, the new
 * certificates still work once it is corrected.
 */
export async function planCaStart(
  node: NodeGraph,
  named: readonly Authority[],
  request: CaStartRequest,
): Promise<CaStartPlan> {
  const { now } = request;
  const authorities = named.map((each) => ({
    ...each,
    certificate: startingNow(each, request),
    chain: withEarlierStarts(each.chain, request.brought?.certificates ?? [], now),
  }));
  const valid = authorities.flatMap(({ certificate, chain }) => [certificate, ...chain]);
  const bundles = allOf(node, "bundle").flatMap((bundle) => {
    const certificates = withEarlierStarts(bundle.certificates, valid, now);
    return certificates.some((each) => !bundle.certificates.includes(each)) ? { ...bundle, certificates } : [];
  });
  const names = allOf(node, "credential")
    .filter(({ certificate }) => now < certificate.notBefore)
    .filter(({ certificate }) => authorities.some((each) => canSign(each) && certificate.isSignedBy(each.certificate)))
    .map(({ name }) => name);
  const after = withMaterials(node, [...authorities, ...bundles]);
  const validity = (credential: Credential): number => lifetimeWithDoubtfulClock(credential, 0, now);
  const renewal = names.length > 0 ? await planRenewal(after, { names, validity, now }) : undefined;
  const renewed = (renewal?.steps ?? []).flatMap((step) => (step.action === "write" ? step.materials : []));
  const materials: Material[] = [...new Map([...bundles, ...renewed].map((each) => [each.name, each])).values()];
  const files = signerFiles(node, valid, now).filter(
    ({ path }) => !bundles.some((each) => each.location.path === path),
  );
  const reason = "the same CA, with an earlier start";
  const restarts = restartsFor(
    node,
    materials.map(({ name }) => name),
  );
  if (files.length > 0 && !restarts.some(({ consumer }) => consumer === CONTROLLER_MANAGER)) {
    restarts.push({ action: "restart", consumer: CONTROLLER_MANAGER, reason: "it signs from a file that changes" });
  }
  return {
    steps: materials.length + files.length > 0 ? [{ action: "write", materials, files, reason }, ...restarts] : [],
    authorities,
    warnings: renewal?.warnings ?? [],
  };
}

/** `certificates`, with each one that is not valid yet replaced by a valid certificate of the same CA. */
export function withEarlierStarts(
  certificates: readonly Certificate[],
  candidates: readonly Certificate[],
  now: Date,
): Certificate[] {
  const replacement = (old: Certificate): Certificate | undefined =>
    candidates.find(
      (each) => each.isCA && each.keyId === old.keyId && each.subject === old.subject && !timeFault(each, now),
    );
  return distinct(certificates.map((old) => (now < old.notBefore && replacement(old)) || old));
}

function startingNow(authority: Authority, request: CaStartRequest): Certificate {
  const { name, certificate: old, keyLocation } = authority;
  const { brought, now } = request;
  if (now >= old.notBefore) return old;
  if (brought) {
    const [certificate = old] = withEarlierStarts([old], brought.certificates, now);
    if (certificate !== old) return certificate;
    throw new InputError(`${brought.source} holds no CA that is valid now and has the key and name of ${name}`);
  }
  if (!canSign(authority) || !old.isSelfSigned) {
    const cause = canSign(authority) ? `"${old.issuer}" has signed it` : `${keyLocation.path} is not on this node`;
    throw new KubetrustError(`cannot reissue ${name} here: ${cause}`, {
      fix: `have it reissued with the same key, then run: kubetrust repair ca-start ${name} --new-cert FILE`,
      failure: "ca-unusable",
    });
  }
  const validity = old.notAfter.getTime() - now.getTime();
  return reissueSelfSigned(authority, validity, now);
}

/** The controller-manager's signing files, which are not part of the graph. */
function signerFiles({ files, signingFlags }: NodeGraph, valid: readonly Certificate[], now: Date): CertificateFile[] {
  return [...new Set(signingFlags.map(({ path }) => path))].flatMap((path) => {
    const bytes = files.read(path);
    const held = bytes ? parseCertificates(bytes, path) : [];
    const certificates = withEarlierStarts(held, valid, now);
    const isSame =
      certificates.length === held.length && certificates.every((each) => held.some((old) => old.equals(each)));
    return isSame ? [] : { path, certificates, format: formatCertificates };
  });
}
