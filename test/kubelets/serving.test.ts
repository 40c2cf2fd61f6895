// needs: control-plane, helm
// takes: 150s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { lstatSync, readFileSync, rmSync } from "node:fs";
import { after, test } from "node:test";
import { logged, startAgent } from "../agent/running.ts";
import { installChart } from "../harness/chart.ts";
import { createNode, createWorker, ok, registerNode, startControlPlane, until } from "../harness/lab.ts";

const CONFIG = "/var/lib/kubelet/config.yaml";
const STORE = "/var/lib/kubelet/pki/kubelet-server-current.pem";
const MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const FLAG = "--kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt";
const [OLD, NEW] = ["kubelet.crt", "kubelet-server-current.pem"];

// Without the controller of nodes' lifecycle, a Node is as Ready as a test says.
const controllers = "clusterrole-aggregation,csrsigning,csrapproving,serviceaccount,bootstrapsigner";
const cp = await createNode({
  kubelet: true,
  ownNetwork: true,
  config: { controllerManager: { extraArgs: { "leader-elect": "false", controllers } } },
});
const plane = await startControlPlane(cp, {
  components: ["etcd", "kube-apiserver", "kube-controller-manager"],
  fill: true,
});
const running = [];
after(() => Promise.all([...running.map((each) => each.stop(0)), plane.stop()]));

const kubectl = (...args) => ok(cp.kubectl(args));
const served = (node) => node.read("/run/served").trim().split("\n");
const logs = (node) => cp.kubectl(["logs", node.name]);
const configMaps = () => kubectl("get", "-n", "kube-system", "cm", "kubeadm-config", "kubelet-config", "-o", "jsonpath={..data}");

function setReady(node, status) {
  const patch = JSON.stringify({ status: { conditions: [{ type: "Ready", status }] } });
  return kubectl("patch", "node", node.name, "--subresource=status", "-p", patch);
}

async function boot(node) {
  node.write("/run/kubelet.cjs", readFileSync(new URL("kubelet-server.cjs", import.meta.url)));
  node.install("systemctl", '[ "$1" != restart ] || kill -HUP "$(cat /run/kubelet.pid)"');
  running.push(node.spawn([process.execPath, "/run/kubelet.cjs"]));
  await until(() => node.exists("/run/served"), "the kubelet's server");
  await setReady(node, "True");
  const overrides = JSON.stringify({ spec: { nodeName: node.name } });
  await until(() => kubectl("run", node.name, "--image=none", `--overrides=${overrides}`), "a pod");
  return node;
}

async function join(name, address) {
  const node = await createWorker(cp, { name, address, ownNetwork: true });
  await registerNode(cp, node);
  return await boot(node);
}

async function serving(...args) {
  const { status, stdout, stderr } = await cp.kubetrust(
    ["kubelet-serving", ...args, "--kubeconfig", cp.adminKubeconfig, "-o", "json"],
    { timeout: 240_000 },
  );
  assert.ok(stdout, stderr);
  return { status, stderr, ...JSON.parse(stdout) };
}

const agents = new Map();
async function runAgent(node) {
  const agent = startAgent(node, ["--kubelet-serving", "--no-drain"]);
  agents.set(node, agent);
  running.push(agent);
  await until(async () => (await kubectl("get", "node", node.name, "-o", "json")).includes("serving-report"), "a report");
}

const chart = await installChart(cp, ["kubeletApprover.enabled=true", "kubeletApprover.ranges={198.51.100.10/32,198.51.100.21/32}"]);
let approver;
async function runApprover(...flags) {
  await approver?.stop();
  approver = await chart.start(...flags);
  running.push(approver);
  await until(async () => (await serving("status")).approver, "the approver");
}

await ok(cp.kubeadm(["init", "phase", "upload-config", "kubelet", "--config", cp.kubeadmConfig]));
const [w1, w2] = [await join("w1", "198.51.100.21"), await join("w2", "198.51.100.22"), await boot(cp)];
const original = { configMaps: await configMaps(), kubelet: w1.read(CONFIG) };
const nodesOf = ({ steps }) => steps.map(({ description, nodes }) => nodes.join() || / in (\S+):/.exec(description)[1]);

