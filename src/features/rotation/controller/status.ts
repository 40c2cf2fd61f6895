// Computes a CARotation's status from the reports that can be trusted.

import { formatDuration, formatTime, MINUTE, parseDuration } from "../../../core/base/duration.ts";
import { printable } from "../../../core/base/text.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { type Condition, describeFault } from "../../../system/runtime/controller/declared.ts";
import { listed } from "../cluster/hold.ts";
import type { CARotation, RotationStatus } from "../cluster/resources.ts";
import { digestOf, offeredChanges } from "../cluster/sealing.ts";
import { isAbortStage } from "../plan/gate.ts";
import { STAGE_RULES } from "../plan/model.ts";
import type { RotationProgress } from "../plan/progress.ts";
import { ofClusterCa } from "../plan/targets.ts";
import { type BatchedProgress, planInBatches } from "./batches.ts";
import { isSilent, type ReportingNode, type ReportReading } from "./reports.ts";

export interface Assessment {
  readonly status: { readonly [Field in keyof RotationStatus]?: RotationStatus[Field] | undefined } & Pick<
    RotationStatus,
    "state"
  >;
  readonly reason: string;
  readonly message: string;
  /** It is held only by nodes that wait, and none of them needs the user. */
  readonly isWaiting?: boolean | undefined;
}

interface Verdict {
  readonly state: RotationStatus["state"];
  readonly reason: string;
  readonly message: string;
  /** The nodes that the message is about. */
  readonly nodes: readonly ReportingNode[];
  /** The reason and the fix to report after the deadline, if the nodes' agents are not the cause. */
  readonly overdue?: { readonly reason: string; readonly fix: string } | undefined;
}

/** Every agent is sent the status, so it must not grow with the cluster. */
const MAX_NAMES = 20;
/** A control-plane node's stage has up to five restarts, of which each may take minutes. */
const PROGRESS_DEADLINE = 15 * MINUTE;

const IGNORE_HINT = "or add the node to spec.ignore";
const namesOf = (nodes: readonly ReportingNode[]): string => listed(nodes.map(({ name }) => name));

export function queuedBehind({ metadata }: CARotation): Assessment {
  const status = {
    state: "Queued",
    stage: undefined,
    turn: undefined,
    workers: undefined,
    batch: undefined,
    waitingFor: undefined,
  } as const;
  return { status, reason: "Queued", message: `it starts when ${metadata.name} has finished` };
}

/** The status for an invalid spec, or for a permission that the controller lacks. The last assignment stays. */
export function unassessed(fault: unknown): Assessment {
  return { status: { state: "Held" }, reason: "CannotAssess", message: describeFault(fault) };
}

export async function assess(
  client: ApiClient,
  rotation: CARotation,
  reading: ReportReading,
  now: Date,
): Promise<Assessment> {
  const { metadata, spec, status: before } = rotation;
  const { members, offer, offeredBy, signedProgress } = reading;
  const controlPlanes = members.filter(({ controlPlane }) => controlPlane);
  if (controlPlanes.length === 0 && (offer || !spec.abort)) {
    const message = "no Node that takes part has the label node-role.kubernetes.io/control-plane";
    return { status: { state: "Held", turn: undefined }, reason: "NoControlPlane", message };
  }

  const changes = offeredChanges(offer);
  const progress = await planInBatches(client, rotation, reading, now);
  const { stage, turn, workers, batch } = progress;
  const requester = controlPlanes.find(({ name }) => name === turn);
  const request = requester?.report?.request;
  const sealedBy = request && controlPlanes.find(({ report }) => report?.sealedFor === digestOf(request))?.name;
  const needsKeys =
    offer && requester?.status && !requester.status.stage && !sealedBy && (request || requester.problem);
  const present =
    (needsKeys && keysVerdict(requester, reading, request)) ||
    withBatch(verdictOf(progress, reading), progress, reading);

  const digestFields = [metadata.generation, stage, progress.completed, present.reason, namesOf(present.nodes)];
  const progressDigest = digestOf(digestFields.join()).slice(0, 16);
  // A time in the future is from a clock that was wrong.
  const last = before?.progressDigest === progressDigest ? Date.parse(before.lastProgressTime ?? "") : Number.NaN;
  const since = last <= now.getTime() ? new Date(last) : now;
  const deadline = spec.progressDeadline === undefined ? PROGRESS_DEADLINE : parseDuration(spec.progressDeadline);
  const isOverdue = now.getTime() - since.getTime() >= deadline;
  const { state, reason, message, nodes } = (isOverdue && stalledVerdict(present, deadline, now)) || present;

  const pin = workers && STAGE_RULES[workers].signer === "next" ? ofClusterCa(changes) : undefined;
  const status = {
    state,
    stage,
    turn,
    workers,
    batch,
    controlPlanes: controlPlanes.map(({ name }) => name).sort(),
    completed: `${progress.completed}/${members.length}`,
    // The nodes that the message is about come first, since a node that finds itself here reports again.
    waitingFor: [...new Set([...nodes, ...present.nodes].map(({ name }) => name).concat(progress.awaited))].slice(
      0,
      MAX_NAMES,
    ),
    joinPin: pin && `sha256:${pin.next}`,
    offer,
    offeredBy,
    request,
    sealedBy,
    signedProgress: signedProgress || undefined,
    lastProgressTime: formatTime(since),
    progressDigest,
  };
  const isWaiting = reason === "NodesHeld" && nodes.every(({ report }) => report?.waiting);
  return { status, reason, isWaiting, message: [message, ...remarksOn(progress, rotation, state)].join("; ") };
}

