// takes: 15s
// What can befall a rotation of several nodes, one case at a time, in a simulated cluster. Its oracle checks every link
// after every step, and that "Rotated" and "Aborted" are true.
import assert from "node:assert/strict";
import { afterEach, test } from "node:test";
import { UnsecuredJWT } from "jose";
import { formatTime, HOUR, later, MINUTE, YEAR } from "../../src/core/base/duration.ts";
import { find } from "../../src/core/trust/model.ts";
import { reportStage } from "../../src/features/rotation/cluster/peers.ts";
import { digestOf, sealKeys, signOffer } from "../../src/features/rotation/cluster/sealing.ts";
import { holdBefore } from "../../src/features/rotation/holds.ts";
import { newRotation } from "../../src/features/rotation/node/start.ts";
import { signSuccessors } from "../../src/features/rotation/plan/succession.ts";
import { makeAuthority, newKey } from "../harness/pki.ts";
import { SimulatedCluster } from "./simulation/cluster.ts";
import { FIRST_KEYS } from "./simulation/nodes.ts";
import { forge } from "./simulation/scenario.ts";

const ANNOTATION = "kubetrust.dev/rotation";
const firstCa = find(FIRST_KEYS, "authority", "ca");
let cluster: SimulatedCluster;
afterEach(() => cluster.close());

function start(controlPlanes: number, workers: number, spec?: object, status?: object) {
  cluster = new SimulatedCluster({ controlPlanes, workers });
  if (spec) cluster.declare("one", spec, status);
  return cluster.nodes;
}

const hasCompleted = (node, stage) => node.state?.stage === stage && node.state.completedAt;
const reportOf = (name) => cluster.api.get("carotationreports", name)?.report;
const annotationOf = (name) => cluster.api.get("nodes", name).metadata.annotations?.[ANNOTATION];
const annotate = (name, value) =>
  cluster.api.merge("nodes", name, { metadata: { annotations: { [ANNOTATION]: value } } });
const holdOf = (node, stage, options = {}) => holdBefore(cluster.byHand(node).access(), node.state, stage, options);

/** Every node is rotated by hand through these stages. `changes` go into the rotation. */
async function rotateByHand(stages: string[], changes = {}) {
  const [first, ...others] = cluster.nodes;
  const request = { id: "by-hand", targets: ["ca"], compromised: false, validity: YEAR, now: new Date(), ...changes };
  const state = await newRotation(first.disk, request);
  await signSuccessors(state.rotation);
  await cluster.byHand(first).enter("prepare", { ...state, rotation: { ...state.rotation, ...changes } });
  for (const node of others) await cluster.byHand(node).join(first);
  for (const stage of stages) for (const node of cluster.nodes) await cluster.byHand(node).enter(stage);
}

/** With a leaked CA, the operator carries the new one to each node. */
async function carryKeys() {
  const [first, ...others] = cluster.nodes;
  await cluster.until(() => cluster.status("one").offer);
  for (const node of others) await cluster.byHand(node).join(first);
}

test("a worker that joins between two control-plane nodes' switches goes by who signed its certificate", async () => {
  const [first, second] = start(2, 1, {});
  await cluster.until(() => hasCompleted(first, "switch"));
  cluster.leader = second;
  const late = await cluster.joinWorker("late");
  assert.notEqual(find(late.disk, "authority", "ca").certificate.keyId, firstCa.certificate.keyId);
  await cluster.until(() => late.state);
  assert.equal(late.state.stage, "trust");
  await cluster.reaches("one", "Rotated");
});

const offerOfPresentKeys = (id, old) =>
  signOffer({ id, compromised: true, authorities: [{ name: "ca", old, next: firstCa }] }, old.key);
