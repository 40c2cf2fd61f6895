// needs: control-plane
// takes: 25s
import assert from "node:assert/strict";
import { renameSync, rmSync } from "node:fs";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { API_ONLY, createNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { doctor, editFile, lastResort, PKI, readPair, serve, writePair } from "./fixtures.ts";

const node = await createNode();
// A file that is mounted by itself keeps its old content in the pod, as every file did before 1.17.
const MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml";
node.write(`${PKI}/clients.crt`, node.read(`${PKI}/ca.crt`), 0o644);
const pinned = {
  "tls-cert-file": "apiserver.crt",
  "tls-private-key-file": "apiserver.key",
  "client-ca-file": "clients.crt",
};
for (const [name, file] of Object.entries(pinned)) {
  editFile(node, MANIFEST, /( +)volumeMounts:\n/, `$&$1- {name: ${name}, mountPath: /etc/kubernetes/${file}}\n`);
  editFile(node, MANIFEST, /( +)volumes:\n/, `$&$1- {name: ${name}, hostPath: {path: ${PKI}/${file}}}\n`);
  node.setFlags("kube-apiserver", { [name]: `/etc/kubernetes/${file}` });
}
const plane = await startControlPlane(node, { components: API_ONLY });
const MANAGER = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const live = () => doctor(node, "--live", "--timeout", "30s");

test("not-running: a static pod that does not run is found, and those that run have no finding", async () => {
  const idle = [MANAGER, "/etc/kubernetes/manifests/kube-scheduler.yaml"];
  assert.deepEqual(
    (await live()).map(({ code, subject }) => [code, subject]),
    idle.map((path) => ["not-running", path]),
  );
  // The other tests need only the API.
  renameSync(node.path(idle[0]), node.path("/root/manager.yaml"));
  renameSync(node.path("/etc/kubernetes/controller-manager.conf"), node.path("/root/manager.conf"));
  for (const path of [idle[1], "/etc/kubernetes/scheduler.conf"]) rmSync(node.path(path));
  assert.deepEqual(await live(), []);
});

test("stale-in-memory: a server that has not loaded its new certificate is found, and the fix restarts it", async () => {
  const sans = readPair(node, "apiserver").certificate.sans.map(({ value }) => value);
  writePair(node, "apiserver", makeCredential("kube-apiserver", readPair(node, "ca"), { sans }));
  assert.deepEqual(await doctor(node), []);
  const [found, ...others] = await live();
  assert.deepEqual([found?.code, found?.subject, others], ["stale-in-memory", `${PKI}/apiserver.crt`, []]);
  await ok(node.run(["sh", "-ec", found.fix]));
  assert.deepEqual(await live(), []);
});

test("unauthorized: a server that has not loaded a new client CA is found, and the fix restarts it", async () => {
  const clients = makeAuthority("clients");
  const { certificate, key } = makeCredential("kubernetes-admin", clients, {
    organizations: ["kubeadm:cluster-admins"],
  });
  node.write(`${PKI}/clients.crt`, node.read(`${PKI}/ca.crt`) + clients.certificate.pem, 0o644);
  editFile(node, "/etc/kubernetes/admin.conf", /(client-certificate-data:) .*/, `$1 ${btoa(certificate.pem)}`);
  editFile(node, "/etc/kubernetes/admin.conf", /(client-key-data:) .*/, `$1 ${btoa(formatPrivateKey(key))}`);
  const [found, ...others] = await live();
  assert.deepEqual([found?.code, found?.subject, others], ["unauthorized", "/etc/kubernetes/admin.conf", []]);
  await ok(node.run(["sh", "-ec", found.fix]));
  assert.deepEqual(await live(), []);
});

test("a created user is who the API server sees, and a token that it does not know is unauthorized", async () => {
  const create = async (...args: string[]) =>
    node.write("/root/made", await ok(node.kubetrust(["kubeconfig", "create", ...args])));
  await create("user", "--name", "ci", "--group", "deployers", "--group", "readers");
  const { status } = JSON.parse(await ok(node.kubectl(["--kubeconfig", "made", "auth", "whoami", "-o", "json"])));
  assert.equal(status.userInfo.username, "ci");
  assert.deepEqual(status.userInfo.groups, ["deployers", "readers", "system:authenticated"]);
  assert.deepEqual(await doctor(node, "--kubeconfig", "made"), []);
  await create("bootstrap", "--token", "s3cret.0123456789abcdef");
  assert.deepEqual(
    (await doctor(node, "--kubeconfig", "made")).map(({ code }) => code),
    ["unauthorized"],
  );
});

test("an etcd member on another machine is judged by its handshake", async () => {
  const member = await serve(makeCredential("cp2", makeAuthority("etcd-ca"), { sans: ["127.0.0.1"] }));
  const other = node.clone();
  other.setFlags("kube-apiserver", { "etcd-servers": member.url });
  other.setFlags("etcd", { "initial-cluster": `cp1=https://${node.address}:2380,cp2=${member.url}` });
  const findings = await doctor(other, "--live", "--timeout", "30s");
  assert.deepEqual(
    findings.map(({ code }) => code),
    ["unknown-authority"],
  );
  assert.match(findings[0].message, /^kube-apiserver, etcd peers -> etcd: .*a different key/);
});

test("unreachable: a server that hangs is found within the timeout, and the fix restarts it", async () => {
  process.kill(plane.pid("kube-apiserver")!, "SIGSTOP");
  const findings = (await doctor(node, "--live", "--timeout", "2s")).filter(({ message }) =>
    message.includes("kube-apiserver"),
  );
  assert.deepEqual(new Set(findings.map(({ code }) => code)), new Set(["unreachable"]));
  await ok(node.run(["sh", "-ec", lastResort(findings[0].fix)]));
  await plane.ready();
  assert.deepEqual(await live(), []);
});

test("signer-is-bundle: the real controller-manager dies of it, and runs once the fix is made", async () => {
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + makeAuthority("next").certificate.pem, 0o644);
  const manager = "kube-controller-manager";
  renameSync(node.path("/root/manager.yaml"), node.path(MANAGER));
  renameSync(node.path("/root/manager.conf"), node.path("/etc/kubernetes/controller-manager.conf"));
  node.setFlags(manager, { "leader-elect": "false", controllers: "csrsigning", v: "2" });
  plane.start(manager);
  await until(() => plane.crashes.includes(manager), "the controller-manager to die");
  await plane.stop(manager);
  const { explanations } = JSON.parse(
    await ok(node.kubetrust(["explain", "-o", "json"], { stdin: plane.log(manager) })),
  );
  const { findings } = explanations.find(({ code }) => code === "signer-is-bundle");
  assert.equal(findings[0].subject, `${PKI}/ca.crt`);
  await ok(node.run(["sh", "-ec", findings[0].fix]));
  const { length } = plane.log(manager);
  plane.start(manager);
  await until(
    () => /Starting certificate controller.*csrsigning/.test(plane.log(manager).slice(length)),
    "the signers to start",
  );
});
