// needs: machines, releases
// takes: 1200s
// The release and today's build, in turn on one machine with a real kubelet. Nearly all of the time is restarts.
import { startMachines } from "../test/harness/machines/cluster.ts";
import { installKubetrust, releasedCheckout } from "../test/harness/machines/product.ts";
import { ok } from "../test/harness/process.ts";
import { percentile, report } from "./measure.ts";

const cluster = await startMachines();
const machine = cluster.first;
await installKubetrust(machine, releasedCheckout(), "released");
await installKubetrust(machine);

async function compare(args: string[], runs: number): Promise<void> {
  const seconds = { released: [] as number[], kubetrust: [] as number[] };
  for (let round = 0; round < runs; round++) {
    for (const name of round % 2 ? (["kubetrust", "released"] as const) : (["released", "kubetrust"] as const)) {
      await cluster.fetchKubeconfig();
      await cluster.ready();
      const started = performance.now();
      await ok(machine.run([name, ...args], { log: name, timeout: 1_800_000 }));
      seconds[name].push((performance.now() - started) / 1000);
      console.error(`${name} ${args.join(" ")}: ${seconds[name].at(-1)!.toFixed(0)} s`);
    }
  }
  const baseline = { name: "the release", value: percentile(seconds.released, 0.5) };
  const what = `${args.filter((word) => !word.startsWith("-")).join(" ")}, on a real node`;
  report({ what, ours: percentile(seconds.kubetrust, 0.5), unit: "s", baseline, maxRatio: 0.6 });
}

await compare(["renew"], 3);
await compare(["rotate-ca", "ca", "--yes", "--wait"], 1);
await machine.cutPower();
