// A cluster with the chart, its controller and agents, as the suites of CARotation look at it.
import { cpSync } from "node:fs";
import { ApiClient } from "../../src/cluster/client.ts";
import { connect } from "../../src/cluster/connect.ts";
import { CA_ROTATIONS } from "../../src/cluster/rotation/resources.ts";
import { startAgent } from "../agent/running.ts";
import { type Cluster, LabNode, startCluster, until } from "../harness/lab.ts";

/** Only the first node runs a controller-manager. Without leader election, it works as soon as it has restarted. */
export async function startLeanCluster(controlPlanes: number, workers: number): Promise<Cluster> {
  const config = { controllerManager: { extraArgs: { "leader-elect": "false" } } };
  const cluster = await startCluster({ controlPlanes, workers, config, components: ["etcd", "kube-apiserver"] });
  cluster.planes[0].start("kube-controller-manager");
  await cluster.planes[0].ready();
  return cluster;
}

/** A copy of a node's files. Unlike a clone, it does not take the node's address. */
export function filesOf(node: LabNode): LabNode {
  const copy = new LabNode();
  cpSync(node.path("/etc/kubernetes"), copy.path("/etc/kubernetes"), { recursive: true });
  return copy;
}

export const rotatingAgent = (node: LabNode) => startAgent(node, ["--ca-rotation"]);

/** One call, with what this kubeconfig holds now. */
export async function withKubeconfig<T>(kubeconfig: string, use: (client: ApiClient) => Promise<T>): Promise<T> {
  const client = new ApiClient(connect({ kubeconfig }).connection);
  return await use(client).finally(() => client.close());
}

export async function declareRotation(node: LabNode, name: string, spec: object) {
  const admin = <T>(use: (client: ApiClient) => Promise<T>) => withKubeconfig(node.path(node.adminKubeconfig), use);
  const { metadata } = await until(
    () => admin((client) => client.create(CA_ROTATIONS, { metadata: { name }, spec })),
    "CARotations to be served",
  );
  const read = () => admin((client) => client.get(CA_ROTATIONS, { name }));
  return {
    id: metadata.uid,
    admin,
    read,
    patch: (changes: object) => admin((client) => client.mergePatch(CA_ROTATIONS, { name }, { spec: changes })),
    /** Waits for this state and message under the present spec, and gives the status. */
    async reaches(state: string, message = /./, timeout = 120_000) {
      const check = async () => {
        await new Promise((resolve) => setTimeout(resolve, 500));
        const { metadata, status } = await read();
        const text = status?.conditions[0].message;
        if (status?.observedGeneration === metadata.generation && status.state === state && message.test(text))
          return status;
        throw new Error(`${status?.state} at ${status?.stage}: ${text}`);
      };
      return await until(check, `${name} to be ${state}`, timeout);
    },
  };
}

/** The text with each of its JOSE parts decoded too, twice over, as whoever can read it would try. */
export function unwrapped(text: string): string {
  const decode = (outer: string) =>
    (outer.match(/[\w-]{40,}/g) ?? []).map((part) => Buffer.from(part, "base64url").toString("latin1")).join("\n");
  return [text, decode(text), decode(decode(text))].join("\n");
}
