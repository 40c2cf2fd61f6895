// needs: kubernetes
// takes: 60s
// run by: test:long
// A rotation believes the node's files before its own records, and before what it read earlier.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { createNode, createWorker, ok, scratch, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { certificateOf, certificatesIn, DAY, json, PKI, timeLeft, trustedBy, withFault } from "../node/tree.ts";
import { assertStock, casIn, pinOf } from "./checks.ts";

const STATE = "/var/lib/kubetrust";
const stock = await createNode({ kubelet: true });
const rotate = (node, ...args) => node.kubetrust(["rotate-ca", "--yes", ...args]);
const idOf = (certificate) => pinOf(certificate).slice(7, 23);
const oldId = idOf(certificateOf(stock, "ca"));
const loseState = (node) => fs.rmSync(node.path(STATE), { recursive: true });
const holdsKey = (node, key) => Object.values(node.snapshot()).some((text) => text.includes(key.split("\n")[1]));

const paused = {};
/** A copy of a node that has completed a phase. */
async function pausedAt(phase, ...flags) {
  const name = [phase, ...flags].join(" ");
  if (!paused[name]) {
    paused[name] = stock.clone();
    await ok(rotate(paused[name], ...flags, "--until", phase));
  }
  return paused[name].clone();
}

async function refused(node, args, pattern, options = {}) {
  const before = node.snapshot("/etc");
  const result = await node.kubetrust(["rotate-ca", "--yes", ...args], options);
  assert.match(result.stderr, pattern);
  assert.notEqual(result.status, 0);
  assert.deepEqual(node.snapshot("/etc"), before);
  return result;
}

/** Runs a command as far as its question. The function that it returns answers yes. */
async function atPrompt(node, ...args) {
  const answer = `${scratch()}/answer`;
  const script = `{ while [ ! -e ${answer} ]; do sleep 0.1; done; echo y; } | kubetrust rotate-ca "$@"`;
  const command = node.spawn(["sh", "-c", script, "sh", ...args]);
  await until(() => command.stderr.includes("[y/N]"), "the question");
  return () => {
    fs.writeFileSync(answer, "");
    return command.wait();
  };
}

test("a yes is refused once another terminal has changed what the question was about", async () => {
  for (const [node, asked, meanwhile] of [
    [stock.clone(), [], ["--compromised"]],
    [stock.clone(), ["--extend", "--validity", "20y"], []],
    [await pausedAt("switch"), ["--resume"], ["--abort"]],
    [await pausedAt("switch"), ["--abort"], ["--resume"]],
  ]) {
    const answer = await atPrompt(node, ...asked);
    await ok(rotate(node, ...meanwhile));
    const before = node.snapshot();
    const { status, stderr } = await answer();
    assert.match(stderr, /error: the node has changed since the plan was made/);
    assert.equal(status, 1);
    assert.deepEqual(node.snapshot(), before);
  }
});

test("the state of an earlier cluster is set aside with its keys, and the new cluster rotates", async () => {
  const earlier = await pausedAt("trust");
  const node = await createNode({ kubelet: true });
  fs.cpSync(earlier.path(STATE), node.path(STATE), { recursive: true });
  const [before, signer] = [node.snapshot("/etc"), casIn(node)];
  assert.equal((await json(node, "rotate-ca", "--status")).rotation, null);
  const { stdout, stderr } = await rotate(node, "--resume");
  assert.match(stderr + stdout, /belongs to another cluster.* moved to .*set-aside.*No rotation is under way/s);
  assert.deepEqual(node.snapshot("/etc"), before);
  assert.ok(holdsKey(node, stock.read(`${PKI}/ca.key`)));
  await ok(rotate(node));
  assert.notDeepEqual(casIn(node), signer);
  assertStock(node, stock);
});

test("--resume goes on with a rotation, and never starts one", async () => {
  const node = await pausedAt("trust");
  assert.match(await ok(rotate(node, "--resume")), /^Rotated ca\./);
  const before = node.snapshot();
  assert.equal(await ok(node.kubetrust(["rotate-ca", "--resume"])), "No rotation is under way.\n");
  assert.deepEqual(node.snapshot(), before);
});

test("a state that is restored after its rotation has ended brings no CA back", async () => {
  for (const [phase, ending] of [
    ["prepare", "--abort"],
    ["trust", "--resume"],
  ]) {
    const [saved, node] = [await pausedAt(phase), await pausedAt(phase)];
    await ok(rotate(node, ending));
    const before = node.snapshot("/etc");
    fs.cpSync(saved.path(STATE), node.path(STATE), { recursive: true });
    await ok(node.kubetrust(["agent", "--once"]));
    assert.match(await ok(rotate(node, "--resume")), /^No rotation/);
    assert.deepEqual(node.snapshot("/etc"), before);
  }
});

