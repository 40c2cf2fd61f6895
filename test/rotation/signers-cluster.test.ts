// needs: control-plane, haproxy, helm, vault, openssl
// takes: 150s
// run by: test:long
// A running cluster moves its CA into Vault with a CARotation, and then to a brought CA there.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { parse } from "yaml";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { assertNoErrors, logged, startAgent } from "../agent/running.ts";
import { installChart } from "../harness/chart.ts";
import { ok, until } from "../harness/lab.ts";
import { BRIDGE_ADDRESS } from "../harness/network.ts";
import { makeAuthority } from "../harness/pki.ts";
import { startVault } from "../harness/signers.ts";
import { CURRENT, certificateOf, PKI } from "../node/tree.ts";
import { casIn, configMap } from "./checks.ts";
import { declareRotation, filesOf, startLeanCluster } from "./driven.ts";
import { assertInSigner, copiesOf, SIGNERS_OFF, signingFlags } from "./signer-keys.ts";

const cluster = await startLeanCluster(2, 1);
after(() => cluster.stop());
const {
  nodes,
  workers: [worker],
} = cluster;
const [first, second] = nodes;
const vault = await startVault({ address: BRIDGE_ADDRESS });
const settings = Object.entries(vault.env).map((entry) => `${entry.join("=")}\n`);
for (const node of nodes) node.write("/etc/kubetrust/signers.env", settings.join(""));
const URI = "vault://transit/cluster-2";
const agent = (node, ...args) => startAgent(node, ["--ca-rotation", ...args]);
const allowing = ["--allow-signer", "vault://transit/cluster-*"];
const uploadCerts = () =>
  ok(first.kubeadm(["init", "phase", "upload-certs", "--upload-certs", "--config", first.kubeadmConfig]));

test("a CARotation takes a brought CA whose key is in Vault, once every control-plane node allows it", async () => {
  const old = certificateOf(first, "ca");
  await (await installChart(first, ["caRotation.enabled=true"])).start();
  await uploadCerts();
  const root = makeAuthority("corporate-root");
  first.write("/root/root.crt", root.certificate.pem);
  first.write("/root/root.key", formatPrivateKey(root.key));
  await ok(first.kubetrust(["rotate-ca", "--request", "ca.csr", "--new-ca-key", `ca=${URI}`]));
  const signing = "x509 -req -in ca.csr -CA root.crt -CAkey root.key -copy_extensions copy -days 900";
  const certificate = await ok(first.run(["openssl", ...signing.split(" ")]));

  const strict = agent(second);
  const agents = [agent(first, ...allowing), agent(worker)];
  const newCAs = [{ name: "ca", keyURI: URI, certificate }];
  const rotation = await declareRotation(first, "to-vault", { targets: ["ca"], settle: "1s", newCAs });
  await rotation.reaches("Held", /^cp2: its settings do not allow the keyURI of ca .*--allow-signer/);
  assert.ok(nodes.every((node) => !node.exists("/var/lib/kubetrust/rotation.json")));
  await assert.rejects(rotation.patch({ newCAs: [{ name: "ca", keyURI: "file" }] }), /newCAs cannot change/);
  for (const [entry, message] of [
    [{ name: "etcd-ca", keyURI: URI }, /among the targets/],
    [{ name: "ca", keyURI: "pkcs11:object=ca?pin-value=1" }, /must not hold a PIN/],
  ]) {
    const stdin = JSON.stringify({
      apiVersion: "kubetrust.dev/v1alpha1",
      kind: "CARotation",
      metadata: { name: "bad" },
      spec: { newCAs: [entry] },
    });
    assert.match((await first.kubectl(["create", "-f", "-"], { stdin })).stderr, message);
  }

  await strict.stop();
  agents.push(agent(second, ...allowing));
  await rotation.reaches("Rotated");
  await until(() => nodes.every((node) => !node.exists("/var/lib/kubetrust/rotation.json")), "the end");
  await Promise.all(agents.map((each) => each.stop()));
  assertNoErrors(...agents);
  for (const node of nodes) {
    assertInSigner(node, "ca", URI);
    assert.deepEqual([copiesOf(node, old), signingFlags(node), casIn(node)], [[], SIGNERS_OFF, casIn(worker)]);
  }
  const ca = certificateOf(first, "ca");
  assert.equal(ca.issuer, "CN=corporate-root");
  assert.ok(certificateOf(worker, CURRENT).verify(ca.publicKey));
  assert.match(JSON.stringify(agents.flatMap((each) => logged(each))), /"purged":.*kubeadm-certs/);
  assert.match((await first.kubectl(["get", "secret", "-n", "kube-system", "kubeadm-certs"])).stderr, /NotFound/);
});

test("kubeadm keeps the signers off from its stored configuration, and refuses to upload the CAs", async () => {
  const { ClusterConfiguration } = await configMap(first, "kube-system", "kubeadm-config");
  assert.deepEqual(
    parse(ClusterConfiguration).controllerManager.extraArgs.map(({ name, value }) => `--${name}=${value}`),
    SIGNERS_OFF,
  );
  const copy = filesOf(first);
  const [init] = readFileSync(first.kubeadmConfig, "utf8").split("---\n");
  copy.write("/root/stored.yaml", `${init}---\n${ClusterConfiguration}`);
  copy.write(`${PKI}/ca.key`, "A file that keeps kubeadm from turning the signers off by itself.");
  await ok(copy.kubeadm(["init", "phase", "control-plane", "controller-manager", "--config", "stored.yaml"]));
  assert.deepEqual(signingFlags(copy), SIGNERS_OFF);
  await assert.rejects(uploadCerts(), /can't use upload-certs with an external CA/);
});
