import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { permits } from "./gate.ts";
import { isLast, mayFollow, PHASES } from "./model.ts";
import { isWayBack, planProgress, stageFor } from "./progress.ts";

const plane = (name, report?) => ({ name, controlPlane: true, report });
const worker = (name, report?) => ({ name, controlPlane: false, report });
const done = (stage) => ({ stage, complete: true });

const scenarios = fc.record({
  planes: fc.integer({ min: 1, max: 5 }),
  workers: fc.nat(4),
  until: fc.option(fc.constantFrom(...PHASES), { nil: undefined, freq: 2 }),
  abortAt: fc.option(fc.nat(400), { freq: 2 }),
  dice: fc.infiniteStream(fc.nat(999)),
});

test("however steps, late reports and an abort interleave, no node gets ahead and one control plane works at a time", () => {
  const endings = new Set();
  const run = ({ planes, workers, until, abortAt, dice }) => {
    const members = [
      ...Array.from({ length: planes }, (_, index) => plane(`cp${index}`)),
      ...Array.from({ length: workers }, (_, index) => worker(`worker${index}`)),
    ].map((member) => ({ ...member, actual: {}, completed: undefined }));
    let wishes = { until, abort: false };
    let orders = planProgress(members, wishes);
    for (let tick = 0; tick < 5000 && orders.state !== "ended"; tick++) {
      if (tick === abortAt) wishes = { until, abort: true };
      if (tick === abortAt || dice.next().value % 3 === 0) orders = planProgress(members, wishes, orders.turn);
      const member = members[dice.next().value % members.length];
      const { actual, controlPlane, name } = member;
      // A node reports what it has done before it does more, but the others may act first.
      if (member.report !== actual) member.report = actual;
      else if (actual.complete && isLast(actual.stage)) {
        if (orders.workers === actual.stage && !actual.ended) member.actual = { ...actual, ended: true };
      } else if (!actual.stage && isWayBack(orders.stage)) member.actual = { ...done("withdraw"), ended: true };
      else {
        const mayJoin = controlPlane ? orders.turn === name : orders.workers !== undefined;
        const stage = actual.stage ? stageFor(member, actual, orders, wishes) : mayJoin && "prepare";
        if (!stage) continue;
        assert.ok(!actual.stage || mayFollow(actual.stage, actual.complete, stage));
        for (const other of members.filter((each) => each !== member)) {
          assert.ok(
            stage === actual.stage || permits(other.completed, stage),
            `${name} enters ${stage} with ${other.name} at ${other.completed}`,
          );
          assert.ok(!(controlPlane && other.controlPlane && other.actual.complete === false));
        }
        const complete = dice.next().value % 3 > 0;
        member.actual = { stage, complete };
        if (complete) member.completed = stage;
      }
    }
    const ending = `${orders.state} ${orders.stage}`;
    endings.add(ending);
    const expected = until && until !== "retire" ? `paused ${until}` : "ended retire";
    assert.ok(ending === expected || (wishes.abort && ending === "ended withdraw"), ending);
    assert.ok(members.every(({ actual }) => (actual.stage ?? "withdraw") === orders.stage));
  };
  fc.assert(fc.property(scenarios, run), { seed: 7, numRuns: 120 });
  assert.equal(endings.size, 5);
});

test("nothing begins while a node is silent or unfit", () => {
  const members = [plane("cp1", {}), worker("silent"), worker("unfit", { problem: "no" })];
  const { state, turn, awaited } = planProgress(members, {});
  assert.deepEqual([state, turn, awaited], ["starting", undefined, ["silent", "unfit"]]);
});

test("a worker that claims to have retired the old CA does not stop an abort", () => {
  const members = [plane("cp1", done("trust")), worker("liar", done("retire"))];
  assert.equal(planProgress(members, { abort: true }).stage, "revert");
});

test("an abort comes too late once a control-plane node has begun retire", () => {
  const members = [plane("cp1", { stage: "retire", complete: false }), plane("cp2", done("switch"))];
  const { stage, turn } = planProgress(members, { abort: true });
  assert.deepEqual([stage, turn], ["retire", "cp1"]);
});

test("a silent node holds an abort only if it joined the cluster meanwhile", () => {
  const members = [plane("cp1", done("revert")), worker("old"), { ...worker("new"), isNew: true }];
  assert.deepEqual(planProgress(members, { abort: true }).awaited, ["new"]);
});

test("orders can take a node neither past until nor back without an abort", () => {
  const ordered = (stage, wishes) => stageFor(plane("cp1"), done("trust"), { stage, turn: "cp1" }, wishes);
  assert.deepEqual([ordered("switch", {}), ordered("switch", { until: "trust" })], ["switch", undefined]);
  assert.deepEqual([ordered("revert", { abort: true }), ordered("revert", {})], ["revert", undefined]);
});
