// Checks a management cluster before a rotation writes anything, and says what each stage will do there.

import { KubetrustError } from "../../../core/base/errors.ts";
import { previewOfWrite } from "../../../core/issuance/drafts.ts";
import { afterSteps, type Notice } from "../../../core/trust/plan.ts";
import { type ClusterObjects, titleOf } from "../../../system/kube/cluster-api/objects.ts";
import { claimOn, isPaused, pause } from "../../../system/kube/cluster-api/pause.ts";
import { type ClusterRef, referenceTo, secretOf } from "../../../system/kube/cluster-api/secrets.ts";
import { hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { RotationState } from "../node/state.ts";
import { planSecrets, stageOfSecrets } from "../plan/cluster-api.ts";
import { isFinalStage, type Stage } from "../plan/model.ts";
import { previewOfRotation } from "../plan/succession.ts";
import { ETCD_CA, ofClusterCa } from "../plan/targets.ts";
import { keysOnNode, readOwnSecrets } from "./follow.ts";
import { mustPauseControlPlane } from "./pauses.ts";
import { changedSecrets, requireWritable } from "./secrets.ts";
import { CLUSTER_API } from "./stage.ts";

export interface ManagementPreview {
  /** The lines that come before the node's own steps in each stage. */
  readonly steps: ReadonlyMap<Stage, readonly string[]>;
  readonly notices: readonly Notice[];
}

const CONNECTION_NOTICE: Notice = {
  message: "Cluster API's controllers read the kubeconfig Secret only when they connect, and may know only the old CA",
  fix: "restart them between trust and switch",
};

const ETCD_CLIENT_NOTICE: Notice = {
  message: "Cluster API's control-plane controller may keep its client certificate from the old etcd-ca for a day",
  fix: "restart that controller between switch and retire, if retire is to come sooner",
};

export function unmanagedRotationError(evidence: string, fix: string): KubetrustError {
  const effect = "its Secrets would keep the old keys, so no new machine could join and it would lose the cluster";
  return new KubetrustError(`Cluster API made this node (${evidence}), and no management cluster is given: ${effect}`, {
    fix,
    failure: "refused",
  });
}

/** With an external etcd, new machines get their client certificate from a Secret that no stage reissues. */
export function requireStackedEtcd(node: NodeGraph, { namespace, name }: ClusterRef, targets: readonly string[]): void {
  if (!targets.includes(ETCD_CA) || !hasExternalEtcd(node)) return;
  const client = referenceTo({ namespace, name: `${name}-apiserver-etcd-client` });
  const ca = referenceTo(secretOf({ namespace, name }, "etcd"));
  throw new KubetrustError(
    `etcd is external, and kubetrust does not reissue ${client}, so no new machine could reach etcd after retire`,
    {
      fix: `rotate ${ETCD_CA} by itself with --ignore ${CLUSTER_API}; store both CAs in ${ca} after trust, and this node's new pair in ${client} after switch`,
      failure: "unsupported-layout",
    },
  );
}

/** Cluster API signs its own kubeconfig and equips new control-plane machines with the keys in its Secrets. */
export function requireKeysInFiles(inSigners: readonly string[]): void {
  if (inSigners.length === 0) return;
  throw new KubetrustError(
    `Cluster API needs the key of ${inSigners.join(", ")} in a Secret, so it can't be in a signer`,
    {
      fix: `keep the keys in files; or, to supply new machines with their certificates yourself, ignore ${CLUSTER_API}`,
      failure: "unsupported-layout",
    },
  );
}

/** Throws if a right is missing that a later stage needs. */
export async function requirePausable(objects: ClusterObjects): Promise<void> {
  for (const target of [await objects.cluster(), await objects.controlPlane()])
    await pause(objects.client, target, { node: "dry-run" }, true);
  await objects.list("Machine");
  await objects.list("MachinePool");
}

export async function previewManagement(
  objects: ClusterObjects,
  { rotation, stage: current, dropCas }: RotationState,
  stages: readonly Stage[],
): Promise<ManagementPreview> {
  const controlPlane = await objects.controlPlane();
  const { secrets, stage: reached } = await readOwnSecrets(objects, rotation, stages[0] ?? current);
  await requireWritable(objects.client, secrets, keysOnNode(rotation));
  await requirePausable(objects);
  const unsigned = previewOfRotation(rotation);
  const steps = new Map<Stage, string[]>();
  let { graph } = secrets;
  for (const stage of stages) {
    const due = stageOfSecrets(graph, unsigned, stage, [reached]);
    const write = await planSecrets(graph, unsigned, due, { now: new Date(), dropCas });
    const names = changedSecrets(secrets, write).map(([{ metadata }]) => referenceTo(metadata));
    steps.set(stage, names.length > 0 ? [`write ${names.join(", ")}: ${write.reason}`] : []);
    graph = afterSteps(graph, [previewOfWrite(write)]);
  }
  const willPause =
    mustPauseControlPlane(controlPlane, rotation) &&
    !isPaused(controlPlane) &&
    !claimOn(controlPlane) &&
    !stages.every(isFinalStage);
  const notice = {
    message: `${titleOf(controlPlane)} is paused until the rotation ends, so no control-plane machine is made or replaced: a new one's controller-manager could not sign from a ca.crt with two CAs`,
    fix: "workers are made as usual; to avoid the pause, first give the control plane a cluster-signing-cert-file of its own",
  };
  const replacesEtcdCa = stages.includes("retire") && rotation.authorities.some(({ name }) => name === ETCD_CA);
  const cluster = ofClusterCa(rotation.authorities);
  const breaksConnections =
    cluster && !cluster.next.crossSigned && (stages.at(-1) === "trust" || stages.includes("switch"));
  const notices = [
    ...(willPause ? [notice] : []),
    ...(breaksConnections ? [CONNECTION_NOTICE] : []),
    ...(replacesEtcdCa ? [ETCD_CLIENT_NOTICE] : []),
  ];
  return { steps, notices };
}
