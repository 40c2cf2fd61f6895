// Real signers: Vault's transit engine (`// needs: vault openssl`) and SoftHSM (`// needs: softhsm`).
import { createPrivateKey, randomBytes } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { scratch } from "./context.ts";
import { makeAuthority, makeCredential } from "./pki.ts";
import { ok, run, spawn } from "./process.ts";
import { until } from "./until.ts";

const pkcs8 = (pem: string | Buffer) => createPrivateKey(pem).export({ type: "pkcs8", format: "der" });

/**
 * A Vault with file storage and TLS, unsealed, with transit at `transit/`. Its certificate is valid for ten years either
 * way, so a client's clock may be moved. `env` is what a client needs, with the root token.
 */
export async function startVault({ address = "127.0.0.1", port = 8200, listener = {} } = {}) {
  const folder = scratch();
  const file = (name: string, content: string) => {
    writeFileSync(join(folder, name), content, { mode: 0o600 });
    return join(folder, name);
  };
  const decade = 10 * 365 * 86_400_000;
  const dates = { notBefore: new Date(Date.now() - decade), notAfter: new Date(Date.now() + decade) };
  const ca = makeAuthority("vault-ca", dates);
  const serving = makeCredential("vault", ca, { sans: [address, "vault.example"], ...dates });
  const caFile = file("ca.crt", ca.certificate.pem);
  const url = `https://${address}:${port}`;
  const tcp = {
    address: `${address}:${port}`,
    tls_cert_file: file("tls.crt", serving.certificate.pem),
    tls_key_file: file("tls.key", formatPrivateKey(serving.key)),
    tls_client_ca_file: caFile,
    ...listener,
  };
  const storage = { file: { path: join(folder, "data") } };
  const config = file("vault.json", JSON.stringify({ storage, listener: { tcp }, disable_mlock: true, api_addr: url }));
  const env = { VAULT_ADDR: url, VAULT_CACERT: caFile, VAULT_TOKEN: "" };

  /** Calls the API as root. The `vault` command takes far longer to start. */
  const api = async (method: string, path: string, body?: object) => {
    const { request } = await import("node:https");
    const headers = { "x-vault-token": env.VAULT_TOKEN };
    const tls = { ca: ca.certificate.pem, cert: serving.certificate.pem, key: formatPrivateKey(serving.key) };
    const response = await new Promise((resolve, reject) => {
      request(`${url}/v1/${path}`, { method, headers, agent: false, ...tls }, resolve)
        .on("error", reject)
        .end(body && JSON.stringify(body));
    });
    const text = Buffer.concat(await response.toArray()).toString();
    if (response.statusCode >= 300) throw new Error(`${method} ${path}: ${response.statusCode} ${text}`);
    return text ? JSON.parse(text) : {};
  };
  const launch = async () => {
    const started = spawn(["vault", "server", `-config=${config}`], { log: "vault" });
    await until(() => api("GET", "sys/seal-status"), "Vault to listen");
    return started;
  };
  let server = await launch();
  const { keys, root_token } = await api("PUT", "sys/init", { secret_shares: 1, secret_threshold: 1 });
  env.VAULT_TOKEN = root_token;
  const unseal = () => api("PUT", "sys/unseal", { key: keys[0] });
  await unseal();
  await api("POST", "sys/mounts/transit", { type: "transit" });
  return {
    env,
    ca,
    api,
    unseal,
    seal: () => api("PUT", "sys/seal"),
    stop: () => server.stop(),
    /** Starts it again after `stop`, and unseals it. */
    async start() {
      server = await launch();
      await unseal();
    },
    /** Sends a signal, such as SIGSTOP for a server that does not answer. */
    signal: (name: NodeJS.Signals) => server.kill(name),
    /** Puts the key of a PEM file into transit, with Vault's own command, and returns its URI. */
    async importKey(name: string, keyFile: string, mount = "transit") {
      const pem = readFileSync(keyFile);
      const { modulusLength, namedCurve } = createPrivateKey(pem).asymmetricKeyDetails!;
      const type = modulusLength ? `rsa-${modulusLength}` : `ecdsa-p${/\d{3}/.exec(namedCurve!)![0]}`;
      const encoded = file("import", pkcs8(pem).toString("base64"));
      await ok(run(["vault", "transit", "import", `${mount}/keys/${name}`, `@${encoded}`, `type=${type}`], { env }));
      file("import", "");
      return `vault://${mount}/${name}`;
    },
    /** A token that has only this policy, in HCL. */
    async tokenFor(policy: string): Promise<string> {
      const name = `policy-${randomBytes(4).toString("hex")}`;
      await api("PUT", `sys/policies/acl/${name}`, { policy });
      return (await api("POST", "auth/token/create", { policies: [name] })).auth.client_token;
    },
  };
}

export const SOFTHSM_MODULE = "/usr/lib/softhsm/libsofthsm2.so";

/** A SoftHSM token in a store of its own, or in that of `beside`. `env` is what a client needs. */
export async function createToken({ label = "pki", pin = `pin-${randomBytes(8).toString("hex")}`, beside } = {}) {
  const folder = scratch();
  const env = beside?.env ?? { SOFTHSM2_CONF: join(folder, "softhsm2.conf") };
  if (!beside) {
    mkdirSync(join(folder, "tokens"));
    writeFileSync(env.SOFTHSM2_CONF, `directories.tokendir = ${join(folder, "tokens")}\n`);
  }
  const pinFile = join(folder, "pin");
  writeFileSync(pinFile, `${pin}\n`, { mode: 0o600 });
  const util = (...args: string[]) => ok(run(["softhsm2-util", ...args, "--pin", pin], { env }));
  const made = await util("--init-token", "--free", "--label", label, "--so-pin", "officer-pin");
  const slot = /slot (\d+)\s*$/.exec(made)![1]!;
  /** The URI of a key with this label, which need not exist. */
  const uri = (object: string) =>
    `pkcs11:token=${encodeURIComponent(label)};object=${encodeURIComponent(object)}?module-path=${SOFTHSM_MODULE}&pin-source=file:${pinFile}`;
  return {
    env,
    pin,
    pinFile,
    slot,
    uri,
    /** Puts the key of a PEM file on the token, and returns its URI. */
    async importKey(object: string, keyFile: string, id = randomBytes(4).toString("hex")) {
      const copy = join(folder, "import.pem");
      writeFileSync(copy, createPrivateKey(readFileSync(keyFile)).export({ type: "pkcs8", format: "pem" }));
      await util("--import", copy, "--slot", slot, "--label", object, "--id", id);
      writeFileSync(copy, "");
      return uri(object);
    },
  };
}
