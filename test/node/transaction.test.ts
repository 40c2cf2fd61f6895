// needs: kubernetes
// takes: 60s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { before, test } from "node:test";
import { NodeFiles } from "../../src/system/host/files.ts";
import { changeNode } from "../../src/system/node/apply.ts";
import { createNode, ok, until } from "../harness/lab.ts";
import { assertWhole, certificateOf, editConf, json, PKI, redate, withFault } from "./tree.ts";

let stock;
before(async () => {
  stock = await createNode();
});

const RENEW = ["renew", "apiserver", "scheduler.conf"];
const SCHEDULER = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const serials = (node) => ["apiserver", "scheduler.conf"].map((name) => certificateOf(node, name).serialNumber);
/** What every command does first. In this process, since it runs after each of a hundred faults. */
const nextRun = (node) => changeNode(new NodeFiles(node.root), {}, () => ({ steps: [] }), { command: "restart" });

for (const kind of ["kill", "once", "full"]) {
  test(`after a fault (${kind}) at any step, the next run leaves all of the change or none`, async () => {
    const node = stock.clone();
    const outcomes = new Set();
    for (let step = 1; ; step++) {
      const [old, manifest] = [serials(node), node.read(SCHEDULER)];
      const result = await node.kubetrust(RENEW, withFault({ LAB_FAULT: `${kind}:${step}` }));
      if (!result.stderr.includes("lab: fault")) {
        assert.equal(result.status, 0, result.stderr);
        assert.ok(step > 20, `only ${step} steps were seen`);
        break;
      }
      const what = `step ${step}: ${result.stderr}`;
      if (kind !== "kill") assert.match(result.stderr, /error: .*(disk is full|read-only)/, what);
      if (result.stderr.includes("nothing was changed") && !result.stderr.includes("did not restart")) {
        assert.deepEqual(serials(node), old, what);
      }
      assert.deepEqual(
        fs.readdirSync(node.path("/etc/kubernetes/manifests")).filter((name) => !name.startsWith(".")).length,
        4,
      );
      await nextRun(node);
      assertWhole(node, what);
      const changed = serials(node).map((serial, index) => serial !== old[index]);
      assert.equal(changed[0], changed[1], what);
      assert.equal(node.read(SCHEDULER) !== manifest, changed[1], `the restart follows the files, ${what}`);
      outcomes.add(changed[0]);
    }
    assert.equal(outcomes.size, 2);
  });
}

/** Kills a renewal between the rename of apiserver.key and that of apiserver.crt. */
async function tear(node) {
  const key = node.read(`${PKI}/apiserver.key`);
  for (let step = 15; node.read(`${PKI}/apiserver.key`) === key; step++) {
    await nextRun(node);
    await node.kubetrust(RENEW, withFault({ LAB_FAULT: `kill:${step}` }));
  }
  assert.throws(() => assertWhole(node), /apiserver matches its key/);
}

test("a torn pair is reported, and is put back when its staged half is lost", async () => {
  const node = stock.clone();
  await tear(node);
  assert.match((await node.kubetrust(["status"])).stderr, /was interrupted/);
  fs.rmSync(node.path(`${PKI}/.apiserver.crt.kubetrust`));
  assert.match((await node.kubetrust(["renew", "--if-due"])).stderr, /finished the interrupted renew/);
  assertWhole(node);
  assert.equal(serials(node)[0], serials(stock)[0]);
});

test("what kubeadm wrote after the interruption is left alone", async () => {
  const node = stock.clone();
  await tear(node);
  node.write(`${PKI}/apiserver.key`, stock.read(`${PKI}/apiserver.key`));
  await ok(node.kubeadm(["certs", "renew", "apiserver", "--config", node.kubeadmConfig]));
  const theirs = serials(node)[0];
  await nextRun(node);
  assertWhole(node);
  assert.equal(serials(node)[0], theirs);
});

