// needs: control-plane, haproxy, helm
// takes: 120s
// run by: test:long
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { installChart } from "../harness/chart.ts";
import { createNode, createWorker, ok, openRunbook, registerNode } from "../harness/lab.ts";
import { json } from "../node/tree.ts";
import { casIn } from "../rotation/checks.ts";
import { declareRotation, rotatingAgent } from "../rotation/driven.ts";
import { startSmallCluster } from "./ca-cluster.ts";

const page = openRunbook("rotation-stuck");
let cluster;
let cp1;
let worker;
before(async () => {
  cluster = await startSmallCluster(1);
  [[cp1], [worker]] = [cluster.nodes, cluster.workers];
  // This one is dead: it has a Node, and nothing is ever run on it.
  await registerNode(cp1, await createWorker(cp1, { name: "worker2", address: "198.51.100.29", ownNetwork: true }));
});
after(() => cluster.stop());

const rotate = (on, ...args) => on.kubetrust(["rotate-ca", "--yes", ...args]);
const byHand = ({ script }) => script.startsWith("kubetrust");

async function getStuck() {
  await ok(rotate(cp1, "--until", "trust"));
  worker.write("/root/public.json", await ok(rotate(cp1, "--export-public", "-")));
  await ok(rotate(worker, "--from", "public.json", "--until", "trust"));
  const { status, stderr } = await rotate(cp1, "--resume");
  assert.equal(status, 1);
  page.quotes("Symptom", stderr);
}

async function assertBothHave(cas) {
  for (const node of [cp1, worker]) {
    await page.follow("Check", { node });
    assert.deepEqual(casIn(node), cas);
    await ok(node.kubectl(["get", "node", node.name, "--kubeconfig", "/etc/kubernetes/kubelet.conf"]));
  }
}

test("a rotation by hand that waits for a dead worker says so, and is aborted", async () => {
  const old = casIn(cp1);
  await getStuck();
  const files = cp1.snapshot();
  const { progress, held } = await json(cp1, "rotate-ca", "--status");
  assert.deepEqual([progress, held.nodes], ["waiting", ["worker2"]]);
  assert.equal((await json(cp1, "rotate-ca", "--status", "--ignore", "worker2")).progress, "paused");
  assert.deepEqual(cp1.snapshot(), files);
  await page.follow("The way back", { node: cp1, only: byHand });
  await page.follow("The way back", { node: worker, only: byHand });
  await assertBothHave(old);
});

test("--status says what it could not check on a node whose API server is down", async () => {
  const node = await createNode();
  await ok(rotate(node, "--until", "trust"));
  const { progress, held, unchecked } = await json(node, "rotate-ca", "--status");
  assert.deepEqual([progress, held], ["paused", null]);
  assert.match(unchecked.join(), /^what the rotation waits for: kube-apiserver is not healthy/);
});

test("a rotation by hand is finished without the dead worker, and can't be aborted once retire has begun and failed", async () => {
  const old = casIn(cp1);
  const node = [cp1, worker];
  await getStuck();
  await page.follow(/^(1\. Ask|3\. |4\. )/, { node });
  assert.ok((await json(cp1, "rotate-ca", "--status", "--ignore", "worker2")).held.until);

  // The test does not sit out the five minutes.
  const failed = await rotate(cp1, "--resume", "--ignore", "worker2", "--settle", "1s", "--restart-command", "false");
  assert.equal(failed.status, 1);
  assert.match(await ok(rotate(cp1, "--status")), /is in the middle of retire/);
  page.quotes("The way back", (await rotate(cp1, "--abort")).stderr);
  await page.follow(/^[56]\. /, { node });
  assert.notDeepEqual(casIn(cp1), old);
  await assertBothHave(casIn(cp1));
});

test("a CARotation that is held goes on without that worker, and is aborted", async () => {
  const old = casIn(cp1);
  const options = { node: cp1, env: { KUBECONFIG: "/etc/kubernetes/admin.conf" } };
  const chart = await installChart(cp1, ["caRotation.enabled=true"]);
  const processes = [await chart.start(), rotatingAgent(cp1), rotatingAgent(worker)];
  const rotation = await declareRotation(cp1, "new-ca", { until: "prepare" });
  await rotation.reaches("Held", /reported from worker2 /);
  await page.follow(/^(1\. Read|2\. Start)/, options);
  await rotation.reaches("Paused");
  await page.follow("The way back", { ...options, only: (block) => !byHand(block) });
  await rotation.reaches("Aborted");
  for (const each of processes) await each.stop();
  await assertBothHave(old);
});
