// Plans the installation of certificates that an external CA has signed.
import type { KeyObject } from "node:crypto";
import { InputError } from "../../../core/base/errors.ts";
import { repairsFor } from "../../../core/issuance/repair.ts";
import { dialsRemoved, hasSan } from "../../../core/issuance/selection.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { linkFaults } from "../../../core/trust/links.ts";
import {
  allOf,
  type Credential,
  describeLink,
  find,
  sameContent,
  type TrustGraph,
  withMaterials,
} from "../../../core/trust/model.ts";
import { type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import type { Certificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { type San, sameSan } from "../../../core/x509/names.ts";
import { timeFault, verifyChain } from "../../../core/x509/verify.ts";
import type { Renewal } from "./model.ts";

/** A certificate that the external CA has returned. */
export interface ImportedCertificate {
  readonly source: string;
  readonly certificates: Certificates;
  /** The credential that it is for. If this is absent, the credential is matched by key, and then by subject. */
  readonly name?: string | undefined;
  /** Its key, if that was made elsewhere. */
  readonly key?: KeyObject | undefined;
}

export interface ImportRequest {
  readonly deliveries: readonly ImportedCertificate[];
  /** The keys of the outstanding CSRs, by credential. */
  readonly requested: ReadonlyMap<string, KeyObject>;
  /** Names that the new certificates may lack. */
  readonly removeSans: readonly San[];
  readonly now: Date;
}

export interface ImportPlan extends Plan {
  readonly renewed: readonly Renewal[];
}

/** Plans to install either all of the certificates or none. */
export function planImport(graph: TrustGraph, request: ImportRequest): ImportPlan {
  const { deliveries, removeSans, now } = request;
  const all = deliveries.map((delivery) => ({ ...match(graph, delivery, request.requested), reason: delivery.source }));
  const after = withMaterials(
    graph,
    all.map((each) => each.after),
  );
  for (const renewal of all) {
    const duplicate = all.find((other) => other.before === renewal.before && !sameContent(other.after, renewal.after));
    if (duplicate)
      throw new InputError(`${renewal.reason} and ${duplicate.reason} are both for ${duplicate.before.name}`);
    const faults = [...identityFaults(renewal, removeSans), ...trustFaults(after, renewal.after, removeSans, now)];
    if (faults.length === 0) continue;
    throw new InputError(`${renewal.reason} can't replace ${renewal.before.name}: ${[...new Set(faults)].join("; ")}`, {
      fix: "nothing was changed; have the CA sign the request as it is, with its names and usages",
    });
  }
  const renewed = all.filter(({ before, after }) => !sameContent(after, before));
  const copies = repairsFor(after, new Set(renewed.map(({ after }) => after.name)), now);
  const materials = [...renewed.map((each) => each.after), ...copies.map(({ material }) => material)];
  return {
    steps: writeAndRestart(graph, materials, "signed by an external CA"),
    intends: (link, fault) => dialsRemoved(link, fault, removeSans),
    renewed,
  };
}

function match(
  graph: TrustGraph,
  delivery: ImportedCertificate,
  requested: ImportRequest["requested"],
): Omit<Renewal, "reason"> {
  const { source, certificates, name } = delivery;
  const certificate = certificates.find((each) => !each.isCA);
  if (!certificate) throw new InputError(`${source} holds only CA certificates`);
  if (delivery.key && !certificate.matchesKey(delivery.key)) {
    throw new InputError(`the key that came with ${source} is not the key of "${certificate.subject}"`);
  }
  const keyOf = (credential: Credential): KeyObject | undefined =>
    [requested.get(credential.name), credential.key].find((key) => key && certificate.matchesKey(key));
  const candidates = allOf(graph, "credential").filter((each) => !each.copyOf && (name ?? each.name) === each.name);
  const byKey = candidates.filter(keyOf);
  if (byKey.length === 0 && !delivery.key) {
    throw new InputError(
      `${source} matches neither ${name ? `the key of ${name}` : "any key of this node"} nor a pending CSR`,
      {
        fix: "import it on the node where kubetrust csr ran, or give its key with --key",
      },
    );
  }
  const pool = byKey.length > 0 ? byKey : candidates;
  const [before, other] =
    pool.length > 1 ? pool.filter((each) => each.certificate.subject === certificate.subject) : pool;
  if (!before || other) {
    throw new InputError(`cannot tell which certificate ${source} replaces`, {
      fix: "name the certificate with --name",
    });
  }
  const chain = issuersOf(certificate, certificates).filter((each) => !each.isSelfSigned);
  return { before, after: { ...before, certificate, chain, key: delivery.key ?? keyOf(before) } };
}

function identityFaults({ before, after }: Renewal, removeSans: readonly San[]): string[] {
  const [old, fresh] = [detailsOf(before.certificate), detailsOf(after.certificate)];
  const user = ({ commonName, organizations }: typeof old): string =>
    JSON.stringify([commonName, organizations.toSorted()]);
  const lost = old.sans.filter((san) => !hasSan(after, san) && !removeSans.some((each) => sameSan(each, san)));
  const isOtherUser = old.usages.includes("client") && user(old) !== user(fresh);
  return [
    ...(isOtherUser ? [`its subject is "${after.certificate.subject}", not "${before.certificate.subject}"`] : []),
    ...(lost.length > 0
      ? [`it lacks the names ${lost.map(({ value }) => value).join(", ")} (allow that with --remove-san)`]
      : []),
    ...old.usages
      .filter((usage) => !fresh.usages.includes(usage))
      .map((usage) => `it does not allow ${usage} authentication`),
  ];
}

/** Every link must verify, including one that was broken because the old certificate had expired. */
function trustFaults(graph: TrustGraph, credential: Credential, removeSans: readonly San[], now: Date): string[] {
  const { certificate, chain } = credential;
  const validityFault = timeFault(certificate, now);
  if (validityFault) return [validityFault.message];
  const links = graph.links.filter((link) => link.credential === credential.name && graph.materials.has(link.bundle));
  for (const link of links) {
    const fault = linkFaults(graph, link, now).find(
      (each) => each.code !== "wrong-usage" && !dialsRemoved(link, each, removeSans),
    );
    if (fault) return [`${describeLink(link)}, but ${fault.message}`];
  }
  const authority = find(graph, "authority", credential.authority);
  const [usage = "server"] = detailsOf(certificate).usages;
  if (links.length > 0 || !authority) return [];
  const roots = [authority.certificate, ...authority.chain];
  return verifyChain(certificate, { intermediates: chain, roots, usage, now }).faults.map(({ message }) => message);
}
