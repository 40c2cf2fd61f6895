// needs: control-plane, kubernetes-1.29, kubernetes-1.25, kubernetes-1.15
// takes: 45s
// run by: test:long
import assert from "node:assert/strict";
import { test } from "node:test";
import { createNode, ok, servedCertificate, startControlPlane } from "../harness/lab.ts";
import { assertWhole, CONFS, certificateOf, confPath, json, LEAF_FILES, timeLeft } from "./tree.ts";

for (const [version, expected] of [
  ["1.25.3", 10],
  ["1.29.4", 11],
  ["1.34.3", 11],
]) {
  test(`a tree from kubeadm ${version} renews with its identities, and kubeadm can renew it afterwards`, async () => {
    const node = await createNode({ version });
    const leaves = [...Object.keys(LEAF_FILES), ...CONFS.filter((name) => node.exists(confPath(name)))];
    const identity = () =>
      leaves.map((name) => {
        const { subject, issuer, subjectAltName, keyUsage } = certificateOf(node, name);
        return { subject, issuer, subjectAltName, keyUsage };
      });
    const before = identity();
    assert.deepEqual((await json(node, "renew", "--if-due")).renewed, []);
    const { renewed, restarted } = await json(node, "renew", "--validity", "2h");
    assert.equal(renewed.length, expected);
    assert.deepEqual(
      restarted.map(({ component }) => component),
      ["kube-controller-manager", "kube-scheduler"],
    );
    assert.deepEqual(identity(), before);
    assertWhole(node);

    await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));
    for (const name of leaves) assert.ok(timeLeft(node, name) > 300 * 86_400_000, name);
    assertWhole(node);
  });
}

test("on 1.15, where nothing reloads, every consumer restarts and the API server serves its new certificate", async () => {
  const node = await createNode({ version: "1.15.4" });
  // On a busy machine these would lose their leases while the API server is away, and restart by themselves.
  for (const name of ["kube-controller-manager", "kube-scheduler"]) node.setFlags(name, { "leader-elect": "false" });
  const plane = await startControlPlane(node);
  const { restarted } = await json(node, "renew", "--validity", "15m", "--keep-key");
  assert.deepEqual(plane.restarts.slice(-3), ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]);
  assert.deepEqual(
    restarted,
    plane.restarts.map((component) => ({ component, confirmed: true })),
  );
  assert.equal(
    (await servedCertificate(node.address, 6443)).serialNumber,
    certificateOf(node, "apiserver").serialNumber,
  );
  assert.match(await ok(node.kubectl(["get", "--raw", "/version"])), /v1\.15\.4/);
  await plane.stop();
});

test("an image tag that tells no version restarts every consumer", async () => {
  const node = await createNode();
  for (const component of ["etcd", "kube-apiserver"]) {
    const path = `/etc/kubernetes/manifests/${component}.yaml`;
    node.write(path, node.read(path).replace(/(image: .*):.*/, "$1:latest"));
  }
  assert.equal((await json(node, "renew")).restarted.length, 4);
});
