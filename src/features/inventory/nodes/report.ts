// What a node publishes of itself: its trust graph without any private key. docs/reference/inventory.md describes the format.
import { KubetrustError } from "../../../core/base/errors.ts";
import { allOf } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { publicKeyInfo } from "../../../core/x509/key.ts";
import { type Resource, resource } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { type Issued, readIssued } from "../../bundles/issued.ts";
import { certificatesOf } from "../graph/model.ts";
import type { NodeReport } from "./schema.ts";

export const NODE_INVENTORIES: Resource = resource("kubetrust.dev/v1alpha1", "NodeInventory", "nodeinventories");
export const REPORT_VERSION = 1;
/** The chart's schema has the same limit. */
export const MAX_REPORT_LENGTH = 786_432;
/** With RSA-4096 certificates, this many records take about two thirds of a report. */
export const MAX_PUBLISHED_RECORDS = 250;
/** kubespray's first host of etcd may keep a certificate for each of thousands of nodes, and a report has 200 at most. */
const MAX_PUBLISHED_SPARES = 100;

/** `maxIssued` limits the records of people's certificates to those that end last. */
export function reportOf(node: NodeGraph, maxIssued: number = Number.POSITIVE_INFINITY): NodeReport {
  const indexes = new Map<string, number>();
  const certificates: string[] = [];
  const indexOf = ({ fingerprint, der }: Certificate): number => {
    if (!indexes.has(fingerprint)) indexes.set(fingerprint, certificates.push(der.toString("base64")) - 1);
    return indexes.get(fingerprint) ?? 0;
  };
  const report: NodeReport = {
    keeper: node.custody && node.layout.name,
    certificates,
    materials: [],
    tokenKeys: [],
    links: node.links.flatMap(({ presenter, credential, verifier, bundle, usage, name }) =>
      usage === "token" ? [] : [{ presenter, credential, verifier, bundle, usage, name }],
    ),
    contexts: node.clients.map(({ cluster, bundle, credential }) => ({
      server: cluster.server.replace(/\/\/.*@/, "//"),
      bundle,
      credential,
    })),
    // A message may quote a part of the damaged file, so only its code leaves the node.
    damage: node.damage.map(({ location, code }) => ({ path: location.path, code })),
    issued: [],
    omitted: 0,
  };
  const spares = allOf(node, "credential").filter(({ isSpare }) => isSpare);
  const unpublished = new Set(
    Number.isFinite(maxIssued) ? spares.slice(MAX_PUBLISHED_SPARES).map(({ name }) => name) : [],
  );
  for (const material of node.materials.values()) {
    if (unpublished.has(material.name)) continue;
    const { name, location } = material;
    if (material.kind === "token-keys") {
      for (const key of material.keys) {
        const publicKey = publicKeyInfo(key).toString("base64");
        report.tokenKeys.push({ path: location.path, publicKey, isPrivate: key.type === "private" });
      }
      continue;
    }
    const key = material.kind === "bundle" ? undefined : material.key;
    const keyPath = material.kind !== "bundle" && key ? material.keyLocation.path : undefined;
    const fits = key !== undefined && certificatesOf(material)[0]?.matchesKey(key);
    if (keyPath !== undefined && !fits) report.damage.push({ path: keyPath, code: "key-mismatch" });
    const isLeftBehind = material.kind === "credential" && hasRole(node, material.copyOf, "kubeletClient");
    report.materials.push({
      kind: material.kind,
      name,
      path: location.path,
      entry: location.entry,
      certificates: certificatesOf(material).map(indexOf),
      keyPath: fits ? keyPath : undefined,
      // The query says where the PIN is, which only this node needs to know.
      signer: material.kind === "authority" ? material.signer?.uri?.split("?")[0]?.slice(0, 512) : undefined,
      renewer: material.kind !== "credential" ? undefined : isLeftBehind ? "nobody" : material.renewer,
    });
  }
  const records = issuedOn(node);
  const kept = records?.toSorted((a, b) => +b.certificate.notAfter - +a.certificate.notAfter).slice(0, maxIssued) ?? [];
  report.issued = kept.map(({ certificate, how }) => ({ certificate: indexOf(certificate), how: how.slice(0, 100) }));
  report.omitted = records ? records.length - kept.length : null;
  return report;
}

/** Returns undefined if the records can't be read, as for a user other than root. */
function issuedOn(node: NodeGraph): Issued[] | undefined {
  try {
    return readIssued(node.files);
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}
