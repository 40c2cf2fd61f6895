// needs: kubernetes, openssl, vault, softhsm
// takes: 25s

import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { chmodSync, rmSync } from "node:fs";
import { test } from "node:test";
import { formatPrivateKey, generateKey, keyId } from "../../src/core/x509/key.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { keyRecordWrite } from "../../src/system/signers/record.ts";
import { keysLostBy } from "../../src/system/transaction/key-guard.ts";
import { commandOf, logged, renewed, startAgent } from "../agent/running.ts";
import { createNode, LabNode, ok, until } from "../harness/lab.ts";
import { createToken, startVault } from "../harness/signers.ts";
import {
  assertRefused,
  CA_FILES,
  caKeyFlags,
  ENVIRONMENT_FILE,
  importKeys,
  PKI,
  verifyWithOpenssl,
  withoutKeys,
  writeVariables,
} from "./world.ts";

const [vault, token, sample] = await Promise.all([startVault(), createToken(), createNode({ kubelet: true })]);
const uris = await importKeys(sample, { ca: vault, "etcd-ca": token, "front-proxy-ca": token });
const flags = caKeyFlags(uris);
// The policy of docs/reference/signers.md.
const VAULT_TOKEN = await vault.tokenFor(`
  path "transit/keys/ca" { capabilities = ["read"] }
  path "transit/sign/ca" { capabilities = ["update"] }`);
const variables = { ...vault.env, ...token.env, VAULT_TOKEN };
writeVariables(sample, variables);

const json = async (node, args) => JSON.parse((await node.kubetrust([...args, "-o", "json"])).stdout);
const assertNoSecret = (text) => assert.ok(!text.includes(VAULT_TOKEN) && !text.includes(token.pin));
const filesWith = (node, text) =>
  Object.entries(node.snapshot()).flatMap(([path, content]) => (content.includes(text) ? path : []));

async function assertSound(node, seconds) {
  const { certificates } = JSON.parse(
    await ok(node.kubeadm(["certs", "check-expiration", "-o", "json", "--config", node.kubeadmConfig])),
  );
  assert.equal(certificates.length, 11);
  for (const { name, residualTime } of certificates)
    assert.ok(residualTime > seconds - 300 && residualTime <= seconds, name);
  await verifyWithOpenssl(node, "apiserver", "ca");
  await verifyWithOpenssl(node, "etcd/peer", "etcd/ca");
  await verifyWithOpenssl(node, "front-proxy-client", "front-proxy-ca");
}

test("renew signs through Vault and a token, and kubeadm accepts the result", async () => {
  const node = withoutKeys(sample);
  const result = await node.kubetrust([
    "renew",
    "--validity",
    "1h",
    "--add-san",
    "api.example.com",
    ...flags,
    "-o",
    "json",
  ]);
  await ok(result);
  await assertSound(node, 3600);
  assert.ok(new X509Certificate(node.read(`${PKI}/apiserver.crt`)).checkHost("api.example.com"));
  // With external CAs, this phase verifies every certificate.
  await ok(node.kubeadm(["init", "phase", "certs", "all", "--config", node.kubeadmConfig]));
  assertNoSecret(result.stdout + result.stderr);
  assert.deepEqual(filesWith(node, VAULT_TOKEN), [ENVIRONMENT_FILE]);
  assert.deepEqual(filesWith(node, token.pin), []);
});

test("kubeconfig create, kubeconfig renew and doctor's printed fix sign through the signer", async () => {
  const node = withoutKeys(sample);
  const ca = new X509Certificate(node.read(`${PKI}/ca.crt`));
  const clientOf = (text) => new X509Certificate(Buffer.from(/client-certificate-data: (\S+)/.exec(text)[1], "base64"));
  const created = await ok(node.kubetrust(["kubeconfig", "create", "user", "--name", "ci", ...flags]));
  assert.ok(clientOf(created).verify(ca.publicKey));
  node.write("/etc/kubetrust/ci.conf", created);
  await ok(node.kubetrust(["kubeconfig", "renew", "/etc/kubetrust/ci.conf", "--yes", ...flags]));
  const next = clientOf(node.read("/etc/kubetrust/ci.conf"));
  assert.ok(next.verify(ca.publicKey) && next.serialNumber !== clientOf(created).serialNumber);

  rmSync(node.path(`${PKI}/etcd/peer.key`));
  const { findings } = await json(node, ["doctor", ...flags]);
  await ok(node.run(["sh", "-c", findings.find(({ severity }) => severity === "error").fix]));
  await ok(node.kubetrust(["doctor", ...flags]));
  await verifyWithOpenssl(node, "etcd/peer", "etcd/ca");
});

