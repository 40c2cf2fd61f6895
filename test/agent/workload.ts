// What a cluster has to keep doing while the agent renews under it.
import { once } from "node:events";
import { createServer } from "node:https";
import type { AddressInfo } from "node:net";
import type { TLSSocket } from "node:tls";
import { type LabNode, ok, startRequestLoop, until } from "../harness/lab.ts";

/**
 * For requests that the API server passes on to a kubelet. A real one can't serve here, so a TLS server stands in. It
 * refuses a client certificate that the cluster's CA does not vouch for now, and ends each connection after one request.
 */
export async function startKubeletServer(node: LabNode, limit?: number) {
  const serials = new Set<string>();
  const pki = "/var/lib/kubelet/pki";
  const tls = {
    cert: node.read(`${pki}/kubelet.crt`),
    key: node.read(`${pki}/kubelet.key`),
    ca: node.read("/etc/kubernetes/pki/ca.crt"),
  };
  const server = createServer({ ...tls, requestCert: true, rejectUnauthorized: true }, (request, response) => {
    const socket = request.socket as TLSSocket;
    serials.add(socket.getPeerCertificate().serialNumber);
    // A resumed session would skip the check of the certificate.
    response.writeHead(socket.isSessionReused() ? 500 : 200, { connection: "close" }).end("ok");
  });
  await once(server.listen(0, node.address).unref(), "listening");
  const status = { daemonEndpoints: { kubeletEndpoint: { Port: (server.address() as AddressInfo).port } } };
  await ok(node.kubectl(["patch", "node", node.name, "--subresource=status", "-p", JSON.stringify({ status })]));
  const call = () => ({ path: `/api/v1/nodes/${node.name}/proxy/healthz` });
  return { serials, startLoop: () => startRequestLoop(node, { call, interval: 500, limit }) };
}

/** A new Deployment gets a pod from the controller-manager, and the scheduler gives its verdict on that. */
export async function requireWorkingControllers(node: LabNode, name: string): Promise<void> {
  await ok(node.kubectl(["create", "deployment", name, "--image=none"]));
  const conditions = ["get", "pods", "-l", `app=${name}`, "-o", "jsonpath={.items[*].status.conditions[*].type}"];
  await until(async () => /PodScheduled/.test(await ok(node.kubectl(conditions))), "a pod to be judged", 120_000);
}
