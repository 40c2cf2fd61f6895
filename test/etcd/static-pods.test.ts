// needs: control-plane, etcd-3.5
// takes: 40s
// run by: test:long
// kubeadm's own external etcd: hosts with a kubelet and etcd's manifest, and the CA's key on the first alone.
import assert from "node:assert/strict";
import { readdirSync, rmSync } from "node:fs";
import { test } from "node:test";
import { createNode, type LabNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { exported, held, rotate } from "./hosts.ts";

const KEY = "/etc/kubernetes/pki/etcd/ca.key";

test("a leaked etcd-ca is replaced host by host, with new keys for every certificate", async () => {
  const nodes: LabNode[] = [];
  for (const n of [1, 2, 3])
    nodes.push(
      await createNode({ name: `e${n}`, address: `198.51.100.1${n}`, ownNetwork: true, sharesCAsWith: nodes[0] }),
    );
  const [first, ...others] = nodes as [LabNode, ...LabNode[]];
  for (const node of nodes) {
    node.setFlags("etcd", {
      "initial-cluster": nodes.map(({ name, address }) => `${name}=https://${address}:2380`).join(),
    });
    for (const folder of ["", "/pki", "/manifests"].map((each) => node.path(`/etc/kubernetes${each}`))) {
      for (const name of readdirSync(folder)) if (/^(?!etcd).*\./.test(name)) rmSync(`${folder}/${name}`);
    }
    // The kubelet of such a host stands alone, and has no CA for its clients.
    rmSync(node.path("/var/lib/kubelet"), { recursive: true });
    if (node !== first) rmSync(node.path(KEY));
  }
  const planes = await Promise.all(nodes.map((node) => startControlPlane(node, { components: ["etcd"] })));
  await until(() => ok(first.etcdctl(["put", "kept", "yes"])), "a quorum");
  const oldKey = others[0]!.read("/etc/kubernetes/pki/etcd/peer.key");

  assert.deepEqual((await held(first, "etcd-ca", "--compromised")).nodes, ["e2", "e3"]);
  const file = await exported(first);
  await Promise.all(others.map((node) => ok(rotate(node, "--from", file, "--until", "trust"))));
  for (const node of nodes) await ok(rotate(node, "--resume", "--until", "switch", "--clients-ready"));
  for (const node of nodes) assert.match(await ok(rotate(node, "--resume", "--clients-ready")), /^Rotated etcd-ca/);

  for (const node of nodes) assert.equal(await ok(node.etcdctl(["get", "kept"])), "kept\nyes\n");
  assert.notEqual(others[0]!.read("/etc/kubernetes/pki/etcd/peer.key"), oldKey);
  assert.deepEqual(
    nodes.map((node) => node.exists(KEY)),
    [true, false, false],
  );
  for (const { restarts, crashes } of planes) assert.deepEqual([restarts, crashes], [["etcd", "etcd"], []]);
  await Promise.all(planes.map((plane) => plane.stop()));
});
