// The plan that `rotate-ca` shows before it asks, and for `--dry-run`.

import { allOf } from "../../core/trust/model.ts";
import { describePlan, requireNoBrokenLinks } from "../../core/trust/plan.ts";
import type { PublishedBundle } from "../../core/trust/published.ts";
import { publishedAfter } from "../../core/trust/published.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { requireSafeInCluster } from "../../system/node/cluster-steps.ts";
import { requireStartable } from "../../system/node/startup.ts";
import { afterStep } from "../../system/transaction/preview.ts";
import { planAfterEnd, planAfterStage } from "./node/cluster-plan.ts";
import { planNodeStage } from "./node/stage-plan.ts";
import type { Rotation, Stage } from "./plan/model.ts";
import { isFinalStage } from "./plan/model.ts";
import type { StageRequest } from "./plan/stage.ts";
import { previewOfRotation } from "./plan/succession.ts";

export interface StagePreview {
  readonly phase: Stage;
  readonly steps: readonly string[];
}

/**
 * Plans and checks each stage on the files as the one before would leave them. Nothing is written or signed.
 * With the cluster's `published` bundles, the steps through the API are there too.
 */
export async function previewStages(
  node: NodeGraph,
  rotation: Rotation,
  stages: readonly Stage[],
  request: StageRequest,
  published?: readonly PublishedBundle[],
): Promise<StagePreview[]> {
  const unsigned = previewOfRotation(rotation);
  const previews: StagePreview[] = [];
  const ignore = [...(request.ignore ?? [])];
  let [current, bundles] = [node, published];
  for (const [index, stage] of stages.entries()) {
    const next = stages[index + 1];
    const plan = await planNodeStage(current, unsigned, stage, { ...request, ignore, next, keepKey: () => true });
    requireNoBrokenLinks(current, plan, request.now);
    requireStartable(current, plan);
    const requests = plan.pending.map(({ name }) => `request ${name}: through the CSR API, then restart kubelet`);
    ignore.push(
      ...allOf(current, "credential")
        .filter(({ name, copyOf }) => plan.pending.some((each) => each.name === (copyOf ?? name)))
        .map(({ name }) => name),
    );
    current = plan.steps.reduce(afterStep, current);
    const throughApi: string[] = [];
    for (const planner of isFinalStage(stage) ? [planAfterStage, planAfterEnd] : [planAfterStage]) {
      if (!bundles) continue;
      const followUp = planner(current, bundles, unsigned, stage, { ...request, ignore });
      requireSafeInCluster(current, bundles, followUp, request.now);
      bundles = publishedAfter(bundles, followUp.clusterSteps ?? []);
      throughApi.push(...describePlan(followUp));
    }
    // Each stage plans the flags in the distribution's configuration, but only the first one changes them.
    const fresh = throughApi.filter((line) => !previews.some(({ steps }) => steps.includes(line)));
    previews.push({ phase: stage, steps: [...describePlan(plan), ...requests, ...fresh] });
  }
  return previews;
}
