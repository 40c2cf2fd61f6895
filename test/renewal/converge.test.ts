// needs: kubernetes
// takes: 30s
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { createNode } from "../harness/lab.ts";
import { assertWhole, CURRENT, certificateOf, DAY, json, names, PKI, redate, timeLeft } from "../node/tree.ts";

const stock = await createNode({ kubelet: true });
const daysLeft = (node, name) => Math.round(timeLeft(node, name) / DAY);
const reasons = ({ renewed }) => [...new Set(renewed.map(({ reason }) => reason))];

/** Runs the command twice, and gives both results. The second run must change no file. */
async function converge(node, ...args) {
  const first = await json(node, "renew", "--converge", ...args);
  const files = node.snapshot();
  const second = await json(node, "renew", "--converge", ...args);
  assert.deepEqual([second.plan, second.hasChanges], [[], false]);
  assert.deepEqual(node.snapshot(), files);
  assertWhole(node);
  return [first, second];
}

test("kubeadm's own lifetime needs no renewal, and --if-due alone compares nothing", async () => {
  assert.deepEqual((await json(stock, "renew", "--dry-run", "--converge", "--validity", "1y")).plan, []);
  const asked = ["--validity", "30d", "--key-type", "ECDSA-P384"];
  assert.deepEqual((await json(stock, "renew", "--dry-run", "--if-due", ...asked)).plan, []);
  const { plan } = await json(stock, "renew", "--dry-run", "--if-due", "--converge", ...asked);
  assert.match(plan[0], /^write .*: its lifetime is longer than 30d, and its key is \S+ instead of ECDSA-P384$/);
  const alone = await stock.kubetrust(["renew", "--converge"]);
  assert.equal(alone.status, 2);
  assert.match(alone.stderr, /add --validity, --key-type or --kubelet-validity/);
});

test("the lifetime gets shorter and longer, and --keep-key keeps the keys", async () => {
  const node = stock.clone();
  const [shorter] = await converge(node, "--validity", "15m", "--keep-key");
  assert.deepEqual(reasons(shorter), ["its lifetime is longer than 15m"]);
  assert.deepEqual(
    shorter.renewed.map(({ newKey }) => newKey),
    Array(11).fill(false),
  );
  const [longer] = await converge(node, "apiserver", "--validity", "2y");
  assert.deepEqual(reasons(longer), ["its lifetime is shorter than 2y"]);
  assert.deepEqual([daysLeft(node, "apiserver"), daysLeft(node, "etcd/peer")], [730, 0]);
});

test("a CA's end, an external CA and a shared key file each stop it, and nothing repeats", async () => {
  const node = stock.clone();
  redate(node, "front-proxy-ca", -100, 40);
  rmSync(node.path(`${PKI}/ca.key`));
  node.write(`${PKI}/etcd/peer.crt`, node.read(`${PKI}/etcd/server.crt`));
  rmSync(node.path(`${PKI}/etcd/peer.key`));
  await node.run(["ln", "-s", "server.key", `${PKI}/etcd/peer.key`]);
  const [first, second] = await converge(node, "--validity", "90d", "--key-type", "ECDSA-P384");
  assert.equal(names(first.renewed).length, 5);
  assert.deepEqual(
    ["front-proxy-client", "etcd/peer", "apiserver"].map((name) => daysLeft(node, name)),
    [40, 90, 365],
  );
  assert.equal(certificateOf(node, "front-proxy-client").publicKey.asymmetricKeyDetails.namedCurve, "secp384r1");
  const warnings = second.warnings.map(({ message }) => message).join("\n");
  assert.match(warnings, /caps the lifetime of front-proxy-client/);
  assert.match(warnings, /etcd-peer keeps its key, because etcd-server uses that file too/);
});

test("the kubelet's certificate follows --kubelet-validity, and the other flags only if it is named", async () => {
  const node = stock.clone();
  redate(node, CURRENT, -1, 29);
  const [unnamed] = await converge(node, "--validity", "90d", "--key-type", "ECDSA-P384");
  assert.ok(!names(unnamed.renewed).includes("kubelet-client"));
  const [longer] = await converge(node, "--kubelet-validity", "60d");
  assert.deepEqual([names(longer.renewed), daysLeft(node, CURRENT)], [["kubelet-client"], 60]);
  const [named] = await converge(node, "kubelet", "--validity", "90d", "--key-type", "ECDSA-P384");
  assert.match(reasons(named).join(), /^its lifetime is shorter than 90d, and its key is \S+ instead of ECDSA-P384$/);
});

test("--fail-on warning fails a dry run, a real run and a run with nothing to do, and only if there is a warning", async () => {
  const node = stock.clone();
  const renew = (...args) => node.kubetrust(["renew", "front-proxy-client", ...args]);
  const strict = ["--fail-on", "warning"];
  assert.equal((await renew(...strict)).status, 0);
  redate(node, "front-proxy-ca", -100, 40);
  for (const args of [["--dry-run"], [], ["--if-due"]]) {
    const { status, stdout, stderr } = await renew(...args, ...strict, "-o", "json");
    assert.deepEqual([status, JSON.parse(stdout).error.code], [1, "findings"], `${args}`);
    assert.match(stderr, /^warning: front-proxy-ca expires at .* caps the lifetime/m);
  }
  assert.equal(daysLeft(node, "front-proxy-client"), 40);
  const lenient = await renew("--if-due");
  assert.equal(lenient.status, 0);
  assert.doesNotMatch(lenient.stderr, /warning/);
});
