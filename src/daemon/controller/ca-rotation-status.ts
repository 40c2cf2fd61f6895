// A CARotation's status, from the cluster's Nodes and their reports.
import type { ApiObject } from "../../cluster/resources.ts";
import { listed } from "../../cluster/rotation/holds.ts";
import { isControlPlane } from "../../cluster/rotation/peers.ts";
import {
  type CARotation,
  type CARotationReport,
  involvesWorkers,
  type Report,
  type RotationStatus,
} from "../../cluster/rotation/resources.ts";
import { digestOf, offeredKeyId } from "../../cluster/rotation/sealing.ts";
import { formatTime } from "../../input/duration.ts";
import { printable } from "../../input/text.ts";
import { STANCES } from "../../trust/rotation/model.ts";
import { isWayBack, type Member, type Progress, planProgress } from "../../trust/rotation/progress.ts";
import type { Condition } from "./declared.ts";

export interface Assessment {
  readonly status: Partial<RotationStatus> & Pick<RotationStatus, "state">;
  readonly reason: string;
  readonly message: string;
}

interface Reporter extends Member {
  readonly report?: Report | undefined;
}

type Verdict = readonly [state: RotationStatus["state"], reason: string, message: string];

/** Every agent is sent the status, so it must not grow with the cluster. */
const MOST_NAMES = 20;

export function queuedBehind({ metadata }: CARotation): Assessment {
  return { status: { state: "Queued" }, reason: "Queued", message: `it starts when ${metadata.name} has ended` };
}

export function assess(
  rotation: CARotation,
  nodes: readonly ApiObject[],
  reports: readonly CARotationReport[],
): Assessment {
  const { metadata, spec, status: before } = rotation;
  const ours = reports.filter(({ report }) => report.rotation === metadata.uid);
  const reportOf = new Map(ours.map((each) => [each.metadata.name, each.report]));
  const [ignored, withWorkers] = [new Set(spec.ignore), involvesWorkers(rotation)];
  const members = nodes
    .map(
      ({ metadata: node }): Reporter => ({
        name: node.name,
        controlPlane: isControlPlane(node),
        report: reportOf.get(node.name),
        isNew: String(node.creationTimestamp) > String(metadata.creationTimestamp),
      }),
    )
    .filter(({ name, controlPlane }) => !ignored.has(name) && (controlPlane || withWorkers));
  const planes = members.filter(({ controlPlane }) => controlPlane);
  if (planes.length === 0 && !spec.abort) {
    const message = "no Node that takes part has the label node-role.kubernetes.io/control-plane";
    return { status: { state: "Held", turn: undefined }, reason: "NoControlPlane", message };
  }

  const progress = planProgress(members, spec, before?.turn);
  const { stage, turn, workers } = progress;
  const offer = before?.offer ?? planes.find(({ report }) => report?.offer)?.report?.offer;
  const request = turn === undefined ? undefined : reportOf.get(turn)?.request;
  const pin = workers && STANCES[workers].signer === "next" ? offeredKeyId(offer, "ca") : undefined;
  const [state, reason, message] = verdictOf(progress, members);
  const status = {
    state,
    stage,
    turn,
    workers,
    controlPlanes: planes.map(({ name }) => name).sort(),
    completed: `${progress.completed}/${members.length}`,
    waitingFor: progress.awaited.toSorted().slice(0, MOST_NAMES),
    joinPin: pin && `sha256:${pin}`,
    offer,
    request,
    sealedBy: request && planes.find(({ report }) => report?.sealedFor === digestOf(request))?.name,
  };
  const isTooLate = spec.abort && stage === "retire";
  const remarks = [
    ...(isTooLate ? ["the abort came after retire had begun"] : []),
    ...(!spec.abort && isWayBack(stage)
      ? [`a node was aborted by hand${state === "Aborted" ? "" : ", so set spec.abort"}`]
      : []),
  ];
  return { status, reason, message: [message, ...remarks].join("; ") };
}

function verdictOf({ state, stage, awaited }: Progress, members: readonly Reporter[]): Verdict {
  if (state === "paused") return ["Paused", "Paused", `every node has completed ${stage}; change spec.until to go on`];
  if (state === "ended") {
    return stage === "retire"
      ? ["Rotated", "Rotated", "every node has retired the old keys"]
      : ["Aborted", "Aborted", "every node is back on the old keys"];
  }
  const names = new Set(awaited);
  const waited = members.filter(({ name }) => names.has(name)).sort((a, b) => (a.name < b.name ? -1 : 1));
  const absent = waited.filter(({ report }) => !report).map(({ name }) => name);
  if (absent.length > 0) {
    const fix = "run kubetrust agent --ca-rotation there, or give the node up in spec.ignore";
    return ["Held", "NodesAbsent", `no agent has reported from ${listed(absent)} (fix: ${fix})`];
  }
  const troubled = waited.filter(({ report }) => report?.problem);
  const problem = troubled[0]?.report?.problem;
  if (problem) {
    const alike = troubled.filter(({ report }) => report?.problem === problem).map(({ name }) => name);
    const others = troubled.length > alike.length ? `; ${troubled.length - alike.length} more report another` : "";
    return ["Held", "NodesHeld", `${listed(alike)}: ${printable(problem)}${others}`];
  }
  const what = state === "ending" ? "tidy up" : `complete ${stage}`;
  return ["Progressing", "Progressing", `waiting for ${listed(waited.map(({ name }) => name))} to ${what}`];
}

/** `Complete` carries the message whatever the state; `Held` and `Paused` are for alerts and `kubectl wait`. */
export function conditionsOf(
  { status: { state }, reason, message }: Assessment,
  observedGeneration: number | undefined,
  before: readonly Condition[],
): Condition[] {
  const truths = {
    Complete: state === "Rotated" || state === "Aborted",
    Held: state === "Held",
    Paused: state === "Paused",
  };
  return Object.entries(truths).map(([type, holds]) => {
    const status = holds ? "True" : "False";
    const last = before.find((each) => each.type === type && each.status === status);
    const lastTransitionTime = last?.lastTransitionTime ?? formatTime(new Date());
    const text = holds || type === "Complete" ? message : "";
    return { type, status, reason, message: text, observedGeneration, lastTransitionTime };
  });
}
