// needs: kubernetes, vault, openssl, softhsm
// takes: 110s
// run by: test:long
// Rotations into, between and out of real signers, on trees that kubeadm wrote and that do not run.

import assert from "node:assert/strict";
import { existsSync, rmSync, symlinkSync } from "node:fs";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { newCasOf } from "../../src/features/rotation/agent/new-cas.ts";
import { readRotation } from "../../src/features/rotation/node/state.ts";
import { runRotation } from "../../src/features/rotation/run.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { pendingRestarts } from "../../src/system/transaction/pending-restarts.ts";
import { createNode, createWorker, LabNode, ok, scratch } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { createToken, startVault } from "../harness/signers.ts";
import { certificateOf, certificatesIn, PKI, withFault } from "../node/tree.ts";
import { assertStock, casIn } from "./checks.ts";
import { assertInSigner, copiesOf, keyFlags, SIGNERS_OFF, signingFlags } from "./signer-keys.ts";

const [vault, token, stock] = await Promise.all([startVault(), createToken(), createNode({ kubelet: true })]);
const env = { ...vault.env, ...token.env };
const STATE = "/var/lib/kubetrust";
const rotate = (node, ...args) => node.kubetrust(["rotate-ca", "--yes", ...args], { env });
const inVault = (name) => `vault://transit/${name}`;
const vaultHas = (name) => vault.api("GET", `transit/keys/${name}`).then(Boolean, () => false);
const signsLeaves = (node) => certificateOf(node, "apiserver").verify(certificateOf(node, "ca").publicKey);

async function refused(node, args, message) {
  const before = node.snapshot("/etc/kubernetes");
  const { status, stderr } = await rotate(node, ...args);
  assert.match(stderr, message);
  assert.notEqual(status, 0);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), before);
}

/** A node whose cluster CA has moved to Vault. */
const moved = stock.clone();
await ok(rotate(moved, ...keyFlags({ ca: inVault("first") })));

