import { HOUR, later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { applyConfigEdit } from "../../../system/node/cluster-steps.ts";
import {
  mendingRestart,
  movedKeyFlags,
  requireMovedKeyWorks,
  signersEdit,
} from "../../../system/node/request-signing.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../../system/runtime/agent/notices.ts";
import { RepairBudget } from "../../../system/runtime/agent/repairs.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";

/** Turns the controller-manager's signers off when their key has moved to a signer, and keeps that in kubeadm-config. */
export function signerFlagsDuty({ node, log }: DutyContext, isRotating: () => boolean): Duty {
  const repairs = new RepairBudget();
  const logNotices = createNoticeLogger(log);
  /** When to update kubeadm-config next, on the monotonic clock. */
  let recordAt = 0;

  async function planner(graph: NodeGraph): Promise<Plan> {
    const restart = mendingRestart(graph);
    // A rotation sets these flags itself, and remembers them for an abort.
    if (!restart || isRotating()) return { steps: [] };
    const pending = pendingRestarts(graph.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags;
    const isPending = Object.entries(restart.flags ?? {}).every(([name, value]) => pending?.[name] === value);
    if (isPending || graph.layout.upgradeEvidence?.(graph.files, new Date())) return { steps: [] };
    if (!repairs.allowed) throw repairs.conflict(`the signing flags of ${CONTROLLER_MANAGER}`);
    await requireMovedKeyWorks(graph);
    return { steps: [restart] };
  }

  /** The agent works without an API server, so an outage is only a warning. */
  async function record(graph: NodeGraph): Promise<DutyResult> {
    const edit = signersEdit(graph, movedKeyFlags(graph));
    if (!edit || isRotating()) return {};
    try {
      const client = nodeClient(graph, "administrator");
      const result = await applyConfigEdit(client, graph, edit).finally(() => client.close());
      if (result === "changed") log.info(`recorded the signing flags in ${edit.config}`);
      recordAt = performance.now() + HOUR;
      logNotices([]);
      return {};
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      recordAt = performance.now() + 15 * SECOND;
      logNotices([{ message: `the signing flags are not in ${edit.config} yet: ${error.message}` }]);
      return { next: later(new Date(), 16 * SECOND) };
    }
  }

  async function run(): Promise<DutyResult> {
    const { steps } = await node.change(planner);
    if (steps.length > 0) {
      repairs.record();
      log.info(`turning off the signers of ${CONTROLLER_MANAGER}, whose key file is gone`);
    }
    return steps.length > 0 || performance.now() >= recordAt ? await record(node.graph) : {};
  }

  return { name: "signer-flags", run };
}
