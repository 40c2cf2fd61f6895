// Brings this node to one stage of a rotation. The caller decides whether it may go there: see holds.ts.

import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { formatTime, MINUTE } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { shellQuote } from "../../core/base/text.ts";
import { reloadDelay } from "../../core/issuance/lifetime.ts";
import { chainFor, nextKey } from "../../core/issuance/reissue.ts";
import type { Credential } from "../../core/trust/model.ts";
import { describeStep } from "../../core/trust/plan.ts";
import { hasRole } from "../../core/trust/roles.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import { requestKubeletCredential } from "../../system/kube/kubelet-csr.ts";
import { rediscover } from "../../system/layouts/discover.ts";
import { kubeletUsage } from "../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { endpointOf } from "../../system/layouts/servers.ts";
import { applyPlan, type ChangeOptions, type Outcome, withNode } from "../../system/node/apply.ts";
import { healthError, healthyConsumers } from "../../system/node/health.ts";
import { isAnyPodRunning, KUBELET_STOPPED, kubeletState } from "../../system/node/restart/kubelet-unit.ts";
import { awaitedComponents } from "../../system/node/restart/recovery.ts";
import { mayBeRunning, pollUntilHealthy, processOf, RESTART_TIMEOUT } from "../../system/node/restart/request.ts";
import { withApi } from "./cluster/api.ts";
import { otherPublishedCas, publishStageTrust } from "./cluster/copies.ts";
import type { Hold, HoldOptions } from "./cluster/hold.ts";
import { withClusterApi } from "./cluster-api/stage.ts";
import { certificatesToKeep } from "./etcd/earlier.ts";
import { tellEtcdHosts } from "./etcd/reports.ts";
import { requireSignersReached } from "./keys/reach.ts";
import { managerFlagsToKeep } from "./keys/request-signing.ts";
import { entryState, nodeChangedError, requireFilesMatchState } from "./node/current.ts";
import { saveMark } from "./node/mark.ts";
import { othersAfterRetire, undecidedAnchors } from "./node/outcome.ts";
import { probeStage } from "./node/probe.ts";
import { planNodeStage, withAllRestarts } from "./node/stage-plan.ts";
import { describeState, type RotationState, readRotation, rotatingNode, saveRotation } from "./node/state.ts";
import { type AnchorChoices, mergeChoices } from "./plan/anchors.ts";
import { isFinalStage, isValidTransition, type Rotation, STAGE_RULES, type Stage } from "./plan/model.ts";
import type { StageRequest } from "./plan/stage.ts";
import { requireUsableDates } from "./plan/succession.ts";
import { quorumGuardedRestart } from "./restarts.ts";

export interface StageOptions
  extends Omit<ChangeOptions, "command" | "dryRun" | "restart">,
    Pick<HoldOptions, "ignore" | "offline">,
    Pick<StageRequest, "next">,
    Pick<RotationState, "management">,
    AnchorChoices {
  /** This is called under the lock with the stored state. It throws if that is not the state that was planned for. */
  readonly requireAsPlanned?: ((stored: RotationState | undefined) => void) | undefined;
  /** This is called under the lock, after any wait, just before a new stage begins. A hold prevents the stage. */
  readonly admit?: ((state: RotationState) => Promise<Hold | undefined>) | undefined;
}

export const COMMAND = "rotate-ca";

/** A stage is complete, or a hold has kept the node from beginning it. */
export type EnterStageResult =
  { readonly state: RotationState; readonly outcome: Outcome; readonly hold?: undefined } | { readonly hold: Hold };

/**
 * Brings the node to `stage`. It is safe to repeat: it resumes a stage that was interrupted, and repairs one that
 * kubeadm has undone. `first` is the state of a rotation that this node enters with this call.
 */
