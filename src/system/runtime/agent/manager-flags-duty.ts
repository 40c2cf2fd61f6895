import { HOUR, later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Plan, Restart } from "../../../core/trust/plan.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { CONTROLLER_MANAGER } from "../../node/signing-duration.ts";
import { pendingRestarts } from "../../transaction/pending-restarts.ts";
import type { Duty, DutyContext, DutyResult } from "./duty.ts";
import { createNoticeLogger } from "./notices.ts";
import { RepairBudget } from "./repairs.ts";

/** Some flags of the controller-manager, which the agent keeps. */
export interface ManagerFlags {
  /** The duty's name. */
  readonly name: string;
  /** What the flags are, for messages, such as "the signing duration". */
  readonly subject: string;
  /** The restart that would set them, if the manifest lacks them. */
  restart(graph: NodeGraph): Restart | undefined;
  /** Throws if it is not safe to plan that restart. */
  check?(graph: NodeGraph): Promise<void>;
  onPlanned?(): void;
  /** Puts them into kubeadm-config. It returns false if there is nothing to put there at present. */
  record(graph: NodeGraph): Promise<boolean>;
}

/** Keeps flags in the controller-manager's manifest and in kubeadm-config. */
export function managerFlagsDuty({ node, log }: DutyContext, flags: ManagerFlags): Duty {
  const repairs = new RepairBudget();
  const logNotices = createNoticeLogger(log);
  /** When to update kubeadm-config next, on the monotonic clock. */
  let recordAt = 0;

  async function planner(graph: NodeGraph): Promise<Plan> {
    const restart = flags.restart(graph);
    if (!restart) return { steps: [] };
    const pending = pendingRestarts(graph.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags;
    const isPending = Object.entries(restart.flags ?? {}).every(([name, value]) => pending?.[name] === value);
    if (isPending || graph.layout.upgradeEvidence?.(graph.files, new Date())) return { steps: [] };
    if (!repairs.allowed) throw repairs.conflict(`${flags.subject} of ${CONTROLLER_MANAGER}`);
    await flags.check?.(graph);
    return { steps: [restart] };
  }

  /** The agent works without an API server, so an outage is only a warning. */
  async function record(): Promise<DutyResult> {
    try {
      if (await flags.record(node.graph)) recordAt = performance.now() + HOUR;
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
    const { steps } = await node.change(planner);
    if (steps.length > 0) {
      repairs.record();
      flags.onPlanned?.();
    }
    return steps.length > 0 || performance.now() >= recordAt ? await record() : {};
  }

  return { name: flags.name, run };
}
