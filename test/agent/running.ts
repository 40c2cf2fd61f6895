// A running agent, as the suites and benchmarks look at it.
import { X509Certificate } from "node:crypto";
import { type LabNode, type Process, readClient } from "../harness/lab.ts";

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

/** A leaf by its file in pki/ without `.crt`, or by its kubeconfig's name. */
export function leaf(node: LabNode, name: string): X509Certificate {
  if (!name.endsWith(".conf")) return new X509Certificate(node.read(`/etc/kubernetes/pki/${name}.crt`));
  return new X509Certificate(readClient(node, `/etc/kubernetes/${name}`).options.cert as Buffer);
}

export function secondsLeft(certificate: X509Certificate): number {
  return (Date.parse(certificate.validTo) - Date.now()) / 1000;
}
