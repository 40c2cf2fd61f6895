// needs: control-plane vault softhsm openssl
// takes: 170s
// run by: test:long
// One cluster, whose CA key moves to Vault by hand. The real controller-manager first answers the same requests.
import assert from "node:assert/strict";
import { createPublicKey, X509Certificate } from "node:crypto";
import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { parse, stringify } from "yaml";
import { assertNoErrors, logged, startAgent } from "../agent/running.ts";
import {
  API_ONLY,
  bootstrapKubelet,
  bootstrapToken,
  createNode,
  createWorker,
  ok,
  repository,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { createToken, startVault } from "../harness/signers.ts";
import {
  answer,
  answerNow,
  api,
  CLIENT,
  fieldsOf,
  KUBELET,
  NODE,
  SERVING,
  specOf,
  submit,
} from "./signing-requests.ts";

const MANAGER = "kube-controller-manager";
const [MANIFEST, CA_KEY] = [`/etc/kubernetes/manifests/${MANAGER}.yaml`, "/etc/kubernetes/pki/ca.key"];
const [MINUTE, HOUR] = [60_000, 3_600_000];
const ACCOUNT = "kubetrust-request-signer";

const names = (list) => [`subjectAltName=${list}`];
const serving = (list, more) => ({ signer: SERVING, extensions: list ? names(list) : [], ...more });
const client = (subject, more) => ({ signer: CLIENT, subject, ...more });
const ENCIPHERING = ["digital signature", "key encipherment", "client auth"];

const GOOD = {
  "a kubelet": {},
  "a kubelet with RSA": { key: "rsa", usages: ENCIPHERING },
  "RSA without key encipherment": { key: "rsa" },
  "the shortest lifetime": { seconds: 600 },
  "just under eight hours": { seconds: 8 * 3600 - 1 },
  "eight hours": { seconds: 8 * 3600 },
  "more than the cluster allows": { seconds: 100 * 86_400 },
  "a server": serving("IP:192.0.2.20,DNS:w1,IP:2001:db8::20,DNS:w1.example"),
  "a person with Ed25519": client("/CN=ann/O=dev/O=admins", { key: "ed25519" }),
  "an unusual subject": client("/CN=first/DC=example/OU=b/emailAddress=a@example.com/C=DE/L=Köln/CN=Zoë/OU=a"),
  "a client's names": client("/CN=app", { extensions: names("URI:spiffe://example/a,email:a@example.com,DNS:app") }),
  "no subject": client("/", { extensions: names("DNS:app") }),
  "a kind of name that Go drops": { extensions: names("otherName:1.2.3.4;UTF8:x") },
  "extensions of a CA": {
    extensions: ["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign", "1.2.3.4=ASN1:UTF8String:x"],
  },
};
/** For these, the agent's key usage is a signature alone, and the controller-manager's is not. */
const OTHER_KEY_USAGE = {
  "an EC key that asks to encipher": { usages: ENCIPHERING },
  "no key usage": client("/CN=ann", { usages: ["client auth"] }),
};
const BAD = {
  "a second group": { subject: `/O=dev${NODE}` },
  "no group": { subject: "/CN=system:node:w1" },
  "another last common name": { subject: `${NODE}/CN=admin` },
  "a kubelet's client with a DNS name": { extensions: names("DNS:w1") },
  "a kubelet's client with an address": { extensions: names("IP:192.0.2.20") },
  "a kubelet's client that serves": { usages: ["digital signature", "client auth", "server auth"] },
  "a kubelet that does not sign": { usages: ["client auth"] },
  "a server with no name": serving(),
  "a server with a URI": serving("DNS:w1,URI:https://w1"),
  "a server with an email address": serving("DNS:w1,email:a@example.com"),
  "a server that is no node": serving("DNS:w1", { subject: "/O=system:nodes/CN=w1" }),
  "a server as a client": serving("DNS:w1", { usages: ["digital signature", "client auth"] }),
  "a person as a CA": client("/CN=ann", { usages: ["client auth", "cert sign"] }),
  "a person who is no client": client("/CN=ann", { usages: ["digital signature"] }),
};

const extraArgs = { "cluster-signing-duration": "720h", "cluster-signing-key-file": CA_KEY };
const node = await createNode({ config: { controllerManager: { extraArgs } } });
const worker = await createWorker(node);
const [plane, vault, token] = await Promise.all([
  startControlPlane(node, { fill: true, components: [...API_ONLY, MANAGER] }),
  startVault(),
  createToken(),
]);
const inVault = ["--ca-key", `ca=${await vault.importKey("ca", node.path(CA_KEY))}`];
const inToken = ["--ca-key", `ca=${await token.importKey("ca", node.path(CA_KEY))}`];
const second = await createNode({ name: "cp2", address: "192.0.2.11", sharesCAsWith: node });
const kubelet = await specOf();
const specs = new Map();
for (const [name, wish] of Object.entries({ ...GOOD, ...OTHER_KEY_USAGE, ...BAD })) specs.set(name, await specOf(wish));

async function answerAll() {
  const submitted = new Map();
  for (const [name, spec] of specs) submitted.set(name, await submit(node, spec));
  const answers = new Map();
  for (const [name, request] of submitted) answers.set(name, await answer(node, request));
  return answers;
}
const kubetrust = (args, env) => node.run(["kubetrust", ...args], { env: { ...vault.env, ...env } });
const start = (...args) => startAgent(node, [...inVault, "--listen", "127.0.0.1:9465", ...args], vault.env);
const findings = async (...args) => JSON.parse((await kubetrust(["doctor", "-o", "json", ...args])).stdout).findings;
const noSigner = async (...args) =>
  (await findings("--live", ...args)).find(({ code }) => code === "no-request-signer");
const signed = (agent) => logged(agent, "signed a request").map(({ request }) => request);
const currentCa = () => new X509Certificate(node.read("/etc/kubernetes/pki/ca.crt"));
async function metric(name, labels = "") {
  const lines = (await (await fetch("http://127.0.0.1:9465/metrics")).text()).split("\n");
  const line = lines.find((each) => each.startsWith(`kubetrust_agent_${name}{signer="${KUBELET}"${labels}}`));
  return line && Number(line.split(" ")[1]);
}

const expected = await answerAll();
const manifestWithKey = node.read(MANIFEST);
let agent;

test("a running controller-manager keeps the key until the signer has shown that it has it", async () => {
  rmSync(node.path(CA_KEY));
  const wrong = ["--ca-key", `ca=${await vault.importKey("other", node.path("/etc/kubernetes/pki/etcd/ca.key"))}`];
  for (const command of [
    ["agent", "--once", "--no-sign-requests"],
    ["repair", "signer"],
  ]) {
    const { status, stderr } = await kubetrust([...command, ...wrong]);
    assert.notEqual(status, 0);
    assert.match(stderr, /cannot use the key vault:\/\/transit\/other/);
  }
  assert.equal(node.read(MANIFEST), manifestWithKey);
  const [finding, ...others] = (await findings(...inVault)).filter(({ severity }) => severity === "error");
  assert.deepEqual([finding.code, others], ["cannot-start", []]);
  assert.equal(finding.fix, `kubetrust repair signer ${inVault.join(" ")}`);
  await ok(kubetrust(finding.fix.split(" ").slice(1)));
  assert.match(node.read(MANIFEST), /--cluster-signing-key-file=$/m);
});

test("the agent mends a controller-manager that crashes on a removed key, for an upgrade too", async () => {
  node.write(MANIFEST, manifestWithKey);
  await until(() => plane.crashes.includes(MANAGER), "the crash", 2 * MINUTE);
  agent = start();
  await until(() => /--cluster-signing-key-file=$/m.test(node.read(MANIFEST)), "the new flags");
  await plane.ready();
  plane.clearEvents();
  assert.match(node.read(MANIFEST), /--cluster-signing-cert-file=\n(.*\n)*.*--cluster-signing-key-file=\n/);
  await until(() => logged(agent, "recorded the signing flags in kubeadm-config").length, "kubeadm-config");
  const stored = await api(node, "GET", "/api/v1/namespaces/kube-system/configmaps/kubeadm-config");
  const copy = node.clone();
  const init = readFileSync(node.kubeadmConfig, "utf8")
    .split(/^---\n/m)
    .filter((each) => each.includes("InitConfiguration"));
  copy.write("/etc/kubernetes/stored.yaml", [...init, stored.data.ClusterConfiguration].join("---\n"));
  rmSync(copy.path(MANIFEST));
  await ok(
    copy.kubeadm(["init", "phase", "control-plane", "controller-manager", "--config", "/etc/kubernetes/stored.yaml"]),
  );
  assert.match(copy.read(MANIFEST), /--cluster-signing-key-file=$/m);
});

test("each answer is the controller-manager's, field by field", async () => {
  const began = Date.now();
  const answers = await answerAll();
  for (const name of Object.keys({ ...GOOD, ...OTHER_KEY_USAGE })) {
    const { certificate, failed } = answers.get(name);
    assert.equal(failed, undefined, name);
    const [ours, theirs] = await Promise.all([certificate, expected.get(name).certificate].map(fieldsOf));
    assert.ok(certificate.verify(currentCa().publicKey), name);
    const issued = Date.parse(certificate.validFrom) + 5 * MINUTE;
    assert.ok(issued > began - 1000 && issued <= Date.now(), name);
    const own = {
      "Subject Key Identifier": ours["Subject Key Identifier"],
      ...(name in OTHER_KEY_USAGE && { "Key Usage": "critical Digital Signature" }),
    };
    assert.deepEqual({ name, ...ours }, { name, ...theirs, ...own });
  }
  for (const name of Object.keys(BAD)) {
    const [ours, theirs] = [answers, expected].map((each) => each.get(name).failed);
    assert.deepEqual([name, ours?.reason, ours?.status], [name, theirs.reason, theirs.status]);
    assert.ok(ours.message && ours.lastUpdateTime, name);
  }
  assert.equal(signed(agent).length, specs.size - Object.keys(BAD).length);
  const record = await api(node, "GET", "/api/v1/namespaces/kube-system/configmaps/kubetrust-issued");
  assert.equal(Object.keys(record.data).length, 5, "each client's certificate is recorded, and no kubelet's");
});

test("what is not approved, or is for another signer, is left alone", async () => {
  const foreign = { ...kubelet, signerName: "example.com/other" };
  const left = [
    await submit(node, await specOf(client("/CN=ann")), { decision: null }),
    await submit(node, await specOf(client("/CN=ann")), { decision: "Denied" }),
    await submit(node, foreign),
  ];
  await answer(node, await submit(node, kubelet));
  for (const name of left) assert.equal(await answerNow(node, name), undefined);
});

test("its account may sign for three signers, and may not approve or read a Secret", async () => {
  const user = `system:serviceaccount:kube-system:${ACCOUNT}`;
  const may = async (resourceAttributes) =>
    (
      await api(node, "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {
        spec: { user, resourceAttributes },
      })
    ).status.allowed;
  const signers = { group: "certificates.k8s.io", resource: "signers" };
  assert.equal(await may({ ...signers, verb: "sign", name: SERVING }), true);
  assert.equal(await may({ ...signers, verb: "sign", name: "kubernetes.io/legacy-unknown" }), false);
  assert.equal(await may({ ...signers, verb: "approve", name: CLIENT }), false);
  assert.equal(await may({ resource: "secrets", namespace: "kube-system", verb: "get" }), false);

  // An administrator would go on signing without the binding, and would not put it back.
  const binding = `/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/${ACCOUNT}`;
  await api(node, "DELETE", binding);
  await until(async () => !(await may({ ...signers, verb: "sign", name: KUBELET })), "the right to go");
  assert.ok((await answer(node, await submit(node, kubelet))).certificate);
  await api(node, "GET", binding);
});

