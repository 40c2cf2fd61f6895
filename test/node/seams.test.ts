// needs: kubernetes
// takes: 10s
// The two seams, each with a second implementation: a signer whose key can't be read, and a layout that is not kubeadm's.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { YEAR } from "../../src/core/base/duration.ts";
import { draftsOf } from "../../src/core/issuance/drafts.ts";
import { allOf } from "../../src/core/trust/model.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { keySigner } from "../../src/core/x509/signer.ts";
import { planRenewal } from "../../src/features/renewal/plan/renewal.ts";
import { planExtension } from "../../src/features/rotation/plan/extension.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode, readNode } from "../../src/system/layouts/discover.ts";
import { kubeadm } from "../../src/system/layouts/kubeadm/layout.ts";
import { NO_KUBELET } from "../../src/system/layouts/machine.ts";
import { endpointOf } from "../../src/system/layouts/servers.ts";
import { applyPlan } from "../../src/system/node/apply.ts";
import { afterStep } from "../../src/system/transaction/preview.ts";
import { createNode, LabNode, ok, run } from "../harness/lab.ts";
import { makeAuthority, makeCredential, newKey } from "../harness/pki.ts";
import { certificateOf, LEAF_FILES, PKI } from "./tree.ts";

const stock = await createNode();
const options = { command: "test" };

/** The node's graph once its CAs' keys have moved from the disk into signers. `wrap` may spoil what those do. */
function withSigners(node, wrap = (sign) => sign) {
  const files = new NodeFiles(node.root);
  const calls = [];
  const signers = new Map();
  for (const { name, key, keyLocation } of allOf(discoverNode(files), "authority")) {
    const { publicKey, sign } = keySigner(key);
    signers.set(name, { publicKey, sign: (...args) => calls.push(name) && wrap(sign)(...args) });
    rmSync(node.path(keyLocation.path));
  }
  const read = (reader, options) => {
    const readAuthority = reader.authority.bind(reader);
    reader.authority = (name, path, keyPath) => readAuthority(name, path, keyPath, signers.get(name));
    return kubeadm.read(reader, options);
  };
  return { graph: readNode(files, {}, { ...kubeadm, read }), calls };
}

const verify = (node, leaf) =>
  ok(
    run(["openssl", "verify", "-CAfile", node.path(`${PKI}/${LEAF_FILES[leaf]}.crt`), node.path(`${PKI}/${leaf}.crt`)]),
  );

test("planning, previewing and a dry run ask no signer, and a run asks once for each certificate", async () => {
  const node = stock.clone();
  const { graph, calls } = withSigners(node);
  const plan = await planRenewal(graph, { keepKey: () => true, now: new Date() });
  const before = node.snapshot();
  await applyPlan(graph, plan, { ...options, dryRun: true });
  const previewed = plan.steps.reduce(afterStep, graph).materials.get("apiserver");
  assert.ok(previewed.certificate.isSignedBy(graph.materials.get("ca").certificate));
  assert.deepEqual([calls, node.snapshot()], [[], before]);
  assert.throws(() => draftsOf(plan.steps)[0].pem, /is not signed yet/);

  await applyPlan(graph, plan, options);
  assert.deepEqual([calls.length, plan.renewed.length], [11, 11]);
  for (const leaf of Object.keys(LEAF_FILES)) {
    assert.notEqual(certificateOf(node, leaf).serialNumber, certificateOf(stock, leaf).serialNumber);
    await verify(node, leaf);
  }
});

test("a CA is extended through its signer", async () => {
  const node = stock.clone();
  const { graph, calls } = withSigners(node);
  const plan = await planExtension(graph, [graph.materials.get("ca")], { validity: 20 * YEAR, now: new Date() });
  assert.deepEqual(calls, []);
  await applyPlan(graph, plan, options);
  const ca = certificateOf(node, "ca");
  assert.ok(Date.parse(ca.validTo) > Date.now() + 19 * YEAR && ca.verify(ca.publicKey));
  await verify(node, "apiserver");
});

test("a signer that fails, or that signs with another key, changes no file", async () => {
  const other = keySigner(newKey());
  const faults = [
    [() => () => Promise.reject(new Error("the token is locked")), /the token is locked/],
    [() => other.sign, /does not verify under its issuer/],
  ];
  for (const [wrap, message] of faults) {
    const node = stock.clone();
    const { graph } = withSigners(node, wrap);
    const plan = await planRenewal(graph, { keepKey: () => true, now: new Date() });
    const before = node.snapshot();
    await assert.rejects(applyPlan(graph, plan, options), message);
    assert.deepEqual(node.snapshot(), before);
  }
});

test("a file can't pass itself off as a draft", async () => {
  const node = stock.clone();
  const { graph } = withSigners(node);
  const { renewed } = await planRenewal(graph, { names: ["apiserver"], keepKey: () => true, now: new Date() });
  node.write(`${PKI}/apiserver.crt`, renewed[0].after.certificate.preview().pem);
  const { materials } = discoverNode(new NodeFiles(node.root));
  assert.ok(!materials.get("apiserver").certificate.isSignedBy(materials.get("ca").certificate));
});

test("a machine with other paths, names and services is renewed through its layout alone", async () => {
  const host = new LabNode({ name: "etcd1" });
  const path = (name) => `/etc/store/${name}.pem`;
  const ca = makeAuthority("root");
  const member = makeCredential("member", ca, { sans: ["etcd1"] });
  for (const { name, certificate, key } of [ca, member]) {
    host.write(path(name), certificate.pem);
    host.write(path(`${name}-key`), formatPrivateKey(key));
  }
  const layout = {
    name: "store",
    configDir: "/etc/store",
    names: { authorities: ["root"], certificates: ["member"], kubeconfigs: [], kubelet: [] },
    detect: (files) => files.exists(path("member")),
    expectedAuthority: () => "root",
    usualAuthorityFiles: (_, name) => ({ certificate: path(name), key: path(`${name}-key`) }),
    read(reader) {
      reader.authority("root", path("root"), path("root-key"));
      const bundle = reader.bundle("root.pem", { path: path("root") });
      const credential = reader.credential("member", { path: path("member") }, { path: path("member-key") }, "root");
      for (const material of [bundle, credential]) reader.reads("etcd", material, "restart");
      reader.link({ presenter: "etcd", credential, verifier: "etcd", bundle, usage: "server", name: "etcd1" });
      return {
        ...reader.graph(["etcd"], { etcdServerCa: "root", etcdServer: "member" }),
        certDir: "/etc/store",
        isDetached: false,
        services: new Map([["etcd", { kind: "systemd", unit: "etcd" }]]),
        unitFlags: new Map([["etcd", new Map([["listen-client-urls", ["https://127.0.0.2:12379"]]])]]),
        pods: new Map(),
        otherPods: new Map(),
        kubelet: NO_KUBELET,
        apiServer: undefined,
        clients: [],
        signingFlags: [],
      };
    },
  };
  const graph = readNode(new NodeFiles(host.root), {}, layout);
  assert.deepEqual(endpointOf(graph, "etcd"), { host: "127.0.0.2", port: 12379 });
  const { owed } = await applyPlan(graph, await planRenewal(graph, { now: new Date() }), options);
  const renewed = new X509Certificate(host.read(path("member")));
  assert.notEqual(renewed.serialNumber.toLowerCase(), member.certificate.serialNumber);
  assert.ok(renewed.verify(ca.certificate.publicKey));
  assert.match(
    `${owed.map(({ component, obstacle }) => `${component}: ${obstacle}`)}`,
    /^etcd: systemd can't be used with --root$/,
  );
});
