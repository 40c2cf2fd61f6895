import { HOUR, later, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import type { Plan } from "../../core/trust/plan.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { CONTROLLER_MANAGER, signingFlags, signingRestart } from "../../system/node/signing-duration.ts";
import type { Duty, DutyContext, DutyResult } from "../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../system/runtime/agent/notices.ts";
import { RepairBudget } from "../../system/runtime/agent/repairs.ts";
import { pendingRestarts } from "../../system/transaction/pending-restarts.ts";
import { recordKubeletValidity } from "./kubelet-validity.ts";

/** Keeps `--kubelet-validity` in the controller-manager's manifest and in kubeadm-config. */
export function signingDuty({ node, settings, log }: DutyContext): Duty {
  const repairs = new RepairBudget();
  const logNotices = createNoticeLogger(log);
  /** When to update kubeadm-config next, on the monotonic clock. */
  let recordAt = 0;

  function planner(graph: NodeGraph, validity: number): Plan {
    const restart = signingRestart(graph, signingFlags(graph, validity));
    const pending = pendingRestarts(graph.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags;
    const isPending = Object.entries(restart?.flags ?? {}).every(([name, value]) => pending?.[name] === value);
    if (!restart || isPending || graph.layout.upgradeEvidence?.(graph.files, new Date())) return { steps: [] };
    if (!repairs.allowed) throw repairs.conflict(`the signing duration of ${CONTROLLER_MANAGER}`);
    return { steps: [restart] };
  }

  /** The agent works without an API server, so an outage is only a warning. */
  async function record(validity: number): Promise<DutyResult> {
    try {
      const result = await recordKubeletValidity(node.graph, validity);
      if (result === "changed") log.info("recorded the kubelets' lifetime in kubeadm-config");
      recordAt = performance.now() + HOUR;
      logNotices([]);
      return {};
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      recordAt = performance.now() + 15 * SECOND;
      logNotices([{ message: error.message }]);
      return { next: later(new Date(), 16 * SECOND) };
    }
  }

  async function run(): Promise<DutyResult> {
    const validity = settings.kubeletValidity;
    if (validity === undefined || !node.graph.apiServer) return {};
    const { steps } = await node.change((graph) => planner(graph, validity));
    if (steps.length > 0) repairs.record();
    return steps.length > 0 || performance.now() >= recordAt ? await record(validity) : {};
  }

  return { name: "signing", run };
}
