// The trust anchors of a graph: each CA or service-account key, with the trust stores that hold it.

import type { KeyObject } from "node:crypto";
import type { Certificate } from "../x509/certificate.ts";
import { keyId } from "../x509/key.ts";
import type { TrustGraph } from "./model.ts";
import { allOf } from "./model.ts";

/** A CA or a service-account key in one trust store or more. */
export interface Anchor {
  readonly keyId: string;
  /** Absent for a service-account key. */
  readonly certificate?: Certificate | undefined;
  /** The trust stores that hold it. */
  readonly paths: readonly string[];
}

const SHOWN_DIGITS = 16;

export function shortId(id: string): string {
  return id.slice(0, SHOWN_DIGITS);
}

/** One entry for each key, with all the stores that hold it. */
export function mergeAnchors(anchors: readonly Anchor[]): Anchor[] {
  const merged = new Map<string, Anchor>();
  for (const anchor of anchors) {
    const earlier = merged.get(anchor.keyId);
    merged.set(anchor.keyId, { ...anchor, paths: [...new Set([...(earlier?.paths ?? []), ...anchor.paths])] });
  }
  return [...merged.values()];
}

export function anchorsIn(certificates: readonly Certificate[], path: string): Anchor[] {
  return certificates.map((certificate) => ({ keyId: certificate.keyId, certificate, paths: [path] }));
}

export function tokenAnchors(graph: TrustGraph): Anchor[] {
  return allOf(graph, "token-keys").flatMap(({ keys, location }) =>
    keys.map((key: KeyObject) => ({ keyId: keyId(key), paths: [location.path] })),
  );
}

/** Every trust anchor of the node. */
export function anchorsOf(graph: TrustGraph): Anchor[] {
  const cas = allOf(graph, "bundle").flatMap(({ certificates, location }) => anchorsIn(certificates, location.path));
  return mergeAnchors([...cas, ...tokenAnchors(graph)]);
}

/** `"CN=kubernetes" (key id 0123456789abcdef)`. */
export function nameAnchor({ keyId: id, certificate }: Pick<Anchor, "keyId" | "certificate">): string {
  return `${certificate ? `"${certificate.subject}"` : "a service-account key"} (key id ${shortId(id)})`;
}

export function describeAnchor(anchor: Anchor): string {
  const [first, ...others] = anchor.paths;
  return `${nameAnchor(anchor)} in ${first}${others.length > 0 ? ` and ${others.length} more` : ""}`;
}
