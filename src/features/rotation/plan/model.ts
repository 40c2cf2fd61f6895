import type { KeyObject } from "node:crypto";
import type { Authority } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { TOKEN_KEY } from "./targets.ts";

export const PHASES = ["prepare", "trust", "switch", "retire"] as const;
export type Phase = (typeof PHASES)[number];

/** An abort mirrors the last two phases: it must `revert` to the old signer, and then `withdraw` the new CA. */
export type Stage = Phase | "revert" | "withdraw";

/** One CA, wherever it is stored. A worker has neither its key nor its signer. */
export type Generation = Pick<Authority, "certificate" | "chain" | "crossSigned" | "key" | "signer">;

/** Whether the CA's key is in a signer, and in no file. */
export function isInSigner({ key, signer }: Pick<Generation, "key" | "signer">): boolean {
  return signer !== undefined && key === undefined;
}

/** Whether an old or a new key is in a signer. */
export function usesSigner({ old, next }: Succession): boolean {
  return (old.signer ?? next.signer) !== undefined;
}

export interface Succession {
  /** The authority's name in the graph. */
  readonly name: string;
  readonly old: Generation;
  readonly next: Generation;
  /** This machine did not have the CA's key. It signs its own certificates with the new key, and does not keep that. */
  readonly isBorrowed?: boolean | undefined;
}

/** What is being replaced, and by what. It is the same on every node, except for the private keys that it holds. */
export interface Rotation {
  readonly id: string;
  /** The old keys have leaked. */
  readonly compromised: boolean;
  /** A control-plane node's progress counts only if it is signed. A rotation that kubetrust 0.1.0 began lacks this. */
  readonly signedProgress?: boolean | undefined;
  readonly authorities: readonly Succession[];
  /** The service-account signing keys. A key is public if the node has lost its private key, or never had it. */
  readonly tokens?: { readonly old: KeyObject; readonly next: KeyObject } | undefined;
}

/** Which CA, old or new, signs in a stage, and what trust stores do with the other one. */
export interface StageRule {
  readonly signer: "old" | "next";
  readonly other: "old" | "next";
  readonly inactiveTrust: "add" | "leave" | "drop";
}

export const STAGE_RULES: Readonly<Record<Stage, StageRule>> = {
  prepare: { signer: "old", other: "next", inactiveTrust: "leave" },
  trust: { signer: "old", other: "next", inactiveTrust: "add" },
  switch: { signer: "next", other: "old", inactiveTrust: "add" },
  retire: { signer: "next", other: "old", inactiveTrust: "drop" },
  revert: { signer: "old", other: "next", inactiveTrust: "leave" },
  withdraw: { signer: "old", other: "next", inactiveTrust: "drop" },
};

export function isFinalStage(stage: Stage): boolean {
  return STAGE_RULES[stage].inactiveTrust === "drop";
}

/** Whether other nodes may be using either generation in this stage, so that a trust store must hold both. */
export function trustsBoth(stage: Stage): boolean {
  return stage !== "prepare" && !isFinalStage(stage);
}

/** The stage that follows a completed one, or undefined after the last. */
export function stageAfter(stage: Stage): Stage | undefined {
  return stage === "revert" ? "withdraw" : isFinalStage(stage) ? undefined : PHASES[PHASES.indexOf(stage as Phase) + 1];
}

/** Whether a node that is at `from` can go to `to`: the same stage again, the next one, or `revert`. */
export function isValidTransition(from: Stage, isComplete: boolean, to: Stage): boolean {
  return to === from || (to === "revert" ? !isFinalStage(from) : isComplete && to === stageAfter(from));
}

/** The names of what is rotated, as the command line has them. */
export function targetsOf({ authorities, tokens }: Rotation): string[] {
  return [...authorities.map(({ name }) => name), ...(tokens ? [TOKEN_KEY] : [])];
}

export function containsCa(
  certificates: readonly Certificate[],
  { certificate }: Pick<Generation, "certificate">,
): boolean {
  return certificates.some((each) => each.keyId === certificate.keyId);
}

/** The command that starts a new rotation of the same leaked keys. */
export function repeatCommand(rotation: Rotation): string {
  return `kubetrust rotate-ca ${targetsOf(rotation).join(" ")} --compromised`;
}

/** A clause to append to any advice to abort. It is empty unless the old keys have leaked. */
export function abortLeakWarning(rotation: Rotation): string {
  return rotation.compromised
    ? `, but the old key has leaked, so after going back you must run: ${repeatCommand(rotation)}`
    : "";
}
