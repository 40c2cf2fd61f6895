// The agent's part: it checks the management cluster before a CARotation, and repairs it between stages.

import { MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import { keyId } from "../../../core/x509/key.ts";
import { ApiError } from "../../../system/kube/client.ts";
import { kubeletCredential } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import {
  clusterApiEvidence,
  clusterOfNode,
  type Management,
  managementOf,
  withManagement,
} from "../../../system/node/cluster-api/management.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../../system/runtime/agent/notices.ts";
import { withApi } from "../cluster/api.ts";
import type { CARotation, RotationSpec } from "../cluster/resources.ts";
import { IN_FILE } from "../keys/new-keys.ts";
import { situationOf } from "../node/current.ts";
import { parseTargets } from "../node/start.ts";
import { type RotationState, readRotation } from "../node/state.ts";
import { containsCa } from "../plan/model.ts";
import { trustedBy } from "../plan/position.ts";
import { followStage, foreignSecretError } from "./follow.ts";
import { clusterToResume, resumeCluster } from "./pauses.ts";
import { requireKeysInFiles, requirePausable, requireStackedEtcd, unmanagedRotationError } from "./preview.ts";
import { readSecrets, requireWritable } from "./secrets.ts";
import { CLUSTER_API, followerOf } from "./stage.ts";

/** Returns a function that says why Cluster API could not follow a CARotation. Each rotation has to pass only once. */
export function clusterApiPreflight({
  node,
  settings,
}: DutyContext): (resource: CARotation) => Promise<string | undefined> {
  let passed: string | undefined;

  async function check(graph: NodeGraph, { targets: typed, newCAs = [] }: RotationSpec): Promise<void> {
    const management = await managementOf(graph, settings);
    if (management) {
      requireKeysInFiles(newCAs.filter(({ keyURI = IN_FILE }) => keyURI !== IN_FILE).map(({ name }) => name));
      return await requireFit(graph, management, parseTargets(typed));
    }
    const cluster = await withApi(graph, (client) => clusterOfNode(client, graph));
    const evidence = cluster
      ? `its Node belongs to the Cluster ${cluster.namespace}/${cluster.name}`
      : await clusterApiEvidence(graph, true);
    const fix = `give its agent --management-kubeconfig, or add ${CLUSTER_API} to spec.ignore`;
    if (evidence !== undefined) throw unmanagedRotationError(evidence, fix);
  }

  return async ({ metadata, spec }) => {
    const { graph, files } = node;
    if (!graph.apiServer || passed === metadata.uid || spec.ignore?.includes(CLUSTER_API)) return undefined;
    if (readRotation(files)?.management) return undefined;
    try {
      await check(graph, spec);
      passed = metadata.uid;
      return undefined;
    } catch (error) {
      // A failure of the cluster's own API is for the caller, which waits out an outage.
      if (!(error instanceof KubetrustError) || error instanceof ApiError) throw error;
      return error.fix ? `${error.message} (fix: ${error.fix})` : error.message;
    }
  };
}

/** The new keys do not exist yet, so the Secrets are compared with the node's files. */
function requireFit(node: NodeGraph, management: Management, targets: readonly string[]): Promise<void> {
  requireStackedEtcd(node, management, targets);
  const tokenKeys = allOf(node, "token-keys").flatMap(({ keys }) => keys);
  const own = [...allOf(node, "authority").flatMap(({ key }) => key ?? []), ...tokenKeys].map(keyId);
  return withManagement(node, management, async (objects) => {
    const secrets = await readSecrets(objects, targets);
    const foreign = targets.find((name) => {
      const stored = find(secrets.graph, "authority", name);
      return stored && !containsCa(trustedBy(node, name), stored);
    });
    if (foreign) throw foreignSecretError(secrets, foreign);
    // A node that has joined during the rotation is yet to be handed the key that it lacks.
    const trusted = targets.flatMap((name) => trustedBy(node, name).map((each) => each.keyId));
    await requireWritable(objects.client, secrets, [...own, ...trusted]);
    await requirePausable(objects);
  });
}

/** Resumes a Cluster that a killed run has left paused, and keeps the Secrets at the stage of a paused rotation. */
export function clusterApiDuty({ node, settings, log }: DutyContext): Duty {
  const logNotices = createNoticeLogger(log);
  const report = (message: string): void => log.info(message);
  /** When to look again, on the monotonic clock. */
  let checkAt = 0;

  async function check(graph: NodeGraph, state: RotationState): Promise<void> {
    const management = (await managementOf(graph, settings, state.management)) ?? state.management;
    if (!management) return;
    await withManagement(graph, management, async (objects) => {
      if (await clusterToResume(objects, graph)) await node.locked(() => resumeCluster(objects, graph, report));
      // A rotation that has not paused the control plane, or checked the Secrets, is not taken over from here.
      if (!followerOf(state, state) || !state.completedAt || situationOf(graph, state).kind !== "known") return;
      for (const name of await followStage(objects, graph, state)) report(`updated ${name}`);
    });
  }

  async function run(): Promise<DutyResult> {
    const { graph, files } = node;
    // The agent runs at boot too, ahead of the kubelet, which must not wait for the network.
    if (performance.now() < checkAt || !kubeletCredential(graph) || !processOf(graph, "kube-apiserver")) return {};
    try {
      const state = readRotation(files);
      if (!state) return {};
      checkAt = performance.now() + MINUTE / 2;
      await check(graph, state);
      logNotices([]);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      logNotices([{ message: `Cluster API was not checked: ${error.message}`, fix: error.fix }]);
    }
    return {};
  }

  return { name: "cluster-api", run };
}