test("without its state, a rotation of a leaked key is not called done until the user has named that key", async () => {
  const node = await pausedAt("switch", "all", "--compromised");
  const signer = node.read(`${PKI}/ca.key`);
  node.write("/root/secret.json", await ok(rotate(node, "--export", "-")));
  loseState(node);
  const rejoined = node.clone();
  await ok(rotate(rejoined, "--from", "secret.json"));
  assertStock(rejoined, stock);
  for (const args of [["--compromised"], ["--resume"], ["--abort"], ["--extend"]]) {
    const { stdout, stderr } = await refused(node, args, new RegExp(`"CN=kubernetes" \\(key id ${oldId}\\)`));
    assert.match(stderr, new RegExp(`fix: .*kubetrust rotate-ca --retire ${oldId}\n`));
    assert.equal(stdout, "");
  }
  assert.equal((await node.kubetrust(["agent", "--once"])).status, 1);
  const done = await json(node, "rotate-ca", "--yes", "--retire", oldId);
  assert.deepEqual([done.finished, done.compromised, done.targets.length], [true, true, 4]);
  assert.equal(node.read(`${PKI}/ca.key`), signer);
  assert.equal(node.read(`${PKI}/sa.pub`).match(/BEGIN/g).length, 1);
  assertStock(node, stock);
});

test("where nothing at all tells of a rotation, --compromised holds until the other CA is kept or dropped", async () => {
  const node = await pausedAt("switch", "ca", "sa", "--compromised");
  loseState(node);
  fs.rmSync(node.path(`${PKI}/.kubetrust-rotation`));
  const named = node.clone();
  assert.match(await ok(rotate(named, "--retire", `sha256:${oldId}`)), /^Retired /);
  assert.deepEqual(casIn(named), casIn(node).slice(0, 1));

  const held = await rotate(node, "ca", "sa", "--compromised");
  assert.equal(held.status, 1);
  assert.doesNotMatch(held.stdout, /Rotated/);
  const [, tokenId] = /error: .*a service-account key \(key id (\w+)\)/.exec(held.stderr);
  assert.match(held.stderr, new RegExp(`error: .*"CN=kubernetes" \\(key id ${oldId}\\)`));
  await refused(node, ["--resume", "--drop-ca", oldId], /error: .*a service-account key/);
  const keeping = node.clone();
  const { kept } = await json(keeping, "rotate-ca", "--yes", "--resume", "--keep-ca", oldId, "--drop-ca", tokenId);
  assert.deepEqual([kept.map(({ subject }) => subject), casIn(keeping).length], [["CN=kubernetes"], 2]);
  await ok(rotate(node, "--resume", "--drop-ca", oldId, "--drop-ca", tokenId));
  assert.equal(node.read(`${PKI}/sa.pub`).match(/BEGIN/g).length, 1);
  assertStock(node, stock);
});

test("a state that the files contradict is refused, and naming a CA goes either way", async () => {
  const node = await pausedAt("trust");
  const saved = node.read(`${STATE}/rotation.json`);
  await ok(rotate(node, "--until", "switch"));
  const newId = idOf(certificateOf(node, "ca"));
  node.write(`${STATE}/rotation.json`, saved);
  await refused(node, ["--resume"], new RegExp(`files contradict\n.*--retire ${oldId}.*--retire ${newId}\n`));
  const back = node.clone();
  assert.match(await ok(rotate(back, "--retire", newId)), /^Aborted/);
  assert.deepEqual(casIn(back), casIn(stock));
  await ok(rotate(node, "--retire", oldId));
  assert.equal(idOf(certificateOf(node, "ca")), newId);
  for (const each of [node, back]) assertStock(each, stock);
});

test("another CA in a trust store is kept and listed, unless it has issued the old CA", async () => {
  const node = stock.clone();
  const root = makeAuthority("corporate root");
  const issuing = makeAuthority("issuing", { issuer: root });
  node.write("/root/new.crt", issuing.certificate.pem);
  node.write("/root/new.key", formatPrivateKey(issuing.key));
  await ok(rotate(node, "--new-cert", "new.crt", "--new-key", "new.key"));
  node.write(
    `${PKI}/clients.crt`,
    issuing.certificate.pem + root.certificate.pem + makeAuthority("people").certificate.pem,
  );
  node.setFlags("kube-apiserver", { "client-ca-file": `${PKI}/clients.crt` });
  const held = await rotate(node);
  const [, rootId] = /error: "CN=corporate root" .* has issued the old CA.*\n.*--drop-ca (\w+)\n/.exec(held.stderr);
  const done = await rotate(node, "--resume", "--drop-ca", rootId);
  assert.match(done.stdout, /^Rotated/);
  assert.match(done.stderr, /still trusted.*"CN=people".*clients\.crt/);
  assert.equal(certificatesIn(node.read(`${PKI}/clients.crt`)).length, 2);
});

