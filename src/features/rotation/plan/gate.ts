// The order in which a cluster's nodes may go through a rotation, whether by a CARotation or by hand.
//
// A node may sign with a key only once all nodes trust it, and may stop trusting a key only once no node presents it.
// Both are decided from each node's files. A node's reported status adds only what files can't show: its direction, and
// whether its processes have loaded the files.

import { PHASES, STAGE_RULES, type Stage } from "./model.ts";
import { type KeyChange, type KeyUse, keyUse, type Observation } from "./observation.ts";
import { CLUSTER_CA } from "./targets.ts";

/** The status that one node reports about itself. */
export interface NodeStatus {
  /** The last stage that the node has begun or is about to begin. It is absent until the node has the new CA. */
  readonly stage?: Stage | undefined;
  readonly complete?: boolean | undefined;
  /** When it completed that stage, by its own clock. */
  readonly completedAt?: string | undefined;
  /** The node has cleaned up after its last stage. */
  readonly ended?: boolean | undefined;
  /** The node has signed with the new keys at some time, so other nodes may hold certificates from them. */
  readonly hasSwitched?: boolean | undefined;
  /** What the node's files show. kubetrust 0.1.0 does not report it. */
  readonly seen?: Observation | undefined;
}

export interface RotationMember {
  readonly name: string;
  readonly controlPlane: boolean;
  /** It is absent until the node has reported a status for this rotation that can be trusted. */
  readonly status?: NodeStatus | undefined;
}

export interface GateContext {
  readonly changes: readonly KeyChange[];
  /** The status of the node that wants to enter the stage. */
  readonly own?: NodeStatus | undefined;
  /** Every node is expected to report, so a missing status never means that a node has nothing to undo. */
  readonly allReport?: boolean | undefined;
}

const ROLLBACK_STAGES: readonly Stage[] = ["revert", "withdraw"];

export function isAbortStage(stage: Stage | undefined): boolean {
  return stage !== undefined && ROLLBACK_STAGES.includes(stage);
}

/** The stages of the direction that `stage` belongs to. */
export function stageSequenceOf(stage: Stage): readonly Stage[] {
  return isAbortStage(stage) ? ROLLBACK_STAGES : PHASES;
}

/** Whether `stage` is `goal`, or comes before it in the same direction. */
export function isWithin(stage: Stage, goal: Stage | undefined): boolean {
  return goal !== undefined && stageSequenceOf(stage).indexOf(stage) <= stageSequenceOf(stage).indexOf(goal);
}

/** A worker takes part only in the rotation of the cluster CA. */
function changesOn({ controlPlane }: RotationMember, changes: readonly KeyChange[]): readonly KeyChange[] {
  return controlPlane ? changes : changes.filter(({ name }) => name === CLUSTER_CA);
}

type Uses = readonly [old: KeyUse, next: KeyUse];

/** Results are cached, because the controller checks each of thousands of reports several times in every pass. */
const usesCache = new WeakMap<Observation, { changes: readonly KeyChange[]; controlPlane: boolean; uses: Uses }>();

function usesOf(member: RotationMember, changes: readonly KeyChange[]): Uses {
  const [{ controlPlane }, { seen, stage = "prepare" }] = [member, member.status ?? {}];
  if (!seen) return [impliedUse(stage, "old"), impliedUse(stage, "next")];
  const last = usesCache.get(seen);
  if (last?.changes === changes && last.controlPlane === controlPlane) return last.uses;
  const own = changesOn(member, changes);
  const uses = [keyUse(seen, own, "old"), keyUse(seen, own, "next")] as const;
  usesCache.set(seen, { changes, controlPlane, uses });
  return uses;
}

/** kubetrust 0.1.0 reports only its stage, so the keys that it uses are inferred from that. */
function impliedUse(stage: Stage, side: "old" | "next"): KeyUse {
  const { signer, inactiveTrust } = STAGE_RULES[stage];
  if (side === signer) return { trusted: true, kept: true, presented: true };
  return { trusted: inactiveTrust === "add", kept: inactiveTrust === "add" || stage === "revert", presented: false };
}

/** Whether the node trusts and presents the keys that `stage` requires, and has no stage up to that one in progress. */
export function hasReachedStage(member: RotationMember, stage: Stage, changes: readonly KeyChange[]): boolean {
  const { status } = member;
  if (!status?.stage && !status?.seen) return false;
  if (status.stage && !status.complete && isWithin(status.stage, stage)) return false;
  const [old, next] = usesOf(member, changes);
  if (stage === "prepare") return true;
  if (stage === "trust") return next.trusted;
  if (stage === "switch") return next.trusted && !old.presented;
  if (stage === "retire") return next.trusted && !old.presented && !old.kept;
  // Processes may hold the new certificates from the start of switch until it is reverted.
  const isReverted = !next.presented && status.stage !== "switch" && status.stage !== "retire";
  return stage === "revert" ? isReverted : isReverted && !next.kept;
}

/** Whether the node has stopped trusting the old keys, or is about to. Such a node can't roll back. */
export function hasRetired(member: RotationMember, changes: readonly KeyChange[]): boolean {
  if (!member.status) return false;
  const [old, next] = usesOf(member, changes);
  const isRetiring = member.status.stage === "retire" && !member.status.complete;
  return isRetiring || (next.trusted && !old.kept && !old.presented && next.presented);
}

/** The other nodes that keep a control-plane node from entering `stage` yet. */
export function blockers<M extends RotationMember>(stage: Stage, others: readonly M[], context: GateContext): M[] {
  const { changes, own, allReport = false } = context;
  const involvesWorkers = changes.length === 0 || changes.some(({ name }) => name === CLUSTER_CA);
  const members = others.filter(({ controlPlane }) => controlPlane || involvesWorkers);
  if (stage === "switch" || stage === "retire") {
    const needed = stage === "switch" ? "trust" : "switch";
    return members.filter((member) => isAbortStage(member.status?.stage) || !hasReachedStage(member, needed, changes));
  }
  const controlPlanes = members.filter(({ controlPlane }) => controlPlane);
  if (stage === "revert") {
    // No node retires before this one has switched. After that, a node without a status may have retired.
    const mayHaveRetired = own?.stage === "switch" && own.complete === true;
    return controlPlanes.filter((plane) => (plane.status ? hasRetired(plane, changes) : mayHaveRetired));
  }
  if (stage !== "withdraw") return [];

  const switched = [own, ...controlPlanes.map(({ status }) => status)].filter((status) => status?.hasSwitched);
  // A node that joins once the new CA is being withdrawn can't get a certificate from it.
  const isNewInUse = switched.length > 0 && !switched.some((each) => each?.stage === "withdraw" && each.complete);
  return members.filter((member) => {
    const { status, controlPlane } = member;
    if (!status) return allReport || isNewInUse;
    // Waiting can't save a worker that has dropped the old CA.
    if (!controlPlane && hasRetired(member, changes)) return false;
    // A node that trusts the new CA and has not reverted may get a certificate from it at any moment.
    return !hasReachedStage(member, "revert", changes) || (status.stage === "trust" && (controlPlane || isNewInUse));
  });
}

/**
 * The control-plane nodes that have not completed the last `stage`. They may still need the keys and flags of others.
 */
export function unfinishedControlPlanes<M extends RotationMember>(
  stage: Stage,
  others: readonly M[],
  context: GateContext,
): M[] {
  const allowsNoStatus = stage === "withdraw" && !context.allReport;
  return others.filter(
    (member) =>
      member.controlPlane && (member.status ? !hasReachedStage(member, stage, context.changes) : !allowsNoStatus),
  );
}
