// needs: kubernetes
// takes: 60s
// An operator's slips around a rotation: a mistyped name, a restored backup, a damaged state.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { createNode, ok } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { certificateOf, DAY, json, PKI, withFault } from "../node/tree.ts";
import { casIn, pinOf } from "./checks.ts";

const STATE = "/var/lib/kubetrust/rotation.json";
const stock = await createNode({ kubelet: true });
const rotate = (node, ...args) => node.kubetrust(["rotate-ca", "--yes", ...args]);
const idOf = (node) => pinOf(certificateOf(node, "ca")).slice(7, 23);
const findings = async (node, options = {}) =>
  JSON.parse((await node.kubetrust(["doctor", "-o", "json"], options)).stdout).findings;
const leaking = stock.clone();
await ok(rotate(leaking, "--compromised", "--until", "switch"));

function replaceFolder(node, folder, source) {
  // The folder itself may be a mount point.
  for (const name of fs.readdirSync(node.path(folder))) fs.rmSync(node.path(`${folder}/${name}`), { recursive: true });
  fs.cpSync(source.path(folder), node.path(folder), { recursive: true, verbatimSymlinks: true });
}

test("a key id or an --ignore name that names nothing is refused before any write", async () => {
  const node = stock.clone();
  const { certificate } = makeAuthority("other");
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + certificate.pem);
  const before = node.snapshot();
  for (const [args, pattern] of [
    [["--drop-ca", "0123456789"], /no CA or key .*\n.*"CN=other"/],
    [["--keep-ca", "0123456789", "--dry-run"], /no CA or key/],
    [["etcd-ca", "--keep-ca", certificate.keyId], /applies only to the rotation's trust stores/],
    [["--ignore", "nonsense"], /"nonsense" names no other node/],
    [["--ignore", "admin.cnf"], /did you mean admin\.conf/],
  ]) {
    const { status, stderr } = await rotate(node, ...args);
    assert.match(stderr, pattern);
    assert.equal(status, 2);
    assert.deepEqual(node.snapshot(), before);
  }
  const unseen = await rotate(node, "--offline", "--dry-run", "--ignore", "worker1");
  assert.match(unseen.stderr, /warning: --ignore "worker1" .* not looked up/);
  assert.equal(unseen.status, 0);
});

test("a resumed rotation takes on a further kubeconfig only once the run is accepted", async () => {
  const [node, copy] = [stock.clone(), "/etc/kubernetes/copy.conf"];
  await ok(rotate(node, "--until", "prepare"));
  node.write(copy, node.read("/etc/kubernetes/admin.conf"));
  const [before, args] = [node.snapshot(), ["--resume", "--also-update", copy]];
  assert.equal((await rotate(node, ...args, "--drop-ca", "0123456789")).status, 2);
  assert.equal((await node.kubetrust(["rotate-ca", ...args], { stdin: "n\n" })).status, 2);
  assert.deepEqual(node.snapshot(), before);
  await ok(rotate(node, ...args));
  const trustIn = (path) => /certificate-authority-data: .*/.exec(node.read(path))[0];
  assert.equal(trustIn(copy), trustIn("/etc/kubernetes/admin.conf"));
  assert.notDeepEqual(casIn(node), casIn(stock));
});

test("going back from a leaked key's rotation says that the key is in use, and so does the advice to", async () => {
  const again = /leaked.*kubetrust rotate-ca ca --compromised/s;
  assert.match((await rotate(leaking.clone(), "sa")).stderr, again);
  assert.match((await rotate(leaking.clone(), "--abort", "--dry-run")).stderr, again);
  const node = leaking.clone();
  fs.rmSync(node.path(STATE));
  assert.match((await rotate(node, "--resume")).stderr, /--retire \w+, but the old key has leaked/);
  const { stdout, stderr } = await rotate(node, "--retire", idOf(node));
  assert.match(stdout, /^Aborted/);
  assert.match(stderr.slice(stderr.indexOf("withdraw: ")), again);
});

test("an abort speaks of what the new CA has issued only once that has signed", async () => {
  const node = stock.clone();
  await ok(rotate(node, "--until", "trust"));
  assert.doesNotMatch((await rotate(node, "--abort", "--dry-run")).stderr, /since switch|leaked/);
  assert.match((await rotate(leaking.clone(), "--abort", "--dry-run")).stderr, /issued since switch/);
});