const presentKeysAsNew = {
  unsigned: async () => new UnsecuredJWT({ keys: { ca: firstCa.certificate.keyId } }).encode(),
  "signed with the leaked key": (id) => offerOfPresentKeys(id, firstCa),
  "as the successor of a CA that was made up": (id) => offerOfPresentKeys(id, makeAuthority()),
};
for (const [how, offerFor] of Object.entries(presentKeysAsNew)) {
  test(`an offer of the present keys, ${how}, is not taken from a report`, async () => {
    const nodes = start(1, 1, { compromised: true });
    const rotation = cluster.api.get("carotations", "one").metadata.uid;
    cluster.stopAgent(nodes[0]);
    cluster.api.put("carotationreports", {
      metadata: { name: "cp1" },
      report: { rotation, offer: await offerFor(rotation) },
    });
    await cluster.runFor(MINUTE);
    assert.deepEqual([cluster.status("one").reason, cluster.status("one").offer], ["NodesUnverified", undefined]);
  });

  test(`nor, ${how} and put in the status, does it make a node say that it has rotated`, async () => {
    start(1, 1, { compromised: true });
    cluster.controller = undefined;
    const offer = await offerFor(cluster.api.get("carotations", "one").metadata.uid);
    const status = { observedGeneration: 1, stage: "retire", workers: "retire", controlPlanes: ["cp1"], offer };
    cluster.api.merge("carotations", "one", { status });
    await cluster.runFor(MINUTE);
    for (const name of ["cp1", "worker1"]) {
      assert.deepEqual([reportOf(name).stage, reportOf(name).ended], [undefined, undefined]);
    }
  });
}

test("whoever has the leaked key can't hand a node a CA by passing that key off as the new one", async () => {
  const [node] = start(1, 0, { compromised: true, targets: ["ca", "etcd-ca"] });
  cluster.controller = undefined;
  const id = cluster.api.get("carotations", "one").metadata.uid;
  const theirs = { name: "etcd-ca", old: find(FIRST_KEYS, "authority", "etcd-ca"), next: makeAuthority("theirs") };
  const rotation = { id, compromised: true, authorities: [{ name: "ca", old: firstCa, next: firstCa }, theirs] };
  const offer = await signOffer(rotation, firstCa.key);
  const status = { observedGeneration: 1, stage: "trust", turn: "cp1", controlPlanes: ["cp1"], offer };
  cluster.api.merge("carotations", "one", { status });
  await cluster.until(() => reportOf("cp1")?.request);
  const { request } = reportOf("cp1");
  const report = { rotation: id, sealed: await sealKeys(rotation, request, undefined), sealedFor: digestOf(request) };
  cluster.api.put("carotationreports", { metadata: { name: "theirs" }, report });
  cluster.api.merge("carotations", "one", { status: { request, sealedBy: "theirs" } });
  await cluster.runFor(MINUTE);
  assert.match(reportOf("cp1").problem, /^the sealed keys in the API are not those/);
  assert.equal(node.state, undefined);
});

