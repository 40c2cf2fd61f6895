// The cluster on which the runbooks about CAs are followed.
import { API_ONLY, type Cluster, type LabNode, ok, startCluster } from "../harness/lab.ts";

/** Has one worker. Only the first node runs a controller-manager, which works at once since it waits for no election. */
export async function startSmallCluster(controlPlanes: number, config = {}): Promise<Cluster> {
  const controllerManager = { extraArgs: { "leader-elect": "false" } };
  const options = { workers: 1, components: API_ONLY, grace: 1000, config: { controllerManager, ...config } };
  const cluster = await startCluster({ controlPlanes, ...options });
  cluster.planes[0]!.start("kube-controller-manager");
  await cluster.planes[0]!.ready();
  return cluster;
}

/** Creates kubeadm's kube-proxy and CoreDNS, so that there is something to restart. No pod of theirs runs. */
export async function addAddons(node: LabNode): Promise<void> {
  await ok(node.kubeadm(["init", "phase", "addon", "all", "--config", node.kubeadmConfig]));
}

/** Copies a file between two homes, as the reader does with scp. */
export function carry(name: string, from: LabNode, to: LabNode): void {
  to.write(`/root/${name}`, from.read(`/root/${name}`));
}
