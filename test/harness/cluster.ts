// Several nodes, each in its own network namespace, behind HAProxy.
import { type ControlPlane, type ControlPlaneOptions, startControlPlane } from "./control-plane.ts";
import { type HAProxy, startHAProxy } from "./haproxy.ts";
import { createNode, createWorker, fillCluster, type NodeOptions, registerNode } from "./kubeadm.ts";
import { BRIDGE_ADDRESS } from "./network.ts";
import type { LabNode } from "./node.ts";
import type { Process } from "./process.ts";

interface ClusterOptions extends Omit<ControlPlaneOptions, "fill" | "wait">, Pick<NodeOptions, "config"> {
  /** 3 by default. */
  controlPlanes?: number;
  /** 2 by default. */
  workers?: number;
}

export interface Cluster {
  /** cp1, cp2, … */
  nodes: LabNode[];
  /** The running static pods of each of `nodes`. */
  planes: ControlPlane[];
  /** worker1, worker2, … */
  workers: LabNode[];
  /** HAProxy's URL, which is the cluster's `controlPlaneEndpoint`. */
  url: string;
  haproxy: Process;
  wasUp: HAProxy["wasUp"];
  /** Switches every node and HAProxy off. */
  stop(): Promise<void>;
}

let clusters = 0;

/** A filled cluster with one etcd member on each control-plane node, and a Node object for every node. */
export async function startCluster(options: ClusterOptions = {}): Promise<Cluster> {
  // A stopped cluster's nodes keep their addresses, so each cluster of a file takes the next twenty.
  const base = 20 * clusters++;
  const machine = (name: string, host: number) => ({ name, address: `198.51.100.${base + host}`, ownNetwork: true });
  const listen = `${BRIDGE_ADDRESS}:${8443 + base}`;
  const config = { controlPlaneEndpoint: listen, ...options.config };

  const nodes: LabNode[] = [];
  for (let n = 1; n <= (options.controlPlanes ?? 3); n++) {
    nodes.push(await createNode({ ...machine(`cp${n}`, 10 + n), config, kubelet: true, sharesCAsWith: nodes[0] }));
  }
  const first = nodes[0]!;
  const workers: LabNode[] = [];
  for (let n = 1; n <= (options.workers ?? 2); n++)
    workers.push(await createWorker(first, machine(`worker${n}`, 20 + n)));

  const members = nodes.map((node) => `${node.name}=https://${node.address}:2380`).join(",");
  for (const node of nodes) node.setFlags("etcd", { "initial-cluster": members });
  const grace = nodes.length > 1 ? "pod" : undefined;
  const planes = await Promise.all(nodes.map((node) => startControlPlane(node, { grace, ...options })));
  const { url, process: haproxy, wasUp } = await startHAProxy(nodes, { listen });
  await fillCluster(first);
  await Promise.all([...nodes.slice(1), ...workers].map((node) => registerNode(first, node)));
  for (const plane of planes) plane.clearEvents();

  const stop = async () => {
    await Promise.all([haproxy.stop(0), ...planes.map((plane) => plane.stop())]);
  };
  return { nodes, planes, workers, url, haproxy, wasUp, stop };
}
