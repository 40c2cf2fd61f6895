// What an agent reports of its own node.

import { KubetrustError } from "../../../core/base/errors.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import { SIGNER_NAMES } from "../../../core/trust/signer-names.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { ROTATION_STATE, statePath } from "../../../system/host/state-folder.ts";
import type { ServingSwitch } from "../../../system/layouts/installer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { endpointOf } from "../../../system/layouts/servers.ts";
import { flagOf, pathOnNode, type StaticPod } from "../../../system/layouts/static-pod.ts";
import { agentSigners, unservedSigners } from "../../../system/node/request-signing.ts";
import type { AgentSettings } from "../../../system/runtime/agent/duty.ts";
import { type ApiServerReport, type Report, VERIFY_FLAG } from "../plan/serving/messages.ts";
import { DEFAULT_ADDRESS_TYPES, type ServingNode } from "../plan/serving/nodes.ts";
import { servingFault } from "./handshakes.ts";

export function switchOf({ layout, files }: NodeGraph): ServingSwitch {
  if (layout.servingSwitch) return layout.servingSwitch(files);
  throw new KubetrustError("this distribution writes the kubelet's configuration itself");
}

export function apiServerOf(node: NodeGraph): ApiServerReport | undefined {
  const pod: StaticPod | undefined = node.pods.get("kube-apiserver");
  if (!pod) return undefined;
  const flag: string | undefined = flagOf(pod, VERIFY_FLAG);
  const types: string[] | undefined = pod.flags
    .get("kubelet-preferred-address-types")
    ?.flatMap((each) => each.split(","));
  const signer = SIGNER_NAMES.kubeletServing;
  return {
    verifies: Boolean(flag),
    caFile: flag || node.layout.usualAuthorityFiles(node.certDir, node.roles.serverCa ?? "").certificate,
    addressTypes: types ?? DEFAULT_ADDRESS_TYPES,
    signs: !unservedSigners(node).includes(signer) || agentSigners(node).includes(signer),
  };
}

/** The CAs against which API servers verify kubelets. A worker knows them as those that it trusts for the API server. */
export function kubeletRoots(node: NodeGraph): readonly Certificate[] {
  const [pod, server] = [node.pods.get("kube-apiserver"), apiServerOf(node)];
  const path: string | undefined = pod && server && pathOnNode(pod, server.caFile);
  const bundle =
    allOf(node, "bundle").find(({ location }) => location.path === path) ??
    find(node, "bundle", node.clients.find(({ consumer }) => consumer === "kubelet")?.bundle);
  return bundle?.certificates ?? [];
}

/** Why the certificate that this node's kubelet presents does not verify for each of these hosts. */
export async function ownFault(node: NodeGraph, hosts: readonly string[]): Promise<string | undefined> {
  const endpoint = endpointOf(node, "kubelet");
  return endpoint ? (await servingFault(endpoint, kubeletRoots(node), hosts))?.message : "the kubelet has no port";
}

/** Why this agent can't make the change now. */
export function obstacleOf(node: NodeGraph, settings: AgentSettings, isOn: boolean): string | undefined {
  const { files, layout } = node;
  if (!settings.restart) return "its agent runs with --no-restart";
  if (files.root !== "/" && settings.restartCommand === undefined)
    return "its agent runs with --root, as the chart's does, and can't restart the kubelet; run it under systemd";
  if (files.exists(statePath(files, ROTATION_STATE))) return "a CA rotation is under way; finish it first";
  const upgrade: string | undefined = layout.upgradeEvidence?.(files, new Date());
  if (upgrade) return `kubeadm is upgrading: ${upgrade}`;
  try {
    switchOf(node).edits(isOn);
    return undefined;
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return explained(error);
  }
}

export function explained({ message, fix }: KubetrustError): string {
  return fix ? `${message}; ${fix}` : message;
}

export async function reportOf(node: NodeGraph, settings: AgentSettings, { hosts }: ServingNode): Promise<Report> {
  return {
    version: 1,
    serverTlsBootstrap: node.kubelet.rotatesServing,
    fault: await ownFault(node, hosts),
    cannotEnable: obstacleOf(node, settings, true),
    cannotDisable: obstacleOf(node, settings, false),
    apiServer: apiServerOf(node),
  };
}
