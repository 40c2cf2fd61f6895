// Decides which of a node's restarts can run at the same time.

/** Each of these needs the API server, and none needs another to be healthy. */
const API_CLIENTS: ReadonlySet<string> = new Set(["kube-controller-manager", "kube-scheduler", "kubelet"]);

function groupOf(consumer: string): string {
  if (consumer === "etcd" || consumer === "kube-apiserver") return consumer;
  // A pod such as kube-vip may hold the address that the clients are checked on, so it is not in their batch.
  return API_CLIENTS.has(consumer) ? "clients" : "other pods";
}

/** Splits restarts, in their order, into batches. A batch starts when the one before it is healthy. */
export function inBatches<T extends { readonly consumer: string }>(restarts: readonly T[]): T[][] {
  const batches: T[][] = [];
  for (const restart of restarts) {
    const last = batches.at(-1);
    const fits = last?.every(
      ({ consumer }) => consumer !== restart.consumer && groupOf(consumer) === groupOf(restart.consumer),
    );
    if (last && fits) last.push(restart);
    else batches.push([restart]);
  }
  return batches;
}

/**
 * Orders a batch's restart requests. The kubelet is first, for two reasons. If it does not come back, no pod has been
 * stopped that only it could start again. And a starting kubelet runs a changed manifest at once, while a running one
 * delays the new pod by 10 to 15 seconds.
 */
export function kubeletFirst<T extends { readonly consumer: string }>(batch: readonly T[]): T[] {
  return batch.toSorted((a, b) => Number(b.consumer === "kubelet") - Number(a.consumer === "kubelet"));
}