for (const when of ["during", "after"]) {
  test(`files that are restored ${when} a leaked key's rotation fail until that key is replaced again`, async () => {
    const node = leaking.clone();
    if (when === "after") await ok(rotate(node, "--resume"));
    for (const folder of ["/etc/kubernetes", "/var/lib/kubelet"]) replaceFolder(node, folder, stock);
    const [finding, ...others] = await findings(node);
    assert.deepEqual([finding.code, others], ["leaked-key", []], finding.message);
    for (const args of [["--resume"], ["--resume"], []]) {
      const { status, stdout, stderr } = await rotate(node, ...args);
      assert.match(
        stderr,
        new RegExp(`error: this node signs with a key that has leaked: ca \\(key id ${idOf(stock)}`),
      );
      assert.doesNotMatch(stderr, /another cluster/);
      assert.deepEqual([status, stdout, casIn(node)], [1, "", casIn(stock)]);
    }
    assert.equal((await json(node, "rotate-ca", "--status")).leaked[0].name, "ca");
    await ok(rotate(node, .../kubetrust rotate-ca (.*?);/.exec(finding.fix)[1].split(" ")));
    assert.match(await ok(rotate(node, "--resume")), /^No rotation/);
    assert.deepEqual(await findings(node), []);
  });
}

test("doctor sees a state that is lost, contradicted or damaged, and none in a paused rotation", async () => {
  assert.deepEqual(await findings(leaking), []);
  const saved = leaking.read(STATE);
  for (const [content, pattern] of [
    [undefined, /its state file is missing/],
    [saved.replace('"switch"', '"trust"'), /its state says trust/],
    [saved.replace('"switch"', '"swit"'), /is damaged/],
    [saved.replace("BEGIN CERTIFICATE", "BEGIN"), /is damaged/],
  ]) {
    const node = leaking.clone();
    if (content) node.write(STATE, content);
    else fs.rmSync(node.path(STATE));
    const [{ code, message }] = await findings(node);
    assert.equal(code, "rotation-state");
    assert.match(message, pattern);
    if (/state/.test(pattern.source)) assert.match((await rotate(node, "--status")).stdout, pattern);
  }
});

test("the fix for a damaged state keeps its keys, so that the rotation can be finished", async () => {
  const node = stock.clone();
  await ok(rotate(node, "--until", "trust"));
  node.write(STATE, node.read(STATE).slice(0, -20));
  const [{ fix }] = await findings(node);
  assert.match(fix, /rotate-ca --status.*holds private keys/);
  assert.ok((await rotate(node, "--resume")).stderr.includes(fix));
  assert.match(await ok(node.run(["sh", "-ec", fix])), /its state file is missing/);
  await ok(rotate(node, "--retire", idOf(stock)));
  assert.notEqual(idOf(node), idOf(stock));
});

test("a kubelet's certificate from an earlier cluster is named, with a fix that works", async () => {
  const node = await createNode({ kubelet: true });
  replaceFolder(node, "/var/lib/kubelet/pki", stock);
  assert.match((await rotate(node, "--dry-run")).stderr, /warning: .* left from an earlier cluster/);
  fs.rmSync(node.path("/etc/kubernetes/kubelet.conf"));
  await ok(node.kubeadm(["init", "phase", "kubeconfig", "kubelet", "--config", node.kubeadmConfig]));
  const before = node.snapshot();
  const { stderr } = await rotate(node);
  assert.match(stderr, /error: .*kubelet-client-current\.pem is not signed by this cluster's CA/);
  assert.deepEqual(node.snapshot(), before);
  await ok(node.kubetrust(/fix: .*kubetrust (.*)/.exec(stderr)[1].split(" ")));
  assert.match(await ok(rotate(node)), /^Rotated ca/);
});

test("once the CAs have ended, doctor's first fix mends every error", async () => {
  const [node, later] = [stock.clone(), withFault({ LAB_CLOCK: String(3700 * DAY) })];
  const [{ fix }] = await findings(node, later);
  await ok(node.run(["sh", "-ec", fix], { ...later, stdin: "y\n" }));
  assert.deepEqual(
    (await findings(node, later)).filter(({ severity }) => severity === "error"),
    [],
  );
});

test("a renewal for six minutes closes by saying that m is minutes", async () => {
  const { stderr } = await stock.clone().kubetrust(["renew", "--validity", "6m"]);
  assert.match(stderr, /will stop working .*\n.*m is minutes.*\n$/);
});
