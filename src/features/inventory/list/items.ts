// Flattens the graphs of one or more clusters into the rows of `kubetrust inventory`.

import { formatTime } from "../../../core/base/duration.ts";
import { groupBy } from "../../../core/base/group.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import type { Material } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import {
  type ClusterGraph,
  certificatesOf,
  holdingsOf,
  materialName,
  type Origin,
  type Source,
} from "../graph/model.ts";
import { nodeTitle } from "../nodes/add.ts";
import { type Flag, type Risk, RiskAssessor } from "./flags.ts";

/** A row names this many other copies. The rest have the same `fingerprint`, or for a key the same `keyId`. */
const NAMED_COPIES = 5;

/** One certificate or key in one place. */
export interface Item {
  readonly cluster: string;
  readonly source: Source;
  /** Such as `Secret default/web` or `Node cp1`. */
  readonly holder: string;
  readonly node: string | null;
  readonly namespace: string | null;
  readonly name: string;
  readonly field: string;
  readonly entry: string | null;
  readonly type: "certificate" | "ca" | "trusted-ca" | "chain" | "private-key" | "public-key";
  readonly subject: string | null;
  readonly issuer: string | null;
  readonly notBefore: string | null;
  readonly notAfter: string | null;
  readonly keyType: string | null;
  /** The field or path of its private key, if the holder has that key. */
  readonly privateKey: string | null;
  /** The URI of a CA's key, if the holder signs with it in an HSM or Vault. */
  readonly signer: string | null;
  readonly renewedBy: string | null;
  readonly flags: readonly Flag[];
  readonly stale: boolean;
  readonly serialNumber: string | null;
  readonly sans: readonly string[];
  readonly fingerprint: string | null;
  readonly keyId: string | null;
  copies: number;
  otherCopies: readonly string[];
}

/** What a certificate or key says of itself, which is the same in all its places. */
type Facts = Pick<
  Item,
  "subject" | "issuer" | "notBefore" | "notAfter" | "keyType" | "serialNumber" | "sans" | "fingerprint" | "keyId"
>;

const NONE: readonly never[] = [];
const NO_CERTIFICATE = {
  subject: null,
  issuer: null,
  notBefore: null,
  notAfter: null,
  serialNumber: null,
  sans: NONE,
  fingerprint: null,
};

function factsOf(certificate: Certificate): Facts {
  const { subject, issuer, keyType, serialNumber, fingerprint, keyId } = certificate;
  const [notBefore, notAfter] = [formatTime(certificate.notBefore), formatTime(certificate.notAfter)];
  const sans = certificate.sans.map(({ value }) => value);
  return { subject, issuer, notBefore, notAfter, keyType, serialNumber, sans, fingerprint, keyId };
}

/** Every field is written out, since an object that is spread together takes several times the time and memory. */
function itemOf(
  cluster: string,
  origin: Origin,
  type: Item["type"],
  facts: Facts,
  privateKey: string | undefined,
  risks: readonly Risk[],
): Item {
  const { holder } = origin;
  return {
    cluster,
    source: holder.source,
    holder: holder.title,
    node: holder.node ?? null,
    namespace: holder.namespace ?? null,
    name: holder.name,
    field: origin.field,
    entry: origin.entry ?? null,
    type,
    subject: facts.subject,
    issuer: facts.issuer,
    notBefore: facts.notBefore,
    notAfter: facts.notAfter,
    keyType: facts.keyType,
    privateKey: privateKey ?? null,
    signer: (type === "ca" && origin.signer) || null,
    renewedBy: origin.renewedBy ?? null,
    flags: risks.length > 0 ? risks.map(({ flag }) => flag) : NONE,
    stale: holder.isStale ?? false,
    serialNumber: facts.serialNumber,
    sans: facts.sans,
    fingerprint: facts.fingerprint,
    keyId: facts.keyId,
    copies: 0,
    otherCopies: NONE,
  };
}

function typeOf({ kind }: Material, index: number): Item["type"] {
  if (kind === "bundle") return "trusted-ca";
  return index > 0 ? "chain" : kind === "authority" ? "ca" : "certificate";
}

/** Such as `Secret default/web: tls.crt`. */
export function describePlace({ holder, field, entry }: Pick<Item, "holder" | "field" | "entry">): string {
  return `${holder}: ${field}${entry === null ? "" : ` (${entry})`}`;
}

