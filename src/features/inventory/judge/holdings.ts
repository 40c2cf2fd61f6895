// Judges each certificate and key by itself: its dates, its pair, and its risks.
import { SOON } from "../../../core/issuance/clock.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import type { Material } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { API_SERVER, clusterCas, isIssuedBy } from "../graph/anchors.ts";
import { type ClusterGraph, certificatesOf, holdingsOf, type Origin } from "../graph/model.ts";
import { type Flag, type Risk, RiskAssessor } from "../list/flags.ts";
import { type Fixes, onNode } from "./fixes.ts";
import {
  asWarning,
  expiryProblems,
  findingsOf,
  guarded,
  type Judging,
  lastToExpire,
  type Problem,
} from "./problems.ts";

const RISK_FIXES: Readonly<Record<Flag, string>> = {
  "weak-key": "replace it with a key of RSA-2048, ECDSA-P256 or stronger",
  "long-lived-admin":
    "give its user a certificate in a group that RBAC binds; only kubetrust rotate-ca can invalidate this one before it expires",
  "stray-ca-key":
    "remove that copy of the key; if others could read it, replace the CA, as with kubetrust rotate-ca --compromised",
  "stops-at-retire": "before retire, reissue it from the new CA; for a kubeconfig: kubetrust kubeconfig renew FILE",
};

const placeIn = ({ field, entry }: Origin): string => `${field}${entry === undefined ? "" : ` (${entry})`}`;

/** `served` has the fix for each Secret that a webhook serves from. */
export function judgeHoldings(
  graph: ClusterGraph,
  fixes: Fixes,
  served: ReadonlyMap<string, () => string>,
  judging: Judging,
): Finding[] {
  const risks = new RiskAssessor(graph, judging.now);
  const findings: Finding[] = [];
  const reportRisks = (origin: Origin, what: string, found: readonly Risk[]): void => {
    for (const { flag, reason } of found) {
      // A node's own administrator and its part in a rotation are as the installer and `rotate-ca` intend them.
      if (origin.holder.source === "node" && (flag === "long-lived-admin" || flag === "stops-at-retire")) continue;
      // Cluster API would put the same kind of certificate back.
      if (origin.renewedBy === "cluster-api" && flag === "long-lived-admin") continue;
      const message = `${what} in ${placeIn(origin)} ${reason}`;
      findings.push({ code: flag, severity: "warning", subject: origin.holder.title, message, fix: RISK_FIXES[flag] });
    }
  };

  for (const { holder, fault, isTlsType, certificates, fields, hasKey } of graph.pairs.values()) {
    // A Secret of another type may have these keys for a public key, or for a certificate alone.
    const isPair = isTlsType || served.has(holder.title) || (certificates.length > 0 && hasKey);
    const fix =
      served.get(holder.title) ??
      ((): string => fixes.ofObject({ holder, field: fields.certificate, renewedBy: undefined }));
    if (fault && isPair) findings.push(...findingsOf(holder.title, [fault], fix));
  }
  const reissued = latestIssued(graph);
  const judged = new Set<string>();
  for (const { material, origin } of holdingsOf(graph)) {
    const { holder, renewedBy } = origin;
    const [first] = certificatesOf(material);
    const isWebhooks =
      holder.source === "caBundle" ||
      (holder.source === "handshake" && holder.node === undefined && holder.title !== API_SERVER);
    if (!first || holder.isStale || isWebhooks) continue;
    if (holder.source === "issued" && (reissued.get(first.subject) !== first || first.notAfter < judging.now)) continue;
    if (material.kind !== "bundle") reportRisks(origin, `"${first.subject}"`, risks.ofCertificate(material, origin, 0));
    // Kubernetes copies its CAs into every namespace, and one finding covers them all.
    if (renewedBy === "kube-controller-manager") {
      if (judged.has(first.fingerprint)) continue;
      judged.add(first.fingerprint);
    }
    const problems = guarded(() => datesOf(graph, material, origin, served.has(holder.title), judging));
    const fix = (): string => {
      if (holder.source === "issued") return "its holder renews it with: kubetrust kubeconfig renew FILE";
      if (holder.title === API_SERVER) return "on each control-plane node, run: kubetrust doctor --live";
      if (holder.node !== undefined)
        return onNode(holder.node, `kubetrust doctor${holder.source === "node" ? "" : " --live"}`);
      return served.get(holder.title)?.() ?? fixes.ofObject(origin);
    };
    findings.push(...findingsOf(holder.title, problems, fix));
  }
  for (const key of graph.keys) if (!key.origin.holder.isStale) reportRisks(key.origin, "the key", risks.ofKey(key));
  return findings;
}

/** The last to expire of each person's certificates. The earlier ones have been replaced. */
function latestIssued(graph: ClusterGraph): Map<string, Certificate> {
  const latest = new Map<string, Certificate>();
  for (const { material, origin } of holdingsOf(graph)) {
    if (origin.holder.source !== "issued" || material.kind !== "credential") continue;
    const { certificate } = material;
    if (certificate.notAfter >= (latest.get(certificate.subject) ?? certificate).notAfter)
      latest.set(certificate.subject, certificate);
  }
  return latest;
}

function datesOf(
  graph: ClusterGraph,
  material: Material,
  origin: Origin,
  isServed: boolean,
  judging: Judging,
): Problem[] {
  const { holder, field, entry, renewedBy } = origin;
  const pair = graph.pairs.get(holder.title);
  const isPairs = pair?.fields.certificate === field;
  const located = (problem: Problem): Problem =>
    isPairs ? problem : { ...problem, message: `${placeIn(origin)}: ${problem.message}` };
  const [leaf, ...sent] = certificatesOf(material);
  if (!leaf) return [];
  if (material.kind === "bundle" && !isPairs) {
    // A pair's CAs are judged with its leaf, a node's with its links, and one that has ended among others does no harm.
    const longest =
      (pair && entry === undefined) || holder.source === "node" ? undefined : lastToExpire([leaf, ...sent]);
    return longest ? expiryProblems(longest, judging).map(asWarning).map(located) : [];
  }
  // Replacing a CA takes weeks, so one that no program renews gets a month's notice whatever its lifetime.
  const isUnattended = material.kind === "authority" && (renewedBy === undefined || renewedBy === "nobody");
  const own = expiryProblems(leaf, judging, isUnattended ? SOON : 0);
  const isInUse = isKnownInUse(graph, origin, leaf) || (isPairs && (pair.isTlsType || isServed));
  const above = [...sent, ...(isPairs ? pair.authorities : [])];
  // A client may hold another certificate of the same CA, as with a cross-signed root.
  const issuers = above.some((each) => expiryProblems(each, judging).length > 0) ? issuersOf(leaf, above) : [];
  return [
    ...(isInUse ? own : own.map(asWarning)),
    ...issuers.flatMap((each) => expiryProblems(each, judging)).map(asWarning),
  ].map(located);
}

/** A certificate that is stored without its key is only a copy, and hardly anyone verifies a self-signed kubelet. */
function isKnownInUse(graph: ClusterGraph, { holder, renewedBy, keyField }: Origin, leaf: Certificate): boolean {
  if (holder.source === "node") return renewedBy !== "nobody";
  if (holder.source !== "handshake") return keyField !== undefined;
  return holder.node === undefined || clusterCas(graph).some((ca) => isIssuedBy(leaf, ca));
}
