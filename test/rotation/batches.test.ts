// takes: 15s
// Workers' batches, one case at a time, in a simulated cluster. Its oracle checks their size and the Services.
import assert from "node:assert/strict";
import { afterEach, test } from "node:test";
import { MINUTE } from "../../src/core/base/duration.ts";
import { SimulatedCluster } from "./simulation/cluster.ts";
import { forge } from "./simulation/scenario.ts";
import { Workloads } from "./simulation/workloads.ts";

let cluster: SimulatedCluster;
afterEach(() => cluster.close());

function start(workers: number, spec: object = {}, status?: object): Workloads {
  cluster = new SimulatedCluster({ controlPlanes: 1, workers });
  cluster.workloads = new Workloads(cluster);
  cluster.declare("one", spec, status);
  return cluster.workloads;
}

const stageOf = (name: string): string | undefined => cluster.node(name).state?.stage;

for (const [workers, maxUnavailable, most] of [
  [4, undefined, 1],
  [21, undefined, 2],
  [5, 3, 3],
  [5, "50%", 2],
] as const) {
  test(`of ${workers} workers, ${most} go at once with maxUnavailable ${maxUnavailable}`, async () => {
    const workloads = start(workers, { maxUnavailable });
    assert.equal((await cluster.reaches("one", "Rotated")).batch, undefined);
    assert.equal(workloads.mostDisturbed, most);
  });
}

test("a rotation that kubetrust 0.1.0 began takes all workers at once", async () => {
  const workloads = start(4, {}, { state: "Progressing", stage: "prepare" });
  await cluster.reaches("one", "Rotated");
  assert.equal(workloads.mostDisturbed, 4);
});

test("a Service on several nodes keeps a ready endpoint, and one on a single node holds nothing up", async () => {
  const workloads = start(4, { maxUnavailable: "100%" });
  workloads.addService("pair", ["worker1", "worker2"]);
  workloads.addService("single", ["worker3"]);
  await cluster.until(() => cluster.status("one").batch?.nodes.length);
  assert.deepEqual(cluster.status("one").batch.nodes, ["worker1", "worker3", "worker4"]);
  await cluster.reaches("one", "Rotated");
});

test("a pod that does not come back holds the next batch and the control plane, whoever leads", async () => {
  const workloads = start(2, { progressDeadline: "5m" });
  workloads.broken.add("worker1");
  await cluster.until(() => stageOf("worker1") === "trust");
  await cluster.runFor(MINUTE);
  cluster.replaceController();
  const { reason, message, waitingFor } = await cluster.reaches("one", "Held", 7 * MINUTE);
  assert.deepEqual([reason, waitingFor[0]], ["PodsNotReady", "worker1"]);
  assert.match(message, /apps\/on-worker1 on worker1 /);
  assert.deepEqual([stageOf("worker2"), stageOf("cp1")], ["prepare", "trust"]);

  workloads.broken.clear();
  workloads.broken.add("worker2");
  workloads.setReady("worker1", true);
  await cluster.until(() => stageOf("worker2") === "trust");
  assert.match((await cluster.reaches("one", "Held")).message, /apps\/on-worker2 on worker2 /);
  assert.equal(stageOf("cp1"), "trust");
  cluster.patch("one", { ignore: ["pod/apps/on-worker2"] });
  await cluster.reaches("one", "Rotated");
});

test("a pod that was not Ready before is not waited for, and the last ready endpoint of its Service is spared", async () => {
  const workloads = start(2);
  workloads.addService("pair", ["worker1", "worker2"]);
  workloads.setReady("worker2", false, new Date(Date.now() - MINUTE));
  await cluster.until(() => stageOf("worker2") === "trust");
  const { reason, message } = await cluster.reaches("one", "Held");
  assert.deepEqual([reason, stageOf("worker1")], ["LastReadyEndpoint", "prepare"]);
  assert.match(message, /apps\/pair on worker1 /);
  cluster.patch("one", { ignore: ["service/apps/pair"] });
  await cluster.reaches("one", "Rotated");
});

test("nor is one that was Ready only for a moment after its kubelet's restart", async () => {
  const workloads = start(2);
  workloads.setReady("worker1", false, new Date(Date.now() - MINUTE));
  await cluster.until(() => stageOf("worker1") === "trust");
  for (const isReady of [true, false]) workloads.setReady("worker1", isReady);
  await cluster.until(() => stageOf("worker2") === "trust", 5 * MINUTE);
  await cluster.reaches("one", "Rotated");
});

test("neither a pod nor a Service stops an abort", async () => {
  const workloads = start(3);
  workloads.addService("pair", ["worker1", "worker2"]);
  await cluster.until(() => stageOf("cp1") === "switch");
  for (const name of ["worker1", "worker3"]) workloads.broken.add(name);
  await cluster.until(() => cluster.status("one").reason === "PodsNotReady");
  cluster.patch("one", { abort: true });
  await cluster.until(() => stageOf("cp1") === "revert", MINUTE);
  await cluster.reaches("one", "Aborted", 10 * MINUTE);
});

test("a worker whose report claims too much corrects it, and gets its place in an abort", async () => {
  start(2, { maxUnavailable: 2 });
  await cluster.until(() => stageOf("cp1") === "switch");
  await cluster.until(() => cluster.node("worker2").state?.switchedAt && !cluster.status("one").batch.stage);
  cluster.node("worker2").isUnprotected = true;
  await forge(cluster, "worker2", "retire");
  cluster.patch("one", { abort: true });
  await cluster.reaches("one", "Aborted");
});

test("dead workers give up their places, are the ones that are named, and get a place when they are back", async () => {
  start(4);
  await cluster.until(() => stageOf("cp1") === "trust");
  const dead = ["worker1", "worker2"].map((name) => cluster.node(name));
  for (const node of dead) cluster.kill(node);
  await cluster.until(() => stageOf("worker4") === "trust");
  const { reason, message } = await cluster.reaches("one", "Held");
  assert.equal(reason, "NodesStalled");
  assert.match(message, /^no progress on worker1, worker2 for 15m/);
  cluster.boot(dead[1]);
  await cluster.until(() => stageOf("worker2") === "trust");
  dead[0].isGivenUp = true;
  cluster.patch("one", { ignore: ["worker1"] });
  await cluster.reaches("one", "Rotated");
});
