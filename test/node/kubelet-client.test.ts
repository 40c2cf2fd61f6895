// needs: control-plane
// takes: 35s
// The API server's requests to a kubelet, after its client certificate for them has changed.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, type Server } from "node:https";
import type { AddressInfo } from "node:net";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import type { TLSSocket } from "node:tls";
import { planRenewal } from "../../src/features/renewal/plan/renewal.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { applyPlan } from "../../src/system/node/apply.ts";
import { API_ONLY, type ControlPlane, createNode, type LabNode, ok, startControlPlane } from "../harness/lab.ts";
import { readClient, request } from "../harness/request.ts";
import { certificateOf } from "./tree.ts";

const NAME = "apiserver-kubelet-client";
let node: LabNode;
let plane: ControlPlane;
let kubelet: Server;

before(async () => {
  node = await createNode({ kubelet: true });
  plane = await startControlPlane(node, { components: API_ONLY, fill: true });
  // A real kubelet can't serve here. This one's log is the serial number of its client's certificate.
  const [cert, key] = ["crt", "key"].map((end) => node.read(`/var/lib/kubelet/pki/kubelet.${end}`));
  const ca = node.read("/etc/kubernetes/pki/ca.crt");
  kubelet = createServer({ cert, key, ca, requestCert: true, keepAliveTimeout: 600_000 }, (request, response) => {
    response.end((request.socket as TLSSocket).getPeerCertificate().serialNumber);
  });
  await once(kubelet.listen(0, node.address), "listening");
  const status = { daemonEndpoints: { kubeletEndpoint: { Port: (kubelet.address() as AddressInfo).port } } };
  await ok(node.kubectl(["patch", "node", node.name, "--subresource=status", "-p", JSON.stringify({ status })]));
  await ok(node.kubectl(["create", "serviceaccount", "default"]));
  const overrides = JSON.stringify({ spec: { nodeName: node.name } });
  await ok(node.kubectl(["run", "app", "--image=none", "--overrides", overrides]));
});
after(() => plane.stop());

const logs = () => node.kubectl(["logs", "app"]);
const serial = (): string => certificateOf(node, NAME).serialNumber;

test("after kubeadm's renewal, the first kubectl logs on a new connection fails", async () => {
  await ok(logs());
  await ok(node.kubeadm(["certs", "renew", NAME, "--config", node.kubeadmConfig]));
  kubelet.closeAllConnections();
  // client-go keeps what it has read for a second.
  await sleep(1100);
  assert.match((await logs()).stderr, /use of closed network connection/);
  assert.equal(await ok(logs()), serial());
});

for (const args of [
  ["renew", NAME],
  ["rollback"],
  ["renew", NAME, "--no-restart"],
  ["agent", "--once", "--no-restart", "--validity", "1h"],
]) {
  test(`after kubetrust ${args.join(" ")}, it works with the new certificate, though a connection was open`, async () => {
    const old = await ok(logs());
    await ok(node.kubetrust(args));
    assert.notEqual(serial(), old);
    assert.equal(await ok(logs()), serial());
    kubelet.closeAllConnections();
    assert.equal(await ok(logs()), serial());
  });
}

test("it works too if the API server has read the old certificate less than a second before the write", async () => {
  const graph = discoverNode(new NodeFiles(node.root));
  const plan = await planRenewal(graph, { names: [NAME], now: new Date() });
  // client-go's cache expires, and this handshake fills it again.
  await sleep(1100);
  kubelet.closeAllConnections();
  const { server, options } = readClient(node);
  assert.equal((await request(`${server}/api/v1/namespaces/default/pods/app/log`, options)).body, serial());
  await applyPlan(graph, plan, { command: "renew", restart: false });
  await sleep(1100);
  kubelet.closeAllConnections();
  assert.equal(await ok(logs()), serial());
});

test("a kubelet that does not answer fails no renewal", async () => {
  kubelet.close().closeAllConnections();
  const old = serial();
  await ok(node.kubetrust(["renew", NAME]));
  assert.notEqual(serial(), old);
});