test("all CAs move off their files, every copy is purged or named, and kubeadm takes them for external", async () => {
  const node = stock.clone();
  const uris = { ca: token.uri("ca"), "etcd-ca": inVault("etcd"), "front-proxy-ca": token.uri("proxy") };
  const files = { ca: "ca", "etcd-ca": "etcd/ca", "front-proxy-ca": "front-proxy-ca" };
  const dryRunCopy = "/etc/kubernetes/tmp/kubeadm-upgrade-dryrun1/ca.key";
  const ownCopies = [`${PKI}/ca.key.bak`, "/etc/kubernetes/tmp/escrow/ca.key"];
  for (const path of [dryRunCopy, ...ownCopies]) node.write(path, node.read(`${PKI}/ca.key`));
  // A Secret with the CA's key is in plain text in etcd's database.
  const database = "/etc/kubernetes/tmp/kubeadm-backup-etcd-1/etcd/member/snap/db";
  node.write(database, `/registry/secrets/issuer\0${node.read(`${PKI}/ca.key`)}\0/registry/pods`);
  const kept = [...ownCopies, database];

  const before = node.snapshot();
  const shown = await rotate(node, "all", "--dry-run", ...keyFlags(uris));
  assert.match(shown.stdout, /switch:.*kube-controller-manager with --cluster-signing-cert-file=, with/s);
  assert.match(
    shown.stderr,
    /will be made at vault:\/\/transit\/etcd.*only while kubetrust agent runs|only while kubetrust agent runs.*will be made at vault/s,
  );
  assert.deepEqual([node.snapshot(), await vaultHas("etcd")], [before, false]);

  const result = JSON.parse(await ok(rotate(node, "all", ...keyFlags(uris), "-o", "json")));
  for (const [name, file] of Object.entries(files)) {
    assertInSigner(node, file, uris[name]);
    assert.deepEqual(copiesOf(node, certificateOf(stock, file)).sort(), name === "ca" ? kept : []);
  }
  assert.deepEqual(signingFlags(node), SIGNERS_OFF);
  assert.ok(!node.exists(`${PKI}/ca.crt.signer`));
  assert.equal(result.purged.length, 4);
  assert.ok(result.purged.includes(dryRunCopy));
  assert.deepEqual(result.keyCopies.map(({ message }) => message.split(" still holds")[0]).sort(), kept);
  assert.match(result.unchecked.join(), /kubeadm-certs may hold.*etcd's history/);
  assert.ok(!JSON.stringify(node.snapshot()).includes(token.pin));
  const { backups } = JSON.parse(await ok(node.kubetrust(["rollback", "--list", "-o", "json"])));
  assert.deepEqual(
    backups.flatMap(({ purged }) => purged).sort(),
    Object.values(files).map((file) => `${PKI}/${file}.key`),
  );

  const kubeadm = (...args) => ok(node.kubeadm([...args, "--config", node.kubeadmConfig]));
  const { certificateAuthorities } = JSON.parse(await kubeadm("certs", "check-expiration", "-o", "json"));
  assert.deepEqual(
    certificateAuthorities.map(({ externallyManaged }) => externallyManaged),
    [true, true, true],
  );
  const pki = node.snapshot(PKI);
  await kubeadm("init", "phase", "certs", "all");
  await kubeadm("init", "phase", "kubeconfig", "all");
  await kubeadm("init", "phase", "control-plane", "controller-manager");
  assert.deepEqual([node.snapshot(PKI), signingFlags(node)], [pki, SIGNERS_OFF]);
  await ok(node.kubetrust(["renew", "apiserver", "etcd-server"], { env }));
  assert.notEqual(node.read(`${PKI}/apiserver.crt`), pki[`${PKI}/apiserver.crt`].slice(7));
});

test("a sealed signer stops switch and retire, and an abort then brings back the key file and the flags", async (t) => {
  const node = stock.clone();
  await ok(rotate(node, "--until", "trust", ...keyFlags({ ca: inVault("aborted") })));
  await vault.seal();
  t.after(vault.unseal);
  await refused(node, ["--resume"], /cannot switch: this node can't sign with the new ca: .*sealed/);
  await vault.unseal();
  await refused(
    node,
    keyFlags({ ca: inVault("first") }),
    /a rotation of ca is under way, and .* does not match the CA's certificate/,
  );
  await ok(rotate(node, "--until", "switch", ...keyFlags({ ca: inVault("aborted") })));
  assert.deepEqual([node.exists(`${PKI}/ca.key`), signingFlags(node)], [false, SIGNERS_OFF]);
  await vault.seal();
  await refused(node, ["--resume"], /cannot retire: this node can't sign with the new ca: .*sealed/);
  await ok(rotate(node, "--abort"));
  assertStock(node, stock);
  assert.deepEqual([casIn(node), node.read(`${PKI}/ca.key`)], [casIn(stock), stock.read(`${PKI}/ca.key`)]);
  assert.ok(!node.exists(`${STATE}/ca-keys.json`));
});

test("a key that is there is adopted only if it is new and fits, and none reaches a disk unasked", async () => {
  const node = moved.clone();
  await vault.api("POST", "transit/keys/spare", { type: "rsa-2048" });
  const spare = keyFlags({ ca: inVault("spare") });
  await refused(node, [], /writes the new key to a file only if you ask for that\n.*--new-ca-key ca=URI/);
  await refused(node, keyFlags({ ca: inVault("first") }), /it is the key of the current ca/);
  await refused(node, [...spare, "--key-type", "ECDSA-P256"], /its type is RSA-2048, and not ECDSA-P256/);
  await refused(node, keyFlags({ "etcd-ca": inVault("stray") }), /not among the CAs to rotate/);
  await refused(node, ["ca", "etcd-ca", ...keyFlags({ ca: inVault("one"), "etcd-ca": inVault("one") })], /same key/);

  assert.match((await rotate(node, ...spare)).stderr, /is the one that is already at vault:\/\/transit\/spare/);
  assertInSigner(node, "ca", inVault("spare"));
  assert.ok(certificatesIn(node.read(`${PKI}/ca-cross-signed.crt`))[0].verify(certificateOf(moved, "ca").publicKey));
  await refused(node, keyFlags({ ca: inVault("first") }), /it is the key of a CA that was retired/);
});

test("a new key for a CA that is not named gets a command that names it", async () => {
  await refused(stock.clone(), keyFlags({ "front-proxy-ca": inVault("stray") }), /rotate-ca front-proxy-ca\n/);
});

test("a key's file that also holds the CA's certificate is not given up for a signer", async () => {
  const node = stock.clone();
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + node.read(`${PKI}/ca.key`));
  rmSync(node.path(`${PKI}/ca.key`));
  symlinkSync("ca.crt", node.path(`${PKI}/ca.key`));
  await refused(node, keyFlags({ ca: inVault("combined") }), /ca\.key can't be removed: besides the key of ca/);
  assert.equal(await vaultHas("combined"), false);
});

test("a CARotation's brought CA takes a key out of its signer only where files are allowed", () => {
  const spec = { targets: ["ca"], newCAs: [{ name: "ca", certificate: makeAuthority("brought").certificate.pem }] };
  const read = (node, allowed) => newCasOf(discoverNode(new NodeFiles(node.root), {}), spec, allowed);
  assert.throws(() => read(moved, [inVault("*")]), /do not allow a key file for ca/);
  assert.ok(read(moved, ["file"]).ca.brought && read(stock, []).ca.brought);
});

test("the way back to files gives kubeadm's layout again", async () => {
  const node = moved.clone();
  await ok(rotate(node, "--new-ca-key", "ca=file"));
  assertStock(node, stock);
  await ok(node.kubeadm(["certs", "renew", "apiserver", "--config", node.kubeadmConfig]));
  assert.ok(signsLeaves(node));
});

test("--ca-key names the old key once, to extend it or to rotate from it, and a leaked one need not answer", async () => {
  const node = stock.clone();
  const old = ["--ca-key", `ca=${await token.importKey("imported", node.path(`${PKI}/ca.key`))}`];
  rmSync(node.path(`${PKI}/ca.key`));
  await refused(node, keyFlags({ ca: inVault("next") }), /ca is external.*add --ca-key ca=URI/s);
  await ok(rotate(node, "--extend", "--validity", "20y", ...old));
  assert.ok(new Date(certificateOf(node, "ca").validTo) > new Date(certificateOf(stock, "ca").validTo));
  const extended = casIn(node);
  await ok(rotate(node, "--until", "switch", ...old, ...keyFlags({ ca: inVault("next") })));
  await ok(rotate(node, "--abort"));
  assert.deepEqual([casIn(node), signsLeaves(node)], [extended, true]);

  rmSync(token.pinFile);
  await ok(rotate(node, "--compromised", ...keyFlags({ ca: inVault("after-leak") })));
  assertInSigner(node, "ca", inVault("after-leak"));
  assert.ok(signsLeaves(node) && !node.exists(`${PKI}/ca-cross-signed.crt`));
});

test("an export gives a control-plane node the URI and a worker nothing of it, and a lost state is recovered", async () => {
  const [node, worker] = [stock.clone(), await createWorker(stock)];
  const other = stock.clone();
  await ok(rotate(node, "--until", "trust", ...keyFlags({ ca: inVault("shared") })));
  const exported = await rotate(node, "--export", "-");
  assert.doesNotMatch(exported.stdout + exported.stderr, /PRIVATE KEY|private keys/);
  for (const each of [other, worker]) each.write("/root/rotation.json", exported.stdout);
  await ok(rotate(worker, "--from", "rotation.json", "--until", "trust", "--offline"));
  assert.doesNotMatch(worker.read(`${STATE}/rotation.json`), /vault:/);
  await ok(rotate(other, "--from", "rotation.json"));
  assertInSigner(other, "ca", inVault("shared"));

  await ok(rotate(node, "--resume", "--until", "switch"));
  rmSync(node.path(STATE), { recursive: true });
  const [, id] = /retire the old CA: kubetrust rotate-ca --retire (\w+)/.exec((await rotate(node, "--resume")).stderr);
  await ok(rotate(node, "--retire", id));
  assertInSigner(node, "ca", inVault("shared"));
  assert.deepEqual(casIn(node), casIn(other));
});

// signers-cluster.test.ts takes a brought CA in Vault through all phases.
for (const [where, args] of [
  ["a file", []],
  ["Vault", keyFlags({ ca: inVault("corporate") })],
]) {
  test(`OpenSSL signs the request for a key in ${where}, and its answer becomes the CA`, async () => {
    const [node, root, isInFile] = [stock.clone(), makeAuthority("corporate-root"), args.length === 0];
    node.write("/root/root.crt", root.certificate.pem);
    node.write("/root/root.key", formatPrivateKey(root.key));
    const request = (...more) => rotate(node, ...args, "-o", "json", "--request", ...more);
    const { keyId } = JSON.parse(await ok(request("ca.csr", "--common-name", "Cluster 7")));
    if (isInFile) {
      assert.equal(JSON.parse(await ok(request("-"))).keyId, keyId);
      assert.match((await request("ca.csr")).stderr, /ca\.csr exists already/);
    }
    const signing = "x509 -req -in ca.csr -CA root.crt -CAkey root.key -copy_extensions copy -days 300 -out ca.crt";
    await ok(node.run(["openssl", ...signing.replace(" -copy_extensions copy", "").split(" ")]));
    await refused(node, ["--new-cert", "ca.crt", ...args], /is not a CA\n.*-copy_extensions copy/);
    await ok(node.run(["openssl", ...signing.split(" ")]));
    await refused(node, ["--new-cert", "root.crt", ...args], isInFile ? /is not given/ : /is not the key of any/);

    await ok(rotate(node, "--new-cert", "ca.crt", ...args, ...(isInFile ? [] : ["--until", "switch"])));
    const ca = certificateOf(node, "ca");
    assert.deepEqual([ca.subject, ca.issuer, signsLeaves(node)], ["CN=Cluster 7", "CN=corporate-root", true]);
    assert.deepEqual(copiesOf(node, ca), isInFile ? [`${PKI}/ca.key`] : []);
  });
}

for (const [from, origin, key] of [
  ["a file to a signer", stock, inVault("killed")],
  ["a signer to a file", moved, "file"],
]) {
  test(`after a kill at any rename of the switch from ${from}, an abort restores the node`, async () => {
    Object.assign(process.env, vault.env);
    const [node, copies] = [origin.clone(), scratch()];
    await ok(rotate(node, "--until", "trust", ...keyFlags({ ca: key })));
    const fault = withFault({ ...env, LAB_COPIES: `${node.root}:${copies}` });
    await ok(node.kubetrust(["rotate-ca", "--yes", "--resume", "--until", "switch"], fault));
    if (key === "file") assert.match(signingFlags(node).join(), /ca\.crt\.signer,.*ca\.key$/);
    const seen = new Set();
    for (let step = 0; existsSync(`${copies}/${step}`); step++) {
      const copy = new LabNode({ root: `${copies}/${step}` });
      const [files, hasKey] = [new NodeFiles(copy.root), copy.exists(`${PKI}/ca.key`)];
      const namesKey = signingFlags(copy).some((flag) => flag.endsWith("ca.key"));
      assert.ok(hasKey || !namesKey, `step ${step}: the controller-manager could not start`);
      // Most renames replace one more leaf, which the rotations of key files cover.
      const situation = JSON.stringify([
        hasKey,
        namesKey,
        casIn(copy),
        pendingRestarts(files).map(({ flags }) => flags),
      ]);
      if (seen.has(situation)) continue;
      seen.add(situation);
      assert.ok((await runRotation(files, readRotation(files), { abort: true, offline: true })).finished);
      assert.deepEqual([casIn(copy), signingFlags(copy)], [casIn(origin), signingFlags(origin)], `step ${step}`);
      assert.equal(copy.exists(`${PKI}/ca.key`), origin.exists(`${PKI}/ca.key`), `step ${step}`);
      assert.deepEqual(copiesOf(copy, certificateOf(node, "ca")), [], `step ${step}`);
    }
    assert.ok(seen.size >= 4);
  });
}