function remarksOn({ stage, lost }: RotationProgress, { spec }: CARotation, state: RotationStatus["state"]): string[] {
  return [
    spec.abort && !isAbortStage(stage) && "the abort came after retire had begun",
    !spec.abort &&
      isAbortStage(stage) &&
      `a node was aborted by hand${state === "Aborted" ? "" : ", so set spec.abort"}`,
    lost.length > 0 &&
      `these nodes report that they have dropped the old CA, and must join the cluster again: ${listed(lost)}`,
  ].filter((remark) => typeof remark === "string");
}

/** While a control-plane node waits for the keys, the rotation depends on those that have them. */
function keysVerdict(
  requester: ReportingNode,
  { members, offeredBy }: ReportReading,
  request: string | undefined,
): Verdict | undefined {
  const others = members.filter((member) => member.controlPlane && member !== requester);
  const holders = others.filter(({ status }) => !status || (status.stage && !status.ended));
  if (holders.length > 0) return request ? waitingFor(holders, `hand the keys to ${requester.name}`) : undefined;
  // Without signed progress, a node that has registered again counts as a worker until it has its label back.
  const offerer = members.find(
    ({ name, controlPlane, status }) => name === offeredBy && !controlPlane && status?.stage,
  );
  if (offerer?.problem) return waitingFor([offerer], `hand the keys to ${requester.name}`);
  const fix = "bring that node back, or set spec.abort and make another CARotation";
  const message = `${offeredBy ?? "a node that has left"} made the new keys, and no node that takes part has them (fix: ${fix})`;
  const nodes = offeredBy ? [{ name: offeredBy, controlPlane: true }] : [];
  return { state: "Held", reason: "KeysLost", message, nodes };
}

function verdictOf(
  { state, stage, awaited, lost }: RotationProgress,
  { members, departed, givenUp }: ReportReading,
): Verdict {
  const settled = (reason: "Paused" | "Rotated" | "Aborted", message: string): Verdict => ({
    state: reason,
    reason,
    message,
    nodes: [],
  });
  if (state === "paused") return settled("Paused", `every node has completed ${stage}; change spec.until to continue`);
  if (state === "ended") {
    const left = departed.filter(({ status }) => status?.stage !== stage || !status.complete);
    const unseen = [...left.map(({ name }) => name), ...givenUp].sort();
    const every = `every ${lost.length + unseen.length > 0 ? "other " : ""}node`;
    const remark = (keys: string): string =>
      unseen.length > 0
        ? `; these nodes were ignored or have left, and may still trust the ${keys}: ${listed(unseen)}`
        : "";
    return stage === "retire"
      ? settled("Rotated", `${every} has retired the old keys${remark("old keys")}`)
      : settled("Aborted", `${every} is back on the old keys${remark("new keys")}`);
  }
  const names = new Set(awaited);
  const waited = members.filter(({ name }) => names.has(name));
  return waitingFor(waited, state === "ending" ? "clean up" : `complete ${stage}`);
}

