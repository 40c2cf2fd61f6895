// Plans `bundle --into` for a file.
import { InputError } from "../../core/base/errors.ts";
import { allOf, type Bundle } from "../../core/trust/model.ts";
import { type Notice, type Plan, restartsFor } from "../../core/trust/plan.ts";
import { type Certificate, formatCertificates } from "../../core/x509/certificate.ts";
import { clientTrustOf, outsideAuthorities } from "../../system/layouts/client-trust.ts";
import { clusterTrust } from "../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { type Additions, appendToBundle, requireClientCaAllowed } from "./plan/append.ts";

export interface AppendRequest extends Additions {
  /** As typed. */
  readonly into: string;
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
  const appended = appendToBundle(files.read(path), path, request);
  if (allOf(node, "credential").some(({ location }) => isIt(location.path))) {
    throw new InputError(`${path} is a certificate that this node presents, not a bundle of CAs`);
  }

  const { certificates, added, dropped } = appended;
  const result = { path, added, dropped, warnings: [] };
  if (!appended.changed) return { ...result, steps: [] };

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
  if (verifiers) requireClientCaAllowed(path, verifiers, appended, request);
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