test("a disk that is really full, or a folder that is really read-only, changes nothing", async () => {
  const node = stock.clone();
  const files = node.snapshot("/etc/kubernetes");
  const state = "/var/lib/kubetrust";
  await ok(node.run(["sh", "-c", `mkdir ${state} && mount -t tmpfs -o size=16k tmpfs ${state}`]));
  assert.match((await node.kubetrust(["renew"])).stderr, /the disk is full\n {2}fix: nothing was changed/);
  await ok(node.run(["sh", "-c", `umount ${state} && mount -t tmpfs -o ro tmpfs ${state}`]));
  assert.match((await node.kubetrust(["renew"])).stderr, /kubetrust: the file system is read-only\n/);
  await ok(node.run(["sh", "-c", `umount ${state} && mount --bind -o ro ${PKI}/etcd ${PKI}/etcd`]));
  assert.match((await node.kubetrust(["renew"])).stderr, /pki\/etcd\/.*read-only\n {2}fix: nothing was changed/);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
  await ok(node.run(["umount", `${PKI}/etcd`]));
  await ok(node.kubetrust(["renew"]));
  assertWhole(node);
});

test("a second run waits for the first, and a dead run's lock holds nobody", async () => {
  const node = stock.clone();
  const first = node.spawn(["kubetrust", ...RENEW, "--restart-command", "echo holding; exec sleep 20 >/dev/null 2>&1"]);
  await first.printed(/holding/);
  const held = serials(node);
  const second = node.spawn(["kubetrust", ...RENEW]);
  await until(() => second.stderr.includes("waiting for another kubetrust run"), "the second run to wait");
  assert.deepEqual(serials(node), held);
  first.kill("SIGKILL");
  assert.equal((await second.wait()).status, 0);
  assert.notDeepEqual(serials(node), held);

  await Promise.all([1, 2, 3].map(() => ok(node.kubetrust(["renew"]))));
  assertWhole(node);
});

test("backups are private and bounded, and rollbacks go back one change at a time", async () => {
  const node = stock.clone();
  const states = [];
  for (let round = 0; round < 12; round++) {
    states.push(node.snapshot(PKI));
    await ok(node.kubetrust(["renew", "apiserver"]));
  }
  assert.equal((await json(node, "rollback", "--list")).backups.length, 10);
  for (const content of Object.values(node.snapshot("/var/lib/kubetrust"))) assert.match(content, /^100600 /);
  assert.equal(fs.statSync(node.path("/var/lib/kubetrust")).mode & 0o777, 0o700);
  for (const state of states.slice(-2).reverse()) {
    await ok(node.kubetrust(["rollback"]));
    assert.deepEqual(node.snapshot(PKI), state);
  }
});

test("rollback keeps back what is expired, untrusted or changed since, and never touches a manifest's other edits", async () => {
  const node = stock.clone();
  redate(node, "etcd/peer", -10, -1);
  node.write(`${PKI}/apiserver-kubelet-client.key`, stock.read(`${PKI}/sa.key`));
  const other = await createNode();
  for (const end of ["crt", "key"])
    node.write(`${PKI}/front-proxy-client.${end}`, other.read(`${PKI}/front-proxy-client.${end}`));
  await ok(node.kubetrust(["renew"]));
  editConf(node, "admin.conf", ({ config }) => Object.assign(config, { preferences: { colors: true } }));
  node.setFlags("kube-scheduler", { v: "4" });

  const { kept, restored } = await json(node, "rollback");
  const reason = (file) => kept.find(({ path }) => path.endsWith(file))?.reason;
  assert.match(reason("peer.crt"), /expired/);
  assert.match(reason("peer.key"), /expired/);
  assert.match(reason("apiserver-kubelet-client.key"), /does not match/);
  assert.match(reason("front-proxy-client.crt"), /not signed by the current front-proxy-ca/);
  assert.match(reason("/admin.conf"), /changed since/);
  assert.ok(restored.includes("/etc/kubernetes/scheduler.conf"));
  assert.deepEqual(serials(node), serials(stock));
  assert.match(node.read(SCHEDULER), /--v=4/);
  assertWhole(node);
});

test("rolling back what no process has loaded owes no restart, and an empty history is an error", async () => {
  const node = stock.clone();
  assert.match((await node.kubetrust(["rollback"])).stderr, /no change to roll back/);
  await ok(node.kubetrust(["renew", "--no-restart"]));
  await ok(node.kubetrust(["rollback"]));
  assert.deepEqual(node.snapshot("/etc/kubernetes"), stock.snapshot("/etc/kubernetes"));
  assert.deepEqual((await json(node, "status")).owedRestarts, []);
});

test("a journal of a later format is refused, and stays", async () => {
  const node = stock.clone();
  node.write("/var/lib/kubetrust/pending/journal.json", '{"version": 2}');
  assert.match((await node.kubetrust(["renew"])).stderr, /format version 2/);
  assert.ok(node.exists("/var/lib/kubetrust/pending/journal.json"));
});
