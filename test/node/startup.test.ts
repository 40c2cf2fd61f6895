// needs: kubernetes
// takes: 15s
// A restart that a component would not survive. An open port stands for its process; renew.test.ts has the real one.
import assert from "node:assert/strict";
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:net";
import { after, before, test } from "node:test";
import { logged } from "../agent/running.ts";
import { createNode, ok } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { editConf, json, PKI, pairOf, timeLeft } from "./tree.ts";

const MANAGER = "kube-controller-manager";
const servers = [];
let stock;
before(async () => {
  stock = await createNode({ kubelet: true });
  fs.mkdirSync(stock.path("/var/lib/kubetrust"), { mode: 0o700 });
  for (const port of [2379, 6443, 10250, 10257, 10259]) {
    servers.push(createServer((socket) => socket.destroy()).listen(port, "127.0.0.1"));
    await once(servers.at(-1), "listening");
  }
});
after(() => {
  for (const server of servers) server.close();
});

const remove = (file) => (node) => fs.rmSync(node.path(`${PKI}/${file}`));
const wrongKey = (file) => (node) => node.write(`${PKI}/${file}`, node.read(`${PKI}/sa.key`));
const secondCa = (node) =>
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + makeAuthority("other").certificate.pem);

async function assertRefused(node, args, pattern) {
  const files = [node.snapshot("/etc/kubernetes"), node.snapshot("/var/lib/kubetrust")];
  const { status, stderr } = await node.kubetrust(args);
  assert.match(stderr, pattern);
  assert.equal(status, 1, stderr);
  assert.deepEqual([node.snapshot("/etc/kubernetes"), node.snapshot("/var/lib/kubetrust")], files);
  return stderr;
}

test("a sound node may restart all of its components", async () => {
  const all = ["etcd", "kube-apiserver", MANAGER, "kube-scheduler", "kubelet"];
  assert.equal((await json(stock, "restart", "--dry-run", ...all)).plan.length, 5);
});

for (const [component, what, spoil, pattern] of [
  ["etcd", "a peer key that does not match", wrongKey("etcd/peer.key"), /not the key of.*\n.*renew etcd-peer$/m],
  ["kube-apiserver", "no sa.pub", remove("sa.pub"), /sa.pub does not exist \(see --service-account-key-file/],
  ["kube-apiserver", "an empty CA file", (node) => node.write(`${PKI}/front-proxy-ca.crt`, ""), /front-proxy-ca.crt/],
  [
    "kube-apiserver",
    "no encryption config",
    (node) => node.setFlags("kube-apiserver", { "encryption-provider-config": `${PKI}/encryption.yaml` }),
    /encryption.yaml does not exist/,
  ],
  [MANAGER, "another signing key", wrongKey("ca.key"), /ca.key is not the key of/],
  [MANAGER, "two signing certificates", secondCa, /holds 2 certificates.*\n.*repair signer$/m],
  [
    "kube-scheduler",
    "another's key in its kubeconfig",
    (node) =>
      editConf(node, "scheduler.conf", ({ user }) => {
        user["client-key-data"] = btoa(pairOf(node, "admin.conf")[1]);
      }),
    /not the key of.*\n.*renew scheduler.conf$/m,
  ],
  ["kubelet", "no client CA", remove("ca.crt"), /ca.crt does not exist/],
]) {
  test(`${component} with ${what} is not restarted, and a command in the fix works`, async () => {
    const node = stock.clone();
    spoil(node);
    const stderr = await assertRefused(node, ["restart", component], pattern);
    const command = /first run: kubetrust (.*)/.exec(stderr)?.[1];
    if (!command) return;
    await ok(node.kubetrust(command.split(" ")));
    await ok(node.kubetrust(["restart", component]));
  });
}

test("renew, sync, rollback and a rotation are refused before their first write", async () => {
  const node = stock.clone();
  await ok(node.kubetrust(["renew", "controller-manager.conf"]));
  node.write("/run/outside.crt", makeAuthority("outside").certificate.pem);
  node.setFlags(MANAGER, { "tls-cert-file": `${PKI}/gone.crt`, "tls-private-key-file": `${PKI}/gone.key` });
  for (const command of ["renew", "kubeconfig sync --ca /run/outside.crt", "rollback", "rotate-ca --yes --offline"]) {
    await assertRefused(node, command.split(" "), /refusing to restart kube-controller-manager.*gone.crt does not/);
  }
});

test("what the component would not read is no reason to refuse", async () => {
  const node = stock.clone();
  remove("ca.key")(node);
  // The second file can only be part of the image.
  node.setFlags(MANAGER, { controllers: "*,-csrsigning", "root-ca-file": "/opt/in-image.crt" });
  await ok(node.kubetrust(["restart", MANAGER, "--dry-run"]));
});

test("the agent renews all, restarts the others, and leaves that one running until it is mended", async () => {
  const node = stock.clone();
  secondCa(node);
  const agent = ["agent", "--once", "--no-lease", "--validity", "1h"];
  const restarted = (result) => logged(result, "restarted").map(({ component }) => component);
  const first = await node.kubetrust(agent);
  assert.ok(timeLeft(node, "controller-manager.conf") <= 3_600_000);
  assert.ok(restarted(first).includes("kube-scheduler") && !restarted(first).includes(MANAGER), first.stderr);
  assert.match(first.stderr, /kube-controller-manager needs a restart, but it could not start.*repair signer/);
  assert.equal(first.status, 1);

  // A pending restart holds up no other change, and is not made by one either.
  const { owed } = await json(node, "renew", "admin.conf", "--validity", "1h");
  assert.match(owed.find(({ component }) => component === MANAGER).obstacle, /could not start again/);
  await ok(node.kubetrust(["repair", "signer"]));
  await ok(node.kubetrust(agent));
  assert.deepEqual((await json(node, "status")).owedRestarts, []);
});
