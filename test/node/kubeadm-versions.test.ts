// needs: kubernetes
// takes: 15s
import assert from "node:assert/strict";
import { test } from "node:test";
import { createNode, LabNode, ok } from "../harness/lab.ts";
import { certificateOf, PKI } from "./tree.ts";

const init = (node: LabNode, version: string) =>
  node.kubetrust([
    "init",
    ...["--advertise-address", node.address, "--key-type", "ecdsa-p256", "--kubernetes-version", version],
  ]);

test("init leaves the kubelet client out of the administrators from the patch on that has its role binding", async () => {
  const [name, admins] = ["CN=kube-apiserver-kubelet-client", "O=kubeadm:cluster-admins"];
  for (const [version, subject] of [
    ["1.28.3", [name, "O=system:masters"]],
    ["1.32.13", [name, admins]],
    ["1.34", [name, admins]],
    ["v1.34.7", [name, admins]],
    ["v1.34.8", [name]],
    ["1.37", [name]],
  ] as const) {
    const node = new LabNode();
    await ok(init(node, version));
    assert.deepEqual(certificateOf(node, "apiserver-kubelet-client").subject.split("\n").sort(), subject, version);
  }
});

test("a new ECDSA sa.key is refused where kubeadm could join no control-plane node with it", async () => {
  const refusal = /error: refusing an ECDSA sa.key: kubeadm 1\.\d+.* reads only an RSA one/;
  const empty = new LabNode();
  for (const version of ["1.21", "1.24.5"]) assert.match((await init(empty, version)).stderr, refusal);
  assert.ok(!empty.exists(PKI));
  await ok(init(empty, "1.24.6"));

  const node = await createNode();
  const manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml";
  node.write(manifest, node.read(manifest).replace(/(image: .*):.*/, "$1:v1.25.1"));
  const files = node.snapshot("/etc/kubernetes");
  assert.match((await node.kubetrust(["rotate-ca", "sa", "--yes", "--key-type", "ecdsa-p256"])).stderr, refusal);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
  await ok(node.kubetrust(["rotate-ca", "sa", "--dry-run", "--key-type", "rsa-2048"]));
});
