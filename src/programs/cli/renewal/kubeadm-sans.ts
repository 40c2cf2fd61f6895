// Records SAN changes in kubeadm's configuration, so that kubeadm keeps them when it next issues the certificate.

import { KubetrustError } from "../../../core/base/errors.ts";
import { hasSan, type SanChanges } from "../../../core/issuance/selection.ts";
import { allOf, find, type TrustGraph } from "../../../core/trust/model.ts";
import type { ConfigEdit, Notice, SanChange } from "../../../core/trust/plan.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { ConfigResult } from "../../../system/layouts/installer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { applyConfigEdit, isEditNeeded } from "../../../system/node/cluster-steps.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import { note } from "../output/terminal.ts";

export interface SanRecord {
  /** The JSON field. It is undefined in a dry run, and if no SAN of kubeadm's certificates has changed. */
  readonly kubeadmSans?: ConfigResult | "failed";
  readonly warnings: readonly Notice[];
  /** The edit that was made, or that would be. */
  readonly edits: readonly ConfigEdit[];
}

/** The requested SAN changes that hold in `after`, even if they held before, so that a second run can record them. */
export function appliedSanChanges(after: TrustGraph, names: readonly string[], asked: SanChanges): SanChange[] {
  const { addSans = [], removeSans = [] } = asked;
  return names
    .flatMap((name) => find(after, "credential", name) ?? [])
    .map((credential) => ({
      name: credential.name,
      added: addSans.filter((san) => hasSan(credential, san)),
      removed: removeSans.filter((san) => !hasSan(credential, san)),
    }));
}

export function sansBetween(before: TrustGraph, after: TrustGraph): SanChange[] {
  return allOf(after, "credential").map((fresh) => {
    const old = find(before, "credential", fresh.name) ?? fresh;
    return {
      name: fresh.name,
      added: fresh.certificate.sans.filter((san) => !hasSan(old, san)),
      removed: old.certificate.sans.filter((san) => !hasSan(fresh, san)),
    };
  });
}

/** Call this after the change, which the API server may need in order to answer. A failure becomes a warning. */
export async function recordSans(node: NodeGraph, all: readonly SanChange[], dryRun = false): Promise<SanRecord> {
  const changed = all.filter(({ added, removed }) => added.length + removed.length > 0);
  const config = changed.length > 0 && !node.isDetached ? await node.layout.loadStoredConfig?.() : undefined;
  const changes = changed.filter(({ name }) => config?.holdsSans(name));
  const name = node.layout.storedConfigName;
  if (!config || !name || changes.length === 0) return { warnings: [], edits: [] };
  const reason = "an upgrade or a join must keep these names";
  const edit: ConfigEdit = { action: "record", config: name, sans: changes, reason };
  const warnings = changes.flatMap((change) => config.sanLimits(node, change));
  if (dryRun) return { warnings, edits: (await isEditNeeded(node, edit)) ? [edit] : [] };
  try {
    // Files that no API server is running from may be a copy, so the cluster in their admin.conf must not be changed.
    if (!processOf(node, "kube-apiserver")) throw new KubetrustError("the API server is not running here");
    const client = nodeClient(rediscover(node), "administrator");
    const kubeadmSans = await applyConfigEdit(client, node, edit).finally(() => client.close());
    if (kubeadmSans === "changed") note(`recorded the names in ${name}`);
    return { kubeadmSans, warnings, edits: kubeadmSans === "changed" ? [edit] : [] };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return {
      kubeadmSans: "failed",
      warnings: [...warnings, ...config.sansNotRecorded(changes, error.message)],
      edits: [],
    };
  }
}
