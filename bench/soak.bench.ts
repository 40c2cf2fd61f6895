// needs: control-plane
// takes: 3700s
// An hour of 15-minute certificates under load: npm run soak. SOAK_MINUTES sets another length.
import { setTimeout as sleep } from "node:timers/promises";
import { logged, startAgent } from "../test/agent/running.ts";
import { requireWorkingControllers, startKubeletServer } from "../test/agent/workload.ts";
import { createNode, startControlPlane, startRequestLoop } from "../test/harness/lab.ts";
import { percentile, report, usage } from "./measure.ts";

const duration = Number(process.env.SOAK_MINUTES ?? 60) * 60_000;
const STEP = 15_000;
const limit = duration + 600_000;

const node = await createNode({ kubelet: true, config: { encryptionAlgorithm: "RSA-2048" } });
const plane = await startControlPlane(node, { fill: true });
const loop = await startRequestLoop(node, {
  kubeconfig: "/etc/kubernetes/admin.conf",
  writes: true,
  interval: 500,
  limit,
});
const kubelet = await startKubeletServer(node, limit);
const toKubelet = await kubelet.startLoop();
const agent = startAgent(node, ["--validity", "15m", "--listen", "127.0.0.1:9793", "--textfile", "/run/agent.prom"]);
await agent.printed(/"renewed"/);

const samples = [{ ...usage(agent.pid), at: performance.now(), log: agent.stderr.length }];
while (performance.now() - samples[0]!.at < duration) {
  await sleep(STEP);
  await (await fetch("http://127.0.0.1:9793/metrics")).text();
  samples.push({ ...usage(agent.pid), at: performance.now(), log: agent.stderr.length });
}
await requireWorkingControllers(node, "last");
await Promise.all([loop.stop(), toKubelet.stop()]);

const count = (what: string, ours: number, max?: number) => report({ what: `soak: ${what}`, ours, unit: "", max });
const isServer = (component: string) => component === "etcd" || component === "kube-apiserver";
count("API requests", loop.requests);
count("failed API requests", loop.failed, 0);
count("lost writes", (await loop.lostWrites()).length, 0);
count("requests to the kubelet", toKubelet.requests);
count("failed requests to the kubelet", toKubelet.failed, 0);
count("client certificates that the kubelet saw", kubelet.serials.size);
count("certificates renewed", logged(agent, "renewed").length);
count("failures of the agent", logged(agent, "failed").length, 0);
count("restarts of the API server or etcd", plane.restarts.filter(isServer).length, 0);
count("restarts of the controller-manager or scheduler", plane.restarts.filter((each) => !isServer(each)).length);
count("crashes", plane.crashes.length, 0);

const third = Math.floor(samples.length / 3);
const memory = (from: number) =>
  percentile(
    samples.slice(from, from + third).map((each) => each.memory),
    0.5,
  );
const baseline = { name: "middle third", value: memory(third) };
report({ what: "soak: peak memory", ours: samples.at(-1)!.peakMemory, unit: "MB", max: 100 });
report({ what: "soak: memory in the last third", ours: memory(2 * third), unit: "MB", baseline, maxRatio: 1.05 });

const steps = samples.slice(1).map((sample, index) => {
  const before = samples[index]!;
  return { cpu: sample.cpuSeconds - before.cpuSeconds, time: sample.at - before.at, quiet: sample.log === before.log };
});
const share = (some: typeof steps) =>
  (100_000 * some.reduce((sum, { cpu }) => sum + cpu, 0)) / some.reduce((sum, { time }) => sum + time, 0);
report({ what: "soak: share of a core at rest", ours: share(steps.filter(({ quiet }) => quiet)), unit: "%", max: 0.5 });
report({ what: "soak: share of a core, renewals included", ours: share(steps), unit: "%" });

const trouble = logged(agent).filter(({ level }) => level !== "info");
for (const line of [...loop.failures, ...toKubelet.failures, ...trouble.map((each) => JSON.stringify(each))])
  console.error(line);
console.error(
  `memory in MB, each minute: ${samples.flatMap(({ memory }, index) => (index % 4 ? [] : memory.toFixed(1))).join(" ")}`,
);
await agent.stop();
await plane.stop();
