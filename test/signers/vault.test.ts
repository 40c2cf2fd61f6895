// needs: vault, openssl
// takes: 6s
import assert from "node:assert/strict";
import { verify } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { createKey, openSigner, readPublicKey } from "../../src/system/signers/signer.ts";
import { scratch } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { startVault } from "../harness/signers.ts";

const vault = await startVault({ listener: { tls_require_and_verify_client_cert: true } });
const home = scratch();
function file(name: string, content: string) {
  mkdirSync(dirname(join(home, name)), { recursive: true });
  writeFileSync(join(home, name), content);
  return join(home, name);
}
const client = makeCredential("client", vault.ca);
const usual = {
  ...vault.env,
  HOME: home,
  VAULT_CLIENT_CERT: file("client.crt", client.certificate.pem),
  VAULT_CLIENT_KEY: file("client.key", formatPrivateKey(client.key)),
};
Object.assign(process.env, usual);
const URI = "vault://transit/ca";
const key = await createKey(URI, "RSA-2048");

/** Signs with the usual variables and these. An empty one counts as unset. */
async function sign(variables = {}, publicKey = key, uri = URI) {
  Object.assign(process.env, variables);
  try {
    const data = Buffer.from("to be signed");
    assert.ok(verify("sha256", data, publicKey, await openSigner(uri, publicKey).sign(data, "sha256")));
  } finally {
    for (const name of Object.keys(variables)) delete process.env[name];
    Object.assign(process.env, usual);
  }
}

/** A server in front of Vault. The open-source Vault has no namespaces, and its standbys redirect only in a cluster. */
async function front(t, handle) {
  const { certificate, key } = makeCredential("standby", vault.ca, { sans: ["127.0.0.1"] });
  const server = createServer({ cert: certificate.pem, key: formatPrivateKey(key) }, handle).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close());
  return { VAULT_ADDR: `https://127.0.0.1:${server.address().port}` };
}
const redirect = (to) => (request, response) => response.writeHead(307, { location: to() + request.url }).end();

test("the version that matches the certificate signs, after the key was rotated in Vault", async () => {
  await vault.api("POST", "transit/keys/ca/rotate");
  const latest = await readPublicKey(URI);
  assert.ok(!latest.equals(key));
  await sign();
  await sign({}, latest);
});

test("the token comes from a variable, a named file or the file of vault login", async () => {
  const { VAULT_TOKEN } = vault.env;
  await assert.rejects(sign({ VAULT_TOKEN: "" }), { reason: "forbidden", fix: /no token was found/ });
  await sign({ VAULT_TOKEN: "outdated", BAO_TOKEN: VAULT_TOKEN });
  await sign({ VAULT_TOKEN: "", VAULT_TOKEN_PATH: file("sink", `\uFEFF${VAULT_TOKEN}\r\n`) });
  await assert.rejects(sign({ VAULT_TOKEN: "", VAULT_TOKEN_PATH: file("sink", "\n") }), /is empty/);
  await assert.rejects(
    sign({ VAULT_TOKEN: "", VAULT_TOKEN_PATH: VAULT_TOKEN }),
    /: VAULT_TOKEN_PATH is not an absolute/,
  );
  file(".vault-token", `${VAULT_TOKEN}\n`);
  await sign({ VAULT_TOKEN: "" });
});

test("the server is verified, and is shown the client's certificate", async () => {
  await sign({
    VAULT_CACERT: "",
    VAULT_CAPATH: dirname(file("cas/vault.pem", readFileSync(usual.VAULT_CACERT, "utf8"))),
  });
  await sign({ VAULT_TLS_SERVER_NAME: "vault.example" });
  for (const variables of [
    { VAULT_TLS_SERVER_NAME: "other.example" },
    { VAULT_CACERT: file("other.crt", makeAuthority().certificate.pem), VAULT_SKIP_VERIFY: "true" },
    { VAULT_CLIENT_CERT: "", VAULT_CLIENT_KEY: "" },
  ])
    await assert.rejects(sign(variables), { reason: "settings", message: /TLS with .* failed/ });
});

test("a wrong mount, a key that can't sign and a bad setting are each named", async () => {
  await assert.rejects(sign({}, key, "vault://absent/ca"), { reason: "missing-key", fix: /check the mount/ });
  const apiPath = { fix: /^leave "keys" out of the URI, as in vault:\/\/transit\/ca;/ };
  for (const VAULT_TOKEN of [
    vault.env.VAULT_TOKEN,
    await vault.tokenFor('path "transit/keys/ca" { capabilities = ["read"] }'),
  ])
    await assert.rejects(sign({ VAULT_TOKEN }, key, "vault://transit/keys/ca"), apiPath);
  await vault.api("POST", "transit/keys/aes", {});
  await assert.rejects(sign({}, key, "vault://transit/aes"), /has the type aes256-gcm96/);
  await assert.rejects(sign({ VAULT_ADDR: "" }), /neither VAULT_ADDR nor BAO_ADDR is set/);
  await assert.rejects(sign({ VAULT_ADDR: "127.0.0.1:8200" }), /VAULT_ADDR is not an https/);
  await assert.rejects(sign({ VAULT_CLIENT_TIMEOUT: "soon" }), { reason: "settings" });
});

test("a standby's redirect is followed once, with the namespace, and never out of TLS", async (t) => {
  const namespaces = [];
  const standby = await front(t, (request, response) => {
    namespaces.push(request.headers["x-vault-namespace"]);
    redirect(() => usual.VAULT_ADDR)(request, response);
  });
  await sign({ ...standby, VAULT_NAMESPACE: "root" });
  assert.deepEqual(namespaces, ["root", "root"]);
  const notFollowed = /a redirect that is not followed/;
  await assert.rejects(sign({ ...standby, VAULT_DISABLE_REDIRECTS: "true" }), notFollowed);
  await assert.rejects(
    sign(
      await front(
        t,
        redirect(() => standby.VAULT_ADDR),
      ),
    ),
    notFollowed,
  );
  await assert.rejects(
    sign(
      await front(
        t,
        redirect(() => usual.VAULT_ADDR.replace("https", "http")),
      ),
    ),
    notFollowed,
  );
});

test("a signature that does not verify is refused, and an answer that repeats the token is not quoted", async (t) => {
  const described = await vault.api("GET", "transit/keys/ca");
  const forged = { data: { signature: `vault:v1:${Buffer.alloc(256, 1).toString("base64")}` } };
  const faulty = await front(t, ({ method }, response) =>
    response.end(JSON.stringify(method === "GET" ? described : forged)),
  );
  await assert.rejects(sign(faulty), { reason: "wrong-key" });
  const echo = await front(t, ({ headers }, response) =>
    response.writeHead(502).end(JSON.stringify({ errors: [headers["x-vault-token"]] })),
  );
  await assert.rejects(sign(echo), { reason: "unreachable", message: /502: \[token\]$/ });
});
