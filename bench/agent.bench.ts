// needs: kubernetes
// takes: 170s
// What the agent costs at rest, and whether many renewals make it grow. The soak measures it beside a control plane.
import { setTimeout as sleep } from "node:timers/promises";
import { renewed, restarted, startAgent } from "../test/agent/running.ts";
import { createNode, spawn } from "../test/harness/lab.ts";
import { report, usage } from "./measure.ts";

const stock = await createNode({ kubelet: true, config: { encryptionAlgorithm: "RSA-2048" } });
const idle = spawn([process.execPath, "-e", "setInterval(() => {}, 1000)"]);
const resting = startAgent(stock, ["--validity", "15m", "--listen", "127.0.0.1:9793"]);
await restarted(resting, "kube-scheduler");
await sleep(10_000);
const [before, started] = [usage(resting.pid), performance.now()];
for (let scrape = 0; scrape < 4; scrape++) {
  await sleep(15_000);
  await (await fetch("http://127.0.0.1:9793/metrics")).text();
}
const after = usage(resting.pid);
const share = (100_000 * (after.cpuSeconds - before.cpuSeconds)) / (performance.now() - started);
const baseline = { name: "idle Node", value: usage(idle.pid).memory };
report({ what: "agent at rest, share of a core", ours: share, unit: "%", max: 0.5 });
report({ what: "agent, peak memory", ours: after.peakMemory, unit: "MB", baseline, max: 100 });
await Promise.all([resting.stop(), idle.stop()]);

const busy = startAgent(stock.clone(), ["--validity", "15m", "--every", "1s", "--keep-key"]);
async function memoryAfter(renewals: number): Promise<number> {
  await renewed(busy, "apiserver", renewals);
  return usage(busy.pid).memory;
}
const warm = { name: "after 30", value: await memoryAfter(30) };
report({
  what: "agent, memory after 60 renewals",
  ours: await memoryAfter(60),
  unit: "MB",
  baseline: warm,
  maxRatio: 1.05,
  max: 100,
});
await busy.stop();
