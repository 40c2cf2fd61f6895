// needs: control-plane, etcd-3.5
// takes: 40s
// run by: test:long
// Three etcd members whose client ports serve only gRPC. The tests share them, in order.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { type ControlPlane, createNode, type LabNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { json } from "./tree.ts";

const nodes: LabNode[] = [];
let planes: ControlPlane[];
const isHealthy = (node: LabNode) => ok(node.etcdctl(["endpoint", "health"])).then(() => true);
const healthy = () => Promise.all(nodes.map((node) => until(() => isHealthy(node), `the etcd of ${node.name}`)));

before(async () => {
  for (const n of [1, 2, 3]) {
    const machine = { name: `cp${n}`, address: `198.51.100.1${n}`, ownNetwork: true };
    nodes.push(await createNode({ ...machine, sharesCAsWith: nodes[0] }));
  }
  const members = nodes.map((node) => `${node.name}=https://${node.address}:2380`).join(",");
  for (const node of nodes) {
    const url = `${node.name === "cp2" ? "http" : "https"}://127.0.0.1:2382`;
    node.setFlags("etcd", { "initial-cluster": members, "listen-client-http-urls": url });
  }
  planes = await Promise.all(nodes.map((node) => startControlPlane(node, { components: ["etcd"] })));
  await healthy();
});
after(() => Promise.all(planes.map((plane) => plane.stop())));

test("a member's restart is waited for, and a rotation sees which clients it accepts", async () => {
  assert.deepEqual((await json(nodes[0], "restart", "etcd")).restarted, [{ component: "etcd", confirmed: true }]);
  await healthy();
  await ok(nodes[0].kubetrust(["rotate-ca", "etcd-ca", "--yes", "--offline", "--until", "trust"]));
  assert.deepEqual(planes[0].restarts, ["etcd", "etcd"]);
  await healthy();
});

test("a member that the quorum depends on stays, and only the one that is down is named", async () => {
  // A member of no known version reloads nothing.
  for (const [index, node] of nodes.slice(0, 2).entries()) {
    const manifest = "/etc/kubernetes/manifests/etcd.yaml";
    node.write(manifest, node.read(manifest).replace(/(image: .*):.*/, "$1:latest"));
    await planes[index].ready();
    await healthy();
  }
  await planes[2].stop();
  nodes.pop();
  await healthy();
  for (const node of nodes) {
    const { owed, restarted } = await json(node, "renew", "etcd-server", "--keep-key");
    assert.deepEqual(restarted, []);
    assert.match(owed[0].obstacle, /no quorum without this node.*not healthy: cp3;/);
  }
});
