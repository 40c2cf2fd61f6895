// The two settings in the installer's ConfigMaps, from which an upgrade or a join writes a node's files again.

import type { ConfigEdit, Notice } from "../../../core/trust/plan.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { LAYOUTS } from "../../../system/layouts/discover.ts";
import type { ConfigResult, StoredConfig } from "../../../system/layouts/installer.ts";
import { VERIFY_FLAG } from "../plan/serving/messages.ts";
import { listed, type ServingNode } from "../plan/serving/nodes.ts";

function reasonFor(isOn: boolean): string {
  return `an upgrade or a join must ${isOn ? "keep it" : "not bring it back"}`;
}

async function storedConfig(): Promise<StoredConfig | undefined> {
  return await LAYOUTS.find((layout) => layout.servingSwitch)?.loadStoredConfig?.();
}

export async function store(client: ApiClient, edit: ConfigEdit, dryRun: boolean): Promise<ConfigResult> {
  return (await (await storedConfig())?.apply(client, edit, dryRun)) ?? "absent";
}

export function kubeletEdit(isOn: boolean): ConfigEdit {
  return { action: "record", config: "kubelet-config", serverTlsBootstrap: isOn, reason: reasonFor(isOn) };
}

/** The flag's value comes from kubeadm-config itself. A report is an annotation, which others than its agent can write. */
export async function apiServerEdit(client: ApiClient, isOn: boolean): Promise<ConfigEdit> {
  const caFile: string | undefined = isOn ? await (await storedConfig())?.kubeletCaFile(client) : undefined;
  const flags = { [VERIFY_FLAG]: caFile ?? null };
  return { action: "record", config: "kubeadm-config", consumer: "kube-apiserver", flags, reason: reasonFor(isOn) };
}

/** Why an edit must not be stored: after an upgrade, these nodes' API servers would verify kubelets against other CAs. */
export function caFileConflict(edit: ConfigEdit, nodes: readonly ServingNode[]): Notice | undefined {
  const stored: string | null | undefined = "flags" in edit ? edit.flags[VERIFY_FLAG] : undefined;
  const others: string[] = nodes.flatMap(({ name, isControlPlane, report }) => {
    const caFile: string | undefined = report?.apiServer?.caFile;
    return stored && isControlPlane && caFile && caFile !== stored ? `${caFile} on ${name}` : [];
  });
  if (others.length === 0) return undefined;
  return {
    message: `${edit.config} was not changed, since it refers to ${stored}, and kubelets are verified with ${listed(others)}`,
    fix: `set ${VERIFY_FLAG} in apiServer.extraArgs, with: kubectl -n kube-system edit configmap ${edit.config}`,
  };
}

/** The ConfigMaps whose setting is not as `isOn` says. */
export async function differingConfigs(client: ApiClient, isOn: boolean): Promise<string[]> {
  const differing: string[] = [];
  // Turning a setting off changes a ConfigMap exactly if it is on there, and no other setting can be in the way.
  for (const edit of [kubeletEdit(false), await apiServerEdit(client, false)]) {
    if ((await store(client, edit, true)) === (isOn ? "unchanged" : "changed")) differing.push(edit.config);
  }
  return differing;
}
