// needs: kubernetes
// takes: 15s
// Machines on which an external etcd meets something else, with nothing running.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { test } from "node:test";
import { etcdHold } from "../../src/features/rotation/etcd/holds.ts";
import { readRotation, rotatingNode } from "../../src/features/rotation/node/state.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { environmentFile, kubesprayPki, SSL, settingsOf, UNIT } from "../harness/etcd.ts";
import { createNode, createWorker, LabNode, ok } from "../harness/lab.ts";
import { createHost, exported, rotate, without } from "./hosts.ts";

const PKI = "/etc/kubernetes/pki";
const STATE = "/var/lib/kubetrust/rotation.json";
const members = [1, 2].map((n) => ({ name: `node${n}`, address: `198.51.100.1${n}` }));
const pki = kubesprayPki(members, members);
const stock = await createNode();

const offline = (node: LabNode, ...args: string[]) => rotate(node, "--root", node.root, "--offline", ...args);
const versionOn = (node: LabNode) => JSON.parse(node.read(STATE)).version;

test("another program's etcd on a control-plane node does not sign the API server's client certificate", async () => {
  const [other, client] = [
    { name: "db", address: "198.51.100.99" },
    { name: "cp9", address: "198.51.100.19" },
  ];
  const node = await createHost(client, { members, files: kubesprayPki(members, [client]), controlPlane: true });
  // Both CAs have the name etcd-ca, as those of kubeadm and kubespray do.
  for (const [name, content] of Object.entries(kubesprayPki([other]))) node.write(`/etc/db/${name}`, content);
  node.write("/etc/systemd/system/etcd.service", UNIT);
  node.write("/etc/etcd.env", environmentFile(settingsOf(other, [other])).replaceAll(SSL, "/etc/db"));
  const before = node.read("/etc/db/member-db.pem");

  await ok(node.kubetrust(["renew", "--root", node.root, "--no-restart"]));
  const [leaf, ca] = ["node-cp9", "ca"].map((stem) => new X509Certificate(node.read(`${SSL}/${stem}.pem`)));
  assert.ok(leaf.verify(ca.publicKey), "the cluster's etcd still accepts the API server");
  assert.equal(node.read("/etc/db/member-db.pem"), before);
});

test("another program's etcd on a worker is not renewed, and is listed as not checked", async () => {
  const db = { name: "db", address: "198.51.100.99" };
  const worker = await createWorker(stock);
  const renamed = (text: string) => text.replaceAll(SSL, "/etc/db").replaceAll("member-db", "server");
  for (const [name, content] of Object.entries(kubesprayPki([db]))) worker.write(renamed(`${SSL}/${name}`), content);
  worker.write("/etc/systemd/system/etcd.service", UNIT);
  worker.write("/etc/etcd.env", renamed(environmentFile(settingsOf(db, [db]))));
  const before = worker.snapshot("/etc/db");
  await worker.kubetrust(["renew", "--root", worker.root, "--no-restart"]);
  assert.deepEqual(worker.snapshot("/etc/db"), before);
  assert.match(await ok(worker.kubetrust(["doctor", "--root", worker.root])), /^ {2}etcd\S*: .*it was skipped$/m);
});

test("a worker with only a copy of etcd's CA gets no key of it, and waits for no member", async () => {
  const first = stock.clone();
  const worker = new LabNode({ root: (await createWorker(stock)).root, name: "worker1" });
  worker.write(`${PKI}/etcd/ca.crt`, stock.read(`${PKI}/etcd/ca.crt`));
  await ok(offline(first, "all", "--until", "prepare", "--key-type", "ecdsa-p256"));
  await ok(offline(worker, "--from", await exported(first), "--until", "prepare"));
  assert.doesNotMatch(worker.read(STATE), /PRIVATE KEY/);
  assert.deepEqual([first, worker].map(versionOn), [1, 1]);

  const files = new NodeFiles(worker.root);
  const state = readRotation(files)!;
  assert.equal(await etcdHold(rotatingNode(files, state), state, "switch", {}), undefined);
});

test("a rotation of an external etcd's CA is closed to the first release, and Cluster API does not follow it", async () => {
  const host = await createHost(members[0]!, { members, files: pki });
  const node = await createHost(members[1]!, { members, files: without(pki, /^ca-key/), controlPlane: true });
  await ok(offline(host, "etcd-ca", "--until", "prepare"));
  const join = ["--from", await exported(host), "--until", "prepare"];

  const managed = ["--management-kubeconfig", "/management.conf", "--workload-cluster", "ns/demo"];
  const { status, stderr } = await offline(node, ...join, ...managed);
  assert.match(stderr, /does not reissue secret:ns\/demo-apiserver-etcd-client.*\n.*--ignore cluster-api/);
  assert.deepEqual([status, node.exists(STATE)], [1, false]);

  await ok(offline(node, ...join, "--ignore", "cluster-api"));
  assert.deepEqual([host, node].map(versionOn), [2, 2]);
  assert.equal(readRotation(new NodeFiles(node.root))?.rotation.authorities[0]?.isBorrowed, true);
});
