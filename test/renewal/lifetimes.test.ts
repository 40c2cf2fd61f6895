// needs: control-plane
// takes: 295s
// run by: test:long
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { logged, startAgent } from "../agent/running.ts";
import { requireWorkingControllers, startKubeletServer } from "../agent/workload.ts";
import { createNode, ok, startControlPlane, startRequestLoop, until } from "../harness/lab.ts";
import { CONFS, certificateOf, timeLeft } from "../node/tree.ts";

// Here the controller-manager runs all its controllers.
delete process.env.LAB_LEAN;

const LEAVES = ["apiserver", "apiserver-etcd-client", "etcd/server", "etcd/peer", "front-proxy-client"];

test("a control plane lives through three lifetimes of 90-second certificates", async () => {
  const node = await createNode({ kubelet: true });
  const plane = await startControlPlane(node, { fill: true });
  const pids = ["etcd", "kube-apiserver"].map((name) => plane.pid(name));
  const loop = await startRequestLoop(node, { kubeconfig: "/etc/kubernetes/admin.conf", writes: true, interval: 400 });
  const kubelet = await startKubeletServer(node);
  await (await kubelet.startLoop()).stop();

  const agent = startAgent(node, ["--validity", "90s"]);
  await agent.printed(/"renewed"/);
  // The API server cuts the requests that are under way when it loads a new certificate for kubelets. So these pause
  // for its renewal, with six minutes left, and resume as soon as the agent has reported that.
  const toKubelet = (async () => {
    const name = "apiserver-kubelet-client";
    const before = await kubelet.startLoop();
    await sleep(timeLeft(node, name) - 375_000);
    await before.stop();
    const renewals = () => logged(agent, "renewed").filter(({ certificate }) => certificate === name);
    await until(() => renewals().length === 2, `the second renewal of ${name}`, 120_000);
    return [before, await kubelet.startLoop()];
  })();
  const seen = new Map([...LEAVES, ...CONFS].map((name) => [name, new Set<string>()]));
  for (const end = Date.now() + 270_000; Date.now() < end; await sleep(2000)) {
    for (const [name, serials] of seen) {
      const left = timeLeft(node, name);
      assert.ok(left > 0 && left <= 90_000, `${name} has ${left} ms left`);
      serials.add(certificateOf(node, name).serialNumber);
    }
  }
  for (const each of await toKubelet) assert.deepEqual((await each.stop()).failures, []);
  await requireWorkingControllers(node, "last");

  assert.deepEqual((await loop.stop()).failures, []);
  assert.equal(kubelet.serials.size, 3);
  assert.deepEqual(await loop.lostWrites(), []);
  assert.ok(loop.requests > 300, `only ${loop.requests} requests`);
  for (const [name, serials] of seen) assert.ok(serials.size >= 5, `${name} had only ${serials.size} certificates`);
  assert.deepEqual([plane.pid("etcd"), plane.pid("kube-apiserver")], pids);
  assert.deepEqual([...new Set(plane.restarts)], ["kube-controller-manager", "kube-scheduler"]);
  assert.deepEqual(plane.crashes, []);
  assert.deepEqual(logged(agent, "failed"), []);
  assert.match(agent.stderr, /apiserver-kubelet-client is reread only every 5m, so it gets 9m instead of 1m30s/);
  await ok(node.etcdctl(["endpoint", "health"]));
  assert.equal((await agent.stop(15_000)).status, 0);
  await plane.stop();
});
