// Which of a node's restarts can be made at the same time.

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
 * The order in which a batch's restarts are asked for. The kubelet is first, for two reasons. If it does not come back,
 * no pod has been stopped that only it could start again. And a kubelet that starts runs a changed manifest at once,
 * while one that sees the change puts the new pod off for 10 to 15 seconds.
 */
export function kubeletFirst<T extends { readonly consumer: string }>(batch: readonly T[]): T[] {
  return batch.toSorted((a, b) => Number(b.consumer === "kubelet") - Number(a.consumer === "kubelet"));
}
