// needs: control-plane
import assert from "node:assert/strict";
import { createNode, ok, startControlPlane, startRequestLoop } from "../test/harness/lab.ts";
import { report } from "./measure.ts";

const node = await createNode({ kubelet: true, config: { encryptionAlgorithm: "RSA-2048" } });
await startControlPlane(node, { fill: true });

/** Runs a command under a loop of reads and writes. */
async function underLoad(...args: string[]) {
  const loop = await startRequestLoop(node, { writes: true, interval: 100 });
  const started = performance.now();
  await ok(node.kubetrust(args, { timeout: 300_000 }));
  const time = performance.now() - started;
  await loop.stop();
  assert.deepEqual(await loop.lostWrites(), []);
  return { time, loop };
}

const { time, loop } = await underLoad("rotate-ca", "--yes");
report({ what: "rotate-ca, one node", ours: time / 1000, unit: "s", max: 90 });
report({ what: `rotate-ca, failures in ${loop.requests} requests`, ours: loop.failed, unit: "failed", max: 0 });
for (const component of ["etcd", "kube-apiserver"]) {
  const { longestGap, failed } = (await underLoad("restart", component)).loop;
  report({ what: `pause for a restart of ${component} (${failed} failed)`, ours: longestGap / 1000, unit: "s" });
}
