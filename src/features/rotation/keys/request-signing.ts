// The controller-manager signs requests only with a key in a file. So its signers are off in each stage whose cluster
// CA is in a signer, and the agent signs in its place.

import { find } from "../../../core/trust/model.ts";
import type { FlagChanges, Restart, Step } from "../../../core/trust/plan.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import {
  signersOffFlags,
  signersOnFlags,
  signersRestart,
  withSignerFlags,
} from "../../../system/node/request-signing.ts";
import { findSigningAgent } from "../../../system/node/signing-agent.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import { afterStep } from "../../../system/transaction/preview.ts";
import type { Hold, HoldOptions } from "../cluster/hold.ts";
import { type RotationState, readRotation } from "../node/state.ts";
import { isInSigner, type Rotation, STAGE_RULES, type Stage, type Succession } from "../plan/model.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";

/** This entry in `ignore` lets `switch` go on though no agent would sign requests. */
export const REQUEST_SIGNING = "request-signing";

/** The flags that turn off each of the controller-manager's signers that uses the old or the new CA. */
export function flagsWithoutKey(node: NodeGraph, { old, next }: Succession): FlagChanges {
  return signersOffFlags(node, [old.certificate, next.certificate]);
}

/** The value of the state's `managerFlags`, for a node that is about to enter a stage. */
export function managerFlagsToKeep(node: NodeGraph, state: RotationState): RotationState["managerFlags"] {
  const cluster = ofClusterCa(state.rotation.authorities);
  if (!cluster || !isInSigner(cluster.next) || state.switchedAt !== undefined) return state.managerFlags;
  const entries = Object.keys(flagsWithoutKey(node, cluster)).flatMap((flag) => {
    const value = flagOf(node.pods.get(CONTROLLER_MANAGER), flag);
    return value ? [[flag, value] as const] : [];
  });
  return Object.fromEntries(entries);
}

/** The flags change before the key's file goes, so the controller-manager can start after a crash at any point. */
export function withSignersOff(node: NodeGraph, cluster: Succession, steps: readonly Step[]): Step[] {
  const restart = signersRestart(node, flagsWithoutKey(node, cluster));
  const isInterim = steps.find((step) => step.action === "restart")?.consumer === CONTROLLER_MANAGER;
  return [...(restart ? [{ ...restart, isInterim }] : []), ...steps];
}

/** The flags that turn the signers on, in a stage that brings a key back to a file. They sign from `signingFile`. */
export function flagsWithKey(node: NodeGraph, cluster: Succession, stage: Stage, signingFile: string): FlagChanges {
  const [pod, authority] = [node.pods.get(CONTROLLER_MANAGER), find(node, "authority", CLUSTER_CA)];
  const isDue = (stage === "switch" || stage === "revert") && isInSigner(cluster[STAGE_RULES[stage].other]);
  if (!pod || !authority || !isDue) return {};
  const kept = stage === "revert" ? readRotation(node.files)?.managerFlags : undefined;
  const wanted = kept ?? signersOnFlags(node, signingFile, authority.keyLocation.path);
  return Object.fromEntries(Object.entries(wanted).filter(([flag]) => !flagOf(pod, flag)));
}

/** The node as it is once the controller-manager has these flags. */
export function withManagerFlags(node: NodeGraph, flags: FlagChanges): NodeGraph {
  const restart = signersRestart(node, flags);
  return restart ? afterStep(node, restart) : node;
}

/** The flags change after the last write, since they name files that it makes. */
export function withSignersOn(node: NodeGraph, flags: FlagChanges, steps: readonly Step[]): Step[] {
  const written = steps.findLastIndex(({ action }) => action === "write") + 1;
  return [...steps.slice(0, written), ...withSignerFlags(node, steps.slice(written), flags)];
}

/** A run that was killed may have left signing flags pending for the other direction. The steps then overrule those. */
export function withoutPendingFlags(node: NodeGraph, steps: readonly Step[]): Step[] {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const pending = pendingRestarts(node.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags ?? {};
  const stale = Object.entries(pending).filter(
    ([flag, value]) => /^cluster-signing-.*file$/.test(flag) && (flagOf(pod, flag) ?? "") !== (value ?? ""),
  );
  if (!pod || stale.length === 0) return [...steps];
  const flags = Object.fromEntries(stale.map(([flag]) => [flag, flagOf(pod, flag) ?? ""]));
  const first = steps.find(
    (step): step is Restart => step.action === "restart" && step.consumer === CONTROLLER_MANAGER,
  );
  if (first) return steps.map((step) => (step === first ? { ...first, flags: { ...flags, ...first.flags } } : step));
  return [...steps, { action: "restart", consumer: CONTROLLER_MANAGER, flags, reason: "it keeps its signing flags" }];
}

/** Whether `switch` ends the controller-manager's signing. */
function endsManagerSigning({ authorities }: Rotation): boolean {
  const cluster = ofClusterCa(authorities);
  return cluster !== undefined && isInSigner(cluster.next) && cluster.old.key !== undefined;
}

/** Holds `switch` while it would leave the cluster with nobody to sign requests. */
export async function signingAgentHold(
  node: NodeGraph,
  rotation: Rotation,
  { ignore }: HoldOptions,
): Promise<Hold | undefined> {
  if (!endsManagerSigning(rotation) || ignore?.includes(REQUEST_SIGNING) || (await findSigningAgent(node)))
    return undefined;
  return {
    setting: "ignore",
    needsAction: true,
    message:
      "from switch on the controller-manager has no key, and no agent runs here to sign requests in its place, so no node could join and no kubelet could renew its certificate",
    fix: `start kubetrust agent on this node, with access to the signer, and then: kubetrust rotate-ca --resume; or continue without one by adding --ignore ${REQUEST_SIGNING}`,
  };
}
