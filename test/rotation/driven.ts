// A cluster with the chart, its controller and agents, as the suites of CARotation look at it.
import { cpSync } from "node:fs";
import { CA_ROTATIONS } from "../../src/features/rotation/cluster/resources.ts";
import { ApiClient } from "../../src/system/kube/client.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { logged, startAgent } from "../agent/running.ts";
import { API_ONLY, type Cluster, LabNode, type Process, startCluster, until } from "../harness/lab.ts";
import { progress } from "../harness/progress.ts";

/** No scheduler runs. Each control-plane node has a controller-manager, and they elect a leader as kubeadm's do. */
export function startLeanCluster(controlPlanes: number, workers: number): Promise<Cluster> {
  return startCluster({ controlPlanes, workers, components: [...API_ONLY, "kube-controller-manager"] });
}

/** A copy of a node's files. Unlike a clone, it does not take the node's address. */
export function filesOf(node: LabNode): LabNode {
  const copy = new LabNode();
  cpSync(node.path("/etc/kubernetes"), copy.path("/etc/kubernetes"), { recursive: true });
  return copy;
}

/** The agents of this file, whose logs tell a slow rotation from one that hangs. */
const rotating: Process[] = [];

export function rotatingAgent(node: LabNode): Process {
  const agent = startAgent(node, ["--ca-rotation"]);
  rotating.push(agent);
  return agent;
}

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
    /** Waits for this state and message under the present spec, and gives the status. `patience` is for each step. */
    async reaches(state: string, message = /./, patience = 120_000) {
      const check = async () => {
        await new Promise((resolve) => setTimeout(resolve, 500));
        const { metadata, status } = await read();
        const text = status?.conditions[0].message;
        if (status?.observedGeneration === metadata.generation && status.state === state && message.test(text))
          return status;
        const position = `${name} ${status?.state} at ${status?.stage}, ${status?.completed}`;
        progress(position);
        // A stage takes minutes on one node, and only the agent's log shows its steps.
        for (const [index, agent] of rotating.entries()) {
          const last = logged(agent).at(-1);
          if (last?.level === "info") progress(`${position}, agent ${index}: ${last.msg}`);
        }
        throw new Error(`${status?.state} at ${status?.stage}: ${text}`);
      };
      return await until(check, `${name} to be ${state}`, patience);
    },
  };
}

/** The text with each of its JOSE parts decoded too, twice over, as whoever can read it would try. */
export function unwrapped(text: string): string {
  const decode = (outer: string) =>
    (outer.match(/[\w-]{40,}/g) ?? []).map((part) => Buffer.from(part, "base64url").toString("latin1")).join("\n");
  return [text, decode(text), decode(decode(text))].join("\n");
}
