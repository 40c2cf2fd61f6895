import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { scratch } from "../../../test/harness/lab.ts";
import { makeAuthority, makeCredential } from "../../../test/harness/pki.ts";
import { formatPrivateKey } from "../../core/x509/key.ts";
import { connect } from "./connect.ts";
import { pluginOf } from "./credential-plugin.ts";

const ca = makeAuthority();
const cluster = {
  server: "https://127.0.0.1:1",
  "tls-server-name": "api.example.com",
  "certificate-authority-data": btoa(ca.certificate.pem),
};
// Its token is what it was told.
const exec = {
  apiVersion: "client.authentication.k8s.io/v1",
  command: process.execPath,
  args: ["-p", "JSON.stringify({ status: { token: process.env.KUBERNETES_EXEC_INFO } })"],
  provideClusterInfo: true,
};

function connectionOf(user) {
  const kubeconfig = join(scratch(), "config");
  const extensions = [{ name: "client.authentication.k8s.io/exec", extension: { audience: "a" } }];
  const config = {
    clusters: [{ name: "c", cluster: { ...cluster, extensions } }],
    users: [{ name: "u", user }],
    contexts: [{ name: "x", context: { cluster: "c", user: "u" } }],
  };
  writeFileSync(kubeconfig, JSON.stringify(config));
  return connect({ kubeconfig }).connection;
}

test("a plugin that asks for the cluster is told its CA and its own settings", async () => {
  const { token } = await connectionOf({ exec }).refresh(false);
  assert.deepEqual(JSON.parse(token).spec.cluster, { ...cluster, config: { audience: "a" } });
});

test("a client certificate wins over a plugin", () => {
  const { certificate, key } = makeCredential("me", ca);
  const pair = { "client-certificate-data": btoa(certificate.pem), "client-key-data": btoa(formatPrivateKey(key)) };
  const connection = connectionOf({ exec, ...pair });
  assert.deepEqual([connection.certificate, connection.refresh], [certificate.pem, undefined]);
});

test("a plugin runs again only once its credential has expired or was refused, and its failure names the cause", async () => {
  const script = `JSON.stringify({ status: { token: String(process.pid), expirationTimestamp: process.env.END } })`;
  for (const [END, runs] of [
    ["2999-01-01T00:00:00Z", 1],
    ["", 1],
    ["2001-01-01T00:00:00Z", 2],
  ]) {
    const plugin = pluginOf(
      { exec: { ...exec, args: ["-p", script], env: [{ name: "END", value: END }] } },
      "config",
      {},
    ).refresh;
    const tokens = [(await plugin(false)).token, (await plugin(false)).token];
    assert.equal(new Set(tokens).size, runs);
    assert.notEqual((await plugin(true)).token, tokens[1]);
  }
  const failing = (command, ...args) => pluginOf({ exec: { command, args } }, "config", {}).refresh(false);
  await assert.rejects(failing("sh", "-c", "echo log in first >&2; exit 1"), /failed: log in first$/);
  await assert.rejects(failing("yes"), /failed: it printed more than the limit of 1 MiB$/);
  await assert.rejects(failing("sh", "-c", "exit 3", "hunter2"), /failed: it exited with 3$/);
  await assert.rejects(failing("no-such-plugin"), /failed: it is not installed$/);
});

test("a program that a plugin leaves running, such as a browser, is not waited for", async () => {
  const script = `sleep 100 >/dev/null & echo '{"status":{"token":"'$!'"}}'`;
  const { token } = await pluginOf({ exec: { command: "sh", args: ["-c", script] } }, "config", {}).refresh(false);
  assert.ok(process.kill(Number(token)));
});
