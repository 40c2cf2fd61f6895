// The commands that keep clients of an earlier CA working, and the one that drops the cross-signed CA.

import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { find } from "../../../core/trust/model.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import type { Diagnosis } from "../../../features/doctor/examination.ts";
import { command } from "../../../features/doctor/fixes.ts";
import { hasNeverRun, withApi } from "../../../features/rotation/cluster/api.ts";
import {
  holdBeforeDrop,
  isCrossSignedPublished,
  type PodHold,
  publishedCrossSigned,
  unpublishCrossSigned,
} from "../../../features/rotation/cluster/cross-signed.ts";
import type { HoldOptions } from "../../../features/rotation/cluster/hold.ts";
import { planChainRepair } from "../../../features/rotation/node/cross-signed.ts";
import { authorityOf } from "../../../features/rotation/node/start.ts";
import { CLUSTER_CA } from "../../../features/rotation/plan/targets.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";

/** Plans `repair cross-signed`. The API is asked only if the node lacks the file. */
export async function planCrossSigned(node: NodeGraph): Promise<Plan> {
  const authority = authorityOf(node, CLUSTER_CA);
  const asks = node.apiServer && !authority.crossSigned;
  const published = asks ? await withApi(node, (client) => publishedCrossSigned(client, authority)) : [];
  return planChainRepair(node, published, new Date());
}

/** This check is part of `doctor --live`, which has other findings for an API server that can't be reached. */
export async function checkPublishedCrossSigned(node: NodeGraph, timeout: number): Promise<Diagnosis[]> {
  const [authority, serving] = [find(node, "authority", CLUSTER_CA), find(node, "credential", node.apiServer?.serving)];
  if (!authority || !serving || authority.crossSigned) return [];
  try {
    const client = nodeClient(node, "administrator", { timeout });
    const [crossed] = await publishedCrossSigned(client, authority).finally(() => client.close());
    if (!crossed) return [];
    const message = `this API server does not send its CA cross-signed by "${crossed.issuer}", as the cluster has since its last rotation. Clients that trust only that earlier CA fail when they connect to this node`;
    const fix = command({ node }, "repair", "cross-signed");
    return [{ code: "cross-signed-missing", severity: "warning", subject: serving.location.path, message, fix }];
  } catch (error) {
    if (error instanceof KubetrustError) return [];
    throw error;
  }
}

/** The cluster's side of `rotate-ca --drop-cross-signed`. */
export interface ClusterDrop {
  hold(): Promise<PodHold | undefined>;
  isPublished(): Promise<boolean>;
  unpublish(): Promise<void>;
}

/** Returns undefined if there is no API to ask. */
export async function clusterDropOf(node: NodeGraph, options: HoldOptions): Promise<ClusterDrop | undefined> {
  if (!node.apiServer || options.offline || (await hasNeverRun(node))) return undefined;
  const explained = (cause: unknown): never => {
    throw new KubetrustError(
      `cannot unpublish the cross-signed CA, or check whether pods need it: ${messageOf(cause)}`,
      {
        cause,
        fix: "bring the API server up, or skip the check of the pods with --offline",
      },
    );
  };
  return {
    hold: () => withApi(node, (client) => holdBeforeDrop(client, node, options)).catch(explained),
    isPublished: () => withApi(node, isCrossSignedPublished).catch(explained),
    unpublish: () => withApi(node, unpublishCrossSigned).catch(explained),
  };
}