export function enterStage(
  files: NodeFiles,
  stage: Stage,
  options: StageOptions,
  first?: RotationState,
): Promise<EnterStageResult> {
  return withNode(files, { ...options, command: COMMAND }, async () => {
    const stored = readRotation(files);
    options.requireAsPlanned?.(stored);
    const { node, before, isStored } = startingPoint(files, stored, first, stage);
    const { rotation } = before;
    const isRepeat = before.stage === stage;
    const choices = mergeChoices(before, options);
    requireUsableDates(node, rotation, stage, new Date());
    const undecided = stage === "retire" && !isRepeat ? await anchorHold(node, before, options) : undefined;
    if (undecided) return { hold: undecided };

    const request = { ignore: options.ignore, dropCas: choices.dropCas, next: options.next };
    let plan = await planNodeStage(node, rotation, stage, { ...request, now: new Date() });
    if (plan.pending.length > 0) {
      const issued = await requestAll(node, plan.pending, rotation, stage, options);
      if ("message" in issued) return { hold: issued };
      plan = await planNodeStage(node, rotation, stage, { ...request, now: new Date(), issued });
    }
    if (before.unknownRestarts) plan = withAllRestarts(node, plan, rotation);
    const change = { ...options, command: COMMAND, rollBack: false, resumeWith: "kubetrust rotate-ca --resume" };
    await applyPlan(node, plan, { ...change, dryRun: true });

    await requireKubelet(node, options);
    // A retire that has begun can only go on.
    if (!isRepeat || (!before.completedAt && stage !== "retire")) await requireSignersReached(node, rotation, stage);

    // On a machine that is switched off there is nothing to wait for, whatever ran before.
    const isNodeRunning = before.running.some((name) => processOf(node, name));
    const healthy = await healthyConsumers(node);
    const restarting = awaitedComponents(node).map(({ consumer }) => consumer);
    // Another program's pod may have been taken off the node since.
    const earlier = before.running.filter((name) => endpointOf(node, name) || node.otherPods.has(name));
    const running = [
      ...new Set([...(isNodeRunning || restarting.length > 0 ? earlier : []), ...restarting, ...healthy]),
    ];
    // Before switch there is nothing to revert, and only withdraw can repair what the first phases have broken.
    const hasNoSwitchToUndo = stage === "revert" && before.stage !== "switch" && before.switchedAt === undefined;
    const awaited = hasNoSwitchToUndo ? healthy : running;
    if (!isRepeat && STAGE_RULES[stage].signer === "next")
      await requireHealthy(node, running, `before ${stage}`, options);
    const hold = isRepeat ? undefined : await options.admit?.(before);
    if (hold) return { hold };

    const switchedAt = stage === "switch" && !isRepeat ? formatTime(new Date()) : before.switchedAt;
    const begun = {
      ...before,
      ...choices,
      stage,
      switchedAt,
      earlier: stage === "switch" ? certificatesToKeep(node, before) : before.earlier,
      managerFlags: managerFlagsToKeep(node, before),
      ignore: options.ignore,
      management: options.management ?? before.management,
      completedAt: isRepeat ? before.completedAt : undefined,
      running: running.length > 0 ? running : before.running,
    };
    const hasNewChoices = !isDeepStrictEqual(
      [choices, begun.management],
      [mergeChoices(before, {}), before.management],
    );
    if (!isStored || !isRepeat || hasNewChoices || running.length > earlier.length) saveRotation(files, begun);
    saveMark(node, rotation);
    if (!isRepeat && stage !== "trust") await tellEtcdHosts(node, begun, options);

    const outcome = await withClusterApi(node, begun, plan, options, () =>
      applyPlan(node, plan, { ...change, expected: awaited, inTurn: quorumGuardedRestart(node, options) }),
    );
    const stuck = outcome.owed.find(({ component }) => mayBeRunning(node, component));
    if (stuck) {
      const pod = node.otherPods.get(stuck.component);
      const remedy = pod ? `correct ${pod.path}` : "restart it yourself or give --restart-command";
      throw new KubetrustError(`${stage} is not complete: ${stuck.component} must restart, but ${stuck.obstacle}`, {
        fix: `${remedy}, then run: kubetrust rotate-ca --resume`,
        failure: "restart-pending",
      });
    }
    // The new plan lacks the reload wait of the interrupted run, so that wait is made up here.
    if (isRepeat && (isStored || before.unknownRestarts) && !before.completedAt && awaited.length > 0)
      await sleep(Math.min(reloadDelay(node, node.roles.frontProxyClient), MINUTE));
    const after = rediscover(node);
    await requireHealthy(after, awaited, `after ${stage}`, options);
    await probeStage(after, rotation, stage, awaited);
    // kubeadm may have written during the restarts.
    await requireReached(awaited.length > 0 ? rediscover(node) : after, rotation, stage, {
      ...request,
      now: new Date(),
    });
    if (after.apiServer && !options.offline)
      await withApi(after, (client) => publishStageTrust(client, after, rotation, stage, request));

    const completedAt = formatTime(new Date());
    await tellEtcdHosts(after, { ...begun, completedAt }, options);
    if (begun.completedAt) return { state: begun, outcome };
    const hasSwitched = switchedAt !== undefined && !isFinalStage(stage);
    const state = {
      ...begun,
      completedAt,
      trustedAt: stage === "trust" ? completedAt : before.trustedAt,
      switchedAt: hasSwitched ? completedAt : switchedAt,
      unknownRestarts: undefined,
    };
    saveRotation(files, state);
    return { state, outcome };
  });
}

