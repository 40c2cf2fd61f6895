// What `rotate-ca` checks, shows and does on a node that Cluster API made.
import { KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import type { Authority } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { extendInSecrets } from "../../../features/rotation/cluster-api/extension.ts";
import {
  previewManagement,
  requireKeysInFiles,
  requireStackedEtcd,
  unmanagedRotationError,
} from "../../../features/rotation/cluster-api/preview.ts";
import { CLUSTER_API } from "../../../features/rotation/cluster-api/stage.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { isAbortStage } from "../../../features/rotation/plan/gate.ts";
import { type Stage, targetsOf } from "../../../features/rotation/plan/model.ts";
import type { StagePreview } from "../../../features/rotation/preview.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import {
  clusterApiEvidence,
  type Management,
  managementOf,
  withManagement,
} from "../../../system/node/cluster-api/management.ts";
import { failWith, notePlannedChange } from "../output/result.ts";
import { note, printNotice, warn } from "../output/terminal.ts";
import { clearExpiryForFlags } from "../renewal/cluster-api.ts";
import type { RotateFlags } from "./flags.ts";

export interface ManagedPlan {
  readonly management?: Management | undefined;
  /** The node's plan, with the steps in the management cluster. */
  readonly plan: readonly StagePreview[];
  readonly notices: readonly Notice[];
}

/** Refuses to go forward unless Cluster API can follow. An abort is only warned of it, as it may be an emergency. */
export async function planWithManagement(
  node: NodeGraph,
  state: RotationState,
  plan: readonly StagePreview[],
  flags: RotateFlags,
): Promise<ManagedPlan> {
  const stages: Stage[] = plan.map(({ phase }) => phase);
  const management = (await managementOf(node, flags, state.management)) ?? state.management;
  if (flags.ignore?.includes(CLUSTER_API)) return { management, plan, notices: [] };
  try {
    if (!management) {
      const evidence = await clusterApiEvidence(node, flags.offline);
      const fix = `give --management-kubeconfig FILE; or, to update the Secrets yourself, --ignore ${CLUSTER_API}`;
      if (evidence !== undefined) throw unmanagedRotationError(evidence, fix);
      return { plan, notices: [] };
    }
    requireKeysInFiles(state.rotation.authorities.filter(({ next }) => next.signer).map(({ name }) => name));
    requireStackedEtcd(node, management, targetsOf(state.rotation));
    const { steps, notices } = await withManagement(node, management, (objects) =>
      previewManagement(objects, state, stages),
    );
    const whole = plan.map((each) => ({ ...each, steps: [...(steps.get(each.phase) ?? []), ...each.steps] }));
    return { management, plan: whole, notices };
  } catch (error) {
    if (!(error instanceof KubetrustError) || !stages.some(isAbortStage)) throw error;
    return { management, plan, notices: [{ message: error.message, fix: error.fix }] };
  }
}

/** Follows `--extend`. That revives a cluster whose CA has ended, so it does not wait for a management cluster. */
export async function extendInManagement(
  node: NodeGraph,
  extended: readonly Authority[],
  flags: RotateFlags,
): Promise<void> {
  if (flags.ignore?.includes(CLUSTER_API)) return;
  const current = flags.dryRun ? node : rediscover(node);
  const again = extended
    .map(({ name, location }) => `kubetrust rotate-ca ${name} --extend --new-cert ${shellQuote(location.path)}`)
    .map((command) => `${command} --management-kubeconfig FILE`)
    .join(" && ");
  const effect = "Cluster API's Secrets keep the CA's old expiry, and so will each new machine";
  try {
    const management = await managementOf(current, flags);
    if (!management) {
      if (await clusterApiEvidence(current, flags.offline)) warn(effect, again);
      return;
    }
    const dryRun = flags.dryRun ?? false;
    const changed = await withManagement(current, management, (objects) => extendInSecrets(objects, extended, dryRun));
    if (dryRun && changed.length > 0) notePlannedChange();
    for (const name of changed) note(`${dryRun ? "would update" : "updated"} ${name}`);
    const { warnings, errors } = await clearExpiryForFlags(current, flags, false);
    for (const { message, fix } of [...warnings, ...errors]) warn(message, fix);
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    const notice = { message: `${effect}: ${error.message}`, fix: `${error.fix ?? "correct that"}; then: ${again}` };
    printNotice(notice);
    failWith(error.failure ?? "incomplete", notice);
  }
}
