// Takes one node through a rotation by hand, as far as it may go.
import { setTimeout as sleep } from "node:timers/promises";
import { MINUTE, SECOND } from "../../input/duration.ts";
import { KubetrustError, messageOf } from "../../input/errors.ts";
import type { Outcome } from "../../node/apply.ts";
import type { NodeGraph } from "../../node/discover.ts";
import type { NodeFiles } from "../../node/files.ts";
import { untilFine } from "../../node/restart.ts";
import { type RotationState, readRotation, rotatingNode } from "../../node/rotation/state.ts";
import { isLast, PHASES, type Phase, type Stage, stageAfter } from "../../trust/rotation/model.ts";
import { withApi } from "./api.ts";
import { laggingCopy } from "./copies.ts";
import { type Hold, type HoldOptions, holdBefore, listed, stageOf } from "./holds.ts";
import { listPeers, type Peer, reportStage } from "./peers.ts";
import { endRotation, enterStage, type StageOptions } from "./stage.ts";

/** A hold that ends within this time is waited for without being asked. */
const SHORT_WAIT = 6 * MINUTE;

export interface RunOptions extends StageOptions, HoldOptions {
  readonly until?: Phase | undefined;
  readonly abort?: boolean | undefined;
  /** Wait for other nodes and long holds, instead of stopping there. */
  readonly wait?: boolean | undefined;
  readonly onStage?: ((stage: Stage) => void) | undefined;
}

export interface RunResult {
  readonly state: RotationState;
  readonly finished: boolean;
  readonly hold?: Hold | undefined;
  readonly outcomes: readonly Outcome[];
}

/** The stages that a run would go through. It begins by making sure of the one that the node is at. */
export function stagesAhead({ stage }: RotationState, { abort, until }: Pick<RunOptions, "abort" | "until">): Stage[] {
  if (abort && stage === "retire") {
    throw new KubetrustError("the old CA is being retired, so there is no way back", {
      fix: "finish with: kubetrust rotate-ca",
    });
  }
  const stages: Stage[] = [];
  for (let next: Stage | undefined = abort && stage !== "withdraw" ? "revert" : stage; next; next = stageAfter(next)) {
    stages.push(next);
    if (until && PHASES.indexOf(next as Phase) >= PHASES.indexOf(until)) break;
  }
  return stages;
}

/** The other nodes, but for those that the user gives up. A worker can't see any. */
export async function peersOf(node: NodeGraph, { offline, ignore }: HoldOptions): Promise<Peer[]> {
  if (!node.apiServer) return [];
  try {
    const peers = offline ? await listPeers(node, undefined) : await withApi(node, (client) => listPeers(node, client));
    return peers.filter(({ name }) => !ignore?.includes(name));
  } catch (cause) {
    throw new KubetrustError(`cannot tell whether the cluster has other nodes: ${messageOf(cause)}`, {
      cause,
      fix: "bring the API server up (for an expired CA: kubetrust rotate-ca --extend), or vouch for the other nodes with --offline",
    });
  }
}

export async function runRotation(files: NodeFiles, start: RotationState, options: RunOptions): Promise<RunResult> {
  const isNew = readRotation(files) === undefined;
  if (isNew) requireOnlyOne(await peersOf(rotatingNode(files, start), options), start);
  const outcomes: Outcome[] = [];
  let state = start;
  for (const stage of stagesAhead(start, options)) {
    const hold = stage === state.stage ? undefined : await outwait(options, () => holdAt(files, state, stage, options));
    if (hold) return { state, finished: false, hold, outcomes };
    if (isNew || stage !== state.stage || !state.completedAt) options.onStage?.(stage);
    const entered = await enterStage(files, stage, options, isNew && stage === start.stage ? start : undefined);
    state = entered.state;
    outcomes.push(entered.outcome);
    const node = rotatingNode(files, state);
    if (!options.offline) await withApi(node, (client) => reportStage(client, node, entered.state));
  }
  if (!isLast(state.stage)) return { state, finished: false, outcomes };
  const hold = await outwait(options, () => holdAtEnd(files, state, options));
  if (hold) return { state, finished: false, hold, outcomes };
  const node = rotatingNode(files, state);
  await endRotation(files, options);
  await awaitCopies(node, state, options);
  return { state, finished: true, outcomes };
}

export function requireOnlyOne(peers: readonly Peer[], { rotation }: RotationState): void {
  const other = peers.find(({ report }) => report && report.id !== rotation.id && !isLast(report.stage));
  if (!other) return;
  throw new KubetrustError(
    `${other.name} is already in rotation ${other.report?.id}, and all nodes need the same new CA`,
    {
      fix: "run kubetrust rotate-ca --export FILE there, and kubetrust rotate-ca --from FILE here",
    },
  );
}

async function holdAt(
  files: NodeFiles,
  state: RotationState,
  stage: Stage,
  options: RunOptions,
): Promise<Hold | undefined> {
  if (stage === "trust") return undefined;
  const node = rotatingNode(files, state);
  // The way back must be open when the rotation itself has taken the API down.
  const peers = await peersOf(node, options).catch((error: unknown) => {
    if (stage === "revert" && !(state.stage === "switch" && state.completedAt)) return [];
    throw error;
  });
  return holdBefore(node, state, stage, peers, options);
}

/** kubeadm-config is the whole cluster's, so its signing flag goes back only when no node needs it. */
async function holdAtEnd(files: NodeFiles, state: RotationState, options: RunOptions): Promise<Hold | undefined> {
  const nodes = (await peersOf(rotatingNode(files, state), options))
    .filter((peer) => peer.controlPlane && !isLast(stageOf(peer, state) ?? state.stage))
    .map(({ name }) => name);
  if (nodes.length === 0) return undefined;
  return {
    nodes,
    message: `${state.stage} is complete here, but not on ${listed(nodes)}`,
    fix: "complete it there, then run this once more to tidy up",
  };
}

async function outwait(
  { wait, progress }: RunOptions,
  check: () => Promise<Hold | undefined>,
): Promise<Hold | undefined> {
  const start = performance.now();
  for (let told = ""; ; ) {
    const hold = await check();
    const left = hold?.until && hold.until.getTime() - Date.now();
    const isShort = left === undefined ? hold?.brief && performance.now() - start < 2 * MINUTE : left < SHORT_WAIT;
    if (!hold || !(wait || isShort)) return hold;
    if (hold.message !== told) progress?.(`waiting: ${hold.message}`);
    told = hold.message;
    await sleep(Math.min(left ?? 2 * SECOND, MINUTE));
  }
}

/** The controller-manager publishes `kube-root-ca.crt` once it leads again. */
async function awaitCopies(
  node: NodeGraph,
  { rotation, stage, running }: RotationState,
  options: RunOptions,
): Promise<void> {
  if (options.offline || !running.includes("kube-controller-manager")) return;
  const check = (): Promise<string | undefined> =>
    withApi(node, (client) => laggingCopy(client, rotation, stage, true));
  const first = await check();
  if (first) options.progress?.(`waiting for ${first} to follow`);
  const lagging = first && (await untilFine(check, MINUTE));
  if (lagging) options.progress?.(`${lagging} has not followed yet; check that a controller-manager leads`);
}
