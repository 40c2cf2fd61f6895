// needs: control-plane
// takes: 30s
// The kubelet is stopped, and its containers run on. The tests share a node, in order.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { API_ONLY, type ControlPlane, createNode, type LabNode, ok, startControlPlane } from "../harness/lab.ts";
import { certificateOf, json } from "./tree.ts";

const MANIFESTS = "/etc/kubernetes/manifests";
let node: LabNode;
let plane: ControlPlane;
before(async () => {
  node = await createNode({ kubelet: true });
  plane = await startControlPlane(node, { components: [...API_ONLY, "kube-scheduler"], fill: true });
  node.setKubeletUnit("stopped");
});
after(() => plane.stop());

test("a rotation is refused before it writes", async () => {
  const files = node.snapshot("/etc/kubernetes");
  const { status, stderr } = await node.kubetrust(["rotate-ca", "--yes"]);
  assert.equal(status, 1);
  assert.match(stderr, /error: the kubelet is stopped.*\n.*fix: systemctl start kubelet/);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
});

test("a renewal keeps its files, names the kubelet, and does not start it", async () => {
  const [manifests, old] = [node.snapshot(MANIFESTS), certificateOf(node, "scheduler.conf").serialNumber];
  const { status, stderr } = await node.kubetrust(["renew", "scheduler.conf", "kubelet"]);
  assert.equal(status, 0, stderr);
  assert.match(stderr, /kube-scheduler needs a restart \(the kubelet is stopped\).*\n.*fix: systemctl start kubelet/);
  assert.doesNotMatch(stderr, /restarting|waiting|roll/);
  assert.notEqual(certificateOf(node, "scheduler.conf").serialNumber, old);

  for (const args of [["restart"], ["agent", "--once"]]) {
    const result = await node.kubetrust(args);
    assert.equal(result.status, 1, result.stderr);
    assert.match(result.stderr, /kube-scheduler needs a restart.{2,6}the kubelet is stopped/);
  }
  assert.deepEqual([node.snapshot(MANIFESTS), node.systemctlCalls], [manifests, []]);
});

test("once the kubelet runs, only the pod is restarted", async () => {
  node.setKubeletUnit("active");
  assert.deepEqual((await json(node, "restart")).restarted, [{ component: "kube-scheduler", confirmed: true }]);
  assert.deepEqual(node.systemctlCalls, []);
  await ok(node.kubetrust(["restart"]));
});
