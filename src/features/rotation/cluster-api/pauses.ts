// The two cases in which a rotation pauses Cluster API. The writes to its Secrets need no pause.

import { later, MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import { endBySignal } from "../../../system/host/run-record.ts";
import { type ClusterObjects, type Served, titleOf } from "../../../system/kube/cluster-api/objects.ts";
import { claimOn, isPaused, pause, resume, resumeCommand } from "../../../system/kube/cluster-api/pause.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { type Management, withManagement } from "../../../system/node/cluster-api/management.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import type { Rotation } from "../plan/model.ts";
import { ofClusterCa } from "../plan/targets.ts";

type Report = ((message: string) => void) | undefined;

/** No node's restarts take this long, so a pause of this age is one whose node has died. */
const LONGEST_RESTART = 30 * MINUTE;
/** A cluster that manages itself has only just come back when it is resumed. */
const RESUME_PATIENCE = MINUTE;

const SIGNING_FLAG = "cluster-signing-cert-file";

/**
 * Whether the control plane must make no machine while the rotation lasts. A new machine gets both CAs in `ca.crt` and
 * no other file, and its controller-manager exits on becoming the leader, unless the spec gives it a file to sign from.
 */
export function mustPauseControlPlane({ object }: Served, { authorities }: Rotation): boolean {
  const args = valueAt(object, "spec", "kubeadmConfigSpec", "clusterConfiguration", "controllerManager", "extraArgs");
  // The arguments are a list in v1beta2, and a map in v1beta1.
  const listed = listAt(args).findLast((each) => stringAt(each, "name") === SIGNING_FLAG);
  const file = stringAt(listed, "value") ?? stringAt(args, SIGNING_FLAG);
  return ofClusterCa(authorities) !== undefined && (file === undefined || file.endsWith("/ca.crt"));
}

/** A person who resumes the control plane meanwhile, as to replace a dead machine, leaves the claim and is obeyed. */
export async function pauseControlPlane(
  objects: ClusterObjects,
  node: NodeGraph,
  rotation: Rotation,
  report: Report,
): Promise<void> {
  const controlPlane = await objects.controlPlane();
  if (!mustPauseControlPlane(controlPlane, rotation) || claimOn(controlPlane)) return;
  if (await pause(objects.client, controlPlane, { node: nodeNameOf(node) }))
    report?.(`paused ${titleOf(controlPlane)} until the rotation ends`);
}

export async function resumeOwnPause(objects: ClusterObjects, target: Served, report: Report): Promise<void> {
  if (!claimOn(target)) return;
  const isStillPaused = isPaused(await resume(objects.client, target));
  report?.(
    isStillPaused ? `left ${titleOf(target)} paused, as someone else has paused it too` : `resumed ${titleOf(target)}`,
  );
}

/** The Cluster, if this node has paused it or the node that did has run out of time. */
export async function clusterToResume(objects: ClusterObjects, node: NodeGraph): Promise<Served | undefined> {
  const cluster = await objects.cluster();
  const claim = claimOn(cluster);
  const isDue = claim && (claim.node === nodeNameOf(node) || !(claim.until && claim.until > new Date()));
  return isDue ? cluster : undefined;
}

/** The caller must hold the node's lock, which shows that no other run on this node still needs the pause. */
export async function resumeCluster(objects: ClusterObjects, node: NodeGraph, report: Report): Promise<void> {
  const cluster = await clusterToResume(objects, node);
  if (cluster) await resumeOwnPause(objects, cluster, report);
}

/**
 * Whether Cluster API must keep still during this plan. It could take a restarting etcd member or API server for a
 * broken machine, or add or remove a member just after the quorum was checked.
 */
export function mustPauseCluster(node: NodeGraph, { steps }: Plan): boolean {
  const restarts = [...steps.filter((step) => step.action === "restart"), ...pendingRestarts(node.files)];
  return restarts.some(({ consumer }) => ["etcd", "kube-apiserver"].includes(consumer) && processOf(node, consumer));
}

/** Returns the Cluster, unless someone else has paused it. */
export async function pauseCluster(
  objects: ClusterObjects,
  node: NodeGraph,
  report: Report,
): Promise<Served | undefined> {
  const cluster = await objects.cluster();
  const claim = { node: nodeNameOf(node), until: later(new Date(), LONGEST_RESTART) };
  if (!(await pause(objects.client, cluster, claim))) return undefined;
  report?.(`paused ${titleOf(cluster)} for this node's restarts`);
  return cluster;
}

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

/** Runs `use`, and resumes the Cluster however that ends, also on a signal that ends the process. */
export async function thenResume<T>(
  node: NodeGraph,
  management: Management,
  cluster: Served,
  report: Report,
  use: () => Promise<T>,
): Promise<T> {
  async function release(patience?: number): Promise<void> {
    try {
      await withManagement(node, management, (objects) => resumeCluster(objects, node, report), patience);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      const remedy = `the next phase, --resume or the agent resumes it, and so does: ${resumeCommand(cluster)}`;
      report?.(`${titleOf(cluster)} is still paused (${error.message}); ${remedy}`);
    }
  }
  function onSignal(signal: NodeJS.Signals): void {
    // The agent has a handler of its own, and ends by itself.
    const endsProcess = !handled.includes(signal);
    void release().finally(() => endsProcess && endBySignal(signal));
  }
  const handled: readonly NodeJS.Signals[] = SIGNALS.filter((signal) => process.listenerCount(signal) > 0);
  for (const signal of SIGNALS) process.once(signal, onSignal);
  try {
    return await use();
  } finally {
    await release(RESUME_PATIENCE);
    for (const signal of SIGNALS) process.off(signal, onSignal);
  }
}
