// The steps of a rotation that a control-plane node makes through the API.

import type { ClusterStep, ConfigEdit, Plan } from "../../../core/trust/plan.ts";
import type { PublishedBundle } from "../../../core/trust/published.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf, keyFlagOf } from "../../../system/layouts/static-pod.ts";
import { signersEdit } from "../../../system/node/request-signing.ts";
import { flagsWithoutKey } from "../keys/request-signing.ts";
import type { Rotation, Stage } from "../plan/model.ts";
import { isFinalStage, isInSigner, STAGE_RULES } from "../plan/model.ts";
import { planPublishedTrust } from "../plan/published.ts";
import type { StageRequest } from "../plan/stage.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";
import { SIGNER_SUFFIX } from "./stage-plan.ts";

const MANAGER = "kube-controller-manager";

export type ClusterRequest = Pick<StageRequest, "ignore" | "dropCas">;

/** Plans the steps that are due once `node` has completed the stage on its disk. */
export function planAfterStage(
  node: NodeGraph,
  published: readonly PublishedBundle[],
  rotation: Rotation,
  stage: Stage,
  { ignore, dropCas }: ClusterRequest,
): Plan {
  const clusterInfo = published.filter(({ use }) => use === "joining");
  // The signer file may exist before the flag names it. An upgrade must find the flag once trust has written anything.
  const moved = node.signingFlags.flatMap(({ flag, path }): [string, string | null][] => {
    const value = flagOf(node.pods.get(MANAGER), flag);
    if (path.endsWith(SIGNER_SUFFIX)) return [[flag, value ?? null]];
    return value && node.files.exists(path + SIGNER_SUFFIX) ? [[flag, value + SIGNER_SUFFIX]] : [];
  });
  const keepsFlags = ofClusterCa(rotation.authorities) !== undefined && !isFinalStage(stage);
  const edits = recordFlags(node, keepsFlags ? moved : [], "an upgrade must keep the separate signing file");
  const signers = recordSigners(node, rotation, stage);
  return clusterPlan([...planPublishedTrust(clusterInfo, rotation, stage, dropCas), ...edits, ...signers], ignore);
}

/** Records that the controller-manager's signers are off, or that they have their key again. */
function recordSigners(node: NodeGraph, { authorities }: Rotation, stage: Stage): ConfigEdit[] {
  const [cluster, { signer, other }] = [ofClusterCa(authorities), STAGE_RULES[stage]];
  if (!cluster || stage === "prepare" || stage === "trust") return [];
  if (isInSigner(cluster[signer])) return [signersEdit(node, flagsWithoutKey(node, cluster)) ?? []].flat();
  if (!isInSigner(cluster[other])) return [];
  const keyFlags = node.signingFlags.map(({ flag }) => keyFlagOf(flag));
  const values = keyFlags.map((flag) => [flag, flagOf(node.pods.get(MANAGER), flag) ?? null]);
  return [signersEdit(node, Object.fromEntries(values)) ?? []].flat();
}

/** Plans the steps that are due once every control-plane node has completed the last stage. */
export function planAfterEnd(
  node: NodeGraph,
  published: readonly PublishedBundle[],
  rotation: Rotation,
  stage: Stage,
  { ignore, dropCas }: ClusterRequest,
): Plan {
  const restored = node.signingFlags
    .filter(({ path }) => node.files.exists(path + SIGNER_SUFFIX))
    .map(({ flag, path }): [string, string | null] => {
      const isDefault =
        flag === "cluster-signing-cert-file" &&
        path === node.layout.usualAuthorityFiles(node.certDir, CLUSTER_CA).certificate;
      return [flag, isDefault ? null : (flagOf(node.pods.get(MANAGER), flag) ?? null)];
    });
  const edits = recordFlags(node, restored, "the separate signing file is no longer needed");
  // API servers add their CAs to extension-apiserver-authentication, and take one out only when it has expired.
  const authentication = published.filter(({ use }) => use !== "joining");
  return clusterPlan([...edits, ...planPublishedTrust(authentication, rotation, stage, dropCas)], ignore);
}

function recordFlags(node: NodeGraph, flags: readonly [string, string | null][], reason: string): ConfigEdit[] {
  const config = node.layout.storedConfigName;
  if (config === undefined || flags.length === 0) return [];
  return [{ action: "record", config, consumer: MANAGER, flags: Object.fromEntries(flags), reason }];
}

function clusterPlan(clusterSteps: readonly ClusterStep[], ignore: readonly string[] = []): Plan {
  return { steps: [], clusterSteps, intends: ({ credential }) => ignore.includes(credential) };
}
