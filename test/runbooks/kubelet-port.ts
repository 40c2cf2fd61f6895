// The real kubelet listens only once it has a container runtime, and `doctor --live` reports one that does not listen.
import { join } from "node:path";
import { type LabNode, repository, until } from "../harness/lab.ts";

/** Runs `work` while a stand-in serves the kubelet's port with the node's certificate. */
export async function whileKubeletListens(node: LabNode, work: () => Promise<unknown>): Promise<void> {
  node.write("/run/served", "");
  const server = node.spawn([process.execPath, join(repository, "test/kubelets/kubelet-server.cjs")]);
  await until(() => node.read("/run/served"), "the kubelet's port");
  await work().finally(() => server.stop(0));
}
