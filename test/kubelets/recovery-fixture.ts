// A control plane whose agent answers workers, and kubelet certificates with any dates.
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { leafIdentity } from "../../src/core/x509/identity.ts";
import { createCsr } from "../../src/core/x509/issue.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { exchange } from "../../src/features/kubelets/recovery/connection.ts";
import { encodeRequest } from "../../src/features/kubelets/recovery/messages.ts";
import { readRecord, writeRecord } from "../../src/features/kubelets/recovery/record.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { NODES } from "../../src/system/kube/resources.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { nodeClient } from "../../src/system/node/api-client.ts";
import { logged, startAgent } from "../agent/running.ts";
import { createNode, type LabNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { newKey, signCertificate } from "../harness/pki.ts";

export const CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";
export const CA_KEY = "/etc/kubernetes/pki/ca.key";
export const DAY = 86_400_000;

// The tests say when a Node is Ready, so the controller that would is off.
const extraArgs = {
  "leader-elect": "false",
  controllers: "garbagecollector,csrapproving,csrsigning",
  "cluster-signing-duration": "15m",
};
export const cp = await createNode({ kubelet: true, config: { controllerManager: { extraArgs } } });
export const plane = await startControlPlane(cp, {
  components: ["etcd", "kube-apiserver", "kube-controller-manager"],
  fill: true,
});
export const admin = nodeClient(discoverNode(new NodeFiles(cp.root), {}), "administrator");
export const ca = {
  certificate: parseCertificates(cp.read("/etc/kubernetes/pki/ca.crt"), "ca")[0],
  key: createPrivateKey(cp.read(CA_KEY)),
};

/** Starts an agent that answers on `port`, with its metrics a hundred ports above. */
export async function serve(node: LabNode, port: number, args: string[] = [], env?: NodeJS.ProcessEnv) {
  const listen = port === 9796 ? [] : [`--recovery-listen=:${port}`];
  const flags = ["--worker-recovery=500d", "--no-restart", `--listen=127.0.0.1:${port + 100}`, ...listen, ...args];
  const agent = startAgent(node, flags, env);
  await until(() => logged(agent, "answering workers").length > 0 || !agent.running, "the agent to listen");
  assert.ok(agent.running, agent.stderr);
  return agent;
}

/** The agent's counts of requests, by their result. */
export async function counts(port = 9796): Promise<Record<string, number>> {
  const text = await (await fetch(`http://127.0.0.1:${port + 100}/metrics`)).text();
  const lines = text.matchAll(/^kubetrust_worker_recovery_requests_total\{result="(.+)"\} (\d+)$/gm);
  return Object.fromEntries([...lines].map(([, result, count]) => [result, Number(count)]));
}

const kubeletIdentity = (name: string) =>
  leafIdentity({ commonName: `system:node:${name}`, organizations: ["system:nodes"], usages: ["client"] });

/** A kubelet's certificate that ends `end` milliseconds from now, with its key. */
export function pairFor(name: string, end: number, { issuer = ca, identity = kubeletIdentity(name), start } = {}) {
  const key = newKey();
  const [notBefore, notAfter] = [new Date(Date.now() + (start ?? Math.min(end, 0) - DAY)), new Date(Date.now() + end)];
  const certificate = signCertificate({ identity, key, notBefore, notAfter }, issuer);
  return { key, certificate, pem: certificate.pem + formatPrivateKey(key) };
}

export const createNodeObject = (name: string) => admin.create(NODES, { metadata: { name } });

export async function setReady(name: string, status: "True" | "Unknown") {
  const patch = JSON.stringify({ status: { conditions: [{ type: "Ready", status }] } });
  await ok(cp.kubectl(["patch", "node", name, "--subresource=status", "-p", patch]));
}

export const recordOf = async (name: string) => readRecord(admin, await admin.get(NODES, { name }));

/** Puts the record in place that an agent would have written while `certificate` was valid. */
export async function backdateRecord(name: string, certificate) {
  await writeRecord(admin, await admin.get(NODES, { name }), { certificate, leaked: [] }, await recordOf(name));
}

export async function eventsOf(name: string): Promise<string[]> {
  const selector = `--field-selector=involvedObject.name=${name}`;
  const { items } = JSON.parse(await ok(cp.kubectl(["get", "events", selector, "-o", "json"])));
  return items.map(({ reason, message }) => `${reason}: ${message}`);
}

/** Sends one line, and returns the answer with the one result that the agent counted for it. */
export async function send(respond, { port = 9796, roots = [ca.certificate] } = {}) {
  // This keeps the suite below the limit for one address.
  await sleep(50);
  const before = await counts(port);
  const answer = await exchange({ host: cp.address, port }, { name: cp.address, roots }, respond);
  const after = await counts(port);
  return {
    ...answer,
    counted: Object.keys(after)
      .filter((result) => after[result] !== before[result])
      .join(),
  };
}

/** Asks as a worker would: for a certificate if `csr` is given, and otherwise to be recorded. */
export const ask = ({ certificate, key }, { csr, keys = [key], ...where } = {}) =>
  send(({ challenge }) => encodeRequest({ challenge, certificate, csr }, keys), where);

export const csrFor = (name: string, key = newKey()) => createCsr(kubeletIdentity(name), key);
