// needs: control-plane, helm
// takes: 300s
// run by: test:long
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { lstatSync, readFileSync, rmSync } from "node:fs";
import { after, test } from "node:test";
import { DAY } from "../../src/core/base/duration.ts";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { identityOf } from "../../src/core/x509/identity.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { logged, startAgent } from "../agent/running.ts";
import { installChart } from "../harness/chart.ts";
import { createNode, createWorker, LabNode, ok, registerNode, startControlPlane, until } from "../harness/lab.ts";
import { signCertificate } from "../harness/pki.ts";

const CONFIG = "/var/lib/kubelet/config.yaml";
const STORE = "/var/lib/kubelet/pki/kubelet-server-current.pem";
const MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const CA = "/etc/kubernetes/pki/ca.crt";
const FLAG = "--kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt";
const LONG_AGO = { notBefore: new Date(Date.now() - 400 * DAY), notAfter: new Date(Date.now() - 35 * DAY) };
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
const configMaps = () =>
  kubectl("get", "-n", "kube-system", "cm", "kubeadm-config", "kubelet-config", "-o", "jsonpath={..data}");

function setReady(node, status) {
  const patch = JSON.stringify({ status: { conditions: [{ type: "Ready", status }] } });
  return kubectl("patch", "node", node.name, "--subresource=status", "-p", patch);
}

async function boot(node) {
  node.write("/run/kubelet.cjs", readFileSync(new URL("kubelet-server.cjs", import.meta.url)));
  const hold = "while [ -e /run/hold ]; do : >/run/held; sleep 0.2; done";
  node.install("systemctl", `[ "$1" = restart ] || exit 0; ${hold}; kill -HUP "$(cat /run/kubelet.pid)"`);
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
  assert.match(stdout, /"(goal|state)"/, stderr);
  return { status, stderr, ...JSON.parse(stdout) };
}

const certificateAt = (node, path) => parseCertificates(node.read(path), path)[0];

async function kubeletFindings() {
  const { stdout } = await cp.kubetrust([
    "doctor",
    "--cluster",
    "--live",
    "--kubeconfig",
    cp.adminKubeconfig,
    "-o",
    "json",
  ]);
  const found = JSON.parse(stdout).findings.filter(({ message }) => message.startsWith("kubectl logs"));
  return found.map(({ subject, code }) => [subject, code]);
}

const agents = new Map();
async function runAgent(node) {
  const agent = startAgent(node, ["--kubelet-serving", "--no-drain"]);
  agents.set(node, agent);
  running.push(agent);
  await until(
    async () => (await kubectl("get", "node", node.name, "-o", "json")).includes("serving-report"),
    "a report",
  );
}

const chart = await installChart(cp, [
  "kubeletApprover.enabled=true",
  "kubeletApprover.ranges={198.51.100.10/32,198.51.100.21/32}",
]);
let approver;
async function runApprover(...flags) {
  await approver?.stop();
  approver = await chart.start(...flags);
  running.push(approver);
  await until(async () => (await serving("status")).approver, "the approver");
}

await ok(cp.kubeadm(["init", "phase", "upload-config", "kubelet", "--config", cp.kubeadmConfig]));
const [w1, w2] = [await join("w1", "198.51.100.21"), await join("w2", "198.51.100.22"), await boot(cp)];
const original = {
  configMaps: await configMaps(),
  cluster: await kubectl("get", "-n", "kube-system", "cm", "kubeadm-config", "-o", "jsonpath={.data}"),
  kubelet: w1.read(CONFIG),
};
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