test("init makes the CAs' certificates from keys in signers, and later commands need no flag", async () => {
  const node = new LabNode();
  writeVariables(node, variables);
  const init = (more) =>
    node.kubetrust(["init", "--advertise-address", node.address, "--key-type", "ECDSA-P256", ...more]);
  await assertRefused(node, () => init(caKeyFlags({ ca: token.uri("absent") })), /there is no such key/);
  assert.match((await init(caKeyFlags({ ca: uris.ca, "etcd-ca": uris.ca }))).stderr, /two CAs are given the same key/);
  node.write("/root/rsa.key", formatPrivateKey(await generateKey("RSA-2048")));
  const rsa = await token.importKey("rsa", node.path("/root/rsa.key"));
  await ok(init(caKeyFlags({ ...uris, "etcd-ca": rsa })));
  for (const file of Object.values(CA_FILES)) assert.ok(!node.exists(`${PKI}/${file}.key`));
  const before = node.read(`${PKI}/etcd/peer.crt`);
  await ok(node.kubetrust(["renew", "etcd-peer", "apiserver"]));
  assert.notEqual(node.read(`${PKI}/etcd/peer.crt`), before);
  await verifyWithOpenssl(node, "apiserver", "ca");
  await verifyWithOpenssl(node, "etcd/peer", "etcd/ca");
});

