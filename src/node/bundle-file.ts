// Plans `bundle --into`.
import { InputError } from "../input/errors.ts";
import { canonicalBundle, missingFrom } from "../trust/bundle.ts";
import { allOf, type Bundle } from "../trust/model.ts";
import { type Notice, type Plan, restartsFor } from "../trust/plan.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../x509/certificate.ts";
import { parsePem } from "../x509/pem.ts";
import { clientTrustOf, outsideAuthorities } from "./client-trust.ts";
import { clusterTrust } from "./cluster-trust.ts";
import type { NodeGraph } from "./discover.ts";

export interface AppendRequest {
  /** As typed. */
  readonly into: string;
  readonly certificates: readonly Certificate[];
  /** Drops the CAs that have ended before this time. */
  readonly dropBefore?: Date | undefined;
  readonly allowClientCa?: boolean | undefined;
}

export interface AppendPlan extends Plan {
  readonly path: string;
  readonly added: readonly Certificate[];
  readonly dropped: readonly Certificate[];
  readonly warnings: readonly Notice[];
}

export function planAppend(node: NodeGraph, request: AppendRequest): AppendPlan {
  const { files } = node;
  const path = files.nodePath(request.into);
  const isIt = (other: string): boolean => files.realPath(other) === files.realPath(path);
  const bytes = files.read(path);
  const blocks = bytes?.toString().trim() ? parsePem(bytes, path) : [];
  const other = blocks.find(({ label }) => label !== "CERTIFICATE");
  if (other)
    throw new InputError(`${path} holds a "${other.label}" block, which a bundle would lose`, {
      fix: "append to another file",
    });
  if (allOf(node, "credential").some(({ location }) => isIt(location.path))) {
    throw new InputError(`${path} is a certificate that this node presents, not a bundle of CAs`);
  }

  const existing = bytes && blocks.length > 0 ? parseCertificates(bytes, path) : [];
  const certificates = unexpired(canonicalBundle([...existing, ...request.certificates]), request.dropBefore);
  const [added, dropped] = [missingFrom(existing, certificates), missingFrom(certificates, existing)];
  const result = { path, added, dropped, warnings: [] };
  if (added.length + dropped.length === 0 && !blocks.some(({ flaw }) => flaw)) return { ...result, steps: [] };

  const signing = node.signingFlags.find((flag) => isIt(flag.path));
  if (signing && added.length > 0 && certificates.length > 1) {
    throw new InputError(
      `${path} must hold one certificate: kube-controller-manager reads it through --${signing.flag}, and would die at its next start`,
      { fix: "first give that flag a file of its own: kubetrust repair signer" },
    );
  }
  const verifiers = clientTrustOf(node)
    .find(({ bundle }) => isIt(bundle.location.path))
    ?.verifiers.join(" and ");
  if (verifiers && added.length > 0 && !request.allowClientCa) {
    throw new InputError(
      `${path} decides which clients are accepted by ${verifiers}: whoever "${added[0]?.subject}" signs for could be any user there`,
      {
        fix: "to make clients trust a server, use kubetrust kubeconfig sync; if that CA is meant to sign clients, add --allow-client-ca",
      },
    );
  }
  const outside = verifiers
    ? outsideAuthorities(node, { certificates: added }, clusterTrust(node, { clusterCa: [], named: [] }))
    : [];
  const materials = allOf(node, "bundle")
    .filter(({ location }) => isIt(location.path))
    .map((bundle): Bundle => ({ ...bundle, certificates }));
  const write = { path, content: formatCertificates(certificates), mode: 0o644 };
  return {
    ...result,
    warnings: outside.map(({ certificate }) => ({
      message: `"${certificate.subject}" is not the cluster's CA, and can now mint its users`,
    })),
    steps: [
      { action: "write", materials, files: [write], reason: added.length > 0 ? "it gains a CA" : "it is tidied" },
      ...restartsFor(
        node,
        materials.map(({ name }) => name),
      ),
    ],
  };
}

/** All of them without a time. A bundle never ends up empty. */
export function unexpired(certificates: readonly Certificate[], time: Date | undefined): Certificate[] {
  const kept = certificates.filter(({ notAfter }) => !time || notAfter >= time);
  if (kept.length === 0) throw new InputError("every certificate has expired, so the bundle would be empty");
  return kept;
}
