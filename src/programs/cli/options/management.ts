// The options that lead from a node that Cluster API made to its management cluster.
import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import type { ClusterRef } from "../../../system/kube/cluster-api/secrets.ts";
import { addGroup, HELP_GROUPS, parsedOption } from "./common.ts";

function parseCluster(text: string): ClusterRef {
  const [, namespace, name] = /^([a-z0-9-]+)\/([a-z0-9][a-z0-9.-]*)$/.exec(text.trim()) ?? [];
  if (namespace !== undefined && name !== undefined) return { namespace, name };
  throw new InputError(`"${text.slice(0, 64)}" does not name a Cluster`, { fix: "write it as NAMESPACE/NAME" });
}

export function addManagementOptions(command: Command): Command {
  const help =
    "this node's Cluster in the management cluster, as NAMESPACE/NAME (default: from the Node's annotations)";
  return addGroup(
    command,
    HELP_GROUPS.clusterApi,
    new Option(
      "--management-kubeconfig <file>",
      "the kubeconfig of Cluster API's management cluster, so that kubetrust updates it too",
    ),
    new Option("--management-context <name>", "the context of --management-kubeconfig (default: the current one)"),
    parsedOption("--workload-cluster <name>", help, parseCluster),
  );
}
