// Finds which rotation a node is in. The stored state records the intent, and counts only if the files agree with it.
import { formatTime } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { sameContent } from "../../../core/trust/model.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { isFinalStage, type Rotation, targetsOf } from "../plan/model.ts";
import { fitsStage, positionsOf, trustsBoth } from "../plan/position.ts";
import { type LeakedSigner, leakedSigners } from "./leaked.ts";
import { readMark } from "./mark.ts";
import { untrackedRotationError } from "./recovery.ts";
import { describeState, type RotationState, readRotation, setRotationAside } from "./state.ts";

export type RotationSituation =
  /** No rotation is under way, or the state describes it. */
  | { readonly kind: "known"; readonly state: RotationState | undefined }
  /** The files are in the middle of `rotation`, and no state says how far it has come, or in which direction. */
  | { readonly kind: "untracked"; readonly rotation: Rotation; readonly cause: string }
  /** The state belongs to a rotation that has ended, or to another cluster. */
  | { readonly kind: "stale"; readonly state: RotationState };

/** The rotation that the node's marker file names, unless its CAs have been replaced since. */
function markedRotation(node: NodeGraph): Rotation | undefined {
  const rotation = readMark(node);
  return rotation && positionsOf(node, rotation).some(({ position }) => position !== "unrelated")
    ? rotation
    : undefined;
}

/** Whether a file that shows a rotation's progress can't be read. No stage is planned then either. */
function isUnreadable({ damage }: NodeGraph, rotation: Rotation): boolean {
  return damage.some(({ name }) =>
    targetsOf(rotation).some((target) => name === target || name.startsWith(`${target}.`)),
  );
}

export function situationOf(node: NodeGraph, state: RotationState | undefined): RotationSituation {
  const marked = markedRotation(node);
  if (!state)
    return marked
      ? { kind: "untracked", rotation: marked, cause: "its state file is missing" }
      : { kind: "known", state };
  const { rotation, stage, completedAt } = state;
  // A worker has no part in a rotation that leaves the cluster CA alone, so none of its files can disagree.
  if (targetsOf(rotation).length === 0 || isUnreadable(node, rotation)) return { kind: "known", state };
  const positions = positionsOf(node, rotation);
  const fits = positions.every((each) => fitsStage(each, stage, completedAt !== undefined));
  if (marked?.id === rotation.id || positions.some(trustsBoth)) {
    const cause = `its state says ${stage}, which the files contradict`;
    return fits ? { kind: "known", state } : { kind: "untracked", rotation, cause };
  }
  // Only one CA is trusted, so only the marker file distinguishes a rotation that has just begun from an aborted one.
  const isOver = marked !== undefined || (state.marked && !isFinalStage(stage));
  return fits && !isOver ? { kind: "known", state } : { kind: "stale", state };
}

export interface RotationLookup {
  /** The certificate folder, for a node without a state. */
  readonly certDir?: string | undefined;
  /** A dry run leaves a stale state where it is. Otherwise the caller must hold the lock. */
  readonly dryRun?: boolean | undefined;
  readonly warn?: ((message: string) => void) | undefined;
}

/** `leaked` are the node's signers whose keys have leaked, while no rotation is under way. */
export type ResolvedSituation =
  | Extract<RotationSituation, { kind: "untracked" }>
  | (Extract<RotationSituation, { kind: "known" }> & { readonly leaked: readonly LeakedSigner[] });

/** The node's situation, after any stale state has been set aside. */
export function resolveSituation(files: NodeFiles, lookup: RotationLookup): ResolvedSituation {
  const state = readRotation(files);
  const node = nodeOf(files, state, lookup);
  const situation = situationOf(node, state);
  if (situation.kind === "untracked") return situation;
  if (situation.kind === "known") return { ...situation, leaked: state ? [] : leakedSigners(node) };
  const { rotation } = situation.state;
  const disposition = lookup.dryRun ? "will be set aside" : `was moved to ${setRotationAside(files, rotation)}`;
  lookup.warn?.(
    `this node's files are not in rotation ${rotation.id} of ${targetsOf(rotation).join(", ")}: ${whyStale(node, rotation)}. Its state ${disposition}`,
  );
  const present = discoverNode(files, { certDir: lookup.certDir });
  const marked = markedRotation(present);
  return marked
    ? { kind: "untracked", rotation: marked, cause: "the saved state belongs to another rotation" }
    : { kind: "known", state: undefined, leaked: leakedSigners(present, rotation) };
}

