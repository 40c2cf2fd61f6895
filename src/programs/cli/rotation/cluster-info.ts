// Updates cluster-info for the commands that give a CA another certificate.
import { messageOf } from "../../../core/base/errors.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import { afterSteps } from "../../../core/trust/plan.ts";
import { planPublished } from "../../../core/trust/published.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { hasNeverRun, withApi } from "../../../features/rotation/cluster/api.ts";
import type { ObjectRef } from "../../../system/kube/resources.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { Published } from "../../../system/node/cluster-steps.ts";
import {
  applyClusterSteps,
  CLUSTER_INFO,
  NOTHING_PUBLISHED,
  readPublished,
  requireSafeInCluster,
  tryReadPublished,
} from "../../../system/node/cluster-steps.ts";
import { note, warn } from "../output/terminal.ts";

interface Flags {
  readonly offline?: boolean | undefined;
  readonly dryRun?: boolean | undefined;
}

/** Reads the cluster's published bundles for a plan that is shown. A dry run says so if they could not be read. */
export async function readForPlan(
  node: NodeGraph,
  flags: Flags,
  refs: readonly ObjectRef[],
): Promise<Published | undefined> {
  if (!node.apiServer || node.isDetached || flags.offline) return undefined;
  const published = await tryReadPublished(node, refs);
  if (!published && flags.dryRun && !(await hasNeverRun(node)))
    note("the API did not answer, so this plan leaves out the steps that go through it");
  return published;
}

export interface ClusterInfoEdit {
  readonly edit: (certificates: readonly Certificate[]) => readonly Certificate[];
  readonly reason: string;
  /** What the user should do if the API does not answer. */
  readonly fix: string;
}

/** Updates cluster-info after the node's own `plan`, or in a dry run only plans that. A failure is a warning. */
export async function updateClusterInfo(
  node: NodeGraph,
  plan: Plan,
  { edit, reason, fix }: ClusterInfoEdit,
  flags: Flags,
): Promise<Plan> {
  const planFor = ({ bundles }: Published): Plan => ({
    ...plan,
    clusterSteps: planPublished(bundles, ({ certificates }) => edit(certificates), reason),
  });
  if (flags.dryRun) {
    const published = (await readForPlan(node, flags, [CLUSTER_INFO])) ?? NOTHING_PUBLISHED;
    const whole = planFor(published);
    requireSafeInCluster(afterSteps(node, plan.steps), published.bundles, whole, new Date());
    return whole;
  }
  if (!node.apiServer || flags.offline || (await hasNeverRun(node))) return plan;
  const current = rediscover(node);
  return await withApi(current, async (client) => {
    const published = await readPublished(client, [CLUSTER_INFO]);
    const whole = planFor(published);
    await applyClusterSteps(client, current, published, whole);
    return whole;
  }).catch((error: unknown) => {
    warn(`cluster-info was not updated: ${messageOf(error)}`, fix);
    return plan;
  });
}
