// needs: kubernetes, openssl, softhsm
// takes: 12s
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { createNode, ok } from "../harness/lab.ts";
import { createToken, SOFTHSM_MODULE } from "../harness/signers.ts";
import { assertRefused, caKeyFlags, importKeys, PKI, verifyWithOpenssl, withoutKeys, writeVariables } from "./world.ts";

const TOOL = execFileSync("sh", ["-c", "command -v pkcs11-tool"], { encoding: "utf8" }).trim();
const [token, sample] = await Promise.all([createToken({ pin: "a pin with spaces" }), createNode()]);
const uris = await importKeys(sample, { ca: token, "etcd-ca": token, "front-proxy-ca": token });
const flags = caKeyFlags(uris);
writeVariables(sample, token.env);

/** A node whose pkcs11-tool is the real one, behind a script that notes its arguments and then runs `before`. */
function watchedNode(before = "") {
  const node = withoutKeys(sample);
  const calls = node.path("/../calls-") + node.pid;
  writeFileSync(calls, "");
  node.install("pkcs11-tool", `echo "$* $VAULT_TOKEN" >>${calls}\n${before}\nexec ${TOOL} "$@"`);
  const lines = () => readFileSync(calls, "utf8");
  const renew = (uri = uris["etcd-ca"], env = {}) =>
    node.kubetrust(["renew", "etcd-peer", "--ca-key", `etcd-ca=${uri}`], { env });
  writeFileSync(token.pinFile, token.pin);
  return { node, lines, renew, logins: () => lines().split("--login").length - 1 };
}

test("a PIN's file works as editors save it, and the PIN is in no command line", async () => {
  const { node, lines, renew } = watchedNode();
  for (const content of [token.pin, `${token.pin}\n\n`, `\uFEFF${token.pin}\r\n`]) {
    writeFileSync(token.pinFile, content);
    await ok(renew(undefined, { VAULT_TOKEN: "of-another-signer" }));
  }
  await verifyWithOpenssl(node, "etcd/peer", "etcd/ca");
  assert.match(lines(), /--pin env:/);
  assert.ok(!lines().includes(token.pin) && !lines().includes("of-another-signer"));
});

test("a file that is no PIN costs no login", async () => {
  const { logins, renew } = watchedNode();
  for (const content of ["", `${token.pin}\nmore\n`]) {
    writeFileSync(token.pinFile, content);
    assert.match((await renew()).stderr, /must hold the PIN on its first line/);
  }
  writeFileSync(token.pinFile, `\uFEFF${token.pin}`, "utf16le");
  assert.match((await renew()).stderr, /is not UTF-8 text/);
  const typed = await renew(`${uris["etcd-ca"]}&pin-value=271828`);
  assert.equal(typed.status, 2);
  assert.match(typed.stderr, /pin-value is refused/);
  assert.doesNotMatch(typed.stderr, /271828/);
  assert.equal(logins(), 0);
});

test("a wrong PIN is tried once, by all signatures and processes together, until its file changes", async () => {
  // The delay makes the processes' logins overlap, unless they take turns.
  const { node, logins, renew } = watchedNode('case "$*" in *--login*) sleep 0.5;; esac');
  writeFileSync(token.pinFile, "not the pin \n");
  const agent = () => node.kubetrust(["agent", "--once", "--validity", "1h", "--keep-key", ...flags]);
  const doctor = () => node.kubetrust(["doctor", "--live", ...flags]);
  const results = await Promise.all([agent(), doctor(), doctor()]);
  results.push(await agent(), await assertRefused(node, renew, /has refused the PIN .* before/));
  assert.deepEqual(
    results.map(({ status }) => status),
    [1, 1, 1, 1, 1],
  );
  assert.equal(logins(), 1);
  const said = results.map(({ stdout, stderr }) => stdout + stderr).join();
  assert.match(said, /which begins or ends with a space \(CKR_PIN_INCORRECT\)/);
  assert.ok(!(said + JSON.stringify(node.snapshot())).includes("not the pin"));

  utimesSync(token.pinFile, new Date(), new Date());
  await assertRefused(node, renew, /CKR_PIN_INCORRECT/);
  assert.equal(logins(), 2);
  writeFileSync(token.pinFile, token.pin);
  await ok(renew());
  assert.ok(!Object.keys(node.snapshot()).some((path) => path.includes("refused-pins/")));
});