test("a Vault that is sealed, slow, down or denies, and a wrong key, change nothing", async () => {
  const node = withoutKeys(sample);
  const renew =
    (env = {}, keys = {}) =>
    () =>
      node.kubetrust(["renew", ...caKeyFlags({ ...uris, ...keys })], { env });
  await vault.seal();
  await assertRefused(node, renew(), /is sealed\n.*vault operator unseal/).finally(vault.unseal);
  vault.signal("SIGSTOP");
  await assertRefused(node, renew({ VAULT_CLIENT_TIMEOUT: "1s" }), /did not answer within 1s/).finally(() =>
    vault.signal("SIGCONT"),
  );
  await vault.stop();
  await assertRefused(node, renew(), /cannot reach https:.*ECONNREFUSED/).finally(vault.start);
  const reader = await vault.tokenFor('path "transit/keys/ca" { capabilities = ["read"] }');
  const denied = await assertRefused(
    node,
    renew({ VAULT_TOKEN: reader }),
    /403.*\n.*allows update on transit\/sign\/ca/,
  );
  assert.ok(!denied.stderr.includes(reader));
  await assertRefused(node, renew({}, { "etcd-ca": uris["front-proxy-ca"] }), /its key does not match the CA's/);
  await assertRefused(node, renew({}, { "etcd-ca": uris.ca }), /its key does not match the CA's/);
});

test("a key that the record has for another CA is a wrong key, and the file does not sign in its place", async () => {
  for (const [recorded, mistaken, leaf] of [
    ["ca", "etcd-ca", "etcd-peer"],
    ["etcd-ca", "ca", "apiserver"],
  ]) {
    const node = sample.clone();
    await ok(
      node.kubetrust([
        "repair",
        "key-file",
        recorded,
        "--yes",
        "--without-agent",
        "--ca-key",
        `${recorded}=${uris[recorded]}`,
      ]),
    );
    const renew = () => node.kubetrust(["renew", leaf, "--ca-key", `${mistaken}=${uris[recorded]}`]);
    await assertRefused(node, renew, /its key does not match the CA's/);
  }
});

test("status, inventory and doctor say where each key is, and only doctor --live asks", async () => {
  const node = withoutKeys(sample);
  await vault.seal();
  try {
    const { certificateAuthorities } = await json(node, ["status", ...flags]);
    assert.deepEqual(
      certificateAuthorities.map(({ name, signer, keyPath }) => [name, signer, keyPath]),
      Object.entries(uris).map((entry) => [...entry, null]),
    );
    assert.match(
      (await node.kubetrust(["status", ...flags])).stderr,
      /the key of ca is at vault:\/\/transit\/ca; to check/,
    );
    const { items, unchecked } = await json(node, ["inventory", ...flags]);
    assert.deepEqual(
      items.flatMap(({ signer }) => signer ?? []).sort(),
      Object.values(uris)
        .map((uri) => uri.split("?")[0])
        .sort(),
    );
    assert.ok(unchecked.some(({ subject }) => subject === uris.ca));
    await ok(node.kubetrust(["renew", "--dry-run", ...flags]));

    const offline = await json(node, ["doctor", ...flags]);
    assert.equal(offline.unchecked.filter(({ reason }) => reason.includes("signer was not asked")).length, 3);
    assert.deepEqual(offline.findings, []);
    const failing = (await json(node, ["doctor", "--live", ...flags])).findings.filter(
      ({ code }) => code === "signer-failing",
    );
    assert.deepEqual(
      failing.map(({ subject }) => subject),
      [uris.ca],
    );
    assert.match(failing[0].message, /is sealed/);
  } finally {
    await vault.unseal();
  }
  chmodSync(node.path(ENVIRONMENT_FILE), 0o644);
  assert.deepEqual(
    (await json(node, ["doctor", ...flags])).findings.map(({ fix }) => fix),
    [`chmod o-rwx ${ENVIRONMENT_FILE}`],
  );
});

test("doctor finds a key beside its signer, and the fix removes it only once the signer has shown that it has it", async () => {
  const node = sample.clone();
  const keys = Object.values(CA_FILES).map((file) => node.read(`${PKI}/${file}.key`));
  // This puts a copy of the key into a backup.
  node.write(`${PKI}/etcd/peer.key`, keys[1]);
  await ok(node.kubetrust(["renew", "etcd-peer", "--key-type", "ECDSA-P256"]));
  assert.equal(filesWith(node, keys[1].split("\n")[1]).length, 2);
  const findings = (await json(node, ["doctor", ...flags])).findings.filter(({ code }) => code === "key-beside-signer");
  assert.deepEqual(
    findings.map(({ subject }) => subject),
    Object.values(CA_FILES).map((file) => `${PKI}/${file}.key`),
  );

  const wrong = ["repair", "key-file", "etcd-ca", "--yes", ...caKeyFlags({ "etcd-ca": uris.ca })];
  await assertRefused(node, () => node.kubetrust(wrong), /its key does not match the CA's/);
  assert.match((await node.run(["sh", "-c", findings[0].fix])).stderr, /no agent runs to sign requests/);
  assert.ok(node.exists(`${PKI}/ca.key`));
  node.write("/etc/kubernetes/tmp/kubeadm-upgrade-dryrun1/ca.key", node.read(`${PKI}/ca.key`));
  const answer = (fix, stdin) => node.run(["sh", "-c", `${fix} --without-agent`], { stdin });
  const before = node.snapshot("/etc/kubernetes");
  assert.match((await answer(findings[0].fix, "n\n")).stderr, /^Delete this node's copies.*not confirmed/ms);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), before);
  for (const { fix } of findings) await ok(answer(fix, "y\n"));
  assert.ok(!node.exists("/etc/kubernetes/tmp/kubeadm-upgrade-dryrun1/ca.key"));
  // The record as it was before the last repair lacks a key whose file is gone.
  assert.match((await node.kubetrust(["rollback"])).stderr, /ca-keys.json is not restored/);
  for (const key of keys) assert.deepEqual(filesWith(node, key.split("\n")[1]), []);
  assert.match(node.read("/etc/kubernetes/manifests/kube-controller-manager.yaml"), /--cluster-signing-key-file=$/m);
  await ok(node.kubetrust(["renew", "--validity", "2h"]));
  await assertSound(node, 7200);
});

test("a key's file is kept if it also signs tokens, or if only this shell reaches the signer", async () => {
  const node = sample.clone();
  const repair = (name, ...more) => node.kubetrust(["repair", "key-file", name, ...flags, ...more], { env: variables });
  rmSync(node.path(ENVIRONMENT_FILE));
  node.setFlags("kube-apiserver", { "service-account-signing-key-file": `${PKI}/ca.key` });
  node.setFlags("kube-controller-manager", { "service-account-private-key-file": `${PKI}/ca.key` });
  const before = node.snapshot("/etc/kubernetes");
  assert.match((await repair("ca", "--without-agent")).stderr, /ca.key can't be removed: besides the key of ca/);
  assert.match((await repair("etcd-ca")).stderr, /^error: the agent's units will not have SOFTHSM2_CONF/m);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), before);

  // The key guard counts a recorded signer as a copy only for signing certificates.
  const files = new NodeFiles(node.path("/"));
  const ids = ["ca", "etcd/ca"].map((file) => keyId(new X509Certificate(node.read(`${PKI}/${file}.crt`)).publicKey));
  const record = keyRecordWrite(files, [
    [ids[0], uris.ca],
    [ids[1], uris["etcd-ca"]],
  ]);
  node.write(record.path, record.content);
  const lost = keysLostBy(files, [{ path: `${PKI}/ca.key` }, { path: `${PKI}/etcd/ca.key` }]);
  assert.deepEqual(
    lost.map(({ id }) => id),
    [ids[0]],
  );
});

test("the agent renews Vault's token, and reports when it ends", async () => {
  const node = withoutKeys(sample);
  const { policies } = (await vault.api("POST", "auth/token/lookup", { token: VAULT_TOKEN })).data;
  const policy = policies.find((name) => name !== "default");
  const probe = async (VAULT_TOKEN) => {
    const args = ["agent", "--once", "--textfile", "/run/agent.prom", ...caKeyFlags({ ca: uris.ca })];
    const { stderr } = await node.kubetrust(args, { env: { VAULT_TOKEN } });
    const end = /^kubetrust_signer_token_expiry_timestamp_seconds\{ca="ca"\} (\d+)/m.exec(node.read("/run/agent.prom"));
    return { stderr, left: Number(end?.[1]) - Date.now() / 1000 };
  };
  const shortened = async (options) => {
    const { client_token: token } = (await vault.api("POST", "auth/token/create", { policies: [policy], ...options }))
      .auth;
    await vault.api("POST", "auth/token/renew", { token, increment: "5m" });
    return token;
  };
  const token = await shortened({ ttl: "1h" });
  const { left, stderr } = await probe(token);
  assert.ok(left > 3300 && left <= 3601, `${left} ${stderr}`);
  assert.ok((await vault.api("POST", "auth/token/lookup", { token })).data.ttl > 3300);
  assert.doesNotMatch(stderr, /signer's token/);
  const withoutRight = await probe(await shortened({ ttl: "1h", no_default_policy: true }));
  assert.match(withoutRight.stderr, /the signer's token may expire.*403/);

  const capped = await shortened({ ttl: "1h" });
  const limit = (max_lease_ttl) => vault.api("POST", "sys/auth/token/tune", { max_lease_ttl });
  await limit("5m");
  const ending = await probe(capped).finally(() => limit("768h"));
  assert.ok(ending.left <= 301);
  assert.match(ending.stderr, /the signer's token expires soon/);
});

test("the units carry the URIs and no secret, and schedule names the variables that they would lack", async () => {
  const node = withoutKeys(sample);
  rmSync(node.path(ENVIRONMENT_FILE));
  node.install("systemctl", "env >>/run/inherited");
  const args = ["schedule", "--timer", "--validity", "3h", "--install", ...flags];
  const { stderr } = await node.kubetrust(args, { env: variables });
  assert.match(stderr, /will not have SOFTHSM2_CONF, VAULT_ADDR, VAULT_CACERT, VAULT_TOKEN/);
  assert.match(node.read("/run/inherited"), /VAULT_ADDR/);
  assertNoSecret(stderr + JSON.stringify(node.snapshot()));
  writeVariables(node, variables);
  assert.doesNotMatch((await node.kubetrust(args, { env: variables })).stderr, /will not have/);
  const unit = node.read("/etc/systemd/system/kubetrust-agent.service");
  assert.match(unit, /^After=network-online.target$/m);
  await ok(node.run(commandOf(unit, "ExecStartPre").map((word) => word.replace(/^"|"$/g, ""))));
  await assertSound(node, 3 * 3600);
});

test("the agent reports a sealed signer, retries with back-off, and renews once it is unsealed", async () => {
  const node = withoutKeys(sample);
  const config = { validity: "1h", caKeys: uris, textfile: "/run/agent.prom", restart: false };
  node.write("/etc/kubetrust/agent.yaml", JSON.stringify(config));
  const metrics = () => (node.exists("/run/agent.prom") ? node.read("/run/agent.prom") : "");
  const before = node.snapshot("/etc/kubernetes");
  await vault.seal();
  const agent = startAgent(node, ["--config", "/etc/kubetrust/agent.yaml"]);
  const failures = () => logged(agent, "failed").filter(({ duty }) => duty === "renewal");
  await until(
    () => failures().length >= 2 && metrics().includes('kubetrust_signer_up{ca="etcd-ca"} 1'),
    "two failures",
  );
  assert.deepEqual(
    failures()
      .slice(0, 2)
      .map(({ retryIn }) => retryIn),
    ["1s", "2s"],
  );
  assert.match(metrics(), /^kubetrust_signer_up\{ca="ca"\} 0$/m);
  assert.match(metrics(), /^kubetrust_signer_failures_total\{ca="ca",reason="sealed"\} [1-9]/m);
  assert.deepEqual(node.snapshot("/etc/kubernetes"), before);
  await vault.unseal();
  await renewed(agent, "apiserver");
  await until(() => metrics().includes('kubetrust_signer_up{ca="ca"} 1'), "the metric to recover");
  await agent.stop();
  await assertSound(node, 3600);
  assertNoSecret(agent.stderr + metrics());
});
