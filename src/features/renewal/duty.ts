import { earliest, formatTime, HOUR, later, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { managedCredentials, renewalTime } from "../../core/issuance/policy.ts";
import { allOf } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import { kubeletCredential } from "../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { staleCopies } from "../../system/node/user-copies.ts";
import type { Duty, DutyContext, DutyResult } from "../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../system/runtime/agent/notices.ts";
import { RepairBudget } from "../../system/runtime/agent/repairs.ts";
import { planWithKubelet } from "./kubelet.ts";
import type { RenewalPlan } from "./plan/renewal.ts";
import { OVERLONG, requestFor } from "./plan/request.ts";
import { RECOVERY_FIX, REJOIN_FIX } from "./plan/warnings.ts";
import { settingNotices } from "./settings.ts";

/** At boot the kubelet waits for this, and systemd gives it 90 seconds. */
const CSR_WAIT = 30 * SECOND;

interface RenewalSettings {
  /** If this is set, another duty replaces a worker's expired kubelet certificate. */
  readonly workerRecovery?: number | undefined;
}

/** Renews what is due, broken, or longer-lived than the settings allow. */
export function renewalDuty({ node, settings, log, metrics }: DutyContext<RenewalSettings>): Duty {
  let repairs = new RepairBudget();
  /**
   * When to send the next CSR, on the monotonic clock. A cluster that ignores the requested lifetime is not asked again
   * at once.
   */
  let nextCsrAt = 0;
  let copies: { readonly graph: NodeGraph; readonly notices: readonly Notice[] } | undefined;
  const logNotices = createNoticeLogger(log);

  function overlong(graph: NodeGraph, now: Date): string[] {
    const { alsoDue } = requestFor(graph, settings, now, true);
    return managedCredentials(graph).flatMap((each) => (alsoDue?.(each) === OVERLONG ? each.name : []));
  }

  /** Searches only when the node's files have changed, since each copy requires reading the whole node again. */
  function copyNotices(graph: NodeGraph, now: Date): readonly Notice[] {
    if (copies?.graph === graph) return copies.notices;
    const notices = staleCopies(graph, now).map(({ message, fix }) => ({
      message,
      fix: `${fix} # and give the agent that --also-update too`,
    }));
    copies = { graph, notices };
    return notices;
  }

  function planner(graph: NodeGraph): Promise<RenewalPlan> {
    const now = new Date();
    // An upgrade writes certificates of its own. They work, so they are left until it has ended.
    const shorten = repairs.allowed && !graph.layout.upgradeEvidence?.(graph.files, now);
    const kubeletValidity = shorten && performance.now() >= nextCsrAt ? settings.kubeletValidity : undefined;
    return planWithKubelet(graph, requestFor(graph, settings, now, shorten), { kubeletValidity, csrTimeout: CSR_WAIT });
  }

  function fixFor({ fix }: Notice, graph: NodeGraph, now: Date): string | undefined {
    if (fix !== REJOIN_FIX || settings.workerRecovery === undefined) return fix;
    const end = kubeletCredential(graph)?.certificate.notAfter;
    return end && end < now ? RECOVERY_FIX : fix;
  }

  async function run(): Promise<DutyResult> {
    const plan = await node.change(planner);
    for (const { after, reason } of plan.renewed) {
      log.info({ certificate: after.name, reason, expires: formatTime(after.certificate.notAfter) }, "renewed");
      metrics.renewals.inc({ certificate: after.name });
    }
    for (const { material, reason } of plan.repaired) log.info({ path: material.location.path, reason }, "updated");
    if (plan.renewed.some(({ reason }) => reason === OVERLONG)) repairs.record();
    if (plan.renewed.some(({ after }) => after.renewer === "kubelet")) nextCsrAt = performance.now() + HOUR;

    const [{ graph }, now] = [node, new Date()];
    // The agent is itself the scheduled renewal, so it drops the warning that renewal must run again.
    const warnings = plan.warnings.filter(({ fix }) => !fix?.includes("kubetrust schedule"));
    logNotices([...settingNotices(graph, settings), ...warnings, ...copyNotices(graph, now)]);
    const [error, ...others] = [...plan.errors, ...node.lostCopies];
    if (error) {
      const message = [error, ...others].map((each) => each.message).join("; ");
      throw new KubetrustError(message, { fix: fixFor(error, graph, now) });
    }
    const left = overlong(graph, now);
    if (left.length > 0 && !repairs.allowed) throw repairs.conflict(left.join(", "));

    // The agent takes over a certificate that another renewer has let expire, if the CA's key is here.
    const ends = allOf(graph, "credential").map(({ certificate }) => later(certificate.notAfter, SECOND));
    const [first, ...rest] = [
      ...managedCredentials(graph).flatMap((each) => renewalTime(graph, settings, each) ?? []),
      ...ends.filter((end) => end > now),
      ...(left.length > 0 ? [later(now, 5 * SECOND)] : []),
    ];
    return { next: first && earliest(first, ...rest) };
  }

  /** Setting the clock back makes certificates outlast their lifetime, which is not a conflict with another program. */
  function onClockJump(): void {
    repairs = new RepairBudget();
    nextCsrAt = 0;
  }

  return { name: "renewal", run, onClockJump };
}
