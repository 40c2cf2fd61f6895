// Who goes next in a cluster's rotation. It follows from the nodes' reports alone, so a controller may restart at will.
import { isLast, PHASES, type Phase, type Stage, stageAfter } from "./model.ts";

/** How far one node has come. */
export interface Standing {
  /** The last stage that it has begun; absent until it has the new CA. */
  readonly stage?: Stage | undefined;
  readonly complete?: boolean | undefined;
  /** It has tidied up after its last stage. */
  readonly ended?: boolean | undefined;
  /** What keeps it from going on. */
  readonly problem?: string | undefined;
}

export interface Member {
  readonly name: string;
  readonly controlPlane: boolean;
  /** Absent while its agent has said nothing of this rotation. */
  readonly report?: Standing | undefined;
  /** It joined the cluster meanwhile, so it may have the new CA without ever having reported. */
  readonly isNew?: boolean | undefined;
}

export interface Wishes {
  readonly until?: Phase | undefined;
  readonly abort?: boolean | undefined;
}

/** What the nodes are told. */
export interface Orders {
  readonly stage: Stage;
  /** The one control-plane node that may enter `stage`. */
  readonly turn?: string | undefined;
  /** How far workers may go: the last stage that the whole control plane has completed. */
  readonly workers?: Stage | undefined;
}

export interface Progress extends Orders {
  readonly state: "starting" | "running" | "paused" | "ending" | "ended";
  /** The nodes on which the next step depends. */
  readonly awaited: readonly string[];
  /** How many nodes have completed `stage`. */
  readonly completed: number;
}

const WAY_BACK: readonly Stage[] = ["revert", "withdraw"];

export function isWayBack(stage: Stage | undefined): boolean {
  return stage !== undefined && WAY_BACK.includes(stage);
}

/** Whether `stage` is `goal`, or comes before it in the same direction. */
function isWithin(stage: Stage, goal: Stage | undefined): boolean {
  const way: readonly Stage[] = isWayBack(stage) ? WAY_BACK : PHASES;
  return goal !== undefined && way.indexOf(stage) <= way.indexOf(goal);
}

function hasCompleted({ report, isNew }: Member, stage: Stage): boolean {
  // A node reports before it changes anything, so a silent one has nothing to undo.
  if (!report) return isWayBack(stage) && !isNew;
  return isWithin(stage, report.stage) && (report.stage !== stage || report.complete === true);
}

/** `members` are without the ignored nodes. `turn` is the last one that was given. */
export function planProgress(members: readonly Member[], { until, abort }: Wishes, turn?: string): Progress {
  const planes = members.filter(({ controlPlane }) => controlPlane).sort((a, b) => (a.name < b.name ? -1 : 1));
  // Only the control plane's word moves a rotation on: a worker can hold it, and no more.
  const begun = new Set(planes.map(({ report }) => report?.stage));
  const isAborted = !begun.has("retire") && (abort === true || WAY_BACK.some((stage) => begun.has(stage)));
  const way: readonly Stage[] = isAborted ? WAY_BACK : PHASES;
  const behindAt = (stage: Stage): Member[] => members.filter((member) => !hasCompleted(member, stage));
  const pausesAt = (stage: Stage): boolean => !isAborted && until !== undefined && isWithin(until, stage);

  // A node that never had the new CA has completed the whole way back, so that is always walked from its start.
  let stage: Stage = isAborted ? "revert" : (way.findLast((each) => begun.has(each)) ?? "prepare");
  for (let next = stageAfter(stage); next && !pausesAt(stage) && behindAt(stage).length === 0; next = stageAfter(stage))
    stage = next;

  const behind = behindAt(stage);
  const workers = way.findLast((each) => planes.length > 0 && planes.every((plane) => hasCompleted(plane, each)));
  const result = (state: Progress["state"], awaited: readonly Member[]): Progress => ({
    state,
    stage,
    workers,
    awaited: awaited.map(({ name }) => name),
    completed: members.length - behind.length,
  });
  const unready =
    stage === "prepare" && !begun.has(stage) && !turn ? members.filter(({ report }) => !report || report.problem) : [];
  if (unready.length > 0) return result("starting", unready);

  // A node that may be in the middle of a restart keeps its turn, also when the direction changes.
  const due = planes.filter((plane) => !hasCompleted(plane, stage));
  const next = due.find(({ name }) => name === turn) ?? due.find(({ report }) => report?.complete === false) ?? due[0];
  if (next) return { ...result("running", [next]), turn: next.name };
  if (behind.length > 0) return result("running", behind);
  if (!isLast(stage)) return result("paused", []);
  const untidy = members.filter(({ report }) => report && !report.ended);
  return result(untidy.length > 0 ? "ending" : "ended", untidy);
}

/** The stage that a node which has the new CA should enter now, if any. The orders can't take it past the wishes. */
export function stageFor(
  { name, controlPlane }: Member,
  { stage, complete }: Standing & { readonly stage: Stage },
  orders: Orders,
  { until, abort }: Wishes,
): Stage | undefined {
  // One that was given up and has come back follows the others, as workers do.
  const goal = controlPlane && orders.turn === name ? orders.stage : orders.workers;
  if (abort && isWayBack(goal) && !isWayBack(stage)) return isLast(stage) ? undefined : "revert";
  if (!complete) return stage;
  const next = stageAfter(stage);
  if (!next || !isWithin(next, goal)) return undefined;
  return isWayBack(next) || isWithin(next, until ?? "retire") ? next : undefined;
}
