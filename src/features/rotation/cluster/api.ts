// API access for a node that is being rotated.

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../../core/base/duration.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { type ApiClient, ApiError, isConflict } from "../../../system/kube/client.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf, pathOnNode } from "../../../system/layouts/static-pod.ts";
import { type NodeRole, nodeClient } from "../../../system/node/api-client.ts";
import { healthError } from "../../../system/node/health.ts";

const RETRY_TIMEOUT = 20 * SECOND;

/**
 * Runs `use` as the node's administrator, or on a worker as its kubelet. `use` must be safe to repeat. It is retried
 * after a conflict, while an API server that has just restarted is not yet behind its load balancer, and after a 403,
 * since API servers learn of a new Role or binding at different times.
 */
export async function withApi<T>(
  node: NodeGraph,
  use: (client: ApiClient) => Promise<T>,
  role: NodeRole = node.apiServer ? "administrator" : "kubelet",
): Promise<T> {
  const start = performance.now();
  for (let graph = node; ; ) {
    const client = nodeClient(graph, role);
    try {
      return await use(client);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      const superAdmins = graph.clients.filter(({ name }) => hasRole(graph, name, "superAdmin"));
      const isTransient = isConflict(error) || error.status === 403 || (error.status ?? 500) >= 500;
      if (error.status === 403 && graph === node && role === "administrator" && superAdmins.length > 0)
        graph = { ...node, clients: superAdmins };
      else if (isTransient && performance.now() - start < RETRY_TIMEOUT) await sleep(SECOND / 2);
      else throw error;
    } finally {
      client.close();
    }
  }
}

/** A node as it was read, with its access to the API. */
export interface NodeAccess {
  readonly graph: NodeGraph;
  api<T>(use: (client: ApiClient) => Promise<T>, role?: NodeRole): Promise<T>;
}

export function accessOf(graph: NodeGraph): NodeAccess {
  return { graph, api: (use, role) => withApi(graph, use, role) };
}

/** A control plane that has never run has no API to ask, and no nodes that joined it. */
export async function hasNeverRun(node: NodeGraph): Promise<boolean> {
  const etcd = node.pods.get("etcd");
  if (!node.apiServer || (!etcd && node.pods.has("kube-apiserver"))) return false;
  const data = etcd ? pathOnNode(etcd, flagOf(etcd, "data-dir") ?? "/var/lib/etcd") : "/var/lib/etcd";
  return !node.files.exists(join(data, "member")) && (await healthError(node, "kube-apiserver")) !== undefined;
}