function whyStale(node: NodeGraph, rotation: Rotation): string {
  if (!positionsOf(node, rotation).some(({ position }) => position === "before"))
    return "that rotation has finished, or belongs to another cluster";
  const cause = "the files were restored from an earlier backup, or the rotation was aborted";
  return rotation.compromised ? `${cause}, so the key that has leaked is in use again` : cause;
}

/** The folder that a state names may have been removed along with its cluster. */
function nodeOf(files: NodeFiles, state: RotationState | undefined, { certDir }: RotationLookup): NodeGraph {
  const isThere = state?.certDir !== undefined && files.list(state.certDir).length > 0;
  return discoverNode(files, { caKeys: state?.caKeys, certDir: isThere ? state.certDir : state ? undefined : certDir });
}

/** The state of the rotation that is under way, if any. Throws if the files are in one that no state describes. */
export function currentRotation(files: NodeFiles, lookup: RotationLookup): RotationState | undefined {
  const situation = resolveSituation(files, lookup);
  if (situation.kind === "known") return situation.state;
  throw untrackedRotationError(nodeOf(files, readRotation(files), lookup), situation.rotation, situation.cause);
}

/** Throws unless the node's files match `state`. */
export function requireFilesMatchState(node: NodeGraph, state: RotationState): void {
  const situation = situationOf(node, state);
  if (situation.kind === "untracked") throw untrackedRotationError(node, situation.rotation, situation.cause);
  if (situation.kind === "stale") throw nodeChangedError(`its files are not in rotation ${state.rotation.id}`);
}

/** The state with which a node enters a rotation. Throws unless its files match the start of that state's stage. */
export function entryState(node: NodeGraph, first: RotationState, now: Date): RotationState {
  const { rotation, stage } = first;
  const marked = markedRotation(node);
  if (marked && marked.id !== rotation.id) throw untrackedRotationError(node, marked, "its state file is missing");
  const mismatch = positionsOf(node, rotation).find((each) => !fitsStage(each, stage, false));
  if (mismatch) throw nodeChangedError(`its ${mismatch.name} is not the one that rotation ${rotation.id} expects`);
  if (!marked && !first.recovered) return first;
  // The node was in this rotation before. No file records what has restarted since, or when the signer changed.
  return { ...first, unknownRestarts: true, switchedAt: stage === "prepare" ? undefined : formatTime(now) };
}

/** Throws if another run has changed the node's rotation or stage since `known` was read. */
export function requireSameState(known: RotationState | undefined, stored: RotationState | undefined): void {
  if (stored?.rotation.id === known?.rotation.id && stored?.stage === known?.stage) return;
  throw nodeChangedError(`it was ${describeState(known)}, and now it is ${describeState(stored)}`);
}

/** Throws if a CA, a trust store or a service-account key has changed. Renewed leaves change no rotation's plan. */
export function requireSameTrust(before: NodeGraph, now: NodeGraph): void {
  const changed = [...before.materials.values(), ...now.materials.values()].find(
    (each) =>
      each.kind !== "credential" &&
      ![before, now].every(({ materials }) => sameContent(each, materials.get(each.name))),
  );
  if (changed) throw nodeChangedError(`${changed.location.path} has changed`);
}

export function nodeChangedError(how: string): KubetrustError {
  return new KubetrustError(`the node has changed since the plan was made: ${how}`, {
    fix: "see its progress with: kubetrust rotate-ca --status",
    failure: "changed-meanwhile",
  });
}
