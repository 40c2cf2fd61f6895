// takes: 6s
// `doctor --kubeconfig`, against servers on the loopback.
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { cli, kubetrust, ok, run, scratch } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { corporate, findingsOf, kubeconfigFor, NAME, serve } from "./fixtures.ts";

const cluster = makeAuthority("kubernetes");
const corp = corporate();
const named = { tlsServerName: NAME };

function save(text: string): string {
  const path = join(scratch(), "my config");
  writeFileSync(path, text, { mode: 0o600 });
  return path;
}
const check = (path: string, flags: string[] = [], env = {}) =>
  findingsOf(kubetrust(["doctor", "--kubeconfig", path, "-o", "json", ...flags], { env }));
const codesOf = (findings) => findings.map(({ code }) => code);

test("tls-server-name is asked for and verified, and only then is the token sent", async () => {
  const asked: string[] = [];
  const SNICallback = (name, done) => done(null, void asked.push(name));
  const server = await serve(corp.leaf, 200, { SNICallback });
  assert.deepEqual(codesOf(await check(save(kubeconfigFor(server.url, [corp.root.certificate])))), ["name-mismatch"]);
  assert.deepEqual([asked, server.seen], [[], []]);
  assert.deepEqual(await check(save(kubeconfigFor(server.url, [corp.root.certificate], named))), []);
  assert.deepEqual([asked[0], server.seen], [NAME, ["request Bearer s3cret"]]);
});

test("a server that can't be verified is shown neither token nor certificate", async () => {
  const server = await serve(corp.leaf);
  const { certificate, key } = makeCredential("admin", cluster);
  const credential = { certificate: certificate.pem, key: formatPrivateKey(key) };
  const untrusting = kubeconfigFor(server.url, [cluster.certificate], named);
  const skipping = untrusting.replace(/certificate-authority-data: .*/, "insecure-skip-tls-verify: true");
  assert.deepEqual(codesOf(await check(save(untrusting))), ["unknown-authority"]);
  assert.deepEqual(codesOf(await check(save(skipping))), ["insecure-skip-verify"]);
  await check(save(kubeconfigFor(server.url, [cluster.certificate], { ...named, credential })));
  assert.deepEqual(server.seen, []);
  await check(save(kubeconfigFor(server.url, [corp.root.certificate], { ...named, credential })));
  assert.deepEqual(server.seen, ["certificate admin", "request"]);
});

test("a CA that is only in the host's trust store is said to be, and the fix takes it from there", async () => {
  const server = await serve(corp.leaf);
  const env = { SSL_CERT_DIR: scratch(), SSL_CERT_FILE: "/dev/null" };
  const path = save(kubeconfigFor(server.url, [cluster.certificate], named));
  assert.doesNotMatch((await check(path, [], env))[0].message, /trust store/);
  writeFileSync(join(env.SSL_CERT_DIR, "corp.pem"), corp.root.certificate.pem);
  const [{ message, fix }] = await check(path, [], env);
  assert.match(message, /only in the host's trust store \(.*corp\.pem\)/);
  await ok(run(["sh", "-ec", `kubetrust() { "${process.execPath}" "${cli}" "$@"; }; ${fix}`]));
  assert.deepEqual(await check(path, [], env), []);

  const withoutCa = save(kubeconfigFor(server.url, [], named).replace(/ +certificate-authority-data: .*\n/, ""));
  assert.deepEqual(await check(withoutCa, [], env), []);
  assert.deepEqual(codesOf(await check(withoutCa, [], { ...env, SSL_CERT_DIR: scratch() })), ["unknown-authority"]);
});

test("a closed, a silent, a dripping and a plain HTTP port each give a finding", async () => {
  const behaviours = {
    ECONNREFUSED: undefined,
    "no answer within 1s": (socket) => socket.unref(),
    "no answer within 1s$": (socket) => {
      socket.write(Buffer.from([22, 3, 3, 16, 0]));
      setInterval(() => socket.write("\0"), 100).unref();
    },
    ERR_SSL: (socket) => socket.end("HTTP/1.1 400 Bad Request\r\n\r\n"),
  };
  for (const [cause, behave] of Object.entries(behaviours)) {
    const server = createServer((socket) => behave?.(socket.on("error", () => {}).unref()));
    await once(server.listen(0, "127.0.0.1").unref(), "listening");
    const url = `https://127.0.0.1:${(server.address() as AddressInfo).port}`;
    if (!behave) server.close();
    const findings = await check(save(kubeconfigFor(url, [cluster.certificate])), [
      "--timeout",
      cause.includes("1s") ? "1s" : "60s",
    ]);
    assert.deepEqual(codesOf(findings), ["unreachable"]);
    assert.match(findings[0].message, new RegExp(cause));
  }
});

test("--context chooses the entry, and a mistyped one or a missing file is bad input", async () => {
  const path = save(kubeconfigFor("https://127.0.0.1:1", [cluster.certificate]));
  const mistyped = await kubetrust(["doctor", "--kubeconfig", path, "--context", "u@d"]);
  assert.deepEqual([mistyped.status, /u@c/.test(mistyped.stderr)], [2, true]);
  assert.equal((await kubetrust(["doctor", "--kubeconfig", `${path}x`])).status, 2);
});

test("behind a proxy, the token goes to the host and path of the kubeconfig's server", async () => {
  const server = await serve(corp.leaf);
  const url = `${server.url}/k8s/clusters/c-1`;
  assert.deepEqual(await check(save(kubeconfigFor(url, [corp.root.certificate], named))), []);
  assert.deepEqual(server.requested, [`${url}/api`]);
});
