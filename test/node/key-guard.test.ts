// needs: kubernetes
// takes: 10s
// The guard is called here as a faulty planner would call it, since no command should ever get that far.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { planRenewal } from "../../src/features/renewal/plan/renewal.ts";
import { saveRotation } from "../../src/features/rotation/node/state.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { applyPlan } from "../../src/system/node/apply.ts";
import { commit } from "../../src/system/transaction/commit.ts";
import { pruneBackups } from "../../src/system/transaction/pruning.ts";
import { createNode, ok } from "../harness/lab.ts";
import { newKey } from "../harness/pki.ts";
import { PKI } from "./tree.ts";

const stock = await createNode({ kubelet: true });
const INFO = { command: "test", reason: "test", keep: true, restarts: [] };
const copiesOf = (node, key) => Object.entries(node.snapshot()).filter(([, text]) => text.includes(key.split("\n")[1]));

test("no write replaces or removes a signing key, even beside a CA file that can't be read", () => {
  const node = stock.clone();
  node.write(`${PKI}/etcd/ca.crt`, "");
  const before = node.snapshot();
  for (const name of ["ca", "etcd/ca", "front-proxy-ca", "sa"]) {
    for (const content of [formatPrivateKey(newKey()), undefined]) {
      const write = () => commit(new NodeFiles(node.root), [{ path: `${PKI}/${name}.key`, content }], INFO);
      assert.throws(write, /holds the last copy of/);
    }
  }
  assert.deepEqual(node.snapshot(), before);
  assert.ok(commit(new NodeFiles(node.root), [{ path: `${PKI}/apiserver.key`, content: undefined }], INFO));
});

test("a leaf gets a new key though a trust store pins it, or a signing key can't be read", async () => {
  const node = stock.clone();
  const [served, pins] = ["/var/lib/kubelet/pki/kubelet", `${PKI}/kubelets.crt`];
  node.write(pins, node.read(`${served}.crt`) + node.read(`${PKI}/ca.crt`));
  node.setFlags("kube-apiserver", { "kubelet-certificate-authority": pins });
  await ok(node.kubetrust(["renew", "kubelet-serving"]));
  assert.notEqual(node.read(`${served}.key`), stock.read(`${served}.key`));

  fs.rmSync(node.path(`${PKI}/front-proxy-ca.key`));
  fs.mkdirSync(node.path(`${PKI}/front-proxy-ca.key`));
  await ok(node.kubetrust(["renew", "apiserver"]));
  assert.notEqual(node.read(`${PKI}/apiserver.key`), stock.read(`${PKI}/apiserver.key`));
});

test("a rotation's state is not removed while it has the only copy of a key that is trusted", async () => {
  const node = stock.clone();
  await ok(node.kubetrust(["rotate-ca", "--yes", "--until", "trust"]));
  assert.throws(() => saveRotation(new NodeFiles(node.root), undefined), /rotation\.json: it holds the last copy/);
});

test("pruning keeps the backup with the last copy of a trusted key, until that key is retired", async () => {
  const node = stock.clone();
  const key = node.read(`${PKI}/ca.key`);
  await ok(node.kubetrust(["rotate-ca", "--yes", "--until", "switch"]));
  const state = node.read("/var/lib/kubetrust/rotation.json");
  fs.rmSync(node.path("/var/lib/kubetrust/rotation.json"));
  pruneBackups(new NodeFiles(node.root), 0);
  assert.equal(fs.readdirSync(node.path("/var/lib/kubetrust/backups")).length, 1);
  assert.equal(copiesOf(node, key).length, 1);
  node.write("/var/lib/kubetrust/rotation.json", state);
  await ok(node.kubetrust(["rotate-ca", "--yes", "--resume"]));
  pruneBackups(new NodeFiles(node.root), 0);
  assert.deepEqual(copiesOf(node, key), []);
});

test("a plan is refused if any file that it read has changed, gone or appeared", async () => {
  const changes = {
    "kube-apiserver.yaml": (node) => node.setFlags("kube-apiserver", { "client-ca-file": `${PKI}/other.crt` }),
    "scheduler.conf": (node) => fs.rmSync(node.path("/etc/kubernetes/scheduler.conf")),
    "ca-cross-signed.crt": (node) => node.write(`${PKI}/ca-cross-signed.crt`, node.read(`${PKI}/ca.crt`)),
  };
  for (const [name, change] of Object.entries(changes)) {
    const node = stock.clone();
    const graph = discoverNode(new NodeFiles(node.root));
    const plan = await planRenewal(graph, { names: ["apiserver"], now: new Date() });
    change(node);
    const before = node.snapshot();
    await assert.rejects(
      applyPlan(graph, plan, { command: "test" }),
      new RegExp(`changed \\S*${name} since it was read`),
    );
    assert.deepEqual(node.snapshot(), before);
  }
});
