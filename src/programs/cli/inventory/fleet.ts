// Reads the clusters that `inventory` was asked for, and the node that it runs on.

import { KubetrustError } from "../../../core/base/errors.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import type { ClusterGraph } from "../../../features/inventory/graph/model.ts";
import { belongsTo, type LocalNode, localNode } from "../../../features/inventory/nodes/local.ts";
import { type ClusterAccess, readCluster, unreadCluster } from "../../../features/inventory/read/cluster.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { ApiClient } from "../../../system/kube/client.ts";
import { connect, NoClusterError } from "../../../system/kube/connect.ts";
import { discoverNode, readNode } from "../../../system/layouts/discover.ts";
import { nodeConnection } from "../../../system/node/api-client.ts";
import type { CaKeyFlags } from "../options/ca-key.ts";
import type { NodeOptions } from "../options/common.ts";
import { failOnErrors } from "../output/result.ts";
import { note, printError } from "../output/terminal.ts";

export interface FleetFlags extends CaKeyFlags, NodeOptions {
  readonly kubeconfig?: string;
  readonly context?: readonly string[];
  readonly namespace?: string;
  readonly live?: boolean;
  readonly timeout: number;
}

export interface Member {
  readonly graph: ClusterGraph;
  /** It is undefined if the cluster could not be read. */
  readonly access: ClusterAccess | undefined;
  /** The node that this runs on, if it is in this cluster. */
  readonly local: LocalNode | undefined;
}

export type ClusterUnchecked = Unchecked & { readonly cluster: string };

export function inCluster({ cluster }: ClusterGraph, unchecked: readonly Unchecked[]): ClusterUnchecked[] {
  return unchecked.map((each) => ({ cluster, ...each }));
}

/** A cluster that can't be read is an error, and sets the exit status. The others are still listed. */
export async function readFleet(flags: FleetFlags): Promise<Member[]> {
  const { kubeconfig, namespace, live, timeout, root, certDir, caKeys } = flags;
  const isNamed = root !== "/" || certDir !== undefined;
  const local =
    namespace === undefined
      ? localNode((isNamed ? discoverNode : readNode)(new NodeFiles(root), { certDir, caKeys }))
      : undefined;
  let accesses: ClusterAccess[];
  try {
    // Every context is looked up first, so that a mistyped one is refused before any cluster is read.
    accesses = [...new Set(flags.context ?? [undefined])].map((context) => {
      const cluster = connect({ kubeconfig, context, root });
      return { ...cluster, name: cluster.context ?? "in-cluster" };
    });
  } catch (error) {
    if (!(error instanceof NoClusterError) || !local || flags.context) throw error;
    const own = accessOfNode(local);
    if (typeof own === "string") return [{ graph: unreadCluster(local.name, own, local), access: undefined, local }];
    accesses = [own];
  }

  const members: Member[] = [];
  // One cluster is read at a time, so that credential plugins do not ask at once, and memory stays that of one list.
  for (const access of accesses) {
    try {
      const graph = await readCluster(access, { namespace, live, timeout, local });
      members.push({ graph, access, local: graph.nodes.some(({ isLocal }) => isLocal) ? local : undefined });
    } catch (error) {
      access.client.close();
      const { ca } = access.connection;
      const own =
        local && ca !== undefined && belongsTo(local, parseCertificates(ca, "the kubeconfig's CA")) ? local : undefined;
      if (!(error instanceof KubetrustError) || (accesses.length === 1 && !own)) throw error;
      const named = new KubetrustError(`${access.name}: ${error.message}`, error);
      printError(named);
      failOnErrors("incomplete", [named]);
      members.push({ graph: unreadCluster(access.name, error.message, own), access: undefined, local: own });
    }
  }
  if (local && !members.some((member) => member.local)) {
    note(`note: this node is in none of the clusters that were read, so its files are listed apart, as ${local.name}`);
    members.push({
      graph: unreadCluster(local.name, "no context of this node's cluster was given", local),
      access: undefined,
      local,
    });
  }
  return members;
}

/** The way to the cluster by the node's own administrator, or why there is none. */
function accessOfNode({ name, graph }: LocalNode): ClusterAccess | string {
  try {
    const connection = { ...nodeConnection(graph, "administrator"), timeout: undefined };
    return { name, connection, client: new ApiClient(connection) };
  } catch (error) {
    if (error instanceof KubetrustError) return `there is no kubeconfig, and ${error.message}`;
    throw error;
  }
}
