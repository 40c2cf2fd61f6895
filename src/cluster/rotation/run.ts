// Takes one node through a rotation by hand, as far as it may go.
import { setTimeout as sleep } from "node:timers/promises";
import { MINUTE, SECOND } from "../../input/duration.ts";
import { KubetrustError } from "../../input/errors.ts";
import type { Outcome } from "../../node/apply.ts";
import type { NodeGraph } from "../../node/discover.ts";
import type { NodeFiles } from "../../node/files.ts";
import { untilFine } from "../../node/restart.ts";
import { type RotationState, readRotation, rotatingNode } from "../../node/rotation/state.ts";
import { isLast, PHASES, type Phase, type Stage, stageAfter } from "../../trust/rotation/model.ts";
import { withApi } from "./api.ts";
import { laggingCopy } from "./copies.ts";
import { type Hold, type HoldOptions, holdAt, holdAtEnd } from "./holds.ts";
import { peersOf, reportStage, requireOnlyOne } from "./peers.ts";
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
