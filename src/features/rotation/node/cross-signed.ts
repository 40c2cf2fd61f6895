// Plans that make servers start or stop sending the cross-signed CA, outside a rotation.

import { strippedChain } from "../../../core/issuance/repair.ts";
import { allOf, find, type Material, withMaterials } from "../../../core/trust/model.ts";
import { type FileWrite, type Plan, restartsFor } from "../../../core/trust/plan.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { crossSignedPath } from "../../../system/layouts/reader.ts";
import { CLUSTER_CA } from "../plan/targets.ts";

function writePlan(node: NodeGraph, materials: readonly Material[], files: readonly FileWrite[], reason: string): Plan {
  if (materials.length + files.length === 0) return { steps: [] };
  const names = materials.map(({ name }) => name);
  return { steps: [{ action: "write", materials, files, reason }, ...restartsFor(node, names)] };
}

/** Makes servers send the cross-signed CA: the node's own, or else `published`, which must match its current CA. */
export function planChainRepair(node: NodeGraph, published: readonly Certificate[], now: Date): Plan {
  const authority = find(node, "authority", CLUSTER_CA);
  const crossSigned = authority?.crossSigned ?? published;
  if (!authority || crossSigned[0]?.keyId !== authority.certificate.keyId) return { steps: [] };
  const graph = withMaterials(node, [{ ...authority, crossSigned }]);
  const materials = allOf(graph, "credential").flatMap((each) => strippedChain(graph, each, now)?.material ?? []);
  const file = {
    path: crossSignedPath(authority.location.path),
    content: formatCertificates(crossSigned),
    mode: 0o644,
  };
  return writePlan(node, materials, authority.crossSigned ? [] : [file], "clients may trust only the earlier CA");
}

/** Makes servers stop sending the cross-signed CA. Clients that trust only an earlier CA fail from then on. */
export function planChainDrop(node: NodeGraph): Plan {
  const authority = find(node, "authority", CLUSTER_CA);
  if (!authority) return { steps: [] };
  const { certificate: ca, location } = authority;
  // A worker has no file for the cross-signed CA, and holds it only in its kubelet's chain.
  const kubelets = find(node, "credential", node.roles.kubeletServing)?.chain ?? [];
  const isCrossSigned = kubelets[0]?.keyId === ca.keyId && kubelets[0].issuer !== ca.issuer;
  const crossSigned = authority.crossSigned ?? (isCrossSigned && !node.apiServer ? kubelets : []);
  const materials = allOf(node, "credential").flatMap((credential) => {
    const chain = credential.chain.filter((each) => !crossSigned.some((crossed) => crossed.equals(each)));
    return chain.length < credential.chain.length ? [{ ...credential, chain }] : [];
  });
  const files = authority.crossSigned ? [{ path: crossSignedPath(location.path), content: undefined }] : [];
  return writePlan(node, materials, files, "stop sending the cross-signed CA");
}