test("--drop-ca does not succeed while that CA is trusted outside the rotation", async () => {
  const node = stock.clone();
  const { certificate } = makeAuthority("other");
  node.write(`${PKI}/etcd/ca.crt`, node.read(`${PKI}/etcd/ca.crt`) + certificate.pem);
  await refused(node, ["front-proxy-ca", "--drop-ca", certificate.keyId], /not "CN=other" .*\n.*--retire/);
  node.write(`${PKI}/front-proxy-ca.crt`, node.read(`${PKI}/front-proxy-ca.crt`) + certificate.pem);
  const rotated = await rotate(node, "front-proxy-ca", "--drop-ca", certificate.keyId);
  assert.equal(rotated.status, 1);
  await refused(node, ["--resume", "--drop-ca", certificate.keyId], /"CN=other" .*etcd\/ca\.crt is still trusted/);
  await ok(rotate(node, .../fix: kubetrust rotate-ca (--retire \w+)/.exec(rotated.stderr)[1].split(" ")));
  assert.equal(node.read(`${PKI}/etcd/ca.crt`), stock.read(`${PKI}/etcd/ca.crt`));
  await ok(rotate(node, "--resume", "--drop-ca", certificate.keyId));
});

test("--retire never lets in the clients of the CA that it is to retire", async () => {
  const node = stock.clone();
  const { certificate } = makeAuthority("leaked");
  node.write(`${PKI}/clients.crt`, node.read(`${PKI}/ca.crt`));
  node.setFlags("kube-apiserver", { "client-ca-file": `${PKI}/clients.crt` });
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + certificate.pem);
  const { stderr } = await refused(node, ["--retire", certificate.keyId], /clients\.crt would accept its clients/);
  await ok(rotate(node, .../fix: .*kubetrust rotate-ca (.*)/.exec(stderr)[1].split(" ")));
  assert.equal(casIn(node).length, 1);
});

test("a worker goes through a rotation that replaces nothing of its own", async () => {
  const worker = await createWorker(stock);
  worker.write("/root/public.json", await ok(rotate(await pausedAt("prepare", "sa"), "--export-public", "-")));
  const before = worker.snapshot("/etc");
  await ok(rotate(worker, "--offline", "--from", "public.json", "--until", "trust"));
  assert.match(await ok(rotate(worker, "--offline", "--resume")), /^The rotation replaces nothing/);
  assert.deepEqual(worker.snapshot("/etc"), before);
});

test("every file of service-account keys loses the old key", async () => {
  const node = stock.clone();
  node.write(`${PKI}/earlier.pub`, node.read(`${PKI}/sa.pub`));
  node.setFlags("kube-apiserver", { "service-account-key-file": [`${PKI}/earlier.pub`, `${PKI}/sa.pub`] });
  await ok(rotate(node, "sa"));
  assert.notEqual(node.read(`${PKI}/sa.pub`), stock.read(`${PKI}/sa.pub`));
  assert.equal(node.read(`${PKI}/earlier.pub`), node.read(`${PKI}/sa.pub`));
});

test("a key that signs both tokens and certificates is not replaced for one of them", async () => {
  const node = stock.clone();
  node.setFlags("kube-apiserver", { "service-account-signing-key-file": `${PKI}/ca.key` });
  node.setFlags("kube-controller-manager", { "service-account-private-key-file": `${PKI}/ca.key` });
  node.write(`${PKI}/sa.pub`, certificateOf(node, "ca").publicKey.export({ type: "spki", format: "pem" }));
  for (const target of ["ca", "sa"]) await refused(node, [target], /have the same key/);
});

test("a dry run of an export prints no key", async () => {
  const node = await pausedAt("trust");
  const { status, stdout, stderr } = await node.kubetrust(["rotate-ca", "--export", "-", "--dry-run"]);
  assert.deepEqual([status, stdout], [0, ""]);
  assert.doesNotMatch(stderr, /PRIVATE KEY/);
});

test("a CA's end is shown, and one of six minutes is warned of before the question", async () => {
  const node = stock.clone();
  const asked = await node.kubetrust(["rotate-ca", "--validity", "6m"], { stdin: "n\n" });
  assert.match(asked.stderr, /warning: the new ca expires soon, at \S+, in (6m|5m\d+s)\n.*m is minutes.*\[y\/N\]/s);
  assert.deepEqual(node.snapshot(), stock.snapshot());
  assert.match((await rotate(node, "--validity", "6m")).stderr, /expires soon/);
  assert.ok(timeLeft(node, "ca") < 400_000);
  const { stderr } = await rotate(stock.clone());
  assert.match(stderr, /The new ca expires at \S+, in (10y|9y\d+d)/);
  assert.doesNotMatch(stderr, /expires soon/);
});

