// needs: kubernetes
// takes: 120s
// run by: test:long
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { before, test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { readRotation } from "../../src/features/rotation/node/state.ts";
import { runRotation } from "../../src/features/rotation/run.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { createNode, createWorker, LabNode, ok, scratch } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import * as tree from "../node/tree.ts";
import { assertStock, casIn, prints } from "./checks.ts";

const {
  assertWhole,
  CONFS,
  CURRENT,
  certificateOf,
  certificatesIn,
  DAY,
  json,
  LEAF_FILES,
  PKI,
  pairOf,
  redate,
  timeLeft,
  trustedBy,
} = tree;
let stock;
before(async () => {
  stock = await createNode({ kubelet: true });
});
const rotate = (node, ...args) => node.kubetrust(["rotate-ca", "--yes", ...args]);
const errorsOf = async (node) =>
  JSON.parse((await node.kubetrust(["doctor", "-o", "json"])).stdout)
    .findings.filter(({ severity }) => severity === "error")
    .map(({ code }) => code);

test("a dry run shows every phase with its restarts, and no answer but yes starts it", async () => {
  const node = stock.clone();
  const { stdout, stderr } = await node.kubetrust(["rotate-ca", "all", "--dry-run"]);
  assert.match(
    stdout,
    /prepare:.*trust:.*--cluster-signing-cert-file=\S+signer.*write ca.crt.*restart etcd.*switch:.*apiserver.*retire:.*restart kubelet/s,
  );
  assert.match(stderr, /client certificates that were handed out earlier will stop working/);
  for (const stdin of ["", "no\n"]) assert.equal((await node.kubetrust(["rotate-ca"], { stdin })).status, 2);
  assert.deepEqual(node.snapshot(), stock.snapshot());
  const done = await node.kubetrust(["rotate-ca"], { stdin: "Yes\r\n" });
  assert.match(done.stdout, /^Rotated ca\.\nJoin pin: .* sha256:[0-9a-f]{64}\n$/);
  assert.doesNotMatch(stdout + stderr + done.stderr, /PRIVATE KEY|LS0tLS1/);
});

test("at every phase, kubeadm's renewal, its manifests and a dozen renewals leave the rotation able to go on", async () => {
  const node = stock.clone();
  for (const phase of ["prepare", "trust", "switch"]) {
    await ok(rotate(node, "all", "--until", phase));
    const signer = certificateOf(node, "ca");
    assert.equal(signer.fingerprint256 === casIn(stock)[0], phase !== "switch");
    await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));
    assertWhole(node, phase);
    assert.deepEqual(await errorsOf(node), [], phase);
    // This configuration lacks the signing flag, as a kubeadm-config that could not be reached would.
    await ok(node.kubeadm(["init", "phase", "control-plane", "all", "--config", node.kubeadmConfig]));
    assert.deepEqual(await errorsOf(node), phase === "prepare" ? [] : ["signer-is-bundle"]);
    await ok(rotate(node, "--until", phase));
    assert.deepEqual(await errorsOf(node), [], phase);
    assert.deepEqual(prints(certificatesIn(node.read(`${PKI}/ca.crt.signer`))), prints([signer]));
    assert.deepEqual(prints(trustedBy(node, "admin.conf")), casIn(node));
    assert.match((await node.kubetrust(["rollback"])).stderr, /step of a CA rotation/);
    for (let round = 0; round < (phase === "trust" ? 11 : 1); round++) await ok(node.kubetrust(["renew", "apiserver"]));
    assertWhole(node, phase);
    assert.equal(certificatesIn(node.read(`${PKI}/apiserver.crt`)).length, phase === "switch" ? 2 : 1);
  }
  await ok(rotate(node));
  assertStock(node, stock);
  assert.ok(certificateOf(node, CURRENT).verify(certificateOf(node, "ca").publicKey));
  assert.notEqual(node.read(`${PKI}/sa.pub`), stock.read(`${PKI}/sa.pub`));
  assert.match((await rotate(node, "--abort")).stderr, /no rotation is under way/);
});

