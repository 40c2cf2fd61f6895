import assert from "node:assert/strict";
import { test } from "node:test";
import { YEAR } from "../../core/base/duration.ts";
import { WorkQueue } from "./queue.ts";

const turns = async (count = 10) => {
  for (let turn = 0; turn < count; turn++) await new Promise(setImmediate);
};

/** A queue whose work ends only when the test says so. */
function held(concurrency) {
  const started = [];
  const finish = new Map();
  const work = (key) => {
    started.push(key);
    return new Promise((resolve) => finish.set(key, resolve));
  };
  return { started, finish, queue: new WorkQueue({ concurrency, work, onError: assert.fail }) };
}

test("a key that is added during its work runs once more, and never twice at once", async () => {
  const { queue, started, finish } = held(4);
  queue.add("a");
  queue.add("a");
  await turns();
  for (let n = 0; n < 5; n++) queue.add("a");
  await turns();
  assert.deepEqual(started, ["a"]);
  finish.get("a")();
  await turns();
  finish.get("a")();
  await turns();
  assert.deepEqual(started, ["a", "a"]);
});

test("a change overtakes a resync", async () => {
  const { queue, started, finish } = held(1);
  for (const key of "abcd") queue.addInBackground(key);
  queue.add("d");
  for (let n = 0; n < 4; n++) {
    await turns();
    finish.get(started.at(-1))();
  }
  assert.deepEqual(started, ["a", "d", "b", "c"]);
});

test("retries back off, and a success starts the count again", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout"] });
  const delays = [];
  let failing = true;
  const work = async () => assert.ok(!failing);
  const queue = new WorkQueue({ work, onError: (_key, _error, delay) => delays.push(delay) });
  queue.add("a");
  for (let n = 0; n < 14; n++) {
    await turns();
    failing = n < 13;
    t.mock.timers.tick(delays.at(-1));
  }
  await turns();
  failing = true;
  queue.add("a");
  await turns();
  assert.deepEqual(delays.slice(0, 3), [100, 200, 400]);
  assert.deepEqual(delays.slice(-3), [300_000, 300_000, 100]);
  await queue.stop();
});

test("when a thousand keys fail at once, their retries are spread out", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout"] });
  t.mock.method(performance, "now", () => 0);
  const delays = [];
  const work = () => Promise.reject(new Error("down"));
  const queue = new WorkQueue({ concurrency: 1000, work, onError: (_key, _error, delay) => delays.push(delay) });
  for (let n = 0; n < 1000; n++) queue.add(String(n));
  await turns();
  assert.equal(delays.filter((delay) => delay <= 1000).length, 120);
  await queue.stop();
});

test("a delay of years does not overflow into a busy loop", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout"] });
  const work = t.mock.fn(async () => 5 * YEAR);
  const queue = new WorkQueue({ work, onError: assert.fail });
  queue.add("a");
  for (const [wait, runs] of [
    [0, 1],
    [3_599_000, 1],
    [1000, 2],
  ]) {
    t.mock.timers.tick(wait);
    await turns();
    assert.equal(work.mock.callCount(), runs);
  }
  await queue.stop();
});

test("stopping waits for the work in hand and drops the rest", async () => {
  const { queue, started, finish } = held(1);
  queue.add("a");
  queue.add("b");
  await turns();
  let stopped = false;
  const stopping = queue.stop().then(() => {
    stopped = true;
  });
  await turns();
  assert.equal(stopped, false);
  finish.get("a")(1);
  await stopping;
  await turns();
  assert.deepEqual(started, ["a"]);
});
