// Reads what a kubelet's restart disturbs: its node's pods, and the Services that they are endpoints of. These are read
// when a batch needs them, and are not watched, since a large cluster's would not fit in memory.

import type { PodReadiness, ServiceEndpoints } from "../../core/base/batches.ts";
import { listAt, stringAt, valueAt } from "../../core/base/yaml.ts";
import type { ApiClient } from "./client.ts";
import { keyOf } from "./informer.ts";
import { type ApiObject, ENDPOINT_SLICES, PODS } from "./resources.ts";

/** How many nodes' pods are asked for at once. */
const CONCURRENCY = 10;

function readinessOf(pod: ApiObject, node: string): PodReadiness | undefined {
  const phase = stringAt(pod, "status", "phase");
  if (pod.metadata.deletionTimestamp || phase === "Succeeded" || phase === "Failed") return undefined;
  const ready = listAt(pod, "status", "conditions").find((each) => valueAt(each, "type") === "Ready");
  const containers = [...listAt(pod, "spec", "initContainers"), ...listAt(pod, "spec", "containers")];
  return {
    name: keyOf(pod.metadata),
    node,
    isReady: valueAt(ready, "status") === "True",
    hasProbe: containers.some((each) => valueAt(each, "readinessProbe") ?? valueAt(each, "startupProbe")),
    startTime: Date.parse(stringAt(pod, "status", "startTime") ?? ""),
    transitionTime: Date.parse(stringAt(ready, "lastTransitionTime") ?? ""),
  };
}

/** The pods of these nodes that have not ended, and are not being deleted. */
export async function podsOn(client: ApiClient, nodes: readonly string[]): Promise<PodReadiness[]> {
  const read = async (node: string): Promise<PodReadiness[]> => {
    // The API server's cache has an index by node, whereas a read from etcd would scan every pod.
    const { items } = await client.list(PODS, { fieldSelector: `spec.nodeName=${node}`, fromCache: true });
    return items.flatMap((pod) => readinessOf(pod, node) ?? []);
  };
  const pods: PodReadiness[] = [];
  for (let first = 0; first < nodes.length; first += CONCURRENCY)
    pods.push(...(await Promise.all(nodes.slice(first, first + CONCURRENCY).map(read))).flat());
  return pods;
}

/** Where each Service has its endpoints. Those outside the cluster count as one node, whose name is empty. */
export async function serviceEndpoints(client: ApiClient): Promise<ServiceEndpoints[]> {
  const services = new Map<string, { name: string; nodes: Set<string>; ready: Set<string> }>();
  for await (const { items } of client.pages(ENDPOINT_SLICES)) {
    for (const slice of items) {
      const owner = slice.metadata.labels?.["kubernetes.io/service-name"];
      if (!owner) continue;
      const name = keyOf({ namespace: slice.metadata.namespace, name: owner });
      const service = services.get(name) ?? { name, nodes: new Set(), ready: new Set() };
      services.set(name, service);
      for (const endpoint of listAt(slice, "endpoints")) {
        if (valueAt(endpoint, "conditions", "terminating") === true) continue;
        const node = stringAt(endpoint, "nodeName") ?? "";
        service.nodes.add(node);
        // The EndpointSlice API defines an absent condition as ready.
        if (valueAt(endpoint, "conditions", "ready") !== false) service.ready.add(node);
      }
    }
  }
  return [...services.values()];
}
