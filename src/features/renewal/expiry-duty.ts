import { later, MINUTE } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { find } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { clearStaleExpiry } from "../../system/node/cluster-api/expiry.ts";
import { clusterApiEvidence, managementOf } from "../../system/node/cluster-api/management.ts";
import { processOf } from "../../system/node/restart/request.ts";
import type { Duty, DutyContext, DutyResult } from "../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../system/runtime/agent/notices.ts";

const CHECK_INTERVAL = 10 * MINUTE;

/** Warns that Cluster API does not learn of renewals on this node, if it made the node. */
export async function unmanagedRenewalNotices(node: NodeGraph): Promise<Notice[]> {
  const evidence = await clusterApiEvidence(node);
  if (evidence === undefined) return [];
  const message = `Cluster API made this node (${evidence}), and may still replace it based on the old certificate's expiry date`;
  return [{ message, fix: "give --management-kubeconfig, so that kubetrust clears that date" }];
}

/** Keeps Cluster API from replacing the machine by the date of a certificate that has been renewed, by any program. */
export function expiryDuty({ node, settings, log }: DutyContext): Duty {
  const logNotices = createNoticeLogger(log);
  /** The certificate that was last checked, and when to check it again, on the monotonic clock. */
  let last: { readonly fingerprint: string; readonly until: number } | undefined;

  async function check(graph: NodeGraph): Promise<readonly Notice[]> {
    const management = await managementOf(graph, settings);
    if (!management) return await unmanagedRenewalNotices(graph);
    const { cleared, warnings } = await clearStaleExpiry(graph, management);
    if (cleared) log.info({ object: cleared }, "cleared Cluster API's expiry annotation");
    return warnings;
  }

  async function run(): Promise<DutyResult> {
    const { graph } = node;
    const fingerprint = find(graph, "credential", graph.roles.apiServer)?.certificate.fingerprint;
    if (!fingerprint || (last?.fingerprint === fingerprint && performance.now() < last.until)) return {};
    // The agent runs at boot too, ahead of the kubelet, which must not wait for the network.
    if (processOf(graph, "kube-apiserver") === undefined) return {};
    try {
      logNotices(await check(graph));
      const interval = settings.managementKubeconfig === undefined ? Infinity : CHECK_INTERVAL;
      last = { fingerprint, until: performance.now() + interval };
      return {};
    } catch (error) {
      // The agent works without either API server, so an outage is only a warning.
      if (!(error instanceof KubetrustError)) throw error;
      logNotices([{ message: `Cluster API's expiry annotation was not checked: ${error.message}`, fix: error.fix }]);
      last = { fingerprint, until: performance.now() + MINUTE };
      return { next: later(new Date(), MINUTE) };
    }
  }

  return { name: "expiry", run };
}
