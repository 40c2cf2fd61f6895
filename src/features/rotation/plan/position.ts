// Infers a node's position in a rotation from its files, not its state. Files prove progress, but not direction.

import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf, find, type TrustGraph } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { keyId } from "../../../core/x509/key.ts";
import { containsCa, type Rotation, type Stage, type Succession } from "./model.ts";
import { TOKEN_KEY } from "./targets.ts";

/**
 * `before` and `after`: only the old or only the new CA is trusted. `trusting` and `switched`: both are, and the old or
 * the new one signs. `unrelated`: neither signs.
 */
export type Position = "before" | "trusting" | "switched" | "after" | "unrelated";

export interface TargetPosition {
  /** The authority's name, or `sa`. */
  readonly name: string;
  readonly position: Position;
  /** The signer's key is not on the node, so the position is inferred from the issuers of the node's certificates. */
  readonly isInferred: boolean;
}

function positionOf(signer: "old" | "next" | undefined, trustsBoth: boolean): Position {
  if (signer === undefined) return "unrelated";
  if (signer === "old") return trustsBoth ? "trusting" : "before";
  return trustsBoth ? "switched" : "after";
}

/** All the CAs in the file of the authority of this name. */
export function trustedBy(graph: TrustGraph, name: string): readonly Certificate[] {
  const path = find(graph, "authority", name)?.location.path;
  return allOf(graph, "bundle").find(({ location }) => location.path === path)?.certificates ?? [];
}

function authorityPosition(graph: TrustGraph, { name, old, next }: Succession): TargetPosition {
  const authority = find(graph, "authority", name);
  const trusted = trustedBy(graph, name);
  const [hasOld, hasNext] = [containsCa(trusted, old), containsCa(trusted, next)];
  const isInferred = !canSign(authority);
  const presentsNext = (): boolean =>
    allOf(graph, "credential").some(({ certificate, copyOf }) => !copyOf && certificate.isSignedBy(next.certificate));
  const signs = authority && !isInferred ? [authority.certificate] : undefined;
  const isNext = signs ? containsCa(signs, next) : hasNext && (!hasOld || presentsNext());
  const isOld = signs ? containsCa(signs, old) : hasOld;
  return { name, isInferred, position: positionOf(isNext ? "next" : isOld ? "old" : undefined, hasOld && hasNext) };
}

function tokenPosition(graph: TrustGraph, tokens: NonNullable<Rotation["tokens"]>): TargetPosition {
  const keys = allOf(graph, "token-keys").flatMap((each) => each.keys);
  const has = (type: string, side: "old" | "next"): boolean =>
    keys.some((key) => key.type === type && keyId(key) === keyId(tokens[side]));
  const signer = has("private", "next") ? "next" : has("private", "old") ? "old" : undefined;
  return {
    name: TOKEN_KEY,
    isInferred: false,
    position: positionOf(signer, has("public", "old") && has("public", "next")),
  };
}

export function positionsOf(graph: TrustGraph, { authorities, tokens }: Rotation): TargetPosition[] {
  return [
    ...authorities.map((succession) => authorityPosition(graph, succession)),
    ...(tokens ? [tokenPosition(graph, tokens)] : []),
  ];
}

export function trustsBoth({ position }: TargetPosition): boolean {
  return position === "trusting" || position === "switched";
}

/** The positions that the files may have once a stage is complete, and the further ones while it is in progress. */
const POSITIONS: Readonly<Record<Stage, { complete: readonly Position[]; begun: readonly Position[] }>> = {
  prepare: { complete: ["before", "trusting"], begun: [] },
  trust: { complete: ["trusting"], begun: ["before"] },
  switch: { complete: ["switched"], begun: ["trusting"] },
  // If someone has put the dropped CA back, the stage drops it again.
  retire: { complete: ["after", "switched"], begun: [] },
  revert: { complete: ["before", "trusting"], begun: ["switched"] },
  withdraw: { complete: ["before", "trusting"], begun: [] },
};

/** Whether a node can be at `stage` with its files at this position. */
export function fitsStage(target: TargetPosition, stage: Stage, isComplete: boolean): boolean {
  const { complete, begun } = POSITIONS[stage];
  const allowed = isComplete ? complete : [...complete, ...begun];
  if (!target.isInferred) return allowed.includes(target.position);
  // A kubelet may renew at any time, from whichever CA signs then. Its node may also have joined with only one CA.
  if (trustsBoth(target)) return true;
  return allowed.includes(target.position) || (target.position === "before" && stage === "switch" && !isComplete);
}

/** For each position, the forward stage whose writes leave the files there. */
export const STAGE_AT: Readonly<Record<Position, Stage | undefined>> = {
  before: "prepare",
  trusting: "trust",
  switched: "switch",
  after: "retire",
  unrelated: undefined,
};
