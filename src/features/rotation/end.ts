// Ends a rotation on one node: it checks what is trusted now, and then cleans up.

import { KubetrustError } from "../../core/base/errors.ts";
import { find } from "../../core/trust/model.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { pathOnNode } from "../../system/layouts/static-pod.ts";
import { withNode } from "../../system/node/apply.ts";
import { pollUntilHealthy, processOf, RESTART_TIMEOUT } from "../../system/node/restart/request.ts";
import { commit } from "../../system/transaction/commit.ts";
import { pruneBackups } from "../../system/transaction/pruning.ts";
import { withApi } from "./cluster/api.ts";
import { laggingCopy, otherPublishedCas, publishFinalTrust } from "./cluster/copies.ts";
import { publishCrossSigned } from "./cluster/cross-signed.ts";
import { endInClusterApi } from "./cluster-api/stage.ts";
import { tidyEtcd } from "./etcd/reports.ts";
import { purgeReplacedKeys } from "./keys/purge.ts";
import { forgetWaitingKeys } from "./keys/requests.ts";
import { requireFilesMatchState } from "./node/current.ts";
import { recordLeak } from "./node/leaked.ts";
import { saveMark } from "./node/mark.ts";
import { type RotationOutcome, requireRetired } from "./node/outcome.ts";
import { SIGNER_SUFFIX } from "./node/stage-plan.ts";
import { purgeSetAside, type RotationState, readRotation, rotatingNode, saveRotation } from "./node/state.ts";
import { keyIdsOf, mergeChoices } from "./plan/anchors.ts";
import { isFinalStage } from "./plan/model.ts";
import { ofClusterCa } from "./plan/targets.ts";
import { COMMAND, type StageOptions } from "./stage.ts";

/**
 * Checks the end state, and removes all that the rotation had added. Every control-plane node must have completed its
 * last stage. Returns undefined if the node is in no rotation.
 */
export function endRotation(files: NodeFiles, options: StageOptions): Promise<RotationOutcome | undefined> {
  return withNode(files, { ...options, command: COMMAND }, async () => {
    const stored = readRotation(files);
    options.requireAsPlanned?.(stored);
    if (!stored) return undefined;
    const state = { ...stored, ...mergeChoices(stored, options) };
    const { rotation, stage, completedAt } = state;
    if (!isFinalStage(stage) || !completedAt) throw new KubetrustError(`the rotation can't finish at ${stage}`);
    const before = rotatingNode(files, state);
    requireFilesMatchState(before, state);
    const isOnline = before.apiServer !== undefined && !options.offline;
    const unpublished = isOnline ? await endInApi(before, state, options) : [];
    const elsewhere = isOnline ? await withApi(before, (client) => otherPublishedCas(client, rotation)) : [];

    // The wait for the API's copies may have been long.
    const node = isOnline ? rotatingNode(files, state) : before;
    const { kept, unchecked } = await requireRetired(node, state, elsewhere);
    const unmanaged = await endInClusterApi(node, state, options);
    const signers = signingFilesOf(node, state).map((path) => ({ path, content: undefined }));
    commit(files, signers, { command: COMMAND, reason: "restore kubeadm's layout", keep: false, restarts: [] });
    if (rotation.compromised && stage === "retire") {
      recordLeak(files, rotation);
      // Every backup holds the leaked key, or what it has signed.
      pruneBackups(files, 0);
      purgeSetAside(files, keyIdsOf(rotation, "old"));
    }
    const { purged, keyCopies, unchecked: unsearched } = await purgeReplacedKeys(node, state, isOnline);
    if (stage === "retire") forgetWaitingKeys(files, keyIdsOf(rotation, "next"));
    await tidyEtcd(node, state);
    const borrowed = rotation.authorities.flatMap(({ isBorrowed, next }) => (isBorrowed ? next.certificate.keyId : []));
    saveMark(node, undefined);
    saveRotation(files, undefined, borrowed);
    const skipped =
      node.apiServer && !isOnline ? ["the other nodes and the API server's copies of the CAs were not checked"] : [];
    return {
      kept,
      purged,
      keyCopies,
      unchecked: [...unchecked, ...unpublished, ...unmanaged, ...skipped, ...unsearched],
    };
  });
}

/** The files that held one CA for the controller-manager. No flag names them once its signers are off. */
function signingFilesOf(node: NodeGraph, { rotation, managerFlags = {} }: RotationState): string[] {
  const manager = node.pods.get("kube-controller-manager");
  const own = find(node, "authority", ofClusterCa(rotation.authorities)?.name)?.location.path;
  const inUse = node.signingFlags.map(({ path }) => path);
  const earlier = Object.values(managerFlags).flatMap((value) =>
    manager && value.endsWith(SIGNER_SUFFIX) ? (pathOnNode(manager, value) ?? []) : [],
  );
  const paths = new Set([...[...inUse, ...(own ? [own] : [])].map((path) => path + SIGNER_SUFFIX), ...earlier]);
  return [...paths].filter((path) => !inUse.includes(path));
}

/** Removes the retired CAs from the API's copies, and waits until they are gone. Returns what could not be checked. */
async function endInApi(node: NodeGraph, state: RotationState, options: StageOptions): Promise<string[]> {
  const { rotation, stage } = state;
  const check = (withPods: boolean): Promise<string | undefined> =>
    withApi(node, (client) => laggingCopy(client, rotation, stage, withPods));
  await withApi(node, (client) => publishFinalTrust(client, node, rotation, stage, state));
  // The controller-manager publishes kube-root-ca.crt once it is the leader again.
  const hasPublisher = processOf(node, "kube-controller-manager") !== undefined;
  const first = await check(hasPublisher);
  if (first) options.progress?.(`waiting for ${first} to be updated`);
  const lagging =
    first && (await pollUntilHealthy(() => check(hasPublisher), options.restartTimeout ?? RESTART_TIMEOUT));
  if (lagging) {
    throw new KubetrustError(`${stage} is not complete: ${lagging} still holds the CA to be removed`, {
      fix: `check that a controller-manager is the leader, and that every control-plane node has completed this phase; then: kubetrust rotate-ca --resume`,
      failure: "incomplete",
    });
  }
  if (stage === "retire") await withApi(node, (client) => publishCrossSigned(client, state));
  const left = hasPublisher ? undefined : await check(true);
  return left ? [`${left} has not been updated yet, and no controller-manager runs here to publish it`] : [];
}
