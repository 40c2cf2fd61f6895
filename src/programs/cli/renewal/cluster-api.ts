// Tells Cluster API that the API server's certificate has changed in place.
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { unmanagedRenewalNotices } from "../../../features/renewal/expiry-duty.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { clearStaleExpiry, EXPIRY, type ExpiryResult } from "../../../system/node/cluster-api/expiry.ts";
import { type ManagementSettings, managementOf } from "../../../system/node/cluster-api/management.ts";
import { notePlannedChange } from "../output/result.ts";
import { note } from "../output/terminal.ts";

export interface ExpiryOutcome extends ExpiryResult {
  readonly errors: readonly Notice[];
}

/**
 * `node` holds the new certificates. With a management cluster, the date is checked even if nothing was renewed, so
 * the same command makes up for a run that could not reach it. `onDisk` is the node whose credentials can be used,
 * since the new certificates of a dry run are not signed.
 */
export async function clearExpiryForFlags(
  node: NodeGraph,
  flags: ManagementSettings & { readonly dryRun?: boolean | undefined },
  isRenewed: boolean,
  onDisk: NodeGraph = node,
): Promise<ExpiryOutcome> {
  try {
    const management = await managementOf(onDisk, flags);
    if (!management) return { warnings: isRenewed ? await unmanagedRenewalNotices(onDisk) : [], errors: [] };
    const result = await clearStaleExpiry(node, management, flags.dryRun);
    if (result.cleared) note(`${flags.dryRun ? "would remove" : "removed"} ${EXPIRY} from ${result.cleared}`);
    if (result.cleared && flags.dryRun) notePlannedChange();
    return { ...result, errors: [] };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    const message = `Cluster API may still replace this machine based on the old certificate's expiry date: ${error.message}`;
    const fix = `${error.fix ?? "correct that"}; then run kubetrust renew --if-due with the same --management-kubeconfig`;
    return { warnings: [], errors: [{ message, fix, failure: error.failure }] };
  }
}
