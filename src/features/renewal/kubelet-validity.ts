// One lifetime for every kubelet's certificate: in the controller-manager's manifest, and in kubeadm-config.
import { KubetrustError } from "../../core/base/errors.ts";
import type { Plan } from "../../core/trust/plan.ts";
import type { ConfigResult } from "../../system/layouts/installer.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { nodeClient } from "../../system/node/api-client.ts";
import { SIGNER, signingFlags, signingRestart } from "../../system/node/signing-duration.ts";

/** `plan`, and the manifest's flag. If the controller-manager restarts anyway, that one restart serves for both. */
export function withKubeletValidity<P extends Plan>(node: NodeGraph, plan: P, validity: number): P {
  const restart = signingRestart(node, signingFlags(node, validity));
  if (!restart) return plan;
  const planned = plan.steps.find((step) => step.action === "restart" && step.consumer === SIGNER);
  const steps = planned
    ? plan.steps.map((step) => (step === planned ? { ...restart, reason: `${step.reason}; ${restart.reason}` } : step))
    : [...plan.steps, restart];
  return { ...plan, steps };
}

/** Keeps the flag across kubeadm's upgrades and joins. It needs the API, and throws with what that means if it fails. */
export async function recordKubeletValidity(node: NodeGraph, validity: number): Promise<ConfigResult> {
  const flags = signingFlags(node, validity);
  const config = await node.layout.storedConfig?.();
  if (!config) return "absent";
  try {
    const client = nodeClient(node, "administrator");
    return await config.setFlags(client, SIGNER, flags).finally(() => client.close());
  } catch (cause) {
    if (!(cause instanceof KubetrustError)) throw cause;
    throw new KubetrustError(
      `${config.name} was not updated, so ${node.layout.name}'s next upgrade may drop the kubelets' lifetime: ${cause.message}`,
      { cause, fix: "once the API server answers, run this again with --if-due" },
    );
  }
}
