// What a node's files show of a rotation: which keys its trust stores hold, and which signed its certificates.

import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf, type TrustGraph } from "../../../core/trust/model.ts";
import { keyId } from "../../../core/x509/key.ts";
import type { Rotation } from "./model.ts";
import { TOKEN_KEY } from "./targets.ts";

/** One target of a rotation, by key ids. */
export interface KeyChange {
  readonly name: string;
  /** An offer of kubetrust 0.1.0 gives this only for the cluster CA. */
  readonly old: string | undefined;
  readonly next: string;
}

/** The keys that a node trusts and signs with. It holds only key ids, so it can be published. */
export interface Observation {
  /** For each trust store, the signers and the rotation's keys that it holds. Equal stores are listed once. */
  readonly stores: readonly (readonly string[])[];
  /** The keys that signed the node's certificates, and those that it signs with. */
  readonly signers: readonly string[];
}

/** How a node uses one side of a rotation: all the old keys, or all the new. */
export interface KeyUse {
  /** Every trust store holds them. */
  readonly trusted: boolean;
  /** Some trust store holds one of them. */
  readonly kept: boolean;
  /** One of them signs, or has signed a certificate that is in use. */
  readonly presented: boolean;
}

export function keyChangesOf({ authorities, tokens }: Rotation): KeyChange[] {
  return [
    ...authorities.map(({ name, old, next }) => ({ name, old: old.certificate.keyId, next: next.certificate.keyId })),
    ...(tokens ? [{ name: TOKEN_KEY, old: keyId(tokens.old), next: keyId(tokens.next) }] : []),
  ];
}

/** `ignore` names the credentials that the user has chosen to ignore. */
export function observe(graph: TrustGraph, changes: readonly KeyChange[], ignore: readonly string[] = []): Observation {
  const bundles = allOf(graph, "bundle").map(({ certificates }) => certificates);
  const tokenKeys = allOf(graph, "token-keys").map(({ keys }) => keys);
  const known = bundles.flat();
  const signers = new Set([
    ...allOf(graph, "credential")
      .filter(({ name, copyOf }) => !copyOf && !ignore.includes(name))
      .flatMap(({ certificate }) => known.find((issuer) => certificate.isSignedBy(issuer))?.keyId ?? []),
    ...allOf(graph, "authority").flatMap((authority) => (canSign(authority) ? authority.certificate.keyId : [])),
    ...tokenKeys.flatMap(([key]) => (key?.type === "private" ? keyId(key) : [])),
  ]);
  const matters = (id: string): boolean =>
    signers.has(id) || changes.some(({ old, next }) => id === old || id === next);
  const stores = [
    ...bundles.map((certificates) => certificates.map((each) => each.keyId)),
    ...tokenKeys.filter(([key]) => key?.type === "public").map((keys) => keys.map(keyId)),
  ].map((ids) => [...new Set(ids.filter(matters))].sort().join());
  const distinct = [...new Set(stores)].filter((ids) => ids !== "").sort();
  return { stores: distinct.map((ids) => ids.split(",")), signers: [...signers].sort() };
}

export function keyUse({ stores, signers }: Observation, changes: readonly KeyChange[], side: "old" | "next"): KeyUse {
  const uses = changes.map((change) => {
    const own = stores.filter((ids) => ids.some((id) => id === change.old || id === change.next));
    const holding = own.filter((ids) => ids.some((id) => id === change[side])).length;
    return { holding, all: own.length, presented: signers.some((id) => id === change[side]) };
  });
  return {
    trusted: uses.length > 0 && uses.every(({ holding, all }) => holding > 0 && holding === all),
    kept: uses.some(({ holding }) => holding > 0),
    presented: uses.some(({ presented }) => presented),
  };
}
