import assert from "node:assert/strict";
import { test } from "node:test";
import { Registry } from "prom-client";
import { workerRecoveryDuties } from "./duty.ts";

test("a machine that becomes a control-plane node drops the worker's gauge, whose alert would fire for ever", async () => {
  const registry = new Registry();
  const graph = { apiServer: undefined, materials: new Map(), roles: {}, clients: [] };
  const [duty] = workerRecoveryDuties(
    {
      node: { graph, change: async () => ({ steps: [] }) },
      settings: { workerRecovery: 1, once: true, restart: true },
      log: { info() {}, warn() {} },
      metrics: { registry },
    },
    () => [],
  );
  await duty.run();
  assert.match(await registry.metrics(), /^kubetrust_worker_recovery_recorded 0$/m);
  graph.apiServer = {};
  await duty.run();
  assert.doesNotMatch(await registry.metrics(), /kubetrust_worker_recovery_recorded/);
});
