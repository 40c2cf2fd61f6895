import type { NodeGraph } from "../../system/layouts/layout.ts";
import { signingFlags, signingRestart } from "../../system/node/signing-duration.ts";
import type { Duty, DutyContext } from "../../system/runtime/agent/duty.ts";
import { managerFlagsDuty } from "../../system/runtime/agent/manager-flags-duty.ts";
import { recordKubeletValidity } from "./kubelet-validity.ts";

/** Keeps `--kubelet-validity` in the controller-manager's manifest and in kubeadm-config. */
export function signingDuty(context: DutyContext): Duty {
  const validity = context.settings.kubeletValidity;

  async function record(graph: NodeGraph): Promise<boolean> {
    if (validity === undefined || !graph.apiServer) return false;
    const result = await recordKubeletValidity(graph, validity);
    if (result === "changed") context.log.info("recorded the kubelets' lifetime in kubeadm-config");
    return true;
  }

  return managerFlagsDuty(context, {
    name: "signing",
    subject: "the signing duration",
    restart: (graph) =>
      validity === undefined || !graph.apiServer ? undefined : signingRestart(graph, signingFlags(graph, validity)),
    record,
  });
}
