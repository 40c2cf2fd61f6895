// needs: control-plane, packed
// takes: 40s
import assert from "node:assert/strict";
import { createPrivateKey, X509Certificate } from "node:crypto";
import { after, test } from "node:test";
import { parse } from "yaml";
import { DAY, MINUTE } from "../../src/core/base/duration.ts";
import { formatKubeconfig } from "../../src/core/kubeconfig/write.ts";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { identityOf } from "../../src/core/x509/identity.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { setExtraArgs } from "../../src/system/layouts/kubeadm/config-map.ts";
import { nodeClient } from "../../src/system/node/api-client.ts";
import {
  bootstrapKubelet,
  bootstrapToken,
  createNode,
  createWorker,
  kubeletsView,
  LabNode,
  ok,
  registerNode,
  rotateKubelet,
  runGuide,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { signCertificate } from "../harness/pki.ts";

const GUIDE = "docs/reference/kubelets.md";
const CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const SERVING = "/var/lib/kubelet/pki/kubelet.crt";
const MANIFEST = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const CA = "/etc/kubernetes/pki/ca.crt";

// Without an election, a restarted controller-manager signs at once.
const node = await createNode({
  kubelet: true,
  config: { controllerManager: { extraArgs: { "leader-elect": "false" } } },
});
const plane = await startControlPlane(node, {
  components: ["etcd", "kube-apiserver", "kube-controller-manager"],
  fill: true,
});
after(() => plane.stop());
const worker = await createWorker(node);
await registerNode(node, worker);

const certificateOf = (machine: LabNode, path = CURRENT) => new X509Certificate(machine.read(path));
const minutesLeft = (machine: LabNode, path = CURRENT) =>
  (Date.parse(certificateOf(machine, path).validTo) - Date.now()) / MINUTE;
const assert15Minutes = (machine: LabNode) => assert.ok(minutesLeft(machine) > 10 && minutesLeft(machine) <= 15);
const kubectl = async (...args: string[]) => JSON.parse(await ok(node.kubectl([...args, "-o", "json"])));
const kubeadmConfig = () => kubectl("get", "-n", "kube-system", "configmap", "kubeadm-config");
const guide = (machine: LabNode, title: string, env = {}) =>
  runGuide(GUIDE, { node: machine, env, only: ({ heading }) => heading === title });

async function userOf(machine: LabNode): Promise<string> {
  const args = ["--kubeconfig=/etc/kubernetes/kubelet.conf", "auth", "whoami", "-o", "json"];
  return JSON.parse(await ok(machine.kubectl(args))).status.userInfo.username;
}

/** The manifest that kubeadm writes afresh from the ConfigMap, as it does in an upgrade. */
async function regenerated(component: string): Promise<string> {
  const empty = new LabNode({ name: "cp2", address: "192.0.2.11" });
  const init = `apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nlocalAPIEndpoint: {advertiseAddress: ${empty.address}}`;
  empty.write("/etc/kubernetes/stored.yaml", `${init}\n---\n${(await kubeadmConfig()).data.ClusterConfiguration}`);
  await ok(empty.kubeadm(["init", "phase", "control-plane", component, "--config=/etc/kubernetes/stored.yaml"]));
  return empty.read(`/etc/kubernetes/manifests/kube-${component}.yaml`);
}

function join(machine: LabNode) {
  const kubeconfig = formatKubeconfig({
    clusterName: "kubernetes",
    server: `https://${node.address}:6443`,
    authorities: node.read(CA),
    userName: "bootstrap",
    credential: { token: bootstrapToken },
  });
  return bootstrapKubelet(machine, kubeconfig);
}

/** Gives a kubelet's certificate other dates, in milliseconds from now. */
function redate(machine: LabNode, start: number, end: number) {
  const [old] = parseCertificates(machine.read(CURRENT), CURRENT);
  const key = createPrivateKey(machine.read(CURRENT));
  const [notBefore, notAfter] = [new Date(Date.now() + start), new Date(Date.now() + end)];
  const signer = {
    certificate: parseCertificates(node.read(CA), CA)[0],
    key: createPrivateKey(node.read("/etc/kubernetes/pki/ca.key")),
  };
  machine.write(
    CURRENT,
    signCertificate({ identity: identityOf(old), key, notBefore, notAfter }, signer).pem + formatPrivateKey(key),
  );
}

/** Answers the request that `renew kubelet-serving` is waiting for. */
async function answer(verb: "approve" | "deny") {
  const isPending = (each: { status: { conditions?: unknown } }) => !each.status.conditions;
  const selector = "--field-selector=spec.signerName=kubernetes.io/kubelet-serving";
  const request = await until(async () => (await kubectl("get", "csr", selector)).items.find(isPending), "a request");
  await ok(node.kubectl(["certificate", verb, request.metadata.name]));
}

test("before the setting, a real kubelet joins for a year, and asking for more than that is told", async () => {
  assert.equal((await join(worker)).error, undefined);
  assert.ok(minutesLeft(worker) > 364 * 24 * 60);
  const { stderr } = await worker.clone().kubetrust(["renew", "kubelet", "--validity", "2y"]);
  assert.match(stderr, /the cluster gave kubelet-client 364d23h, and not the 2y/);
});

test("--no-restart leaves the flag owed to a running controller-manager, and a dry run changes nothing", async () => {
  const [files, config] = [node.snapshot("/etc/kubernetes"), await kubeadmConfig()];
  const plan = await ok(node.kubetrust(["renew", "--if-due", "--kubelet-validity", "2d", "--dry-run"]));
  assert.match(plan, /restart kube-controller-manager with --cluster-signing-duration=48h: /);
  assert.match(plan, /record kube-controller-manager with --cluster-signing-duration=48h.* in kubeadm-config: /);
  assert.deepEqual(await kubeadmConfig(), config);

  const { stderr } = await node.kubetrust(["renew", "--if-due", "--kubelet-validity", "2d", "--no-restart"]);
  assert.match(stderr, /kube-controller-manager needs a restart .*its signing duration changes/);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
  await ok(node.kubetrust(["restart"]));
  assert.match(node.read(MANIFEST), /- --cluster-signing-duration=48h\n/);
});

test("one setting reaches the manifest, kubeadm-config and this node's kubelet, with one restart", async () => {
  const before = parse((await kubeadmConfig()).data.ClusterConfiguration);
  plane.clearEvents();
  await guide(node, "One lifetime for every kubelet");
  await plane.ready();
  assert.deepEqual(plane.restarts, ["kube-controller-manager"]);
  assert15Minutes(node);
  assert.equal(await userOf(node), "system:node:cp1");

  const stored = await kubeadmConfig();
  const extraArgs = [
    { name: "leader-elect", value: "false" },
    { name: "cluster-signing-duration", value: "15m" },
  ];
  assert.deepEqual(parse(stored.data.ClusterConfiguration), { ...before, controllerManager: { extraArgs } });
  assert.match(await regenerated("controller-manager"), /- --cluster-signing-duration=15m\n/);

  const files = node.snapshot();
  const again = JSON.parse(await ok(node.kubetrust(["renew", "--if-due", "--kubelet-validity", "900s", "-o", "json"])));
  assert.deepEqual([again.plan, again.kubeadmConfig], [[], "unchanged"]);
  assert.deepEqual([node.snapshot(), await kubeadmConfig()], [files, stored]);
});

test("a real kubelet that joins afterwards gets 15 minutes", async () => {
  const fresh = await createWorker(node, { name: "worker2", address: "192.0.2.21" });
  assert.equal((await join(fresh)).error, undefined);
  assert15Minutes(fresh);
});

test("a real kubelet that had joined before gets 15 minutes, with a new key and no CA key", async () => {
  const [old, files] = [certificateOf(worker), worker.snapshot()];
  const requests = (await kubectl("get", "csr")).items.length;
  const plan = await ok(worker.kubetrust(["renew", "kubelet", "--dry-run"]));
  assert.match(plan, /1\. write kubelet-client: asked for, through the CSR API\n2\. restart kubelet/);
  assert.deepEqual([worker.snapshot(), (await kubectl("get", "csr")).items.length], [files, requests]);

  const [shortened, forced] = await guide(worker, "Workers that have joined");
  assert.match(shortened!.stdout, /^kubelet-client .* 1[45]m/m);
  assert.match(forced!.stdout, /^kubelet-client .* 1[45]m/m);
  assert.doesNotMatch(shortened!.stderr + forced!.stderr, /warning|error/);
  assert15Minutes(worker);
  assert.ok(!certificateOf(worker).publicKey.equals(old.publicKey));
  assert.deepEqual(worker.systemctlCalls, ["restart kubelet", "restart kubelet"]);
  assert.equal(await userOf(worker), "system:node:worker1");
  assert.deepEqual(await kubeletsView(worker), new Date(certificateOf(worker).validTo));

  const again = await worker.kubetrust(["renew", "kubelet", "--if-due", "--kubelet-validity", "15m"]);
  assert.match(again.stderr, /^skipped kubelet-client: not due/);
});

test("the real kubelet goes on from kubetrust's file, and rotates to 15 minutes by itself", async () => {
  redate(worker, -DAY, 60 * MINUTE);
  await rotateKubelet(worker);
  assert15Minutes(worker);
});

test("writers of kubeadm-config that race lose none of each other's flags", async () => {
  const client = nodeClient(discoverNode(new NodeFiles(node.root)), "administrator");
  const names = ["kube-api-burst", "kube-api-qps", "v"];
  await Promise.all(names.map((name) => setExtraArgs(client, "kube-scheduler", { [name]: "1" })));
  client.close();
  const { extraArgs } = parse((await kubeadmConfig()).data.ClusterConfiguration).scheduler;
  assert.deepEqual(extraArgs.map(({ name }: { name: string }) => name).sort(), names);
  assert.match(await regenerated("scheduler"), /- --kube-api-qps=1\n/);
});

test("the agent on a worker replaces a certificate from before the setting", async () => {
  redate(worker, -DAY, 300 * DAY);
  await ok(worker.kubetrust(["agent", "--once", "--kubelet-validity", "15m"]));
  assert15Minutes(worker);
  assert.equal(await userOf(worker), "system:node:worker1");
});

test("a worker whose certificate has expired is told the way back, and one command takes it", async () => {
  redate(worker, -2 * DAY, -DAY);
  const files = worker.snapshot("/var/lib/kubelet");
  const unknown = "abcdef.0123456789abcdef";
  for (const [args, stdin] of [[[]], [["kubelet"]], [["--token", "-"], `${unknown}\r\n`]] as [string[], string?][]) {
    const { status, stderr } = await worker.kubetrust(["renew", ...args], { stdin });
    assert.equal(status, 1);
    assert.match(stderr, /error: cannot renew kubelet-client: .*\n {2}fix: .*kubetrust renew kubelet --token TOKEN/);
    assert.ok(!stderr.includes(unknown));
  }
  assert.deepEqual(worker.snapshot("/var/lib/kubelet"), files);

  // The reader carries the token from one terminal to the other.
  await guide(node, "On a control-plane node", { KUBECONFIG: node.adminKubeconfig });
  const { items } = await kubectl("get", "-n", "kube-system", "secret");
  const tokens = items.map(({ data }: { data: Record<string, string> }) =>
    [data["token-id"]!, data["token-secret"]!].map(atob).join("."),
  );
  const TOKEN = tokens.find((token: string) => token !== bootstrapToken);
  const [block] = await guide(worker, "On the worker", { TOKEN });
  assert15Minutes(worker);
  assert.equal(await userOf(worker), "system:node:worker1");
  assert.ok(!JSON.stringify([block, worker.snapshot()]).includes(TOKEN));
  assert.ok(!worker.exists("/etc/kubernetes/pki/ca.key"));
});

test("a self-signed serving certificate is reported, and replaced by one that names the node", async () => {
  for (const machine of [node, worker]) {
    assert.match((await machine.kubetrust(["status"])).stderr, /warning: kubelet-serving is self-signed/);
    const replaced = guide(machine, "A serving certificate from the cluster CA");
    const [[block]] = await Promise.all([replaced, machine === worker && answer("approve")]);
    const certificate = certificateOf(machine, SERVING);
    assert.equal(certificate.subjectAltName, `DNS:${machine.name}, IP Address:${machine.address}`);
    assert.ok(certificate.checkPrivateKey(createPrivateKey(machine.read("/var/lib/kubelet/pki/kubelet.key"))));
    await ok(machine.run(["openssl", "verify", "-CAfile", CA, "-purpose", "sslserver", SERVING]));
    assert.equal(block!.stderr.includes("nothing on this node renews kubelet-serving"), machine === worker);
    const { stderr } = await machine.kubetrust(["status"]);
    assert.doesNotMatch(stderr, /self-signed/);
    const unattended =
      /nothing on this node renews kubelet-serving, so you must.*\n {2}fix: kubetrust renew kubelet-serving #/;
    assert.equal(unattended.test(stderr), machine === worker, stderr);
  }
});

test("a request that is denied, or that nobody approves, changes nothing", async () => {
  const files = worker.snapshot();
  const [denied] = await Promise.all([worker.kubetrust(["renew", "kubelet-serving"]), answer("deny")]);
  assert.match(denied.stderr, /error: cannot renew kubelet-serving: request kubetrust-server-\w+ was denied/);
  const ignored = await worker.kubetrust(["renew", "kubelet-serving", "--csr-timeout", "3s"]);
  assert.match(ignored.stderr, /to run: kubectl certificate approve kubetrust-server-\w+\n.*not approved within 3s/);
  assert.deepEqual([denied.status, ignored.status, worker.snapshot()], [1, 1, files]);
});

test("a certificate from a signer that the API server does not trust is not installed", async () => {
  const flags = (name: string) => ({
    "cluster-signing-cert-file": `/etc/kubernetes/pki/${name}.crt`,
    "cluster-signing-key-file": `/etc/kubernetes/pki/${name}.key`,
  });
  node.setFlags("kube-controller-manager", flags("etcd/ca"));
  await plane.ready();
  const files = worker.snapshot();
  const { status, stderr } = await worker.kubetrust(["renew", "kubelet"]);
  assert.match(stderr, /the API server refuses the new certificate, from "CN=etcd-ca"/);
  assert.deepEqual([status, worker.snapshot()], [1, files]);
});

test("a client request names the controller-manager as its approver, and kubectl as the fallback", async () => {
  await plane.stop("kube-controller-manager");
  const { stderr } = await worker.kubetrust(["renew", "kubelet", "--csr-timeout", "2s"]);
  assert.match(
    stderr,
    /for the controller-manager, .*only if it does not, run: kubectl certificate approve kubetrust-client-/,
  );
});

test("with the API server down, the manifest is still set, and what was not done is said", async () => {
  await plane.stop();
  const args = ["renew", "--kubelet-validity", "1h30m", "--no-restart", "-o", "json", "--root", node.root];
  const { status, stdout, stderr } = await node.kubetrust(args);
  assert.deepEqual([status, JSON.parse(stdout).kubeadmConfig], [0, "failed"]);
  assert.match(stderr, /warning: kubeadm-config was not updated.*ECONNREFUSED/);
  assert.deepEqual(node.read(MANIFEST).match(/--cluster-signing-duration.*/g), ["--cluster-signing-duration=1h30m"]);
  await ok(node.kubetrust(["rollback", "--no-restart"]));

  const offline = await worker.kubetrust(["renew", "kubelet"]);
  assert.equal(offline.status, 1);
  assert.match(offline.stderr, /cannot renew kubelet-client: .*ECONNREFUSED/);
});

test("bad input is refused by name, and an unknown version gets no flag that could stop it", async () => {
  for (const [args, message] of [
    [["--kubelet-validity", "5m"], /--kubelet-validity: 5m is less than 10m/],
    [["--token", "kubeadm join --token s3cret"], /--token: that is not a bootstrap token/],
  ] as const) {
    const { status, stderr } = await worker.kubetrust(["renew", ...args]);
    assert.equal(status, 2);
    assert.match(stderr, message);
    assert.doesNotMatch(stderr, /s3cret/);
  }
  const custom = node.clone();
  custom.setFlags("kube-controller-manager", { "cluster-signing-duration": undefined });
  custom.write(MANIFEST, custom.read(MANIFEST).replace(":v1.34.3", ":latest"));
  await ok(custom.run(["rm", "-r", "/var/lib/kubetrust"]));
  const { status, stdout, stderr } = await custom.kubetrust(["renew", "--kubelet-validity", "15m"]);
  assert.equal(status, 1);
  assert.match(stderr, /does not show its version/);
  assert.doesNotMatch(stderr, /kubeadm-config/);
  assert.match(stdout, /^apiserver /m);
  assert.doesNotMatch(custom.read(MANIFEST), /signing-duration/);
});
