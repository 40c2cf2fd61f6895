// What the bundles that the cluster publishes should hold in each stage.

import type { Write } from "../../../core/trust/plan.ts";
import type { PublishedBundle } from "../../../core/trust/published.ts";
import { planPublished } from "../../../core/trust/published.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { Rotation, Stage, Succession } from "./model.ts";
import { containsCa } from "./model.ts";
import { REASONS, trustFor, withoutDropped } from "./stage.ts";
import { CLUSTER_CA, FRONT_PROXY_CA } from "./targets.ts";

/** Which published bundles hold each CA. */
const USES: Readonly<Record<string, readonly PublishedBundle["use"][]>> = {
  [CLUSTER_CA]: ["joining", "client"],
  [FRONT_PROXY_CA]: ["front-proxy"],
};

export function isCopyOf({ use }: PublishedBundle, { name }: Succession): boolean {
  return USES[name]?.includes(use) ?? false;
}

/** The write that brings these bundles to a stage. */
export function planPublishedTrust(
  bundles: readonly PublishedBundle[],
  rotation: Rotation,
  stage: Stage,
  dropCas: readonly string[] | undefined,
): Write[] {
  const edit = (bundle: PublishedBundle): readonly Certificate[] => {
    const { certificates, use } = bundle;
    const succession = rotation.authorities.find((each) => isCopyOf(bundle, each));
    if (!succession) return certificates;
    // The other nodes have retired the old CA without this node, which must not publish it again.
    const isRetired = containsCa(certificates, succession.next) && !containsCa(certificates, succession.old);
    if (use === "joining" && isRetired && stage !== "retire") return certificates;
    return trustFor(withoutDropped(certificates, rotation, stage, dropCas), succession, stage, true);
  };
  return planPublished(bundles, edit, REASONS[stage]);
}
