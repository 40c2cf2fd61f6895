// needs: kubernetes
// takes: 35s
// What is left after a clock was wrong and has been corrected. OpenSSL and kubeadm judge the result.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { before, describe, test } from "node:test";
import { createNode, createWorker, ok } from "../harness/lab.ts";
import {
  assertWhole,
  CONFS,
  CURRENT,
  certificateOf,
  certificatesIn,
  DAY,
  editConf,
  json,
  LEAF_FILES,
  PKI,
  pairOf,
  redate,
  timeLeft,
  trustedBy,
  withFault,
} from "../node/tree.ts";
import { logged } from "./running.ts";

const [MINUTE, YEAR] = [60_000, 365 * DAY];
const COPY = "/etc/kubetrust/user/config";
const LEAVES = [...Object.keys(LEAF_FILES), ...CONFS, CURRENT];

let stock;
before(async () => {
  stock = await createNode({ kubelet: true });
  // A cluster of some age, so that a clock can be years behind and still after the start of its CAs.
  for (const ca of ["ca", "etcd/ca", "front-proxy-ca"]) redate(stock, ca, -4 * 365, 6 * 365);
  await ok(stock.kubetrust(["kubeconfig", "sync", "--prune"]));
  await ok(stock.kubetrust(["restart"]));
});

const at = (shift, node, ...args) => node.kubetrust(args, withFault({ LAB_CLOCK: `${shift}` }));
const fixIn = (text) => /kubetrust (repair ca-start [\w-]+)/.exec(text)[1].split(" ");

async function assertValidNow(node, names = LEAVES) {
  for (const name of names) {
    node.write("/run/leaf.crt", pairOf(node, name)[0]);
    const ca = `${PKI}/${LEAF_FILES[name] ?? "ca"}.crt`;
    const { status, stdout, stderr } = await node.run(["openssl", "verify", "-CAfile", ca, "/run/leaf.crt"]);
    assert.equal(status, 0, `${name}: ${stdout}${stderr}`);
  }
}

