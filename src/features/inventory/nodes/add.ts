// Adds a node's report to the cluster's graph. Every name in it is put under the node's own, so that a report can't
// stand in for another node or for an object.
import { count } from "../../../core/base/text.ts";
import { type ContentReader, publicKeyIn } from "../graph/content.ts";
import type { ClusterNode, GraphDraft, Holder } from "../graph/model.ts";
import { issuedPlace } from "../graph/objects.ts";
import type { NodeReport } from "./schema.ts";

export const nodeTitle = (node: string): string => `Node ${node}`;

/** The name in the cluster's graph of the material that its node calls `name`. */
export const nameOnNode = (node: string, name: string): string => `${nodeTitle(node)}: ${name}`;

const DAMAGE: Readonly<Record<NodeReport["damage"][number]["code"], string>> = {
  missing: "does not exist",
  unreadable: "can't be read",
  "key-mismatch": "is not the key of its certificate",
  "malformed-pem": "has a PEM block that Kubernetes ignores",
};

export function addNode(graph: GraphDraft, content: ContentReader, node: ClusterNode, report: NodeReport): void {
  const title = nodeTitle(node.name);
  const holder: Holder = { source: "node", title, name: node.name, node: node.name, isStale: node.state === "stale" };
  const own = (name: string): string => nameOnNode(node.name, name);
  const certificates = report.certificates.map((der) => content.certificate(Buffer.from(der, "base64")));
  const damaged = certificates.filter((each) => !each).length;
  if (damaged > 0) graph.skip(title, `${count(damaged, "certificate")} in its report can't be read`);
  graph.nodes.push(node);

  for (const { kind, name, path, entry, certificates: indexes, keyPath, signer, renewer } of report.materials) {
    const role = kind === "bundle" ? "cluster" : "user";
    const named = renewer === "distribution" ? undefined : renewer;
    const renewedBy = named ?? report.keeper ?? (kind === "authority" ? "rotate-ca" : "kubetrust");
    const origin = { holder, field: path, entry: entry && `${role} ${entry}`, renewedBy, keyField: keyPath, signer };
    graph.add(
      kind,
      indexes.flatMap((index) => certificates[index] ?? []),
      origin,
      own(name),
    );
  }
  for (const { path, publicKey, isPrivate } of report.tokenKeys) {
    const outline = publicKeyIn("PUBLIC KEY", Buffer.from(publicKey, "base64"));
    graph.keys.push({
      ...outline,
      isPrivate,
      origin: { holder, field: path, renewedBy: report.keeper ?? "rotate-ca" },
    });
  }
  for (const record of report.issued) {
    const certificate = certificates[record.certificate];
    if (!certificate) continue;
    const origin = {
      holder: { ...holder, source: "issued" as const },
      ...issuedPlace(certificate.serialNumber, record.how),
    };
    graph.add("credential", [certificate], origin, own(`issued ${certificate.fingerprint}`));
  }
  if (report.omitted === null) graph.skip(title, "its records of people's certificates can't be read");
  if (report.omitted)
    graph.skip(
      title,
      `its report leaves out ${count(report.omitted, "record")} of people's certificates; run kubetrust inventory there`,
    );
  if (holder.isStale) return;

  for (const link of report.links)
    graph.links.push({ ...link, credential: own(link.credential), bundle: own(link.bundle) });
  for (const { server, bundle, credential } of report.contexts)
    graph.contexts.push({ holder, server, bundle: bundle && own(bundle), credential: credential && own(credential) });
  // A CA's file is damaged both as a signer and as a bundle.
  for (const { path, code } of new Map(report.damage.map((each) => [`${each.code} ${each.path}`, each])).values())
    graph.damage.push({ name: node.name, location: { path }, code, message: `${path} ${DAMAGE[code]}` });
}
