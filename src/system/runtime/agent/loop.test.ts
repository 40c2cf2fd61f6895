import assert from "node:assert/strict";
import { test } from "node:test";
import { DAY, MINUTE } from "../../../core/base/duration.ts";
import { runDuties } from "./loop.ts";

test("a clock that is set in the middle of a round is noticed, and the back-off starts afresh", async (context) => {
  const now = Date.now;
  const stop = new AbortController();
  const events = [];
  let runs = 0;
  const duty = {
    name: "renewal",
    onClockJump: () => events.push("jump"),
    async run() {
      if (++runs === 2) context.mock.method(Date, "now", () => now() - DAY);
      if (runs === 3) stop.abort();
      throw new Error("the clock is wrong");
    },
  };
  const ignore = () => undefined;
  await runDuties({
    duties: [duty],
    log: { info: ignore, warn: ignore, error: ({ retryIn }) => events.push(retryIn) },
    stamp: () => "",
    longestBackOff: MINUTE,
    once: false,
    signal: stop.signal,
    onFailure: ignore,
    afterRound: async () => undefined,
  });
  assert.deepEqual(events, ["1s", "2s", "jump", "1s"]);
});
