// Decides which node acts next in a CARotation, from the nodes' reports alone, so a controller may restart at any time.
import { type Batch, isInBatch } from "./batches.ts";
import {
  blockers,
  hasReachedStage,
  hasRetired,
  isAbortStage,
  isWithin,
  type NodeStatus,
  type RotationMember,
  stageSequenceOf,
} from "./gate.ts";
import { isFinalStage, type Phase, type Stage, stageAfter } from "./model.ts";
import type { KeyChange } from "./observation.ts";

/** The part of a CARotation's spec that says how far to go. */
export interface RotationGoal {
  readonly until?: Phase | undefined;
  readonly abort?: boolean | undefined;
  /** The rotation does not wait for the nodes that are listed here. */
  readonly ignore?: readonly string[] | undefined;
}

/** The controller's instructions to the nodes. */
export interface Assignment {
  readonly stage: Stage;
  /** The one control-plane node that may go towards `stage`. */
  readonly turn?: string | undefined;
  /** How far workers may go: the last stage that the whole control plane has completed. */
  readonly workers?: Stage | undefined;
  /** The workers that may go now. Without a batch, all of them may. */
  readonly batch?: Batch | undefined;
}

export interface Participation extends RotationMember {
  /** The problem that blocks the node. */
  readonly problem?: string | undefined;
}

export interface ClusterView {
  /** The nodes that take part, without the ignored ones. */
  readonly members: readonly Participation[];
  /** This is empty until a node has offered the new keys. */
  readonly changes: readonly KeyChange[];
  /** The control-plane node that was last allowed to act. */
  readonly turn?: string | undefined;
  /** Control-plane nodes that have reported, and whose Node has been deleted since. They may register again. */
  readonly departed?: readonly RotationMember[] | undefined;
  /** A batch of workers is still in progress. Only the start of an abort does not wait for it. */
  readonly hasOpenBatch?: boolean | undefined;
}

export interface RotationProgress extends Assignment {
  readonly state: "starting" | "running" | "paused" | "ending" | "ended";
  /** The nodes on which the next step depends. */
  readonly awaited: readonly string[];
  /** The workers that must still restart their kubelets to reach the stage that is assigned to workers. */
  readonly dueWorkers: readonly string[];
  /** How many nodes have completed `stage`. */
  readonly completed: number;
  /** Workers that an abort can't roll back, because they report that they have dropped the old CA. */
  readonly lost: readonly string[];
}

/** Of the nodes' reports, only the control plane's decide this. A worker's report counts only for that worker. */
function isRollingBack(
  controlPlanes: readonly RotationMember[],
  { changes, departed = [] }: ClusterView,
  { abort }: RotationGoal,
): boolean {
  if (controlPlanes.some((plane) => hasRetired(plane, changes))) return false;
  if (controlPlanes.some(({ status }) => isAbortStage(status?.stage) && !status?.ended)) return true;
  if (departed.some((plane) => hasRetired(plane, changes))) return false;
  return abort === true || controlPlanes.some(({ status }) => isAbortStage(status?.stage));
}