test("a newer run takes over, and a pending request stops it before any restart, with the approver's reason", async () => {
  const older = serving("enable", "--other-approver");
  await until(async () => /system:node:w2/.test(await kubectl("get", "csr")), "the request of w2");
  const { status, failure } = await serving("enable", "--other-approver", "--timeout=16s");
  assert.match((await older).failure.message, /another run .* has taken over/);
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
  const { status, failure, error } = await serving("enable");
  rmSync(w1.path("/run/stubborn"));
  assert.deepEqual([status, error.code], [1, "rolled-back"]);
  assert.match(failure.message, /a batch failed and was rolled back: w1: kubelet does not serve its new certificate/);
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

let late;
test("a node that joins during a run with the old settings holds back the API server", async () => {
  w2.write("/run/hold", "");
  const run = serving("enable");
  await until(() => w2.exists("/run/held"), "the restart of w2's kubelet");
  late = await join("w3", "198.51.100.23");
  rmSync(w2.path("/run/hold"));
  const result = await run;
  assert.deepEqual([result.status, nodesOf(result), plane.restarts], [1, ["w2", "w2"], []], result.stderr);
  assert.equal(result.obstacles[0].message, "no agent answers on w3");
  await ok(logs(late));
});

test("an API server is left alone while it could not verify a kubelet where it dials", async () => {
  const setPort = (Port) => {
    const patch = JSON.stringify({ status: { daemonEndpoints: { kubeletEndpoint: { Port } } } });
    return kubectl("patch", "node", "w2", "--subresource=status", "-p", patch);
  };
  await setPort(10251);
  const result = await serving("enable", "--ignore=w3");
  await setPort(10250);
  assert.deepEqual([result.status, result.steps, plane.restarts], [1, [], []]);
  assert.match(result.failure.message, /cp1: its API server could not verify w2: no TLS connection to \S+:10251/);
});

test("an agent takes the flag away again if its API server then loses a kubelet", async () => {
  const run = serving("enable", "--ignore=w3");
  await until(() => cp.read(MANIFEST).includes(FLAG), "the flag");
  w2.write("/run/failing", "");
  const { failure } = await run;
  rmSync(w2.path("/run/failing"));
  assert.match(failure.message, /cp1: .* no longer reaches the kubelet of w2; the change was rolled back/);
  assert.ok(!cp.read(MANIFEST).includes(FLAG) && !(await configMaps()).includes("kubelet-certificate-authority"));
  await ok(logs(late));
});

test("a further run goes on, and the API server then verifies kubelets", async () => {
  const result = await serving("enable", "--ignore=w3");
  assert.equal(result.status, 0, result.stderr);
  assert.deepEqual(nodesOf(result), ["cp1", "kubeadm-config"]);
  assert.deepEqual([served(w2), plane.restarts.length, plane.crashes], [[OLD, NEW], 3, []]);
  assert.ok(cp.read(MANIFEST).includes(FLAG) && lstatSync(w2.path(STORE)).isSymbolicLink());
  for (const node of [cp, w1, w2]) assert.equal(await ok(logs(node)), "a line of the log\n");
  for (const node of [cp, w2]) {
    assert.match(await ok(node.kubetrust(["status", "-o", "json"])), /kubelet-server-current\.pem/);
    assert.deepEqual(logged(agents.get(node), "failed"), []);
  }
});

test("kubeadm writes both settings again from the ConfigMaps", async () => {
  const fresh = new LabNode({ name: "cp2" });
  const stored = await kubectl(
    "get",
    "-n",
    "kube-system",
    "cm",
    "kubeadm-config",
    "-o",
    "jsonpath={.data.ClusterConfiguration}",
  );
  const init = `apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nlocalAPIEndpoint: { advertiseAddress: ${fresh.address} }`;
  fresh.write("/run/cluster.yaml", `${init}\n---\n${stored}`);
  await ok(fresh.kubeadm(["init", "phase", "control-plane", "apiserver", "--config=/run/cluster.yaml"]));
  assert.ok(fresh.read(MANIFEST).includes(FLAG));
  w1.write(CONFIG, original.kubelet);
  const instance =
    "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncontainerRuntimeEndpoint: unix:///run/none.sock\n";
  w1.write("/var/lib/kubelet/instance-config.yaml", instance);
  await ok(w1.kubeadm(["upgrade", "node", "phase", "kubelet-config"]));
  assert.match(w1.read(CONFIG), /^serverTLSBootstrap: true$/m);
});

test("status names a kubelet that the API server can't verify", async () => {
  assert.match((await logs(late)).stderr, /x509/);
  const { status, state, stderr } = await serving("status");
  assert.deepEqual([status, state], [1, "partial"]);
  assert.match(stderr, /w3: .*x509/);
  assert.deepEqual(await kubeletFindings(), [["Kubelet w3", "name-mismatch"]]);
  await kubectl("delete", "node", "w3");
});

test("a move that was killed before its last step is partial, and enable finishes it", async () => {
  await kubectl("patch", "-n", "kube-system", "cm", "kubeadm-config", "-p", `{"data":${original.cluster}}`);
  const { state, differingConfigs } = await serving("status");
  assert.deepEqual([state, differingConfigs], ["partial", ["kubeadm-config"]]);
  assert.deepEqual(
    [nodesOf(await serving("enable")), (await serving("status")).state],
    [["kubeadm-config"], "enabled"],
  );
});

test("a serving certificate that expired long ago stops no agent, and enable replaces it", async () => {
  const signer = { certificate: certificateAt(cp, CA), key: createPrivateKey(cp.read("/etc/kubernetes/pki/ca.key")) };
  const key = createPrivateKey(w1.read(STORE));
  const expired = signCertificate({ identity: identityOf(certificateAt(w1, STORE)), key, ...LONG_AGO }, signer);
  w1.write(STORE, expired.pem + formatPrivateKey(key));
  await ok(w1.run(["systemctl", "restart", "kubelet"]));
  await until(async () => /x509/.test((await logs(w1)).stderr), "the expired certificate to be served");
  assert.deepEqual(await kubeletFindings(), [["Kubelet w1", "expired"]]);
  assert.match((await w1.kubetrust(["doctor"])).stdout, /error expired \S+kubelet-server-current\.pem/);
  const result = await serving("enable");
  assert.deepEqual([result.status, nodesOf(result)], [0, ["w1", "w1"]], result.stderr);
  await ok(logs(w1));
  assert.deepEqual(logged(agents.get(w1), "failed"), []);
});

test("a CA rotation moves the serving certificates before it retires the old CA", async () => {
  // This approver's kubeconfig holds a copy of the old CA, so the test approves in its place.
  await approver.stop();
  const workers = [w1, w2];
  const rotate = (node, ...args) =>
    ok(node.kubetrust(["rotate-ca", ...args, "--yes", "--no-drain"], { timeout: 240_000 }));
  const old = certificateAt(cp, CA);
  await rotate(cp, "ca", "--until=trust");
  await ok(cp.kubetrust(["rotate-ca", "--export-public=/run/public.json"]));
  for (const node of workers) node.write("/run/public.json", cp.read("/run/public.json"));
  await Promise.all(workers.map((node) => rotate(node, "--from=/run/public.json", "--until=trust")));
  await rotate(cp, "--resume", "--until=switch");
  for (const node of [cp, w1]) await ok(logs(node));
  let isSwitching = true;
  const switched = Promise.all(workers.map((node) => rotate(node, "--resume", "--until=switch"))).finally(() => {
    isSwitching = false;
  });
  const approveAll = async () => {
    const names = await kubectl(
      "get",
      "csr",
      "-o=name",
      "--field-selector=spec.signerName=kubernetes.io/kubelet-serving",
    );
    await kubectl("certificate", "approve", ...names.trim().split("\n"));
    return !isSwitching;
  };
  await Promise.all([switched, until(approveAll, "the workers to switch", 120_000)]);
  for (const node of [cp, ...workers]) assert.ok(!certificateAt(node, STORE).isSignedBy(old), node.name);
  await rotate(cp, "--resume", "--settle=1s");
  await Promise.all(workers.map((node) => rotate(node, "--resume", "--settle=1s")));
  assert.ok(!cp.read(CA).includes(old.pem));
  for (const node of [cp, ...workers]) await ok(logs(node));
});

test("a node may read the orders, and may not write one", async () => {
  const asNode = ["auth", "can-i", "-n", "kube-system", "--as=system:node:w1", "--as-group=system:nodes"];
  const may = async (verb) => (await cp.kubectl([...asNode, verb, "configmap/kubetrust-kubelet-serving"])).status === 0;
  assert.deepEqual([await may("get"), await may("create"), await may("patch")], [true, false, false]);
});

test("disable goes in the reverse order and restores the ConfigMaps, also once kubelet.crt has expired", async () => {
  const [path, key] = [`/var/lib/kubelet/pki/${OLD}`, createPrivateKey(w1.read("/var/lib/kubelet/pki/kubelet.key"))];
  w1.write(path, signCertificate({ identity: identityOf(certificateAt(w1, path)), key, ...LONG_AGO }, { key }).pem);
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

test("a path in a report never goes into kubeadm-config", async () => {
  await agents.get(cp).stop();
  const apiServer = { verifies: true, caFile: "/etc/ssl/certs/ca-certificates.crt", signs: true };
  const report = `kubetrust.dev/kubelet-serving-report=${JSON.stringify({ version: 1, apiServer })}`;
  await kubectl("annotate", "--overwrite", "node", "cp1", report);
  const plan = await serving("enable", "--other-approver", "--dry-run");
  assert.deepEqual([plan.status, nodesOf(plan).includes("kubeadm-config")], [0, false], plan.stderr);
  assert.match(plan.stderr, /kubeadm-config was not changed.*ca-certificates\.crt on cp1/);
});