for (const [whose, key, compromised] of [
  ["nobody", undefined, false],
  ["a stranger", newKey(), false],
  ["the leaked key", firstCa.key, true],
]) {
  test(`a control-plane node's progress that ${whose} has signed moves neither the controller nor a node`, async () => {
    const [first, second] = start(2, 0, { compromised, until: "trust" });
    if (compromised) await carryKeys();
    await cluster.reaches("one", "Paused");
    cluster.stopAgent(second);
    await forge(cluster, "cp2", "switch", key);
    cluster.patch("one", { until: null });
    await cluster.runFor(MINUTE);
    assert.match(cluster.status("one").message, /^the report of cp2 can't be verified/);
    assert.equal(first.state.stage, "trust");
    assert.match((await holdOf(first, "switch")).message, /the progress of cp2 is not signed/);
    cluster.startAgent(second);
    await cluster.reaches("one", "Rotated");
  });
}

test("signed progress counts for one node, one Node object and one rotation", async () => {
  const [first] = start(3, 0);
  await rotateByHand(["trust"]);
  const genuine = annotationOf("cp2");
  assert.equal(await holdOf(first, "switch"), undefined);
  for (const forged of [annotationOf("cp3"), genuine.replace("by-hand", "other"), genuine.replace(/ \S+$/, "")]) {
    annotate("cp2", forged);
    assert.deepEqual((await holdOf(first, "switch")).nodes, ["cp2"]);
  }
  const { labels } = cluster.api.get("nodes", "cp2").metadata;
  cluster.api.delete("nodes", "cp2");
  cluster.register(cluster.node("cp2"), labels);
  annotate("cp2", genuine);
  assert.deepEqual((await holdOf(first, "switch")).nodes, ["cp2"]);
});

test("unsigned annotations count in a rotation that kubetrust 0.1.0 began", async () => {
  const [first] = start(2, 1);
  await rotateByHand(["trust"], { signedProgress: undefined });
  for (const name of ["cp2", "worker1"]) annotate(name, `by-hand trust ${formatTime(new Date())}`);
  assert.equal(await holdOf(first, "switch"), undefined);
  await cluster.byHand(first).enter("switch");
  assert.deepEqual((await holdOf(first, "retire")).nodes, ["cp2", "worker1"]);
  assert.match(annotationOf("cp1"), /^by-hand switch \d{4}-\S+Z \S+$/);
});

test("taking the mark of signed progress from the status does not make a node believe unsigned progress", async () => {
  const [first, second] = start(2, 0, { until: "trust" });
  await cluster.reaches("one", "Paused");
  cluster.stopAgent(second);
  cluster.api.merge("carotations", "one", { spec: { until: null }, status: { signedProgress: null } });
  await forge(cluster, "cp2", "switch");
  await cluster.runFor(MINUTE);
  assert.match(cluster.status("one").message, /^cp1: .*the progress of cp2 is not signed/);
  assert.equal(first.state.stage, "trust");
});

for (const compromised of [false, true]) {
  for (const [spec, ending] of [
    [{ until: null }, "Rotated"],
    [{ abort: true }, "Aborted"],
  ]) {
    test(`a control-plane node that joins after switch takes part, until ${ending}${compromised ? ", of leaked keys" : ""}`, async () => {
      start(1, 0, { targets: ["ca", "etcd-ca", "sa"], until: "switch", compromised });
      await cluster.reaches("one", "Paused");
      const late = cluster.joinControlPlane("cp2");
      await cluster.until(() => reportOf("cp2")?.stage);
      assert.deepEqual([reportOf("cp2").stage, late.state.stage], ["switch", "switch"]);
      cluster.patch("one", spec);
      assert.equal((await cluster.reaches("one", ending)).completed, "2/2");
    });
  }
}

test("with a leaked CA, a worker that joins with both needs nothing by hand, and a control-plane node says what it needs", async () => {
  const [first] = start(1, 0, { compromised: true, until: "trust" });
  await cluster.reaches("one", "Paused");
  const [, late] = [await cluster.joinWorker("worker"), cluster.joinControlPlane("cp2")];
  await cluster.until(() => /^cp2: it needs the new keys by hand/.test(cluster.status("one").message), MINUTE);
  await cluster.byHand(late).join(first);
  cluster.patch("one", { until: null });
  assert.equal((await cluster.reaches("one", "Rotated")).completed, "3/3");
});

test("a control-plane node does not become a worker, whose word needs no signature, by losing its label", async () => {
  const [first, second] = start(2, 0, { until: "prepare" });
  await cluster.reaches("one", "Paused");
  cluster.stopAgent(second);
  cluster.api.merge("nodes", "cp2", { metadata: { labels: null } });
  await forge(cluster, "cp2", "switch");
  cluster.patch("one", { until: null });
  await cluster.runFor(MINUTE);
  assert.deepEqual([cluster.status("one").reason, first.state.stage], ["NodesUnverified", "prepare"]);
});

test("of two CARotations that are created together, one runs and the other follows it", async () => {
  start(2, 1);
  cluster.interleaving = 0.9;
  cluster.declare("second", { until: "trust" });
  // The controller has begun a pass over one when it hears of the other.
  await cluster.until(() => cluster.controller.isPaused);
  cluster.declare("first", { until: "trust" });
  await cluster.runFor(MINUTE);
  const [running, queued] = ["first", "second"].sort((name) => (cluster.status(name).state === "Queued" ? 1 : -1));
  assert.deepEqual([cluster.status(running).state, cluster.status(queued).state], ["Paused", "Queued"]);
  cluster.patch(running, { until: null });
  await cluster.reaches(running, "Rotated");
  await cluster.reaches(queued, "Paused");
});

test("two CARotations that both have a stage do not block each other", async () => {
  start(1, 1);
  for (const name of ["b", "a"]) cluster.declare(name, {}, { state: "Held", stage: "prepare", observedGeneration: 1 });
  assert.equal((await cluster.reaches("b", "Queued")).stage, undefined);
  await cluster.reaches("a", "Rotated");
});

for (const name of ["cp2", "worker1"]) {
  test(`${name}'s progress is written anew when its Node registers again, and when its report is deleted`, async () => {
    start(2, 1, { until: "trust" });
    await cluster.reaches("one", "Paused");
    cluster.api.delete("nodes", name);
    cluster.register(cluster.node(name));
    await cluster.until(() => annotationOf(name), MINUTE);
    await cluster.reaches("one", "Paused");
    cluster.api.delete("carotationreports", name);
    await cluster.until(() => reportOf(name), MINUTE);
    cluster.patch("one", { until: null });
    assert.equal((await cluster.reaches("one", "Rotated")).completed, "3/3");
  });

  test(`when ${name} dies, the rotation is Held for it after the deadline, also with a new controller`, async () => {
    start(2, 1, { until: "trust" });
    await cluster.reaches("one", "Paused");
    cluster.kill(cluster.node(name));
    cluster.patch("one", { until: null });
    await cluster.runFor(10 * MINUTE);
    assert.equal(cluster.status("one").state, "Progressing");
    cluster.replaceController();
    const { reason, message, waitingFor } = await cluster.reaches("one", "Held", 8 * MINUTE);
    assert.deepEqual([reason, waitingFor], ["NodesStalled", [name]]);
    assert.match(message, new RegExp(`^no progress on ${name} for 15m`));
    cluster.boot(cluster.node(name));
    await cluster.reaches("one", "Rotated");
  });
}

test("the last message names the nodes that were given up, and the control-plane nodes that left", async () => {
  start(2, 2, { until: "trust" });
  await cluster.reaches("one", "Paused");
  cluster.remove(cluster.node("cp2"));
  cluster.kill(Object.assign(cluster.node("worker2"), { isGivenUp: true }));
  cluster.patch("one", { until: null, ignore: ["worker2", "legacy-tokens"] });
  assert.match((await cluster.reaches("one", "Rotated")).message, /^every other node .* old keys: cp2, worker2$/);
});

test("a deadline that the schema allows and that is too long holds a rotation, and says so", async () => {
  start(1, 0, { progressDeadline: "999y" });
  await cluster.until(() => cluster.status("one").state === "Held", MINUTE);
  assert.match(cluster.status("one").message, /999y is longer than the limit/);
  cluster.patch("one", { progressDeadline: "99y" });
  await cluster.reaches("one", "Rotated");
});

test("a node that waits for a good reason is not taken for dead, until it dies", async () => {
  const [first] = start(1, 0, { settle: "24h" });
  await cluster.runFor(HOUR);
  assert.equal(cluster.status("one").reason, "NodesHeld");
  cluster.kill(first);
  await cluster.until(() => cluster.status("one").reason === "NodesStalled", 10 * MINUTE);
});

test("when the only holder of the new keys dies, it is named; when it leaves, an abort ends the rotation", async () => {
  const [first] = start(2, 1, {});
  await cluster.until(() => cluster.status("one").offer);
  cluster.kill(first);
  assert.match((await cluster.reaches("one", "Held")).message, /^no progress on cp1 .* hand the keys to cp2/);
  cluster.remove(first);
  await cluster.until(() => cluster.status("one").reason === "KeysLost", MINUTE);
  assert.match(cluster.status("one").message, /^cp1 made the new keys, and no node that takes part has them/);
  cluster.patch("one", { abort: true });
  await cluster.reaches("one", "Aborted");
});

test("a worker that says retire blocks no abort, with agents or by hand", async () => {
  const [first, liar] = start(1, 2, { until: "switch" });
  await cluster.reaches("one", "Paused");
  cluster.stopAgent(liar);
  liar.isUnprotected = true;
  await forge(cluster, "worker1", "retire");
  assert.equal(await holdOf(first, "revert"), undefined);
  cluster.patch("one", { abort: true });
  assert.match((await cluster.reaches("one", "Aborted")).message, /must join the cluster again: worker1$/);
});

test("an abort by hand waits for a worker that joined after switch", async () => {
  const [first] = start(1, 0);
  await rotateByHand(["trust", "switch"]);
  const late = await cluster.joinWorker("late");
  await cluster.byHand(first).enter("revert");
  assert.deepEqual((await holdOf(first, "withdraw")).nodes, ["late"]);
  await cluster.byHand(late).join(first);
  assert.deepEqual((await holdOf(first, "withdraw")).nodes, ["late"]);
  await cluster.byHand(late).enter("revert");
  assert.equal(await holdOf(first, "withdraw"), undefined);
  await cluster.byHand(first).enter("withdraw");
});

test("of two nodes that set out at once to retire and to revert, not both go", async () => {
  const nodes = start(2, 0);
  await rotateByHand(["trust", "switch"]);
  const holds = ["retire", "revert"].map((stage, index) => {
    const { graph, api } = cluster.byHand(nodes[index]).access();
    const announce = (next) => api((client) => reportStage(client, graph, nodes[index].state, next));
    return holdOf(nodes[index], stage, { announce });
  });
  assert.notDeepEqual(await Promise.all(holds), [undefined, undefined]);
});

test("a deposed leader's late write does not bring an older turn back", async () => {
  start(2, 0, { until: "trust" });
  await cluster.until(() => reportOf("cp1")?.offer);
  const deposed = cluster.controller;
  for (const informer of deposed.informers) informer.sync();
  cluster.controller = undefined;
  cluster.replaceController();
  await cluster.reaches("one", "Paused");
  const [current, sent] = [cluster.status("one"), cluster.api.calls.length];
  await deposed.step();
  assert.ok(cluster.api.calls.slice(sent).some(({ method }) => method === "PATCH"));
  assert.deepEqual(cluster.status("one"), current);
});

test("times from a clock that was years ahead delay a rotation by one wait at most", async () => {
  const [first, second] = start(2, 1, { until: "switch", settle: "30m" });
  await cluster.reaches("one", "Paused");
  const ahead = formatTime(later(new Date(), 5 * YEAR));
  for (const node of [first, second]) node.state = { ...node.state, switchedAt: ahead, completedAt: ahead };
  for (const name of ["cp1", "cp2"])
    annotate(
      name,
      annotationOf(name)
        .replace(/ \d{4}-\S+/, ` ${ahead}`)
        .replace(/ \S+$/, ""),
    );
  cluster.patch("one", { until: null });
  await cluster.runFor(20 * MINUTE);
  assert.equal(first.state.stage, "switch");
  await cluster.reaches("one", "Rotated");
});

test("a deadline does not count from a time in the future", async () => {
  const [first] = start(1, 0, { until: "trust" });
  await cluster.reaches("one", "Paused");
  cluster.kill(first);
  cluster.patch("one", { until: null });
  await cluster.reaches("one", "Progressing");
  cluster.api.merge("carotations", "one", { status: { lastProgressTime: formatTime(later(new Date(), YEAR)) } });
  await cluster.reaches("one", "Held");
});

test("a rotation that is held only by time is Waiting, and one that needs the user is not", async () => {
  start(1, 1, { settle: "30m" });
  const waiting = () => cluster.status("one").conditions.find(({ type }) => type === "Waiting").status;
  await cluster.until(() => /spec\.settle/.test(cluster.status("one").message ?? ""));
  assert.deepEqual([cluster.status("one").state, waiting(), reportOf("cp1").waiting], ["Held", "True", true]);
  await cluster.reaches("one", "Rotated", HOUR);
  assert.equal(waiting(), "False");
  cluster.close();

  start(2, 0, { compromised: true });
  await cluster.until(() => /by hand/.test(cluster.status("one").message ?? ""));
  assert.deepEqual([cluster.status("one").reason, waiting()], ["NodesHeld", "False"]);
});
