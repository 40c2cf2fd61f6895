import { trustDuty } from "../../features/bundles/duty.ts";
import { leakedOn } from "../../features/bundles/users/issuer.ts";
import { record } from "../../features/bundles/users/record.ts";
import { inventoryDuty } from "../../features/inventory/nodes/duty.ts";
import { workerRecoveryDuties } from "../../features/kubelets/recovery/duty.ts";
import type { WorkerRecoverySettings } from "../../features/kubelets/recovery/settings.ts";
import { type ServingSettings, servingDuties } from "../../features/kubelets/serving/duty.ts";
import { type RequestSigningSettings, requestSigningDuties } from "../../features/kubelets/signing/duty.ts";
import { renewalDuty } from "../../features/renewal/duty.ts";
import { expiryDuty } from "../../features/renewal/expiry-duty.ts";
import { signingDuty } from "../../features/renewal/signing-duty.ts";
import { watchDuty } from "../../features/renewal/watch-duty.ts";
import { crossSignedDuty } from "../../features/rotation/agent/cross-signed.ts";
import { rotationDuty } from "../../features/rotation/agent/duty.ts";
import { clusterApiDuty } from "../../features/rotation/cluster-api/agent.ts";
import { readRotation } from "../../features/rotation/node/state.ts";
import type { Duty, DutyContext, DutyResult } from "../../system/runtime/agent/duty.ts";
import { loopbackDuty } from "../../system/runtime/agent/loopback-duty.ts";
import { restartDuty } from "../../system/runtime/agent/restart-duty.ts";
import { signerDuty } from "../../system/runtime/agent/signer-duty.ts";
import { isInterrupted } from "../../system/transaction/commit.ts";
import { fillReserve } from "../../system/transaction/reserve.ts";

export type KubeletSettings = ServingSettings & WorkerRecoverySettings & RequestSigningSettings;

/** The duties in the order in which they run. Writes come before the restarts, so that one restart covers them all. */
export function dutiesOf(context: DutyContext<KubeletSettings>): Duty[] {
  const { custody } = context.node.graph;
  const watch = custody ? [watchDuty(context)] : [];
  const inventory = context.settings.publishInventory ? [inventoryDuty(context)] : [];
  // The rotation's duty stays, to tell a CARotation why this node takes no part.
  if (custody?.isReadOnly) return [rotationDuty(context), loopbackDuty(context), ...watch, ...inventory];
  return [
    recoveryDuty(context),
    // On a worker whose kubelet has expired, the duties after this one fail until it has succeeded.
    ...workerRecoveryDuties(context, leakedOn),
    renewalDuty(context),
    rotationDuty(context),
    trustDuty(context),
    signingDuty(context),
    ...requestSigningDuties(context, { record, isRotating: () => readRotation(context.node.files) !== undefined }),
    ...servingDuties(context),
    loopbackDuty(context),
    restartDuty(context),
    // This duty comes after the restarts, because it may wait for an API server that only they can bring back.
    ...(custody ? watch : [crossSignedDuty(context), clusterApiDuty(context), expiryDuty(context)]),
    ...inventory,
    signerDuty(context),
    reserveDuty(context),
  ];
}

function recoveryDuty({ node }: DutyContext): Duty {
  // Taking the node's lock recovers an interrupted change.
  const run = async (): Promise<DutyResult> => (isInterrupted(node.files) ? await node.locked(async () => ({})) : {});
  return { name: "recovery", run };
}

function reserveDuty({ node }: DutyContext): Duty {
  async function run(): Promise<DutyResult> {
    fillReserve(node.files);
    return {};
  }
  return { name: "reserve", run };
}