test("after a kill at any rename, resuming or aborting ends in a stock tree", async () => {
  const ends = new Set();
  const [original, copies] = [stock.clone(), scratch()];
  await ok(
    original.kubetrust(
      ["rotate-ca", "ca", "sa", "--yes"],
      tree.withFault({ LAB_COPIES: `${original.root}:${copies}` }),
    ),
  );
  for (let step = 0; fs.existsSync(`${copies}/${step}`); step++) {
    const node = new LabNode({ root: `${copies}/${step}` });
    const files = new NodeFiles(node.root);
    const state = readRotation(files);
    if (!state) {
      assert.deepEqual(node.snapshot("/etc"), stock.snapshot("/etc"));
      continue;
    }
    const tooLate = state.stage === "retire";
    if (tooLate)
      await assert.rejects(runRotation(files, state, { abort: true, offline: true }), /the rotation can't be aborted/);
    const abort = step % 2 === 0 && !tooLate;
    assert.ok((await runRotation(files, state, { abort, offline: true })).finished);
    assertStock(node, stock, `step ${step}, ${abort ? "abort" : "resume"}`);
    for (const path of ["ca.crt", "ca.key", "sa.key", "sa.pub"].map((file) => `${PKI}/${file}`)) {
      assert.equal(node.read(path) === stock.read(path), abort, `step ${step}: ${path}`);
    }
    ends.add(`${state.stage} ${abort}`);
  }
  assert.equal(ends.size, 7);
});

test("a corporate intermediate is installed without its root, and what is no CA is refused", async () => {
  const node = stock.clone();
  const root = makeAuthority("corporate root");
  const bring = ({ certificate, key }) => {
    node.write("/root/new.crt", root.certificate.pem + certificate.pem);
    node.write("/root/new.key", formatPrivateKey(key));
    return rotate(node, "--new-cert", "new.crt", "--new-key", "new.key");
  };
  assert.match((await bring(makeCredential("leaf", root))).stderr, /can't serve as ca: .*is not a CA/);
  assert.match(
    (await bring(makeAuthority("late", { issuer: root, notAfter: new Date(Date.now() - DAY) }))).stderr,
    /expired/,
  );
  const issuing = makeAuthority("issuing", { issuer: root, pathLength: 0 });
  await ok(bring(issuing));
  assert.equal(node.read(`${PKI}/ca.crt`), issuing.certificate.pem);
  assertStock(node, stock);
  await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));

  const held = await rotate(node);
  assert.equal(held.status, 1);
  assert.match(held.stderr, /error: the old CA can't cross-sign the new one \(.*allows 0 intermediate/);
  assert.equal((await json(node, "rotate-ca", "--status")).rotation.phase, "trust");
  await ok(rotate(node, "--clients-ready"));
  assert.equal(certificatesIn(node.read(`${PKI}/apiserver.crt`)).length, 1);
  assertStock(node, stock);
});

test("a controller-manager that could not see its signing file is refused before anything changes", async () => {
  const node = stock.clone();
  const path = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
  node.write(path, node.read(path).replace(/(ath: \/etc\/kubernetes\/pki)$/gm, "$1/ca.crt"));
  const files = node.snapshot("/etc");
  assert.match((await rotate(node)).stderr, /mounts its signing certificate as a single file/);
  assert.deepEqual(node.snapshot("/etc"), files);
});

test("--compromised cross-signs nothing, and leaves the old key nowhere", async () => {
  const node = stock.clone();
  await ok(rotate(node));
  const leaked = ["ca", "etcd/ca", "sa"].map((name) => node.read(`${PKI}/${name}.key`).split("\n")[1]);
  const { stderr, status } = await rotate(node, "all", "--compromised");
  assert.equal(status, 0, stderr);
  assert.match(stderr, /can't undo what was done with it/);
  assert.deepEqual(
    Object.entries(node.snapshot()).filter(([, content]) => leaked.some((line) => content.includes(line))),
    [],
  );
  assert.ok(!node.exists(`${PKI}/ca-cross-signed.crt`));
  assert.equal(certificatesIn(node.read(`${PKI}/apiserver.crt`)).length, 1);
});

test("named certificates' CAs stay, the user's own kubeconfig follows, and lifetimes are kept", async () => {
  const node = stock.clone();
  const corporate = makeAuthority("corporate");
  node.write("/root/corporate.crt", corporate.certificate.pem);
  await ok(node.kubetrust(["kubeconfig", "sync", "--ca", "corporate.crt"]));
  await ok(node.kubetrust(["renew", "--validity", "2h"]));
  node.write("/root/.kube/config", node.read("/etc/kubernetes/admin.conf"));
  await ok(rotate(node));
  for (const name of ["admin.conf", "/root/.kube/config"]) {
    assert.deepEqual(
      trustedBy(node, name).map(({ subject }) => subject),
      [certificateOf(node, "ca").subject, "CN=corporate"],
    );
  }
  assert.deepEqual(pairOf(node, "/root/.kube/config"), pairOf(node, "admin.conf"));
  assert.equal(casIn(node).length, 1);
  assert.ok(Math.abs(timeLeft(node, "apiserver") - 7_200_000) < 300_000);
});

test("a node with others stops after trust, and another node joins with the same CA", async () => {
  const first = stock.clone();
  const second = await createNode({ name: "cp2", address: "192.0.2.11", sharesCAsWith: first });
  first.setFlags("etcd", { "initial-cluster": "cp1=https://192.0.2.10:2380,cp2=https://192.0.2.11:2380" });
  const held = await rotate(first);
  assert.equal(held.status, 1);
  assert.match(held.stderr, /have not completed trust: cp2\n/);
  assert.match((await rotate(first, "etcd-ca")).stderr, /another rotation is under way/);

  const [secret, open] = [first.path("/root/secret.json"), first.path("/root/open.json")];
  await ok(first.kubetrust(["rotate-ca", "--export", secret]));
  await ok(first.kubetrust(["rotate-ca", "--export-public", open]));
  assert.equal(fs.statSync(secret).mode & 0o777, 0o600);
  assert.doesNotMatch(fs.readFileSync(open, "utf8"), /PRIVATE KEY/);
  assert.ok(!fs.readFileSync(secret, "utf8").includes(stock.read(`${PKI}/ca.key`).split("\n")[1]));
  assert.match((await rotate(second, "--from", open)).stderr, /lacks the new keys/);
  assert.match((await rotate(await createNode(), "--from", secret)).stderr, /replaces a different ca/);
  await ok(rotate(second, "--from", secret, "--until", "trust"));
  const worker = await createWorker(stock);
  await ok(rotate(worker, "--from", secret, "--until", "trust", "--offline"));
  assert.deepEqual([casIn(second), casIn(worker)], [casIn(first), casIn(first)]);
  assert.doesNotMatch(worker.read("/var/lib/kubetrust/rotation.json"), /PRIVATE KEY/);
  await ok(rotate(first, "--ignore", "cp2"));
});

test("--extend revives a tree whose CAs have ended, with the same keys", async () => {
  const node = stock.clone();
  const worker = await createWorker(stock);
  const cas = ["ca", "etcd/ca", "front-proxy-ca"];
  for (const name of cas) redate(node, name, -3651, -1);
  for (const name of [...Object.keys(LEAF_FILES), ...CONFS, CURRENT]) redate(node, name, -366, -1);
  for (const name of CONFS)
    tree.editConf(node, name, ({ cluster }) =>
      Object.assign(cluster, { "certificate-authority-data": btoa(node.read(`${PKI}/ca.crt`)) }),
    );
  await ok(rotate(node, "all", "--extend", "--validity", "20y"));
  assertStock(node, stock);
  assert.deepEqual(await errorsOf(node), []);
  for (const name of cas) {
    assert.equal(node.read(`${PKI}/${name}.key`), stock.read(`${PKI}/${name}.key`));
    assert.ok(timeLeft(node, name) > 19 * 365 * DAY);
  }
  await ok(node.run(["openssl", "verify", "-CAfile", `${PKI}/ca.crt`, stock.path(`${PKI}/apiserver.crt`)]));
  await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));

  assert.match((await rotate(worker, "--extend")).stderr, /cannot extend ca here/);
  assert.match(
    (await rotate(worker, "--extend", "--new-cert", node.path(`${PKI}/etcd/ca.crt`))).stderr,
    /holds no CA with the key and name/,
  );
  await ok(rotate(worker, "--extend", "--new-cert", node.path(`${PKI}/ca.crt`)));
  assert.deepEqual([casIn(worker), prints(trustedBy(worker, "kubelet.conf"))], [casIn(node), casIn(node)]);
});
