// A host without the old CA's key can't sign its way back after switch. So its state keeps the certificates that
// switch replaces, and an abort puts those back. They still fit, since a rotation of etcd's CA keeps the leaves' keys.

import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf, type Credential } from "../../../core/trust/model.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { type RotationState, readRotation } from "../node/state.ts";
import { ETCD_CA } from "../plan/targets.ts";

/** The value of the state's `earlier` field, for a node that is about to enter switch. */
export function certificatesToKeep(node: NodeGraph, { rotation, earlier }: RotationState): RotationState["earlier"] {
  const old = rotation.authorities.find(({ name }) => name === ETCD_CA)?.old;
  if (!old || canSign(old)) return earlier;
  const signed = allOf(node, "credential").filter(({ certificate }) => certificate.isSignedBy(old.certificate));
  const entries = signed.map(({ name, certificate, chain }) => [name, formatCertificates([certificate, ...chain])]);
  return { ...earlier, ...Object.fromEntries(entries) };
}

/** The credentials that switch has replaced, as they were before, as far as they would still work. */
export function earlierCredentials(node: NodeGraph): Credential[] {
  return Object.entries(readRotation(node.files)?.earlier ?? {}).flatMap(([name, pem]) => {
    const [present, [certificate, ...chain]] = [node.materials.get(name), parseCertificates(pem, name)];
    if (present?.kind !== "credential" || !present.key || present.certificate.equals(certificate)) return [];
    const isUsable = certificate.matchesKey(present.key) && !timeFault(certificate, new Date());
    return isUsable ? { ...present, certificate, chain } : [];
  });
}