test("a real kubelet joins", async () => {
  const config = parse(worker.read("/etc/kubernetes/kubelet.conf"));
  config.users[0].user = { token: bootstrapToken };
  const { certificate, error } = await bootstrapKubelet(worker, stringify(config));
  assert.equal(error, undefined);
  assert.equal(certificate.subject, "O=system:nodes\nCN=system:node:worker1");
  assert.equal(await noSigner(...inVault), undefined);
  assert.deepEqual(plane.crashes, []);
  assertNoErrors(agent);
  await plane.stop(MANAGER);
});

test("while Vault is sealed, requests wait and that shows", async () => {
  await vault.seal();
  const [before, began] = [await metric("requests_total", ',result="error"'), Date.now()];
  const waiting = [];
  for (let n = 0; n < 10; n++) waiting.push(await submit(node, kubelet, { ago: 2 * MINUTE }));
  await until(
    () => logged(agent, "failed").some(({ error }) => /left waiting.*sealed/.test(error.message)),
    "the error",
  );
  await until(async () => (await metric("requests_waiting")) === 10, "the gauge");
  const since = await metric("request_waiting_since_timestamp_seconds");
  assert.ok(Math.abs(since * 1000 + 2 * MINUTE - began) < 10_000);
  assert.match((await noSigner()).message, /^nothing has signed 10 approved requests/);
  const attempts = (await metric("requests_total", ',result="error"')) - before;
  assert.ok(attempts >= 1 && attempts <= 1 + Math.log2((Date.now() - began) / 1000 + 1), `${attempts} attempts`);
  for (const name of waiting) assert.equal(await answerNow(node, name), undefined);

  await vault.unseal();
  for (const name of waiting) assert.ok((await answer(node, name)).certificate);
  await until(async () => (await metric("requests_waiting")) === 0, "the gauge to fall");
  assert.equal(await metric("request_waiting_since_timestamp_seconds"), undefined);
  await until(() => logged(agent, "recovered").length, "the duty to recover");
});