test("a clock before the present CA's start is refused, and so is going on to a CA that has ended", async () => {
  const at = (days) => withFault({ LAB_CLOCK: String(days * DAY) });
  for (const args of [["etcd-ca"], ["sa"], ["--extend", "--validity", "20y"]])
    await refused(stock.clone(), args, /the clock seems to be behind/, at(-3700));
  const node = await pausedAt("switch", "--validity", "1d");
  await refused(node, ["--resume"], /the new ca expired at .*--abort/s, at(2));
  await ok(node.kubetrust(["rotate-ca", "--yes", "--abort"], at(2)));
  assertStock(node, stock);
});

test("a rotation whose old and new CAs have both ended goes on after --extend", async () => {
  const node = stock.clone();
  const at = (days, ...args) =>
    node.kubetrust(["rotate-ca", "--yes", ...args], withFault({ LAB_CLOCK: String(days * DAY) }));
  await ok(at(3640, "--validity", "1d", "--until", "switch"));
  const key = node.read(`${PKI}/ca.key`);
  assert.match((await at(3640, "--extend")).stderr, /error: rotation \S+ is under way/);
  assert.match((await at(3660, "--resume")).stderr, /fix: .*kubetrust rotate-ca ca --extend/);
  await ok(at(3660, "ca", "--extend"));
  assert.match(await ok(at(3660, "--resume")), /^Rotated ca/);
  assert.deepEqual([casIn(node).length, node.read(`${PKI}/ca.key`)], [1, key]);
  for (const name of ["ca", "apiserver", "admin.conf"]) assert.ok(timeLeft(node, name) > 4000 * DAY, name);
});

test("after an interrupted abort, a command that asks for new keys fails and says why", async () => {
  const node = await pausedAt("switch");
  const killed = await node.kubetrust(["rotate-ca", "--yes", "--abort"], withFault({ LAB_FAULT: "rename:2" }));
  assert.match(killed.stderr, /lab: fault/);
  for (const args of [["ca"], ["--compromised"], ["--resume", "--until", "switch"]])
    await refused(node, args, /is being aborted.*\n.*--resume/);
  assert.match(await ok(rotate(node, "--resume")), /^Aborted/);
  assert.deepEqual(casIn(node), casIn(stock));
});

test("an abort goes through after kubeadm's renewal at switch", async () => {
  const node = await pausedAt("switch");
  await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));
  assert.equal(trustedBy(node, "scheduler.conf").length, 1);
  await ok(rotate(node, "--abort"));
  assert.deepEqual(casIn(node), casIn(stock));
  assertStock(node, stock);
});

test("the CA of a named serving certificate, or another of the cluster's, is not brought in as the client CA", async () => {
  const node = stock.clone();
  const corporate = makeAuthority("corporate");
  const named = makeCredential("api.example.com", corporate);
  node.write(`${PKI}/named.crt`, named.certificate.pem);
  node.write(`${PKI}/named.key`, formatPrivateKey(named.key));
  node.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.crt,${PKI}/named.key:api.example.com` });
  node.write("/root/new.crt", corporate.certificate.pem);
  node.write("/root/new.key", formatPrivateKey(corporate.key));
  const brought = ["--new-cert", "new.crt", "--new-key", "new.key"];
  for (const target of ["ca", "front-proxy-ca"])
    await refused(node, [target, ...brought], /named\.crt.*--allow-client-ca/s);
  await refused(node, ["--new-cert", `${PKI}/etcd/ca.crt`, "--new-key", `${PKI}/etcd/ca.key`], /have the same key/);
  await ok(rotate(node, ...brought, "--allow-client-ca"));
  assert.equal(node.read(`${PKI}/ca.crt`), corporate.certificate.pem);
});

test("a rollback does not bring back a CA that a later rotation has retired", async () => {
  const node = stock.clone();
  const [path, other] = ["/etc/kubernetes/admin.conf", makeAuthority("other")];
  node.write("/root/other.crt", other.certificate.pem);
  await ok(node.kubetrust(["kubeconfig", "sync", path, "--ca", "other.crt"]));
  const { backup } = await json(node, "kubeconfig", "sync", path, "--prune");
  await ok(rotate(node, "etcd-ca"));
  const { status, stderr } = await node.kubetrust(["rollback", backup]);
  assert.match(stderr, /would trust "CN=other" .* again/);
  assert.deepEqual([status, trustedBy(node, "admin.conf").length], [1, 1]);
});
