// Sets one lifetime for every kubelet's certificate, in the controller-manager's manifest and in kubeadm-config.

import { KubetrustError } from "../../core/base/errors.ts";
import type { ConfigEdit, Plan } from "../../core/trust/plan.ts";
import type { ConfigResult } from "../../system/layouts/installer.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { nodeClient } from "../../system/node/api-client.ts";
import { applyConfigEdit } from "../../system/node/cluster-steps.ts";
import { CONTROLLER_MANAGER, signingFlags, signingRestart } from "../../system/node/signing-duration.ts";

/** Adds the signing-duration flag to `plan`. If the controller-manager restarts anyway, that restart sets the flag. */
export function withKubeletValidity<P extends Plan>(node: NodeGraph, plan: P, validity: number): P {
  const restart = signingRestart(node, signingFlags(node, validity));
  if (!restart) return plan;
  const planned = plan.steps.find((step) => step.action === "restart" && step.consumer === CONTROLLER_MANAGER);
  const steps = planned
    ? plan.steps.map((step) => (step === planned ? { ...restart, reason: `${step.reason}; ${restart.reason}` } : step))
    : [...plan.steps, restart];
  return { ...plan, steps };
}

/** The edit that keeps the flag across the distribution's upgrades and joins, if it has a configuration for those. */
export function kubeletValidityEdit(node: NodeGraph, validity: number): ConfigEdit | undefined {
  const config = node.layout.storedConfigName;
  const reason = "an upgrade or a join must keep the kubelets' lifetime";
  return config
    ? { action: "record", config, consumer: CONTROLLER_MANAGER, flags: signingFlags(node, validity), reason }
    : undefined;
}

/** Applies that edit through the API server. If it fails, the error explains the consequence. */
export async function recordKubeletValidity(node: NodeGraph, validity: number): Promise<ConfigResult> {
  const edit = kubeletValidityEdit(node, validity);
  if (!edit) return "absent";
  try {
    const client = nodeClient(node, "administrator");
    return await applyConfigEdit(client, node, edit).finally(() => client.close());
  } catch (cause) {
    if (!(cause instanceof KubetrustError)) throw cause;
    throw new KubetrustError(
      `${edit.config} was not updated, so ${node.layout.name}'s next upgrade may drop the kubelets' lifetime: ${cause.message}`,
      { cause, fix: "once the API server answers, run this again with --if-due" },
    );
  }
}
