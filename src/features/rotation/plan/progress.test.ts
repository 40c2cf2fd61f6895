// Whole clusters, with the agents' and the controller's code, are in test/rotation/simulation.test.ts.
import assert from "node:assert/strict";
import { test } from "node:test";
import { blockers, unfinishedControlPlanes } from "./gate.ts";
import { planProgress, stageFor } from "./progress.ts";

const changes = [{ name: "ca", old: "old", next: "new" }];
const FILES = {
  prepare: { stores: [["old"]], signers: ["old"] },
  trust: { stores: [["new", "old"]], signers: ["old"] },
  switch: { stores: [["new", "old"]], signers: ["new"] },
  retire: { stores: [["new"]], signers: ["new"] },
  revert: { stores: [["new", "old"]], signers: ["old"] },
  withdraw: { stores: [["old"]], signers: ["old"] },
};
const plane = (name, status?) => ({ name, controlPlane: true, status });
const worker = (name, status?) => ({ name, controlPlane: false, status });
const done = (stage, more = {}) => ({ stage, complete: true, seen: FILES[stage], ...more });
const waitsFor = (stage, others, own?) => blockers(stage, others, { changes, own }).map(({ name }) => name);
const plan = (members, goal, more = {}) => planProgress({ members, changes, ...more }, goal);

test("the gate goes by what a node's files show, whatever stage it names", () => {
  const oneStoreLacks = { stores: [["new", "old"], ["old"]], signers: ["old"] };
  const oneCertificateIsOld = { ...FILES.switch, signers: ["new", "old"] };
  const others = [worker("a", done("switch", { seen: oneStoreLacks })), worker("b", { seen: FILES.trust })];
  assert.deepEqual(waitsFor("switch", others), ["a"]);
  const later = [
    plane("c", done("retire", { seen: oneCertificateIsOld })),
    worker("d", done("trust", { seen: FILES.switch })),
  ];
  assert.deepEqual(waitsFor("retire", later), ["c"]);
});

test("a node with other new keys lets nobody switch", () => {
  const seen = { stores: [["another", "old"]], signers: ["old"] };
  assert.deepEqual(waitsFor("switch", [plane("a", done("trust", { seen }))]), ["a"]);
});

test("files that processes have yet to load do not count, nor those of a node on its way back", () => {
  const others = [plane("a", done("trust", { complete: false })), plane("b", done("revert"))];
  assert.deepEqual(waitsFor("switch", [...others, plane("c", done("switch", { complete: false }))]), ["a", "b"]);
});

test("a worker has no part in a rotation that leaves the cluster CA alone", () => {
  const context = { changes: [{ ...changes[0], name: "sa" }] };
  assert.deepEqual(blockers("switch", [worker("a"), plane("b")], context), [plane("b")]);
});

test("only a control-plane node closes the way back, as soon as it is about to retire", () => {
  const aboutTo = done("retire", { complete: false, seen: FILES.switch });
  assert.deepEqual(waitsFor("revert", [worker("a", done("retire")), plane("b", aboutTo)]), ["b"]);
  assert.deepEqual(waitsFor("withdraw", [worker("a", done("retire"))], done("revert", { hasSwitched: true })), []);
});

test("withdraw waits for a silent or lagging worker only if the new CA has signed", () => {
  const others = [worker("silent"), worker("lagging", done("trust")), worker("back", done("revert"))];
  assert.deepEqual(waitsFor("withdraw", others, done("revert")), []);
  assert.deepEqual(waitsFor("withdraw", others, done("revert", { hasSwitched: true })), ["silent", "lagging"]);
});

test("a node tidies up only when no control-plane node trusts the CA that goes", () => {
  const others = [
    plane("a", done("retire", { seen: FILES.switch })),
    plane("b"),
    plane("c", done("retire")),
    worker("d"),
  ];
  assert.deepEqual(unfinishedControlPlanes("retire", others, { changes }), others.slice(0, 2));
});

test("nothing begins while a node is silent or unfit", () => {
  const fit = { seen: FILES.prepare };
  const members = [plane("cp1", fit), worker("silent"), { ...worker("unfit", fit), problem: "no" }];
  const { state, turn, awaited } = plan(members, {}, { changes: [] });
  assert.deepEqual([state, turn, awaited], ["starting", undefined, ["silent", "unfit"]]);
});

test("an abort comes too late once a control-plane node has begun retire, even if its Node is gone", () => {
  const [first, second] = [plane("cp1", done("retire", { complete: false })), plane("cp2", done("switch"))];
  const { stage, turn } = plan([first, second], { abort: true });
  assert.deepEqual([stage, turn], ["retire", "cp1"]);
  assert.equal(plan([second], { abort: true }, { departed: [first] }).stage, "retire");
});

test("no turn goes to a node that the gate would hold", () => {
  const members = [plane("cp1", done("switch")), plane("cp2", done("trust")), worker("late", { seen: FILES.prepare })];
  const { turn, awaited, workers } = plan(members, {}, { turn: "cp2" });
  assert.deepEqual([turn, awaited, workers], [undefined, ["late"], "trust"]);
});

test("an assignment can take a node neither past until nor back without an abort", () => {
  const assigned = (stage, goal) => stageFor(plane("cp1", done("trust")), { stage, turn: "cp1" }, goal);
  assert.deepEqual([assigned("switch", {}), assigned("switch", { until: "trust" })], ["switch", undefined]);
  assert.deepEqual([assigned("revert", { abort: true }), assigned("revert", {})], ["revert", undefined]);
});
