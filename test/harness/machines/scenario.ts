// A test on machines. docs/design/real-nodes.md describes how to write one.
import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { progress } from "../progress.ts";
import { type MachineCluster, startMachines } from "./cluster.ts";
import { type Machine, switchedOn } from "./machine.ts";

/** Runs one part of a scenario, and prints how long it took and the sentence that it gives, if any. */
export type Step = <T>(name: string, work: () => Promise<T>) => Promise<T>;

const JOURNAL = `
  journalctl --no-pager --output short-iso --lines 40 --unit kubetrust-agent
  journalctl --no-pager --output short-iso --lines 15 --unit kubelet --unit etcd | cut -c-400`;

async function showState(cluster: MachineCluster | undefined): Promise<void> {
  for (const machine of switchedOn) {
    const journal = await machine.run(["sh", "-c", JOURNAL], { timeout: 60_000 }).catch(() => undefined);
    console.log(`--- journal of ${machine.name}\n${journal?.stdout}`);
  }
  console.log((await cluster?.kubectl(["get", "nodes,pods", "-A", "-o", "wide", "--request-timeout=20s"]))?.stdout);
}

async function waitForInspection(): Promise<never> {
  for (const machine of switchedOn) console.log(`${machine.name} is kept running: ${machine.login}`);
  for (let minute = 0; ; minute++) await sleep(60_000).then(() => progress(`minute ${minute} of the inspection`));
}

const step: Step = async (name, work) => {
  const started = performance.now();
  const result = await work();
  const seconds = Math.round((performance.now() - started) / 1000);
  console.log(`${String(seconds).padStart(5)} s  ${name}${typeof result === "string" ? `: ${result}` : ""}`);
  progress(name);
  return result;
};

/** Runs `work`, which boots its own machines, and switches every machine off. `cluster` is shown after a failure. */
export function scenarioWithoutCluster(
  title: string,
  work: (step: Step, t: TestContext) => Promise<void>,
  cluster?: () => MachineCluster | undefined,
): void {
  test(title, async (t) => {
    try {
      await work(step, t);
    } catch (error) {
      console.log(`--- the failure\n${(error as Error).message}`);
      await showState(cluster?.());
      if (process.env.KEEP_MACHINES) await waitForInspection();
      throw error;
    } finally {
      for (const machine of switchedOn) await machine.cutPower();
    }
  });
}

/** Boots a cluster from its snapshot, runs `work` on it, and switches every machine off. */
export function scenario(
  title: string,
  options: Parameters<typeof startMachines>[0],
  work: (cluster: MachineCluster, step: Step, t: TestContext) => Promise<void>,
): void {
  let cluster: MachineCluster | undefined;
  const onCluster = async (_: Step, t: TestContext) => {
    cluster = await step("the cluster boots", () => startMachines(options));
    await work(cluster, step, t);
  };
  scenarioWithoutCluster(title, onCluster, () => cluster);
}

/** Fails if `doctor --live` finds an error on the machine, or warns of anything that is not expected. */
export async function assertHealthy(machine: Machine, ...expected: string[]): Promise<void> {
  const { stdout, stderr } = await machine.run(["kubetrust", "doctor", "--live", "-o", "json"]);
  assert.match(stdout, /"findings": \[/, stderr);
  const findings = JSON.parse(stdout).findings.filter(({ severity }) => severity !== "info");
  assert.deepEqual(
    findings.filter(({ severity, code }) => severity === "error" || !expected.includes(code)),
    [],
  );
}

/** What the agent has logged in this boot, in the form that the helpers of test/agent/running.ts read. */
export async function agentLog(machine: Machine): Promise<{ stderr: string }> {
  return { stderr: await machine.sh("journalctl --boot --output cat _SYSTEMD_UNIT=kubetrust-agent.service") };
}
