// Warns about settings that are valid individually, but have no effect in combination or on this node.

import { policyNotices } from "../../core/issuance/policy.ts";
import { find } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import type { AgentSettings } from "../../system/runtime/agent/duty.ts";

function when(condition: unknown, message: string, fix: string): Notice[] {
  return condition ? [{ message, fix }] : [];
}

/** Warns about settings that need a long-running agent, for one that exits after a round, as under a timer. */
export function serviceOnlySettings({ listen, caRotation }: AgentSettings & { readonly listen?: unknown }): Notice[] {
  return [
    ...when(listen, "--listen needs an agent that keeps running", "with --timer or --once, use --textfile"),
    ...when(
      caRotation,
      "--ca-rotation needs an agent that keeps running: one that exits after each round can't take part in a CARotation",
      "leave out --timer or --once; or leave out --ca-rotation, and rotate this node with kubetrust rotate-ca",
    ),
  ];
}

/** Warns about settings that another setting turns off. */
export function ineffectiveSettings({ restart, restartCommand, lease, drain }: AgentSettings): Notice[] {
  const fix = "leave out one of the two";
  return [
    ...when(!restart && restartCommand !== undefined, "--restart-command does nothing with --no-restart", fix),
    ...when(!restart && !lease, "--no-lease does nothing with --no-restart", fix),
    ...when(!restart && drain === false, "--no-drain does nothing with --no-restart", fix),
  ];
}

/** Says so if the layout leaves the agent nothing to renew or restart. */
export function watchOnlyNotices({ custody }: NodeGraph): Notice[] {
  if (!custody?.isReadOnly) return [];
  return [
    {
      message: `the agent only watches this node: ${custody.reason}`,
      fix: `when renewal is due: ${custody.procedures.renew}`,
    },
  ];
}

/** Warns about settings that can't take effect on this node. */
export function settingNotices(node: NodeGraph, settings: AgentSettings): Notice[] {
  if (node.custody?.isReadOnly) return watchOnlyNotices(node);
  const { ca = [], kubeletValidity } = settings;
  const keepsTrust = node.clients.length > 0 && find(node, "authority", node.roles.serverCa) !== undefined;
  const rotates = find(node, "credential", node.roles.kubeletClient)?.renewer === "kubelet";
  return [
    ...policyNotices(node, settings),
    ...when(
      ca.length > 0 && !keepsTrust,
      "--ca does nothing here: the agent finds no cluster CA with kubeconfigs that trust it",
      "add the CA once with: kubetrust kubeconfig sync FILE --ca CA",
    ),
    ...when(
      kubeletValidity !== undefined && !node.apiServer && !rotates,
      "--kubelet-validity does nothing here: this node has no control plane, and its kubelet rotates no certificate",
      "set rotateCertificates: true for the kubelet",
    ),
  ];
}