test("a slow token is tried again, unless it has counted that login as a wrong one", async () => {
  // The token sees the login, and its answer never comes.
  const { node, logins, renew } = watchedNode(
    `case "$SLOW$*" in yes*--login*) ${TOOL} "$@" >/dev/null 2>&1; exec sleep 60;; esac`,
  );
  const slow = () => renew(undefined, { SLOW: "yes", KUBETRUST_PKCS11_TIMEOUT: "2s" });
  await assertRefused(node, slow, /did not answer within 2s/);
  await ok(renew());
  writeFileSync(token.pinFile, "not the pin");
  await assertRefused(node, slow, /did not answer within 2s/);
  const before = logins();
  await assertRefused(node, renew, /has refused the PIN/);
  assert.equal(logins(), before);
});

test("a wrong PIN that gets an unclear answer is tried once, also by CAs that sign together", async () => {
  // The token counts the login, and the tool's answer is a general error.
  const { node, logins } = watchedNode(
    `case "$*" in *--login*) ${TOOL} "$@" >/dev/null 2>&1; echo 'error: CKR_GENERAL_ERROR' >&2; exit 1;; esac`,
  );
  await ok(node.run([TOOL, "--module", SOFTHSM_MODULE, "--login", "--pin", token.pin, "-O"], { env: token.env }));
  writeFileSync(token.pinFile, "not the pin");
  assert.match((await node.kubetrust(["doctor", "--live", ...flags])).stdout, /has refused the PIN/);
  assert.equal(logins(), 1);
});

test("a wrong PIN is not repeated by the next run where no note can be written", async () => {
  const { node, logins, renew } = watchedNode();
  await ok(renew());
  rmSync(node.path("/var/lib/kubetrust/refused-pins"), { recursive: true, force: true });
  node.write("/var/lib/kubetrust/refused-pins", "a file is in the folder's way");
  writeFileSync(token.pinFile, "not the pin");
  await assertRefused(node, renew, /CKR_PIN_INCORRECT.*can't be written/);
  const before = logins();
  await assertRefused(node, renew, /does not try another while/);
  assert.equal(logins(), before);
});

test("a token's last try is left to a person", async () => {
  // SoftHSM never locks, so its listing is edited.
  const { node, logins, renew } = watchedNode(
    `case "$*" in *--list-slots) ${TOOL} "$@" | sed 's/login required/&, final user PIN try/'; exit;; esac`,
  );
  await assertRefused(node, renew, /one more wrong PIN would lock the token/);
  assert.equal(logins(), 0);
});

test("a URI must name exactly one token and one key, and a module that loads", async () => {
  const { node, renew } = watchedNode();
  const uri = uris["etcd-ca"];
  const refused = (other, message) => assertRefused(node, () => renew(other), message);
  await refused(uri.replace("token=pki", "token=pk"), /no such token; it has "pki"\n.*check the URI's token;/);
  await refused(token.uri("etcd"), /no such key\n.*"etcd-ca"/);
  await refused(uri.replace(SOFTHSM_MODULE, "/usr/lib/absent.so"), /cannot read \/usr\/lib\/absent.so/);
  await refused(uri.replace(SOFTHSM_MODULE, token.pinFile), /Failed to load pkcs11 module/);

  await token.importKey("twice", sample.path(`${PKI}/ca.key`), "0a");
  const twice = await token.importKey("twice", sample.path(`${PKI}/etcd/ca.key`), "0b");
  await refused(twice, /2 keys on the token match it\n.*"%0b"/);
  await ok(renew(twice.replace("?", ";id=%0b?")));
  await createToken({ beside: token });
  await refused(uri, /2 tokens match it\n.*add serial=/);
  await ok(renew(uri.replace("?", `;slot-id=${token.slot}?`)));
});