/** The node, and the state from which it enters `stage`. Throws unless its files match that state. */
function startingPoint(
  files: NodeFiles,
  stored: RotationState | undefined,
  first: RotationState | undefined,
  stage: Stage,
): { node: NodeGraph; before: RotationState; isStored: boolean } {
  // A state that was recovered from the files takes the place of one that contradicts them.
  const before = first?.recovered ? first : (stored ?? first);
  const isOurs = before && before.rotation.id === (first ?? before).rotation.id;
  if (!isOurs || !isValidTransition(before.stage, before.completedAt !== undefined, stage))
    throw nodeChangedError(`it is ${describeState(before)}, and can't enter ${stage}`);
  const node = rotatingNode(files, before);
  if (before !== stored) return { node, before: entryState(node, before, new Date()), isStored: false };
  // The state is saved before the marker file, and the process may have been killed in between.
  const isJustBegun = before.stage === "prepare" && !before.completedAt;
  requireFilesMatchState(node, isJustBegun ? { ...before, marked: false } : before);
  return { node, before, isStored: true };
}

/** Holds `retire` while the user has to decide about a CA that is not the rotation's. */
export async function anchorHold(
  node: NodeGraph,
  state: RotationState,
  options: Pick<StageOptions, "offline" | "keepCas" | "dropCas">,
): Promise<Hold | undefined> {
  const { rotation } = state;
  const choices = mergeChoices(state, options);
  const asksApi = node.apiServer && !options.offline && rotation.compromised;
  const elsewhere = asksApi ? await withApi(node, (client) => otherPublishedCas(client, rotation)) : [];
  const undecided = undecidedAnchors(node, othersAfterRetire(node, rotation, choices, elsewhere), rotation, choices);
  return undecided && { ...undecided, needsAction: true };
}

async function requireReached(node: NodeGraph, rotation: Rotation, stage: Stage, request: StageRequest): Promise<void> {
  const { steps } = await planNodeStage(node, rotation, stage, { ...request, keepKey: () => true });
  if (!steps[0]) return;
  throw new KubetrustError(
    `${stage} is not complete: another program has undone a part of it (${describeStep(steps[0])})`,
    {
      fix: "once that program has finished, run: kubetrust rotate-ca --resume",
      failure: "changed-meanwhile",
    },
  );
}

/** Containers outlive their kubelet, and no stage can be completed while they can't be restarted. */
async function requireKubelet(node: NodeGraph, options: StageOptions): Promise<void> {
  if (!isAnyPodRunning(node) || !(await kubeletState(node, options))) return;
  throw new KubetrustError(`${KUBELET_STOPPED}, so the static pods that still run can't be restarted`, {
    fix: "systemctl start kubelet, and then run this again",
    failure: "restart-pending",
  });
}

async function requireHealthy(
  node: NodeGraph,
  running: readonly string[],
  when: string,
  options: StageOptions,
): Promise<void> {
  for (const name of running) {
    const failure = await pollUntilHealthy(() => healthError(node, name), options.restartTimeout ?? RESTART_TIMEOUT);
    if (!failure) continue;
    throw new KubetrustError(`${name} is not healthy ${when}: ${failure}`, {
      fix: `look at the log of ${name}, then run: kubetrust rotate-ca --resume`,
      failure: "restart-failed",
    });
  }
}

/**
 * Requests certificates through the CSR API, since a worker has no CA key. The controller-manager that is the leader
 * may not have switched yet.
 */
async function requestAll(
  node: NodeGraph,
  pending: readonly Credential[],
  rotation: Rotation,
  stage: Stage,
  options: StageOptions,
): Promise<Credential[] | Hold> {
  const signers = rotation.authorities.map((succession) => succession[STAGE_RULES[stage].signer]);
  const issued: Credential[] = [];
  for (const credential of pending) {
    if (!hasRole(node, credential.name, "kubeletClient", "kubeletKubeconfig", "kubeletServing") || options.offline) {
      throw new KubetrustError(
        `cannot ${stage}: ${credential.name} needs a certificate from a CA whose key is not on this node`,
        {
          fix: `get one with kubetrust csr and import, or skip it with --ignore ${shellQuote(credential.name)}`,
          failure: "ca-unusable",
        },
      );
    }
    const order = {
      usage: kubeletUsage(node, credential),
      key: await nextKey(node, credential, {}),
      progress: options.progress,
    };
    const fresh = await withApi(node, (client) => requestKubeletCredential(client, credential, order));
    const signer = signers.find(({ certificate }) => fresh.certificate.isSignedBy(certificate));
    if (!signer) {
      return {
        message: `cannot ${stage} yet: requests are still signed as "${fresh.certificate.issuer}"`,
        fix: `complete ${stage} on every control-plane node, then run: kubetrust rotate-ca --resume`,
      };
    }
    // The CSR API returns no cross-signed CA.
    issued.push({ ...fresh, chain: chainFor(fresh.certificate, fresh.chain, signer, new Date()) });
  }
  return issued;
}
