// Takes one node through a rotation by hand, as far as it may go.
import { setTimeout as sleep } from "node:timers/promises";
import { MINUTE, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import { rediscover } from "../../system/layouts/discover.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import type { Outcome } from "../../system/node/apply.ts";
import { healthError } from "../../system/node/health.ts";
import { withApi } from "./cluster/api.ts";
import { type Hold, type HoldOptions, listed } from "./cluster/hold.ts";
import { isPlausible, peersOf, reportStage, requireNoOtherRotation } from "./cluster/peers.ts";
import { endRotation } from "./end.ts";
import { holdAt, holdAtEnd, workersBehind } from "./holds.ts";
import { requireSameState, requireSameTrust } from "./node/current.ts";
import type { RotationOutcome } from "./node/outcome.ts";
import { type RotationState, rotatingNode } from "./node/state.ts";
import type { AnchorChoices } from "./plan/anchors.ts";
import { isFinalStage, PHASES, type Phase, type Stage, stageAfter, targetsOf } from "./plan/model.ts";
import { ETCD_CA } from "./plan/targets.ts";
import { anchorHold, enterStage, type StageOptions } from "./stage.ts";

/** A hold that ends within this time is waited for even without `--wait`. */
const SHORT_WAIT = 6 * MINUTE;

export interface ConfirmedStart {
  readonly node: NodeGraph;
  readonly stored: RotationState | undefined;
  /** The run begins with a state that is not stored yet. */
  readonly isNew: boolean;
}

export interface RunOptions extends StageOptions, HoldOptions {
  readonly until?: Phase | undefined;
  readonly abort?: boolean | undefined;
  /** Whether to wait for other nodes and long holds, instead of stopping there. */
  readonly wait?: boolean | undefined;
  /** What the plan that the user saw was made from. By default, the run starts from the stored state. */
  readonly shown?: ConfirmedStart | undefined;
  readonly onStage?: ((stage: Stage) => void | Promise<void>) | undefined;
}

export interface RunResult {
  readonly state: RotationState;
  readonly finished: boolean;
  readonly hold?: Hold | undefined;
  readonly outcomes: readonly Outcome[];
  /** What the check of the end state found, once the rotation is finished. */
  readonly ending?: RotationOutcome | undefined;
  /** The workers that have yet to retire the old CA, though this node is finished. */
  readonly workersBehind?: readonly string[] | undefined;
}

/** The stages that a run would go through. Unless it starts an abort, it first repeats the node's current stage. */
export function stagesAhead({ stage }: RotationState, { abort, until }: Pick<RunOptions, "abort" | "until">): Stage[] {
  if (abort && stage === "retire") {
    throw new KubetrustError("the old CA is being retired, so the rotation can't be aborted", {
      fix: "finish with: kubetrust rotate-ca --resume",
      failure: "refused",
    });
  }
  const stages: Stage[] = [];
  for (let next: Stage | undefined = abort && stage !== "withdraw" ? "revert" : stage; next; next = stageAfter(next)) {
    stages.push(next);
    if (until && PHASES.indexOf(next as Phase) >= PHASES.indexOf(until)) break;
  }
  return stages;
}

export async function runRotation(files: NodeFiles, start: RotationState, options: RunOptions): Promise<RunResult> {
  const { shown } = options;
  // `known` is the node's state as this run last saw it.
  let known = shown ? shown.stored : start;
  let first = shown?.isNew ? start : undefined;
  let trusted = shown?.node;
  const requireAsPlanned = (stored: RotationState | undefined): void => {
    requireSameState(known, stored);
    if (trusted) requireSameTrust(trusted, rediscover(trusted));
  };
  if (first) requireNoOtherRotation(await peersOf(rotatingNode(files, start), options), start);

  const outcomes: Outcome[] = [];
  let state = start;
  const stages = stagesAhead(start, options);
  for (const [index, stage] of stages.entries()) {
    const admit = (current: RotationState): Promise<Hold | undefined> => holdAt(files, current, stage, options, true);
    const isNext = stage !== state.stage;
    // Waiting does not resolve a hold about other CAs, so the user is asked for that decision first.
    const undecided = isNext && stage === "retire" && (await anchorHold(rotatingNode(files, state), state, options));
    const hold =
      undecided || (isNext ? await waitOutHold(options, () => holdAt(files, state, stage, options)) : undefined);
    if (hold) return { state, finished: false, hold, outcomes };
    if (first || isNext || !state.completedAt) await options.onStage?.(stage);
    const entered = await enterStage(
      files,
      stage,
      { ...options, requireAsPlanned, admit, next: stages[index + 1] },
      first,
    );
    if (entered.hold) return { state, finished: false, hold: entered.hold, outcomes };
    [state, known, first, trusted] = [entered.state, entered.state, undefined, undefined];
    outcomes.push(entered.outcome);
    if (options.offline) continue;
    const node = rotatingNode(files, state);
    // A host of etcd may have no Node, and handshakes show its progress.
    if (!node.apiServer && targetsOf(state.rotation).join() === ETCD_CA) continue;
    await withApi(node, (client) => reportStage(client, node, entered.state));
  }
  if (!isFinalStage(state.stage)) return { state, finished: false, outcomes };
  let behind: string[] = [];
  const hold = await waitOutHold(options, async () => {
    const end = await checkEnd(files, state, options);
    behind = end.behind;
    return end.hold;
  });
  if (hold) return { state, finished: false, hold, outcomes };
  const ending = await endRotation(files, { ...options, requireAsPlanned });
  return { state, finished: true, outcomes, ending, workersBehind: behind };
}

/** Why the node can't clean up after its last stage yet, and the workers that have yet to retire the old CA. */
async function checkEnd(
  files: NodeFiles,
  state: RotationState,
  options: HoldOptions,
): Promise<{ readonly hold: Hold | undefined; readonly behind: string[] }> {
  const unfinished = await holdAtEnd(files, state, options);
  if (unfinished) return { hold: unfinished, behind: [] };
  const behind = await workersBehind(files, state, options);
  return { hold: state.rotation.compromised && behind.length > 0 ? leakedCaHold(behind) : undefined, behind };
}

/** What a resumed run would wait for after the stage that the node has completed. It changes nothing. */
export async function holdAhead(
  files: NodeFiles,
  state: RotationState,
  options: HoldOptions & AnchorChoices,
): Promise<Hold | undefined> {
  const node = rotatingNode(files, state);
  const { switchedAt, stage } = state;
  const next = stageAfter(stage);
  // A run corrects such a time by writing to the Node, which needs the node's lock.
  if (next && switchedAt !== undefined && !options.offline && !isPlausible(switchedAt, new Date()))
    throw new KubetrustError(`the time of switch, ${switchedAt}, is in the future, and only --resume corrects it`);
  // Requests to an API server that is down are retried for a long time.
  const failure = node.apiServer && !options.offline ? await healthError(node, "kube-apiserver") : undefined;
  if (failure) throw new KubetrustError(`kube-apiserver is not healthy: ${failure}`);
  if (!next) return (await checkEnd(files, state, options)).hold;
  const undecided = next === "retire" ? await anchorHold(node, state, options) : undefined;
  return undecided ?? (await holdAt(files, state, next, options));
}

function leakedCaHold(nodes: readonly string[]): Hold {
  return {
    nodes,
    setting: "ignore",
    message: `retire is complete here, but the kubelets of ${listed(nodes)} may still accept the leaked CA`,
    fix: "run kubetrust rotate-ca --resume on each, and then here. Skip a node with --ignore NAME",
  };
}

/** Waits for short holds, or with `wait` for all holds, and returns the hold that remains. */
export async function waitOutHold(
  { wait, progress }: Pick<RunOptions, "wait" | "progress">,
  check: () => Promise<Hold | undefined>,
): Promise<Hold | undefined> {
  const start = performance.now();
  for (let lastMessage = ""; ; ) {
    const hold = await check();
    const left = hold?.until && hold.until.getTime() - Date.now();
    const isShort = left === undefined ? hold?.brief && performance.now() - start < 2 * MINUTE : left < SHORT_WAIT;
    if (!hold || !(wait || isShort)) return hold;
    if (hold.message !== lastMessage) progress?.(`waiting: ${hold.message}`);
    lastMessage = hold.message;
    await sleep(Math.min(left ?? 2 * SECOND, MINUTE));
  }
}