test("of two agents one signs, and the other takes over when its signer fails or it is killed", async () => {
  rmSync(second.path(CA_KEY));
  second.setFlags(MANAGER, { "cluster-signing-cert-file": "", "cluster-signing-key-file": "" });
  second.write(second.adminKubeconfig, node.read(node.adminKubeconfig));
  const other = startAgent(second, [...inToken, "--no-restart"], token.env);
  await until(() => logged(other, "started").length, "the second agent");
  const first = await submit(node, kubelet);
  await answer(node, first);
  await vault.seal();
  const next = await submit(node, kubelet);
  assert.ok((await answer(node, next)).certificate.verify(currentCa().publicKey));
  await until(() => signed(other).length, "its log");
  assert.deepEqual(signed(other), [next]);
  assert.ok(signed(agent).includes(first));
  await vault.unseal();
  other.kill();
  await other.wait();
  assert.ok((await answer(node, await submit(node, kubelet))).certificate);
});

test("a request that comes while the CA can't be read is answered afterwards", async () => {
  const path = "/etc/kubernetes/pki/ca.crt";
  const pem = node.read(path);
  // The file stays, since an API server that finds it gone stops watching it for a minute, which the rotation would meet.
  node.write(path, "");
  const name = await submit(node, kubelet);
  await sleep(300);
  node.write(path, pem, 0o644);
  assert.ok((await answer(node, name)).certificate);
  await agent.stop();
  assert.equal(agent.status, 0);
});

