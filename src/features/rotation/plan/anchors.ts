// The CAs and service-account keys that a node trusts beside those of a rotation. kubetrust did not put them there, so
// it keeps them unless the user drops them by name.

import { InputError } from "../../../core/base/errors.ts";
import type { Anchor } from "../../../core/trust/anchors.ts";
import {
  anchorsIn,
  anchorsOf,
  describeAnchor,
  mergeAnchors,
  shortId,
  tokenAnchors,
} from "../../../core/trust/anchors.ts";
import { allOf, type TrustGraph } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { keyId } from "../../../core/x509/key.ts";
import { containsCa, type Rotation, STAGE_RULES, type Stage } from "./model.ts";

/** The user's choices about CAs that are not part of the rotation. Each entry is a key id or a prefix of one. */
export interface AnchorChoices {
  readonly keepCas?: readonly string[] | undefined;
  readonly dropCas?: readonly string[] | undefined;
}

const digitsOf = (typed: string): string =>
  typed
    .trim()
    .toLowerCase()
    .replace(/^sha256:/, "");
const isKeyId = (digits: string): boolean => /^[0-9a-f]{8,64}$/.test(digits);

/** Parses a key id as kubetrust prints it, or as a `kubeadm join` pin has it. Unlike a CA's name, it is unique. */
export function parseKeyId(typed: string): string {
  if (isKeyId(digitsOf(typed))) return digitsOf(typed);
  throw new InputError(`"${typed}" is not a key id, which has 8 to 64 hexadecimal digits`, {
    fix: "list the node's CAs and their key ids with: kubetrust rotate-ca --status",
  });
}

export function matchesKeyId(id: string, names: readonly string[] | undefined): boolean {
  return names?.map(digitsOf).some((digits) => isKeyId(digits) && id.startsWith(digits)) ?? false;
}

/** Merges two sets of choices. Where they conflict, the later ones win. */
export function mergeChoices(earlier: AnchorChoices, later: AnchorChoices): AnchorChoices {
  const merge = (field: keyof AnchorChoices, opposite: keyof AnchorChoices): string[] | undefined => {
    const isReversed = (id: string): boolean =>
      later[opposite]?.some((each) => matchesKeyId(digitsOf(id), [each]) || matchesKeyId(digitsOf(each), [id])) ??
      false;
    const ids = new Set([...(earlier[field] ?? []).filter((id) => !isReversed(id)), ...(later[field] ?? [])]);
    return ids.size > 0 ? [...ids] : undefined;
  };
  return { keepCas: merge("keepCas", "dropCas"), dropCas: merge("dropCas", "keepCas") };
}

/** The ids of a rotation's old or new keys. */
export function keyIdsOf({ authorities, tokens }: Rotation, side: "old" | "next"): string[] {
  return [...authorities.map((each) => each[side].certificate.keyId), ...(tokens ? [keyId(tokens[side])] : [])];
}

/** Whether a trust store is part of a rotation, because it holds one of its CAs. */
export function isRotated(certificates: readonly Certificate[], { authorities }: Rotation): boolean {
  return authorities.some(({ old, next }) => containsCa(certificates, old) || containsCa(certificates, next));
}

export function isRotationKey(id: string, rotation: Rotation): boolean {
  return keyIdsOf(rotation, "old").includes(id) || keyIdsOf(rotation, "next").includes(id);
}

/** What the rotation's trust stores hold beside its own old and new keys. */
export function otherAnchors(graph: TrustGraph, rotation: Rotation): Anchor[] {
  const cas = allOf(graph, "bundle")
    .filter(({ certificates }) => isRotated(certificates, rotation))
    .flatMap(({ certificates, location }) => anchorsIn(certificates, location.path));
  const all = mergeAnchors([...cas, ...(rotation.tokens ? tokenAnchors(graph) : [])]);
  return all.filter((anchor) => !isRotationKey(anchor.keyId, rotation));
}

/** The CAs and keys that the last stage of a rotation removes, but that the node still trusts. */
export function retiredAnchors(graph: TrustGraph, rotation: Rotation, stage: Stage): Anchor[] {
  const retired = keyIdsOf(rotation, STAGE_RULES[stage].other);
  return anchorsOf(graph).filter((anchor) => retired.includes(anchor.keyId));
}

/** The issuer of an old CA still authenticates that CA's clients, as long as they send their chain. */
function issuesOld({ certificate }: Anchor, { authorities }: Rotation): boolean {
  return certificate !== undefined && authorities.some(({ old }) => old.certificate.isSignedBy(certificate));
}

/**
 * Why the old keys can't be called retired while `others` are trusted, if so.
 * `clientStores` are the paths of the trust stores that decide which clients are accepted.
 */
export function undecidedAnchorNotice(
  others: readonly Anchor[],
  clientStores: readonly string[],
  rotation: Rotation,
  { keepCas }: AnchorChoices,
): Notice | undefined {
  const issuer = others.find(
    (anchor) => issuesOld(anchor, rotation) && anchor.paths.some((path) => clientStores.includes(path)),
  );
  if (issuer) {
    return {
      message: `${describeAnchor(issuer)} has issued the old CA, so clients of the old CA would still be accepted`,
      fix: `drop it with: kubetrust rotate-ca --resume --drop-ca ${shortId(issuer.keyId)}`,
    };
  }
  const unnamed = rotation.compromised ? others.filter((anchor) => !matchesKeyId(anchor.keyId, keepCas)) : [];
  if (unnamed.length === 0) return undefined;
  return {
    message: `a key has leaked, and these are trusted too, but are not part of the rotation: ${unnamed.map(describeAnchor).join("; ")}`,
    fix: `find out who owns each, then run kubetrust rotate-ca --resume with --drop-ca KEY-ID or --keep-ca KEY-ID for each`,
  };
}