export function planProgress(view: ClusterView, goal: RotationGoal): RotationProgress {
  const { changes, turn, hasOpenBatch = false } = view;
  const controlPlanes = view.members
    .filter(({ controlPlane }) => controlPlane)
    .sort((a, b) => (a.name < b.name ? -1 : 1));
  const isAborted = isRollingBack(controlPlanes, view, goal);
  const lost = new Set(view.members.filter((member) => isAborted && hasRetired(member, changes)));
  const members = view.members.filter((member) => !lost.has(member));
  const isOffered = changes.length > 0;

  function hasCompleted(member: RotationMember, stage: Stage): boolean {
    // Before the offer, only the node that was allowed to act can have anything to undo.
    if (!member.status) return isAborted && !isOffered && member.name !== turn;
    return isWithin(stage, member.status.stage) && hasReachedStage(member, stage, changes);
  }
  const behindAt = (stage: Stage): RotationMember[] => members.filter((member) => !hasCompleted(member, stage));
  const blockersOf = (stage: Stage, plane?: RotationMember): RotationMember[] =>
    blockers(
      stage,
      members.filter((member) => member !== plane),
      { changes, own: plane?.status, allReport: isOffered },
    );
  function mayLeave(stage: Stage): boolean {
    if (!isAborted && hasOpenBatch) return false;
    if (!isAborted) return !(goal.until && isWithin(goal.until, stage)) && behindAt(stage).length === 0;
    return controlPlanes.every((plane) => hasCompleted(plane, stage)) && blockersOf("withdraw").length === 0;
  }

  const way = stageSequenceOf(isAborted ? "revert" : "prepare");
  const begun = way.findLast((each) => controlPlanes.some(({ status }) => status?.stage === each));
  // A node that never had the new CA has completed both abort stages, so an abort is always checked from `revert`.
  let stage: Stage = isAborted ? "revert" : (begun ?? "prepare");
  for (let next = stageAfter(stage); next && mayLeave(stage); next = stageAfter(stage)) stage = next;

  const behind = behindAt(stage);
  const workers = way.findLast(
    (each) => controlPlanes.length > 0 && controlPlanes.every((plane) => hasCompleted(plane, each)),
  );
  const behindWorkers = !workers || workers === "prepare" ? [] : workers === stage ? behind : behindAt(workers);
  const dueWorkers = behindWorkers.map(({ name }) => name);
  const result = (state: RotationProgress["state"], awaited: readonly RotationMember[]): RotationProgress => ({
    state,
    stage,
    workers,
    awaited: awaited.map(({ name }) => name),
    dueWorkers,
    completed: members.length - behind.length,
    lost: [...lost].map(({ name }) => name),
  });
  const isStarting = !isAborted && !begun && !turn && !isOffered;
  const unready = isStarting ? members.filter(({ status, problem }) => !status || problem) : [];
  if (unready.length > 0) return result("starting", unready);

  const due = controlPlanes.filter((plane) => !hasCompleted(plane, stage));
  if (hasOpenBatch && (stage !== "revert" || due.length === 0)) return result("running", behindWorkers);
  const obstacles = (plane: RotationMember): RotationMember[] => {
    const next = plane.status && stageAhead(plane.status, isAborted);
    return next && next !== plane.status?.stage ? blockersOf(next, plane) : [];
  };
  const next = nextControlPlane(
    due.filter((plane) => obstacles(plane).length === 0),
    way,
    turn,
  );
  if (next) return { ...result("running", [next]), turn: next.name };
  if (due.length > 0) return result("running", [...new Set(due.flatMap(obstacles))]);
  if (behind.length > 0) return result("running", stage === "revert" ? blockersOf("withdraw") : behind);
  if (!isFinalStage(stage)) return result("paused", []);
  const notCleanedUp = members.filter(({ status }) => status && !status.ended);
  return result(notCleanedUp.length > 0 ? "ending" : "ended", notCleanedUp);
}

/** A node that may be in the middle of a restart is chosen again. Otherwise the node that is furthest behind is. */
function nextControlPlane(
  eligible: readonly RotationMember[],
  way: readonly Stage[],
  turn: string | undefined,
): RotationMember | undefined {
  const rank = ({ status }: RotationMember): number => {
    // A node without the keys may be unable to sign its progress, and the other nodes would then wait for it.
    if (!status?.stage) return -2;
    return status.complete ? way.indexOf(status.stage) : -3;
  };
  return eligible.toSorted((a, b) => rank(a) - rank(b) || Number(b.name === turn) - Number(a.name === turn))[0];
}

/** The stage that a node enters next in this direction. That is its current stage while it is not complete. */
function stageAhead({ stage, complete }: NodeStatus, isAborted: boolean): Stage | undefined {
  if (!stage) return undefined;
  if (isAborted && !isAbortStage(stage)) return isFinalStage(stage) ? undefined : "revert";
  return complete ? stageAfter(stage) : stage;
}

/** Whether a worker may restart its kubelet now. An ignored worker is in no batch, and may restart at any time. */
export function mayRestart(name: string, { workers, batch }: Partial<Assignment>, { ignore }: RotationGoal): boolean {
  return isInBatch(name, workers, batch) || ignore?.includes(name) === true;
}

/** The stage that a node which has the new CA should enter now, if any. No assignment takes it past the spec. */
export function stageFor(member: RotationMember, assignment: Assignment, spec: RotationGoal): Stage | undefined {
  const { until, abort } = spec;
  const { name, controlPlane, status = {} } = member;
  const isAssigned = controlPlane && assignment.turn === name;
  // An ignored control-plane node that has come back catches up with the others, as workers do.
  const goal = isAssigned ? assignment.stage : assignment.workers;
  const next = stageAhead(status, abort === true && isAbortStage(goal));
  if (!next || next === status.stage) return next;
  if (!isWithin(next, goal) || !(controlPlane || mayRestart(name, assignment, spec))) return undefined;
  return isAbortStage(next) || isWithin(next, until ?? "retire") ? next : undefined;
}