describe("after a wrong clock", { concurrency: 2 }, () => {
  for (const [what, shift, validity] of [
    ["20 minutes ahead", 20 * MINUTE, 15 * MINUTE],
    ["20 minutes behind", -20 * MINUTE, 15 * MINUTE],
    ["so far ahead that the CAs capped each certificate", 5.5 * YEAR, YEAR],
    ["three years behind", -3 * YEAR, YEAR],
  ]) {
    test(`the agent repairs all that it issued while ${what}`, async () => {
      const node = stock.clone();
      node.write(COPY, node.read("/etc/kubernetes/admin.conf"));
      const lifetime = `${validity / MINUTE}m`;
      // A short lifetime for kubelets lets minutes matter. Without one, only its dates get that certificate replaced.
      const kubelets = validity < YEAR ? ["--kubelet-validity", lifetime] : [];
      const agent = ["agent", "--once", "--validity", lifetime, ...kubelets, "--also-update", COPY];
      await ok(at(shift, node, ...agent));
      for (const name of ["apiserver", CURRENT]) await assert.rejects(assertValidNow(node, [name]));

      const result = await node.kubetrust(agent);
      assert.equal(result.status, 0, result.stderr);
      await assertValidNow(node, [...LEAVES, COPY]);
      for (const name of LEAVES) assert.ok(timeLeft(node, name) <= validity, name);
      const [serving] = certificatesIn(node.read("/var/lib/kubelet/pki/kubelet.crt"));
      assert.ok(Date.parse(serving.validFrom) < Date.now() && Date.parse(serving.validTo) > Date.now());
      assert.deepEqual(
        logged(result, "restarted").map(({ component }) => component),
        ["kubelet", "kube-controller-manager", "kube-scheduler"],
      );
    });
  }

  test("a process that holds a certificate from the future is restarted without waiting", async () => {
    const node = stock.clone();
    await ok(at(2 * YEAR, node, "agent", "--once"));
    fs.mkdirSync(node.path("/etc/kubernetes/tmp/kubeadm-upgraded-manifests1234"), { recursive: true });
    assert.equal(logged(await node.kubetrust(["agent", "--once"]), "restarted").length, 3);
  });

  test("a restart that stayed pending is counted from the corrected clock", async () => {
    const node = stock.clone();
    await ok(at(2 * YEAR, node, "agent", "--once", "--no-restart"));
    await ok(node.kubetrust(["agent", "--once", "--no-restart"]));
    const { restarts } = JSON.parse(node.read("/var/lib/kubetrust/owed.json"));
    assert.deepEqual(
      restarts.map(({ since }) => Date.parse(since) <= Date.now()),
      [true, true, true],
    );
  });

  test("a kubelet.conf that embeds a certificate from the future is pointed at the kubelet's own", async () => {
    const [node, source] = [stock.clone(), stock.clone()];
    redate(source, CURRENT, 100, 465);
    editConf(node, "kubelet.conf", ({ config }) => {
      const data = btoa(source.read(CURRENT));
      config.users[0].user = { "client-certificate-data": data, "client-key-data": data };
    });
    await ok(node.kubetrust(["agent", "--once"]));
    assert.match(node.read("/etc/kubernetes/kubelet.conf"), new RegExp(`client-certificate: ${CURRENT}`));
  });

  test("a worker whose certificate is not valid yet says what to do", async () => {
    const worker = await createWorker(stock);
    const source = stock.clone();
    redate(source, CURRENT, 100, 465);
    worker.write(CURRENT, source.read(CURRENT));
    const { status, stderr } = await worker.kubetrust(["agent", "--once"]);
    assert.match(stderr, /it is not valid yet.*check this machine's clock; if it is right: get a new token/);
    assert.equal(status, 1);
  });

  test("a CA that a rotation made in the future is reported, and the fix repairs it with its key", async () => {
    const node = stock.clone();
    const other = stock.clone();
    await ok(at(2 * YEAR, node, "renew"));
    await ok(at(2 * YEAR, node, "rotate-ca", "ca", "--yes"));
    for (const file of ["ca.crt", "ca.key"]) other.write(`${PKI}/${file}`, node.read(`${PKI}/${file}`));
    const [future, key] = [certificateOf(node, "ca"), pairOf(node, "ca")[1]];

    // The other CAs are sound. What they sign is made to work now, and also if it is this clock that is wrong.
    const end = certificateOf(node, "etcd/server").validTo;
    const refused = await node.kubetrust(["agent", "--once"]);
    assert.equal(refused.status, 1);
    await assertValidNow(node, ["etcd/server", "front-proxy-client"]);
    assert.equal(certificateOf(node, "etcd/server").validTo, end);

    assert.match((await node.kubetrust(["doctor"])).stdout, /kubetrust repair ca-start ca$/m);
    await ok(node.kubetrust(fixIn(refused.stderr)));
    await assertValidNow(node);
    assert.deepEqual([pairOf(node, "ca")[1], certificateOf(node, "ca").validTo], [key, future.validTo]);
    for (const name of [...CONFS, "kubelet.conf"]) {
      const fingerprints = trustedBy(node, name).map(({ fingerprint256 }) => fingerprint256);
      assert.deepEqual(fingerprints, [certificateOf(node, "ca").fingerprint256], name);
    }
    const repaired = await node.kubetrust(["agent", "--once"]);
    assert.equal(repaired.status, 0, repaired.stderr);
    assert.match(repaired.stderr, /--drop-cross-signed.*the cross-signed ca is not valid until/);
    assert.ok(timeLeft(node, "apiserver") <= YEAR);
    await ok(node.kubetrust(["rotate-ca", "--drop-cross-signed", "--yes"]));
    assert.doesNotMatch((await node.kubetrust(["agent", "--once"])).stderr, /"warn"|"error"/);
    assertWhole(node);
    await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));

    fs.rmSync(other.path(`${PKI}/ca.key`));
    assert.match((await other.kubetrust(["repair", "ca-start"])).stderr, /ca.key is not on this node/);
    await ok(other.kubetrust(["repair", "ca-start", "ca", "--new-cert", node.path(`${PKI}/ca.crt`)]));
    assert.equal(other.read(`${PKI}/ca.crt`), node.read(`${PKI}/ca.crt`));
  });

  for (const [phase, way] of [
    ["trust", "--abort"],
    ["switch", "--resume"],
  ]) {
    test(`a rotation at ${phase} whose CAs are both from the future ends with the fix and ${way}`, async () => {
      const node = stock.clone();
      await ok(at(30 * DAY, node, "rotate-ca", "--yes"));
      await ok(at(30 * DAY, node, "rotate-ca", "--yes", "--until", phase));
      const key = pairOf(node, "ca")[1];
      await ok(node.kubetrust(fixIn((await node.kubetrust(["rotate-ca", "--yes", way])).stderr)));
      await ok(node.kubetrust(["rotate-ca", "--yes", way]));
      assert.deepEqual([certificatesIn(node.read(`${PKI}/ca.crt`)).length, pairOf(node, "ca")[1]], [1, key]);
      await assertValidNow(node);
    });
  }

  test("a CA that a rotation made in the past has ended, and the fix repairs that", async () => {
    const node = stock.clone();
    await ok(at(-3 * YEAR, node, "renew"));
    await ok(at(-3 * YEAR, node, "rotate-ca", "etcd-ca", "--validity", "2y", "--yes"));
    const { stderr } = await node.kubetrust(["agent", "--once"]);
    await ok(node.kubetrust([.../kubetrust (rotate-ca etcd-ca --extend)/.exec(stderr)[1].split(" "), "--yes"]));
    await ok(node.kubetrust(["agent", "--once"]));
    await assertValidNow(node);
  });
});

test("while one CA says that the clock is behind, nothing is issued that could wait", async () => {
  const node = stock.clone();
  redate(node, "front-proxy-ca", 30, 3650);
  const files = node.snapshot("/etc/kubernetes");
  for (const command of ["renew apiserver", "renew kubelet", "repair certificate etcd-peer"]) {
    const { status, stderr } = await node.kubetrust(command.split(" "));
    assert.match(stderr, /the clock seems to be behind: front-proxy-ca is not valid for another/);
    assert.equal(status, 1);
  }
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
  assert.equal((await json(node, "repair", "ca-start")).ends[0].name, "front-proxy-ca");
  await ok(node.kubetrust(["renew", "apiserver"]));
});