/** Narrows a verdict to the workers that are or were in a batch, or to the pods or Services that block the batch. */
function withBatch(
  verdict: Verdict,
  { batch, obstacles, dueWorkers, turn, workers }: BatchedProgress,
  { members }: ReportReading,
): Verdict {
  if (!batch || turn) return verdict;
  const among = (names: readonly string[]): ReportingNode[] => {
    const wanted = new Set(names);
    return members.filter(({ name }) => wanted.has(name)).sort((a, b) => (a.name < b.name ? -1 : 1));
  };
  const [first] = obstacles;
  if (first) {
    const each = listed(obstacles.map(({ name, node }) => `${name} on ${node}`).sort());
    const ignoreHint = `or add ${first.kind}/NAMESPACE/NAME to spec.ignore`;
    const [message, reason, fix] =
      first.kind === "pod"
        ? [`waiting for these pods to be Ready again: ${each}`, "PodsNotReady", `fix or delete them, ${ignoreHint}`]
        : [
            `waiting for these Services to have a ready endpoint on another node: ${each}`,
            "LastReadyEndpoint",
            `fix their other pods, ${ignoreHint}`,
          ];
    if (verdict.state === "Held") return { ...verdict, message: `${verdict.message}; also ${message}` };
    const nodes = among(obstacles.map(({ node }) => node));
    return { state: "Progressing", reason: "Progressing", message, nodes, overdue: { reason, fix } };
  }
  if (verdict.state !== "Progressing") return verdict;
  const due = new Set(dueWorkers);
  const batched = among([...batch.nodes, ...(batch.passedOver ?? [])].filter((name) => due.has(name)));
  if (batched.length > 0) return waitingFor(batched, `complete ${workers}`);
  return batch.nodes.length > 0 ? waitingFor(among(batch.nodes), "report on their pods") : verdict;
}

function waitingFor(awaited: readonly ReportingNode[], what: string): Verdict {
  const waited = awaited.toSorted((a, b) => (a.name < b.name ? -1 : 1));
  const held = (reason: string, nodes: readonly ReportingNode[], message: string): Verdict => ({
    state: "Held",
    reason,
    message,
    nodes,
  });
  const withOtherKeys = waited.filter(({ claimsOtherKeys }) => claimsOtherKeys);
  if (withOtherKeys.length > 0) {
    const cause = "is not signed with the rotation's keys, and says that the node has generated different keys";
    const fix = "if so, run kubetrust rotate-ca --abort there";
    return held("NodesUnverified", withOtherKeys, `the report of ${namesOf(withOtherKeys)} ${cause} (fix: ${fix})`);
  }
  const unverified = waited.filter(({ isUnverified }) => isUnverified);
  if (unverified.length > 0) {
    const fix = `upgrade kubetrust there if it is older than the controller, or find out who wrote the report, ${IGNORE_HINT}`;
    return held("NodesUnverified", unverified, `the report of ${namesOf(unverified)} can't be verified (fix: ${fix})`);
  }
  const absent = waited.filter(({ status }) => !status);
  if (absent.length > 0) {
    const fix = `run kubetrust agent --ca-rotation there, ${IGNORE_HINT}`;
    return held("NodesAbsent", absent, `no agent has reported from ${namesOf(absent)} (fix: ${fix})`);
  }
  const withProblem = waited.filter(({ problem }) => problem);
  const problem = withProblem[0]?.problem;
  if (problem) {
    const alike = withProblem.filter((each) => each.problem === problem);
    const others =
      withProblem.length > alike.length ? `; ${withProblem.length - alike.length} more report a different problem` : "";
    return held("NodesHeld", withProblem, `${namesOf(alike)}: ${printable(problem)}${others}`);
  }
  return {
    state: "Progressing",
    reason: "Progressing",
    message: `waiting for ${namesOf(waited)} to ${what}`,
    nodes: waited,
  };
}

/** Past the deadline, a node counts as stalled unless it is still reporting a problem. */
function stalledVerdict(
  { reason, message, nodes, overdue }: Verdict,
  deadline: number,
  now: Date,
): Verdict | undefined {
  if (overdue) return { state: "Held", reason: overdue.reason, message: `${message} (fix: ${overdue.fix})`, nodes };
  const silent = reason === "NodesHeld" ? nodes.filter((node) => isSilent(node, now)) : [];
  const stalled = reason === "Progressing" ? nodes : silent;
  if (stalled.length === 0) return undefined;
  const fix = `check that the node and its agent run, ${IGNORE_HINT}`;
  return {
    state: "Held",
    reason: "NodesStalled",
    message: `no progress on ${namesOf(stalled)} for ${formatDuration(deadline)} (fix: ${fix}); before that: ${message}`,
    nodes: stalled,
  };
}

/** `Complete` carries the message whatever the state; the others are for alerts and `kubectl wait`. */
export function conditionsOf(
  { status: { state }, reason, message, isWaiting }: Assessment,
  observedGeneration: number | undefined,
  before: readonly Condition[],
): Condition[] {
  const statusByType = {
    Complete: state === "Rotated" || state === "Aborted",
    Held: state === "Held",
    Paused: state === "Paused",
    Waiting: state === "Queued" || state === "Progressing" || isWaiting === true,
  };
  return Object.entries(statusByType).map(([type, holds]) => {
    const status = holds ? "True" : "False";
    const last = before.find((each) => each.type === type && each.status === status);
    const lastTransitionTime = last?.lastTransitionTime ?? formatTime(new Date());
    const text = holds || type === "Complete" ? message : "";
    return { type, status, reason, message: text, observedGeneration, lastTransitionTime };
  });
}
