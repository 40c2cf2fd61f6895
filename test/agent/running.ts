// A running agent, as the suites and benchmarks look at it.
import assert from "node:assert/strict";
import { type LabNode, type Process, until } from "../harness/lab.ts";

export function startAgent(node: LabNode, args: string[], env?: NodeJS.ProcessEnv): Process {
  return node.spawn(["kubetrust", "agent", ...args], { env, log: `${node.name}-agent` });
}

export interface Entry {
  level: string;
  time: string;
  msg: string;
  certificate?: string;
  component?: string;
  reason?: string;
  duty?: string;
  error?: { message: string };
}

/** The entries of the agent's log, or those with this message. */
export function logged(agent: { stderr: string }, message?: string): Entry[] {
  const lines = agent.stderr.split("\n").slice(0, -1);
  return lines.map((line): Entry => JSON.parse(line)).filter(({ msg }) => message === undefined || msg === message);
}

/** Fails if any of these agents has logged an error, even one that it recovered from. */
export function assertNoErrors(...agents: { stderr: string }[]): void {
  assert.deepEqual(
    agents.flatMap((agent) => logged(agent)).filter(({ level }) => level === "error"),
    [],
  );
}

/** Waits until the agent has renewed a certificate `times` times. */
export async function renewed(agent: Process, name: string, times = 1): Promise<void> {
  const count = () => logged(agent, "renewed").filter(({ certificate }) => certificate === name).length;
  await until(() => count() >= times || !agent.running, `renewal ${times} of ${name}`, 240_000);
  if (count() < times) throw new Error(`the agent ended with ${agent.status}\n${agent.stderr}`);
}

/** Waits until the agent has restarted a component `times` times. */
export async function restarted(agent: Process, name: string, times = 1): Promise<void> {
  const count = () => logged(agent, "restarted").filter(({ component }) => component === name).length;
  await until(() => count() >= times, `restart ${times} of ${name}`, 120_000);
}

/** The command line of a unit's setting. Enough for words that need no quotes. */
export function commandOf(unit: string, setting: "ExecStart" | "ExecStartPre"): string[] {
  return new RegExp(`^${setting}=-?(.*)$`, "m").exec(unit)![1]!.split(" ");
}
