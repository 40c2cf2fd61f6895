// Brings this node to one stage of a rotation. Whether it may go there is the caller's business: see holds.ts.

import { setTimeout as sleep } from "node:timers/promises";
import { formatTime, MINUTE } from "../../input/duration.ts";
import { KubetrustError } from "../../input/errors.ts";
import { shellQuote } from "../../input/text.ts";
import { applyPlan, type ChangeOptions, type Outcome, withNode } from "../../node/apply.ts";
import { type NodeGraph, rediscover } from "../../node/discover.ts";
import type { NodeFiles } from "../../node/files.ts";
import { ailment, healthyConsumers } from "../../node/health.ts";
import { pruneBackups } from "../../node/pruning.ts";
import { processOf, RESTART_TIMEOUT, untilFine } from "../../node/restart.ts";
import { planNodeStage, SIGNER } from "../../node/rotation/plan.ts";
import { probeStage } from "../../node/rotation/probe.ts";
import { type RotationState, readRotation, rotatingNode, saveRotation } from "../../node/rotation/state.ts";
import { commit } from "../../node/transaction.ts";
import { reloadDelay } from "../../trust/lifetime.ts";
import type { Credential } from "../../trust/model.ts";
import { requireSafe } from "../../trust/plan.ts";
import { nextKey } from "../../trust/reissue.ts";
import { isLast, mayFollow, type Rotation, STANCES, type Stage } from "../../trust/rotation/model.ts";
import { requestKubeletCredential } from "../kubelet-csr.ts";
import { withApi } from "./api.ts";
import { followEnd, followStage } from "./copies.ts";
import type { HoldOptions } from "./holds.ts";
import { whileQuorumIsSafe } from "./restarts.ts";

export interface StageOptions
  extends Omit<ChangeOptions, "command" | "dryRun" | "restart">,
    Pick<HoldOptions, "ignore" | "offline"> {}

const COMMAND = "rotate-ca";

/**
 * Safe to repeat: it resumes a stage that was interrupted, and repairs one that kubeadm has undone.
 * `first` is the state of a rotation that this node enters with this call.
 */
export function enterStage(
  files: NodeFiles,
  stage: Stage,
  options: StageOptions,
  first?: RotationState,
): Promise<{ state: RotationState; outcome: Outcome }> {
  return withNode(files, { ...options, command: COMMAND }, async () => {
    const before = readRotation(files) ?? first;
    const isOurs = before && before.rotation.id === (first ?? before).rotation.id;
    if (!isOurs || !mayFollow(before.stage, before.completedAt !== undefined, stage)) {
      throw new KubetrustError(
        `cannot enter ${stage}: this node is ${before ? `at ${before.stage} of rotation ${before.rotation.id}` : "in no rotation"}`,
      );
    }
    const { rotation } = before;
    const node = rotatingNode(files, before);
    const request = { now: new Date(), ignore: options.ignore };
    let plan = await planNodeStage(node, rotation, stage, request);
    if (plan.pending.length > 0) {
      const issued = await requestAll(node, plan.pending, rotation, stage, options);
      plan = await planNodeStage(node, rotation, stage, { ...request, now: new Date(), issued });
    }
    requireSafe(node, plan, new Date());

    const isRepeat = before.stage === stage;
    // On a machine that is switched off there is nothing to wait for, whatever ran before.
    const isOn = before.running.some((name) => processOf(node, name));
    const healthy = await healthyConsumers(node);
    const running = [...new Set([...(isOn ? before.running : []), ...healthy])];
    // Before switch there is nothing to revert, and what the first phases have broken only withdraw can mend.
    const hasNoSwitchToUndo = stage === "revert" && before.stage !== "switch" && before.switchedAt === undefined;
    const awaited = hasNoSwitchToUndo ? healthy : running;
    if (!isRepeat && STANCES[stage].signer === "next") await requireHealthy(node, running, `before ${stage}`, options);
    const switchedAt = stage === "switch" && !isRepeat ? formatTime(request.now) : before.switchedAt;
    const begun = {
      ...before,
      stage,
      switchedAt,
      ignore: options.ignore,
      completedAt: isRepeat ? before.completedAt : undefined,
      running: running.length > 0 ? running : before.running,
    };
    if (before === first || !isRepeat || running.length > before.running.length) saveRotation(files, begun);

    const outcome = await applyPlan(node, plan, {
      ...options,
      command: COMMAND,
      rollBack: false,
      expected: awaited,
      inTurn: whileQuorumIsSafe(node, options),
    });
    const stuck = outcome.owed.find(({ component }) => processOf(node, component));
    if (stuck) {
      throw new KubetrustError(`${stage} is not complete: ${stuck.component} must restart, but ${stuck.obstacle}`, {
        fix: "restart it yourself or give --restart-command, and run this again",
      });
    }
    // The wait of an interrupted run is in no plan any more.
    if (isRepeat && before !== first && !before.completedAt && isOn)
      await sleep(Math.min(reloadDelay(node, "front-proxy-client"), MINUTE));
    const after = rediscover(node);
    await requireHealthy(after, awaited, `after ${stage}`, options);
    await probeStage(after, rotation, stage, awaited);
    if (after.apiServer && !options.offline)
      await withApi(after, (client) => followStage(client, after, rotation, stage));

    if (begun.completedAt) return { state: begun, outcome };
    const completedAt = formatTime(new Date());
    const hasSwitched = switchedAt !== undefined && !isLast(stage);
    const state = { ...begun, completedAt, switchedAt: hasSwitched ? completedAt : switchedAt };
    saveRotation(files, state);
    return { state, outcome };
  });
}

