import assert from "node:assert/strict";
import { test } from "node:test";
import { Gauge, Registry } from "prom-client";
import { createLog } from "./log.ts";
import { formatMetrics } from "./metrics-text.ts";

const TEXT = "é\u202e\u200f\u2028\u009b😀";

test("a log line hides no control character, and parses back to the message", () => {
  const lines = [];
  createLog("info", { write: (line) => lines.push(line) }).info({ subject: TEXT }, TEXT);
  assert.match(lines[0], /"msg":"é\\u202e\\u200f\\u2028\\u009b😀"\}\n$/);
  assert.equal(JSON.parse(lines[0]).subject, TEXT);
});

test("a metric's label spells out control characters, with only the escapes that Prometheus knows", async () => {
  const registry = new Registry();
  new Gauge({ name: "up", help: "Up.", labelNames: ["subject"], registers: [registry] }).labels(TEXT).set(1);
  assert.ok((await formatMetrics(registry)).includes(String.raw`up{subject="é\\u202e\\u200f\\u2028\\u009b😀"} 1`));
});