function itemsIn(graph: ClusterGraph, now: Date): Item[] {
  const risks = new RiskAssessor(graph, now);
  const items: Item[] = [];
  /** On a node, one file is both an authority and a bundle. The authority is read first. */
  const listed = new Set<string>();
  const known = new Map<Certificate, Facts>();
  for (const { material, origin } of holdingsOf(graph)) {
    for (const [index, certificate] of certificatesOf(material).entries()) {
      if (origin.holder.source === "node") {
        const place = `${materialName(origin)} ${certificate.fingerprint}`;
        if (listed.has(place)) continue;
        listed.add(place);
      }
      const facts = known.get(certificate) ?? factsOf(certificate);
      if (certificate.isCA) known.set(certificate, facts);
      const [keyField, found] = [
        index === 0 ? origin.keyField : undefined,
        risks.ofCertificate(material, origin, index),
      ];
      items.push(itemOf(graph.cluster, origin, typeOf(material, index), facts, keyField, found));
    }
  }
  for (const key of graph.keys) {
    const { origin, isPrivate, keyType = null, keyId = null } = key;
    const [type, keyField] = isPrivate
      ? (["private-key", origin.field] as const)
      : (["public-key", undefined] as const);
    items.push(itemOf(graph.cluster, origin, type, { ...NO_CERTIFICATE, keyType, keyId }, keyField, risks.ofKey(key)));
  }
  return items;
}

/** The copies of a certificate are its other places. Those of a lone key are the other places that have that key. */
function noteCopies(items: readonly Item[], isFleet: boolean): void {
  const describe = (item: Item): string => `${isFleet ? `${item.cluster}: ` : ""}${describePlace(item)}`;
  const note = (group: readonly Item[], isOfKey: boolean): void => {
    const named = group.slice(0, NAMED_COPIES + 1).map(describe);
    const first = named.slice(0, NAMED_COPIES);
    for (const [index, item] of group.entries()) {
      if (isOfKey && item.fingerprint !== null) continue;
      item.copies = group.length - 1;
      item.otherCopies = index < NAMED_COPIES ? named.toSpliced(index, 1) : first;
    }
  };
  for (const [fingerprint, group] of groupBy(items, (item) => item.fingerprint ?? ""))
    if (fingerprint && group.length > 1) note(group, false);
  const lone = new Set(items.flatMap(({ fingerprint, keyId }) => (fingerprint === null && keyId ? [keyId] : [])));
  const keyed = items.filter(
    ({ keyId, fingerprint, privateKey }) => lone.has(keyId ?? "") && (!fingerprint || privateKey),
  );
  for (const group of groupBy(keyed, ({ keyId }) => keyId ?? "").values()) note(group, true);
}

const compare = (a: string, b: string): number => (a < b ? -1 : Number(a > b));

/** The first to expire comes first, and keys come last. */
export function itemsOf(graphs: readonly ClusterGraph[], now: Date): Item[] {
  const items = graphs.flatMap((graph) => itemsIn(graph, now));
  items.sort(
    (a, b) =>
      compare(a.notAfter ?? "~", b.notAfter ?? "~") || compare(a.cluster, b.cluster) || compare(a.holder, b.holder),
  );
  noteCopies(items, graphs.length > 1);
  return items;
}

/** What a listing lacks: what was not seen, and what was seen and holds no readable certificate. */
export function unlistedIn(graph: ClusterGraph): Unchecked[] {
  const empty = [...graph.pairs.values()].filter(
    ({ isTlsType, holder, fields }) =>
      isTlsType && !graph.materials.has(materialName({ holder, field: fields.certificate })),
  );
  return [
    ...graph.unchecked,
    ...[...new Set([...holdingsOf(graph)].flatMap(({ origin }) => origin.signer ?? []))].map((subject) => ({
      subject,
      reason: "the signer was not asked for this key; on its node, run: kubetrust doctor --live",
    })),
    ...empty.map(({ holder }) => ({ subject: holder.title, reason: "its tls.crt holds no certificate" })),
    ...graph.caBundles.flatMap(({ name, damage }) => (damage ? [{ subject: name, reason: damage }] : [])),
    ...graph.damage.map(({ name, message }) => ({ subject: nodeTitle(name), reason: message })),
  ];
}
