// Keeps a change of SANs from being undone when kubeadm next makes that certificate.

import { KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { hasSan, type SanChanges } from "../../../core/issuance/selection.ts";
import { allOf, find, type TrustGraph } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { type San, sameSan } from "../../../core/x509/names.ts";
import { type NodeGraph, rediscover } from "../../../system/layouts/discover.ts";
import { type ConfigResult, updateConfiguration } from "../../../system/layouts/kubeadm/config-map.ts";
import { builtInSans } from "../../../system/layouts/kubeadm/profiles.ts";
import { kubeadmAccepts, type SanChange, sansField, withSanChanges } from "../../../system/layouts/kubeadm/sans.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import { note } from "../output/terminal.ts";

export interface SanRecord {
  /** The JSON field. Undefined if no name of kubeadm's certificates has changed, and in a dry run. */
  readonly kubeadmSans?: ConfigResult | "failed";
  readonly warnings: readonly Notice[];
}

/** The part of what was asked for that holds in `after`. It may have held before too, so that a second run records it. */
export function sansAsAsked(after: TrustGraph, names: readonly string[], asked: SanChanges): SanChange[] {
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

/** Call this after the change, which may be what lets the API server answer. What can't be recorded is a warning. */
export async function recordSans(node: NodeGraph, all: readonly SanChange[], dryRun = false): Promise<SanRecord> {
  const changes = all.filter(({ name, added, removed }) => sansField(name) && added.length + removed.length > 0);
  if (changes.length === 0 || node.isDetached) return { warnings: [] };
  const warnings = changes.flatMap((change) => beyondConfiguration(node, change));
  if (dryRun) {
    note("would record the names in kubeadm-config");
    return { warnings };
  }
  try {
    // A tree that is not running may be a copy, and the cluster that its admin.conf names is not to be changed for it.
    if (!processOf(node, "kube-apiserver")) throw new KubetrustError("the API server is not running here");
    const client = nodeClient(rediscover(node), "administrator");
    const edit = (text: string): string => withSanChanges(text, changes);
    const kubeadmSans = await updateConfiguration(client, edit).finally(() => client.close());
    if (kubeadmSans === "changed") note("recorded the names in kubeadm-config");
    return { kubeadmSans, warnings };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { kubeadmSans: "failed", warnings: [...warnings, ...notRecorded(changes, error.message)] };
  }
}

const listed = (sans: readonly San[]): string => sans.map(({ value }) => value).join(", ");

function notRecorded(changes: readonly SanChange[], cause: string): Notice[] {
  const edits = changes.flatMap(({ name, added, removed }) => [
    ...(added.some(kubeadmAccepts) ? [`add ${listed(added.filter(kubeadmAccepts))} to ${sansField(name)}`] : []),
    ...(removed.length > 0 ? [`remove ${listed(removed)} from ${sansField(name)}`] : []),
  ]);
  const names = changes.map(({ name }) => name).join(" or ");
  const notice = {
    message: `kubeadm-config was not updated, so kubeadm undoes the change of names when it makes ${names} anew: ${cause}`,
    fix: `${edits.join(", and ")}, with: kubectl -n kube-system edit configmap kubeadm-config`,
  };
  return edits.length > 0 ? [notice] : [];
}

/** What no ClusterConfiguration can say. */
function beyondConfiguration(node: NodeGraph, { name, added, removed }: SanChange): Notice[] {
  const refused = added.filter((san) => !kubeadmAccepts(san));
  const builtIn = builtInSans(node, name);
  const returning = removed.filter((san) => builtIn.some((each) => sameSan(each, san)));
  const about = (sans: readonly San[], message: string, flag: string): Notice[] => {
    const flags = sans.map(({ value }) => `${flag} ${shellQuote(value)}`).join(" ");
    return sans.length > 0
      ? [{ message, fix: `after kubeadm has done so, run: kubetrust renew ${name} ${flags}` }]
      : [];
  };
  return [
    ...about(
      refused,
      `kubeadm accepts no name like ${listed(refused)}, so it leaves that out when it makes ${name} anew`,
      "--add-san",
    ),
    ...about(returning, `kubeadm puts ${listed(returning)} back by itself when it makes ${name} anew`, "--remove-san"),
  ];
}