test("doctor reports that no agent signs, and a single run answers what waits", async () => {
  assert.match((await noSigner(...inVault)).message, /no agent signs/);
  const name = await submit(node, kubelet);
  const once = ["agent", "--once", ...inVault];
  await ok(kubetrust([...once, "--no-sign-requests"]));
  assert.equal(await answerNow(node, name), undefined);
  await ok(kubetrust([...once, "--kubelet-validity", "2h"]));
  const { certificate } = await answerNow(node, name);
  assert.equal(Date.parse(certificate.validTo) - Date.parse(certificate.validFrom), 2 * HOUR + 5 * MINUTE);
});

test("it signs again after the administrators' certificates have expired, though a webhook is down", async () => {
  const hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
  const rbac = "rbac.authorization.k8s.io";
  const webhook = {
    name: "policy.example.com",
    clientConfig: { service: { namespace: "default", name: "absent" } },
    rules: [{ apiGroups: [rbac], apiVersions: ["v1"], operations: ["*"], resources: ["clusterroles"] }],
    sideEffects: "None",
    admissionReviewVersions: ["v1"],
  };
  await api(node, "POST", hooks, { metadata: { name: "policy" }, webhooks: [webhook] });
  const write = () => api(node, "POST", `/apis/${rbac}/v1/clusterroles?dryRun=All`, { metadata: { name: "probe" } });
  const isBlocked = (error) => /failed calling webhook/.test(error.message);
  await until(() => write().then(() => false, isBlocked), "the webhook to block writes");
  const name = await submit(node, kubelet);
  const earlier = { NODE_OPTIONS: `--require ${join(repository, "test/harness/faults.cjs")}`, LAB_CLOCK: "-120000" };
  await ok(
    kubetrust(["renew", "admin.conf", "super-admin.conf", "--validity", "1m", "--no-restart", ...inVault], earlier),
  );
  await assert.rejects(answerNow(node, name), /Unauthorized/);
  agent = start("--no-restart");
  assert.ok((await answer(node, name)).certificate);
  assertNoErrors(agent);
  await api(node, "DELETE", `${hooks}/policy`);
});

test("through a rotation, the running agent signs with the CA of the phase", async () => {
  const old = currentCa();
  const issued = async () => (await answer(node, await submit(node, kubelet))).certificate;
  const rotate = (...args) => ok(kubetrust(["rotate-ca", "--yes", ...inVault, ...args]));
  await rotate("ca", "--new-ca-key", "ca=vault://transit/next", "--until", "trust");
  assert.ok((await issued()).verify(old.publicKey));
  await rotate("--resume", "--until", "switch");
  const { keys } = (await vault.api("GET", "transit/keys/next")).data;
  assert.ok((await issued()).verify(createPublicKey(keys[1].public_key)));
  assertNoErrors(agent);
});