async function requireHealthy(
  node: NodeGraph,
  running: readonly string[],
  when: string,
  options: StageOptions,
): Promise<void> {
  for (const name of running) {
    const complaint = await untilFine(() => ailment(node, name), options.restartTimeout ?? RESTART_TIMEOUT);
    if (!complaint) continue;
    throw new KubetrustError(`${name} is not healthy ${when}: ${complaint}`, {
      fix: `look at the log of ${name}, then run rotate-ca again`,
    });
  }
}

/** A worker has no CA key. The controller-manager that leads may be one that has not switched yet. */
async function requestAll(
  node: NodeGraph,
  pending: readonly Credential[],
  rotation: Rotation,
  stage: Stage,
  options: StageOptions,
): Promise<Credential[]> {
  const signers = rotation.authorities.map((succession) => succession[STANCES[stage].signer].certificate);
  const issued: Credential[] = [];
  for (const credential of pending) {
    if (!credential.name.startsWith("kubelet") || options.offline) {
      throw new KubetrustError(
        `cannot ${stage}: ${credential.name} needs a certificate from a CA whose key is not on this node`,
        {
          fix: `get one with kubetrust csr and import, or give it up with --ignore ${shellQuote(credential.name)}`,
        },
      );
    }
    const order = { key: await nextKey(node, credential, {}), progress: options.progress };
    const fresh = await withApi(node, (client) => requestKubeletCredential(client, credential, order));
    if (!signers.some((signer) => fresh.certificate.isSignedBy(signer))) {
      throw new KubetrustError(
        `cannot ${stage} yet: the controller-manager still signs as "${fresh.certificate.issuer}"`,
        {
          fix: `complete ${stage} on every control-plane node, then run this again`,
        },
      );
    }
    issued.push(fresh);
  }
  return issued;
}

/** Removes all that the rotation had added. Every control-plane node must have completed its last stage. */
export function endRotation(files: NodeFiles, options: StageOptions): Promise<void> {
  return withNode(files, { ...options, command: COMMAND }, async () => {
    const state = readRotation(files);
    if (!state) return;
    const { rotation, stage, completedAt } = state;
    if (!isLast(stage) || !completedAt) throw new KubetrustError(`the rotation can't end at ${stage}`);
    const node = rotatingNode(files, state);
    if (node.apiServer && !options.offline) await withApi(node, (client) => followEnd(client, node, rotation, stage));
    const signers = [...new Set(node.signingFlags.map(({ path }) => path + SIGNER))].map((path) => ({
      path,
      content: undefined,
    }));
    commit(files, signers, { command: COMMAND, reason: "kubeadm's layout again", keep: false, restarts: [] });
    // Every backup holds the leaked key, or what it has signed.
    if (rotation.compromised && stage === "retire") pruneBackups(files, 0);
    saveRotation(files, undefined);
  });
}
