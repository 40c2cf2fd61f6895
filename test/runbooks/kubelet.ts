// The kubelet's server: the real one listens only once it has a container runtime.
import { join } from "node:path";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { type LabNode, repository, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { DAY } from "../node/tree.ts";

/** Gives the node the serving certificate that its kubelet signed for itself over a year ago. */
export function expireKubeletServing(node: LabNode): void {
  const dates = { notBefore: new Date(Date.now() - 400 * DAY), notAfter: new Date(Date.now() - 35 * DAY) };
  const ca = makeAuthority(`${node.name}-ca@1760000000`, dates);
  const leaf = makeCredential(`${node.name}@1760000000`, ca, { ...dates, sans: [node.name], usages: ["server"] });
  node.write("/var/lib/kubelet/pki/kubelet.crt", leaf.certificate.pem + ca.certificate.pem, 0o644);
  node.write("/var/lib/kubelet/pki/kubelet.key", formatPrivateKey(leaf.key));
}

/** Runs `work` while a stand-in serves the kubelet's port with the node's certificate. */
export async function whileKubeletListens(node: LabNode, work: () => Promise<unknown>): Promise<void> {
  node.write("/run/served", "");
  const server = node.spawn([process.execPath, join(repository, "test/kubelets/kubelet-server.cjs")]);
  await until(() => node.read("/run/served"), "the kubelet's port");
  await work().finally(() => server.stop(0));
}