test("nothing changes while a node has no agent, nobody approves, or an address is outside the ranges", async () => {
  await Promise.all([runAgent(cp), runAgent(w1)]);
  const first = await serving("enable");
  assert.equal(first.status, 1);
  assert.deepEqual(
    first.obstacles.map(({ message }) => message),
    ["no agent answers on w2", "kubetrust's approver of kubelets' serving requests does not run"],
  );
  await Promise.all([runAgent(w2), runApprover()]);
  const second = await serving("enable", "--dry-run");
  assert.match(second.stderr, /outside the approver's ranges .*: 198.51.100.22 of w2/);
  assert.deepEqual([second.status, second.steps, (await serving("status")).state], [1, [], "disabled"]);
});

test("a request that stays pending stops the move before any restart, with the approver's reason", async () => {
  const { status, failure } = await serving("enable", "--other-approver", "--timeout=16s");
  assert.equal(status, 1);
  assert.match(failure.message, /no kubelet was changed.*w2: request \S+ was not approved/);
  assert.match(failure.fix, /198.51.100.22 is in none of the ranges/);
  assert.deepEqual([cp, w1, w2].map(served), [[OLD], [OLD], [OLD]]);
  assert.equal(await configMaps(), original.configMaps);
});

test("a dry run shows the plan and writes nothing", async () => {
  await runApprover("--kubelet-range=198.51.100.0/24");
  const versions = () => kubectl("get", "nodes,cm,csr", "-A", "-o", "jsonpath={.items[*].metadata.resourceVersion}");
  const before = await versions();
  const plan = await serving("enable", "--dry-run");
  assert.deepEqual(nodesOf(plan), ["cp1,w1,w2", "w1", "kubelet-config", "w2", "cp1", "cp1", "kubeadm-config"]);
  assert.deepEqual([plan.status, await versions()], [0, before]);
});

test("a batch that fails is put back, and stops the move", async () => {
  w1.write("/run/stubborn", "");
  const { status, failure } = await serving("enable");
  rmSync(w1.path("/run/stubborn"));
  assert.equal(status, 1);
  assert.match(failure.message, /a batch failed and was put back: w1: after the restart of kubelet/);
  assert.deepEqual([w1.read(CONFIG), served(w2), await configMaps()], [original.kubelet, [OLD], original.configMaps]);
  await ok(logs(w1));
});

test("a node that is down is named, and holds back the API server", async () => {
  await setReady(w2, "Unknown");
  const { status, held } = await serving("enable");
  await setReady(w2, "True");
  assert.deepEqual([status, held[0].message], [1, "not Ready: w2; no API server is changed yet"]);
  assert.deepEqual([served(cp), served(w1).at(-1), served(w2), plane.restarts], [[OLD, NEW], NEW, [OLD], []]);
  for (const node of [cp, w1, w2]) await ok(logs(node));
  assert.equal((await serving("status")).state, "partial");
});

test("a second run goes on, and the API server then verifies kubelets", async () => {
  const result = await serving("enable");
  assert.equal(result.status, 0, result.stderr);
  assert.deepEqual(nodesOf(result), ["w2", "w2", "cp1", "kubeadm-config"]);
  assert.deepEqual([served(w2), plane.restarts, plane.crashes], [[OLD, NEW], ["kube-apiserver"], []]);
  assert.ok(cp.read(MANIFEST).includes(FLAG) && lstatSync(w2.path(STORE)).isSymbolicLink());
  for (const node of [cp, w1, w2]) assert.equal(await ok(logs(node)), "a line of the log\n");
  assert.deepEqual([(await serving("status")).state, (await serving("enable")).steps], ["enabled", []]);
  for (const node of [cp, w2]) {
    assert.match(await ok(node.kubetrust(["status", "-o", "json"])), /kubelet-server-current\.pem/);
    assert.deepEqual(logged(agents.get(node), "failed"), []);
  }
});

test("kubeadm writes both settings again from the ConfigMaps", async () => {
  const copy = cp.clone();
  copy.write(CONFIG, original.kubelet);
  const stored = await kubectl("get", "-n", "kube-system", "cm", "kubeadm-config", "-o", "jsonpath={.data.ClusterConfiguration}");
  copy.write("/run/cluster.yaml", stored);
  rmSync(copy.path(MANIFEST));
  await ok(copy.kubeadm(["init", "phase", "control-plane", "apiserver", "--config=/run/cluster.yaml"]));
  assert.ok(copy.read(MANIFEST).includes(FLAG));
  w1.write(CONFIG, original.kubelet);
  await ok(w1.kubeadm(["upgrade", "node", "phase", "kubelet-config"]));
  assert.match(w1.read(CONFIG), /^serverTLSBootstrap: true$/m);
});

test("status names a kubelet that the API server can't verify", async () => {
  const late = await join("w3", "198.51.100.23");
  assert.match((await logs(late)).stderr, /x509/);
  const { status, state, stderr } = await serving("status");
  assert.deepEqual([status, state], [1, "partial"]);
  assert.match(stderr, /w3: .*x509/);
  await kubectl("delete", "node", "w3");
});

test("a node may read the orders, and may not write one", async () => {
  const asNode = ["auth", "can-i", "-n", "kube-system", "--as=system:node:w1", "--as-group=system:nodes"];
  const may = async (verb) => (await cp.kubectl([...asNode, verb, "configmap/kubetrust-kubelet-serving"])).status === 0;
  assert.deepEqual([await may("get"), await may("create"), await may("patch")], [true, false, false]);
});

test("disable goes in the reverse order, and restores the ConfigMaps", async () => {
  const result = await serving("disable", "--max-unavailable=100%");
  assert.equal(result.status, 0, result.stderr);
  assert.deepEqual(nodesOf(result), ["kubeadm-config", "cp1", "kubelet-config", "w1", "w2", "cp1"]);
  assert.deepEqual([await configMaps(), w2.read(CONFIG)], [original.configMaps, original.kubelet]);
  assert.ok(!cp.read(MANIFEST).includes(FLAG));
  for (const node of [cp, w1, w2]) {
    assert.equal(served(node).at(-1), OLD);
    assert.ok(!served(node).includes("nothing"), "no kubelet ever started without a certificate");
    await ok(logs(node));
  }
});
