// Finds what would stop working if a CA were retired.

import { formatTime } from "../../../core/base/duration.ts";
import { groupBy } from "../../../core/base/group.ts";
import { distinct } from "../../../core/trust/bundle.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { CLIENT_CAS, certificatesAt, isIssuedBy, POD_CAS } from "../graph/anchors.ts";
import { type ClusterGraph, certificatesOf, holdingsOf, materialName, type Origin } from "../graph/model.ts";

export interface Dependent {
  readonly cluster: string;
  readonly kind: "certificate" | "kubeconfig" | "copy" | "pod";
  /** Such as `Secret default/web: tls.crt` or `Pod default/web-0`. */
  readonly place: string;
  readonly reason: string;
  readonly renewedBy: string | null;
  /** `rotate-ca` on each node, or Kubernetes after it, replaces this without anyone's help. */
  readonly followsRotation: boolean;
}

function authoritiesIn(graph: ClusterGraph): Certificate[] {
  return distinct([...graph.materials.values()].flatMap((each) => certificatesOf(each).filter(({ isCA }) => isCA)));
}

/**
 * Returns a test of whether a certificate is accepted only through these CAs: it is from one of them, or from an
 * intermediate below them. A CA that they have merely cross-signed has another certificate, and stands without them.
 */
export function dependsOnCas(graph: ClusterGraph, cas: readonly Certificate[]): (certificate: Certificate) => boolean {
  const known = authoritiesIn(graph);
  const [byIssuer, byKey] = [groupBy(known, ({ issuer }) => issuer), groupBy(known, ({ keyId }) => keyId)];
  const inUse = new Set(certificatesAt(graph, CLIENT_CAS, POD_CAS).map(({ fingerprint }) => fingerprint));
  const family = [...cas];
  const keys = new Set(cas.map(({ keyId }) => keyId));
  for (const parent of family) {
    for (const child of byIssuer.get(parent.subject) ?? []) {
      if (keys.has(child.keyId) || !isIssuedBy(child, parent)) continue;
      // Anyone can make a certificate for a CA's public key, so only one that the CA signed, or the cluster uses, counts.
      const standsAlone = (other: Certificate): boolean =>
        isIssuedBy(other, other) || (inUse.has(other.fingerprint) && !isIssuedBy(other, parent));
      if (byKey.get(child.keyId)?.some(standsAlone)) continue;
      keys.add(child.keyId);
      family.push(child);
    }
  }
  const bySubject = groupBy(family, ({ subject }) => subject);
  return (certificate): boolean =>
    bySubject.get(certificate.issuer)?.some((ca) => isIssuedBy(certificate, ca)) ?? false;
}

const KEPT_BY_KUBERNETES = ["kube-controller-manager", "kube-apiserver"];

function followsRotation({ holder, renewedBy = "" }: Origin, isBundle: boolean): boolean {
  if (holder.source === "node") return renewedBy !== "external" && renewedBy !== "nobody";
  if (holder.source === "handshake")
    return holder.namespace === undefined && holder.name === (holder.node ?? "kube-apiserver");
  const isClusterInfo = holder.namespace === "kube-public" && holder.name === "cluster-info";
  return isBundle && (isClusterInfo || KEPT_BY_KUBERNETES.includes(renewedBy));
}

/** `successors` are the CAs that take its place, if they are known. A bundle that holds one of them is ready. */
export function dependentsOf(
  graph: ClusterGraph,
  ca: Certificate,
  successors: readonly Certificate[],
  now: Date,
): Dependent[] {
  const dependsOnCa = dependsOnCas(graph, [ca]);
  const next = new Set(successors.map(({ keyId }) => keyId));
  const dependents = new Map<string, Dependent>();
  for (const { material, origin } of holdingsOf(graph)) {
    const certificates = certificatesOf(material);
    const [first] = certificates;
    const isBundle = material.kind === "bundle";
    const add = (kind: Dependent["kind"], reason: string): void => {
      const place = materialName(origin);
      const isKubeconfig = origin.entry !== undefined || origin.holder.source === "issued";
      if (dependents.has(place)) return;
      dependents.set(place, {
        cluster: graph.cluster,
        kind: isKubeconfig ? "kubeconfig" : kind,
        place,
        reason: origin.holder.isStale ? `${reason} (from a stale report)` : reason,
        renewedBy: origin.renewedBy ?? null,
        followsRotation: followsRotation(origin, isBundle),
      });
    };
    if (isBundle) {
      const trusted = certificates.map(({ keyId }) => keyId);
      if (trusted.includes(ca.keyId) && !trusted.some((id) => next.has(id)))
        add("copy", next.size > 0 ? "it trusts this CA, and not the new one" : "it trusts this CA");
    } else if (first?.keyId === ca.keyId) {
      add(
        "copy",
        (origin.keyField ?? origin.signer) === undefined ? "it is a copy of this CA" : "it signs with this CA's key",
      );
    } else if (first && first.notAfter > now && !next.has(first.keyId) && dependsOnCa(first)) {
      add("certificate", `"${first.subject}" is from this CA, and valid until ${formatTime(first.notAfter)}`);
    }
  }
  for (const { keyId, isPrivate, origin } of graph.keys) {
    if (!isPrivate || keyId !== ca.keyId) continue;
    const [place, reason] = [materialName(origin), "it is this CA's key"];
    dependents.set(place, {
      cluster: graph.cluster,
      kind: "copy",
      place,
      reason,
      renewedBy: origin.renewedBy ?? null,
      followsRotation: false,
    });
  }
  return [...dependents.values()].sort(
    (a, b) => Number(a.followsRotation) - Number(b.followsRotation) || (a.place < b.place ? -1 : 1),
  );
}
