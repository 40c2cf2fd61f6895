// Tells whether Cluster API made a node, and reaches the management cluster that holds its objects.
import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { ApiClient, ApiError, isConflict } from "../../kube/client.ts";
import { ClusterObjects } from "../../kube/cluster-api/objects.ts";
import type { ClusterRef } from "../../kube/cluster-api/secrets.ts";
import { connect } from "../../kube/connect.ts";
import { NODES } from "../../kube/resources.ts";
import { nodeNameOf } from "../../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { nodeClient } from "../api-client.ts";
import { processOf } from "../restart/request.ts";

/** The flags of a command, and the settings of the agent. */
export interface ManagementSettings {
  readonly managementKubeconfig?: string | undefined;
  readonly managementContext?: string | undefined;
  readonly workloadCluster?: ClusterRef | undefined;
}

/** A workload cluster, and the way to its management cluster. */
export interface Management extends ClusterRef {
  /** A node path. */
  readonly kubeconfig: string;
  readonly context?: string | undefined;
}

const REQUEST_TIMEOUT = 10 * SECOND;
const RETRY_TIMEOUT = 10 * SECOND;

/** The bootstrap data of every machine makes this folder, which lasts until a reboot. */
const BOOTSTRAP_FOLDER = "/run/cluster-api";

/** The Cluster that the Machine controller has named in the annotations of this node's Node. */
export async function clusterOfNode(client: ApiClient, node: NodeGraph): Promise<ClusterRef | undefined> {
  const own = await client.get(NODES, { name: nodeNameOf(node) });
  const [namespace, name] = ["namespace", "name"].map(
    (field) => own?.metadata.annotations?.[`cluster.x-k8s.io/cluster-${field}`],
  );
  return namespace && name ? { namespace, name } : undefined;
}

async function askOwnCluster(node: NodeGraph): Promise<ClusterRef | undefined> {
  const client = nodeClient(node, "administrator");
  return await clusterOfNode(client, node).finally(() => client.close());
}

/**
 * What shows that Cluster API made this control-plane node, if anything does. An API server that can't be asked shows
 * nothing, since a node's commands must work while it is down.
 */
export async function clusterApiEvidence(node: NodeGraph, offline = false): Promise<string | undefined> {
  // Only kubeadm stores a configuration, and kubetrust follows no other provider.
  if (!node.apiServer || node.layout.storedConfigName === undefined) return undefined;
  if (node.files.exists(BOOTSTRAP_FOLDER)) return `it has the folder ${BOOTSTRAP_FOLDER}`;
  if (offline || node.isDetached || processOf(node, "kube-apiserver") === undefined) return undefined;
  try {
    const cluster = await askOwnCluster(node);
    return cluster && `its Node belongs to the Cluster ${cluster.namespace}/${cluster.name}`;
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}

export function requireManagementKubeconfig(settings: ManagementSettings): void {
  if (settings.managementKubeconfig === undefined && (settings.managementContext ?? settings.workloadCluster))
    throw new InputError("--management-context and --workload-cluster go with --management-kubeconfig");
}

/** Returns undefined on a worker, and if no management cluster is given. `known` is the Cluster of an earlier run. */
export async function managementOf(
  node: NodeGraph,
  settings: ManagementSettings,
  known?: ClusterRef,
): Promise<Management | undefined> {
  requireManagementKubeconfig(settings);
  if (settings.managementKubeconfig === undefined || !node.apiServer) return undefined;
  const unknown = (reason: string, cause?: unknown): KubetrustError =>
    new KubetrustError(`cannot tell which Cluster this node belongs to: ${reason}`, {
      cause,
      fix: "name it with --workload-cluster NAMESPACE/NAME",
    });
  const cluster =
    settings.workloadCluster ??
    known ??
    (await askOwnCluster(node).catch((cause: unknown) => {
      throw cause instanceof KubetrustError ? unknown(cause.message, cause) : cause;
    }));
  if (!cluster) throw unknown("its Node lacks the annotations of Cluster API");
  const kubeconfig = node.files.nodePath(settings.managementKubeconfig);
  return { namespace: cluster.namespace, name: cluster.name, kubeconfig, context: settings.managementContext };
}

/**
 * Runs `use`, which must be safe to repeat, against the management cluster. The kubeconfig is read for each attempt,
 * because a cluster may manage itself, and its credentials and API server then change with the node.
 */
export async function withManagement<T>(
  { files }: Pick<NodeGraph, "files">,
  management: Management,
  use: (objects: ClusterObjects) => Promise<T>,
  patience: number = RETRY_TIMEOUT,
): Promise<T> {
  const start = performance.now();
  for (;;) {
    const { connection } = connect({
      kubeconfig: files.hostPath(management.kubeconfig),
      context: management.context,
      root: files.root,
    });
    const client = new ApiClient({ ...connection, timeout: REQUEST_TIMEOUT });
    try {
      return await use(new ClusterObjects(client, management));
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      const isTransient = isConflict(error) || error.status === 429 || (error.status ?? 500) >= 500;
      if (!isTransient || performance.now() - start >= patience)
        throw new KubetrustError(`in the management cluster: ${error.message}`, { cause: error, fix: error.fix });
      await sleep(SECOND / 2);
    } finally {
      client.close();
    }
  }
}
