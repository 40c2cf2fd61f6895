import { type Command, Option } from "commander";
import type { Cluster, ClusterOptions } from "../../../system/kube/connect.ts";

import { addGroup, HELP_GROUPS } from "./common.ts";

export type { ClusterOptions };

/** kubectl's options that say which cluster to talk to. `namespace` is the help for `-n`; false leaves that option out. */
export function addClusterOptions(
  command: Command,
  namespace: string | false = "the namespace (default: the context's, or the pod's own)",
): Command {
  addGroup(
    command,
    HELP_GROUPS.cluster,
    new Option(
      "--kubeconfig <file>",
      "the kubeconfig (default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount)",
    ),
    new Option("--context <name>", "the kubeconfig's context (default: the current one)"),
  );
  return namespace === false
    ? command
    : addGroup(command, HELP_GROUPS.cluster, new Option("-n, --namespace <name>", namespace));
}

/** Loads the API client only now, so that a command which needs no cluster does not pay for it. */
export async function openCluster(options: ClusterOptions): Promise<Cluster> {
  const { connect } = await import("../../../system/kube/connect.ts");
  return connect(options);
}

/** `--cluster`, for a command that otherwise looks at a node. `nodeOnly` names the options that it then cannot take. */
export function clusterModeOption(...nodeOnly: readonly string[]): Option {
  const help = "examine the cluster through its API, instead of this node";
  return new Option("--cluster", help).conflicts(["root", "certDir", ...nodeOnly]);
}

export const CLUSTER_MODE_NAMESPACE = "with --cluster, only this namespace (default: all)";
