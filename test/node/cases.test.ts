// needs: kubernetes
// takes: 45s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import * as fs from "node:fs";
import { before, test } from "node:test";
import { parse, stringify } from "yaml";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { createNode, createWorker, kubetrust, LabNode, ok, scratch } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import * as tree from "./tree.ts";

const { assertWhole, CONFS, CURRENT, certificateOf, DAY, editConf, json, LEAF_FILES, names, PKI, pairOf } = tree;
const { redate, timeLeft, trustedBy, withFault } = tree;
const ADMIN = "/etc/kubernetes/admin.conf";

let stock;
let other;
before(async () => {
  [stock, other] = await Promise.all([createNode({ kubelet: true }), createNode()]);
});
const entry = (status, name) => status.certificates.find((each) => each.name === name);

test("status has every field of kubeadm's JSON with kubeadm's value", async () => {
  const node = stock.clone();
  for (const path of ["/etc/kubernetes/super-admin.conf", `${PKI}/front-proxy-ca.key`]) fs.rmSync(node.path(path));
  const theirs = JSON.parse(
    await ok(node.kubeadm(["certs", "check-expiration", "--config", node.kubeadmConfig, "-o", "json"])),
  );
  const ours = await json(node, "status");
  assert.deepEqual([ours.kind, ours.apiVersion], [theirs.kind, theirs.apiVersion]);
  for (const list of ["certificates", "certificateAuthorities"]) {
    for (const [index, { residualTime, ...fields }] of theirs[list].entries()) {
      const mine = ours[list][index];
      assert.deepEqual(Object.fromEntries(Object.keys(fields).map((key) => [key, mine[key]])), fields);
      assert.ok(Math.abs(mine.residualTime - residualTime) < 60);
    }
  }
  assert.deepEqual(
    ours.certificates.slice(11).map(({ name, renewedBy }) => [name, renewedBy]),
    [
      ["kubelet-client", "kubelet"],
      ["kubelet-serving", "nobody"],
    ],
  );
  assert.deepEqual(
    ours.kubeconfigs[0].certificateAuthorities.map(({ caName }) => caName),
    ["ca"],
  );
  assert.ok(!(await ok(node.kubetrust(["status"]))).includes("\x1b"), "no colour in a pipe");
});

test("an added address keeps the old names, comes once, and is shown", async () => {
  const node = stock.clone();
  const old = certificateOf(node, "apiserver").subjectAltName;
  const add = ["--add-san", "203.0.113.7", "--add-san", "API.example.com,2001:db8::1", "--add-san", "203.0.113.7"];
  assert.match(await ok(node.kubetrust(["renew", ...add])), /\+203\.0\.113\.7 \+api\.example\.com \+2001:db8::1/);
  const wanted = `${old}, IP Address:203.0.113.7, DNS:api.example.com, IP Address:2001:DB8:0:0:0:0:0:1`;
  assert.equal(certificateOf(node, "apiserver").subjectAltName, wanted);
  assert.equal(certificateOf(node, "etcd/server").subjectAltName, certificateOf(stock, "etcd/server").subjectAltName);
  assert.deepEqual((await json(node, "renew", "--if-due", ...add)).renewed, []);

  const removal = await node.kubetrust(["renew", "apiserver", "--remove-san", node.address]);
  assert.match(removal.stderr, /loses a name that is in use.*admin\.conf dials 192\.0\.2\.10/);
  assert.equal(certificateOf(node, "apiserver").checkIP(node.address), undefined);
  await ok(node.kubetrust(["rollback"]));
  assert.equal(certificateOf(node, "apiserver").subjectAltName, wanted);
});

test("a CA without its key is external, judged per CA, and never replaced", async () => {
  const node = stock.clone();
  fs.rmSync(node.path(`${PKI}/etcd/ca.key`));
  const some = await json(node, "renew");
  assert.equal(some.renewed.length, 7);
  const external = some.skipped.filter(({ reason }) => reason.includes("external"));
  assert.deepEqual(names(external), ["apiserver-etcd-client", "etcd-healthcheck-client", "etcd-peer", "etcd-server"]);
  assert.equal((await node.kubetrust(["renew", "etcd-peer"])).status, 1);

  for (const ca of ["ca", "front-proxy-ca"]) fs.rmSync(node.path(`${PKI}/${ca}.key`));
  const files = node.snapshot();
  assert.deepEqual((await json(node, "renew")).renewed, []);
  await ok(node.kubetrust(["init", "--advertise-address", node.address]));
  assert.deepEqual(node.snapshot(), files);
});

test("a CA whose key is another's is named, and signs nothing", async () => {
  const node = stock.clone();
  node.write(`${PKI}/ca.key`, other.read(`${PKI}/ca.key`));
  const result = await node.kubetrust(["renew", "apiserver"]);
  assert.equal(result.status, 1);
  assert.match(
    result.stderr,
    /cannot renew apiserver: .*ca\.key is not the key of any certificate in .*ca\.crt\n {2}fix: restore/,
  );
  assert.deepEqual(pairOf(node, "apiserver"), pairOf(stock, "apiserver"));
});

test("in a ca.crt with a root and an intermediate, the key finds the signer and the earliest end counts", async () => {
  const node = new LabNode();
  const root = makeAuthority("root", { notAfter: new Date(Date.now() + 100 * DAY) });
  const issuing = makeAuthority("issuing", { issuer: root });
  node.write(`${PKI}/ca.crt`, issuing.certificate.pem + root.certificate.pem);
  node.write(`${PKI}/ca.key`, formatPrivateKey(issuing.key));
  await createNode({ root: node.root });
  const bundle = root.certificate.pem + issuing.certificate.pem;
  node.write(`${PKI}/ca.crt`, bundle);
  node.write(`${PKI}/apiserver.crt`, node.read(`${PKI}/apiserver.crt`) + issuing.certificate.pem);
  assert.equal(
    Date.parse(entry(await json(node, "status"), "apiserver").effectiveExpirationDate),
    +root.certificate.notAfter,
  );

  await ok(node.kubetrust(["renew"]));
  const [leaf, ...chain] = tree.certificatesIn(node.read(`${PKI}/apiserver.crt`));
  assert.ok(leaf.verify(issuing.certificate.publicKey));
  assert.deepEqual(
    chain.map(({ subject }) => subject),
    ["CN=issuing"],
  );
  assert.equal(Date.parse(leaf.validTo), +root.certificate.notAfter);
  assert.equal(node.read(`${PKI}/ca.crt`), bundle);
});

test("a kubelet.conf with an expired certificate beside a valid rotated one is listed, explained and repaired", async () => {
  const node = stock.clone();
  node.write("/etc/kubernetes/kubelet.conf", node.read(ADMIN));
  const pem = btoa(node.read(CURRENT));
  editConf(node, "kubelet.conf", ({ user }) =>
    Object.assign(user, { "client-certificate-data": pem, "client-key-data": pem }),
  );
  redate(node, "kubelet.conf", -400, -35);
  const status = await json(node, "status");
  assert.ok(entry(status, "kubelet.conf").residualTime < 0 && entry(status, "kubelet-client").residualTime > 0);
  assert.match(status.warnings[0].message, /kubelet\.conf embeds an expired certificate instead of naming/);

  assert.deepEqual(names((await json(node, "renew", "--if-due")).repaired), ["kubelet.conf"]);
  assert.deepEqual(parse(node.read("/etc/kubernetes/kubelet.conf")).users[0].user, {
    "client-certificate": CURRENT,
    "client-key": CURRENT,
  });
  assert.equal(node.read(CURRENT), stock.read(CURRENT));
  assert.deepEqual(node.systemctlCalls, ["restart kubelet"]);
});

test("a healthy kubelet certificate is left to the kubelet unless it is named", async () => {
  const node = stock.clone();
  await ok(node.kubetrust(["renew"]));
  assert.deepEqual([node.read(CURRENT), node.systemctlCalls], [stock.read(CURRENT), []]);
  await ok(node.kubetrust(["renew", "kubelet", "--validity", "1h"]));
  assert.ok(timeLeft(node, CURRENT) <= 3_600_000);
  assert.ok(fs.lstatSync(node.path(CURRENT)).isSymbolicLink());
  assert.match(node.read(CURRENT), /END CERTIFICATE-----\n-----BEGIN EC PRIVATE KEY/);
  assert.deepEqual(node.systemctlCalls, ["restart kubelet"]);
});

test("no super-admin.conf and no local etcd are normal, and so is a worker", async () => {
  const node = stock.clone();
  for (const path of ["super-admin.conf", "manifests/etcd.yaml", "pki/etcd"])
    fs.rmSync(node.path(`/etc/kubernetes/${path}`), { recursive: true });
  node.write(`${PKI}/etcd/ca.crt`, stock.read(`${PKI}/etcd/ca.crt`));
  node.setFlags("kube-apiserver", { "etcd-servers": "https://etcd.example.com:2379" });
  const paths = Object.keys(node.snapshot("/etc/kubernetes"));
  assert.deepEqual((await json(node, "status")).errors, []);
  assert.equal((await json(node, "renew")).renewed.length, 6);
  await ok(node.kubetrust(["init", "--advertise-address", node.address]));
  assert.deepEqual(Object.keys(node.snapshot("/etc/kubernetes")), paths);

  const worker = await createWorker(stock);
  assert.deepEqual(names((await json(worker, "status")).certificates), ["kubelet-client", "kubelet-serving"]);
  assert.deepEqual((await json(worker, "renew")).renewed, []);
});

test("an expired CA is reported first and never signs; the other CAs' leaves are renewed", async () => {
  const node = stock.clone();
  redate(node, "ca", -4000, -1);
  const result = await node.kubetrust(["renew"]);
  assert.equal(result.status, 1);
  assert.match(result.stderr, /^error: cannot sign with ca: .* expired 1d.*\n {2}fix: .*rotate-ca ca --extend/);
  assert.deepEqual(pairOf(node, "apiserver"), pairOf(stock, "apiserver"));
  assert.notDeepEqual(pairOf(node, "etcd/peer"), pairOf(stock, "etcd/peer"));
});

test("a symlink stays and its target is replaced; mode, owner and group stay", async () => {
  const node = stock.clone();
  node.write("/var/lib/secrets/admin.conf", node.read(ADMIN));
  fs.rmSync(node.path(ADMIN));
  fs.symlinkSync("/var/lib/secrets/admin.conf", node.path(ADMIN));
  const key = node.path(`${PKI}/apiserver.key`);
  fs.chmodSync(key, 0o640);
  // In a user namespace, root is the only user there is.
  const id = fs.readFileSync("/proc/self/uid_map", "utf8").trim().endsWith(" 1") ? 0 : 1234;
  fs.chownSync(key, id, id);
  await ok(kubetrust(["renew", "--root", node.root]));
  assert.equal(fs.readlinkSync(node.path(ADMIN)), "/var/lib/secrets/admin.conf");
  assert.notDeepEqual(pairOf(node, "admin.conf"), pairOf(stock, "admin.conf"));
  const { mode, uid, gid } = fs.statSync(key);
  assert.deepEqual([mode & 0o777, uid, gid], [0o640, id, id]);
  for (const content of Object.values(node.snapshot("/var/lib/kubetrust"))) assert.match(content, /^100600 /);
});

test("no link or path under --root leads a write outside it", async () => {
  const [node, outside] = [stock.clone(), scratch()];
  for (const end of ["crt", "key"]) {
    fs.copyFileSync(node.path(`${PKI}/apiserver.${end}`), `${outside}/apiserver.${end}`);
    fs.rmSync(node.path(`${PKI}/apiserver.${end}`));
    fs.symlinkSync(`${"../".repeat(20)}${outside}/apiserver.${end}`, node.path(`${PKI}/apiserver.${end}`));
  }
  fs.symlinkSync(outside, node.path("/var/lib/kubetrust"));
  fs.symlinkSync(`${outside}/apiserver.key`, node.path("/etc/kubernetes/.admin.conf.kubetrust"));
  node.setFlags("etcd", {
    "cert-file": `/../../..${outside}/apiserver.crt`,
    "key-file": `/../../..${outside}/apiserver.key`,
  });
  const look = () => fs.readdirSync(outside).map((name) => fs.readFileSync(`${outside}/${name}`, "utf8"));
  const before = look();
  await kubetrust(["renew", "--root", node.root]);
  await kubetrust(["init", "--root", node.root, "--node-name", "cp1", "--advertise-address", node.address]);
  assert.notDeepEqual(pairOf(node, "admin.conf"), pairOf(stock, "admin.conf"));
  assert.deepEqual(look(), before);
});

test("each key keeps its type and size, in kubeconfigs too, whatever the CA's", async () => {
  const node = stock.clone();
  const types = { "admin.conf": "RSA-4096", apiserver: "ECDSA-P384", "etcd-peer": "RSA-3072" };
  for (const [name, type] of Object.entries(types)) await ok(node.kubetrust(["renew", name, "--key-type", type]));
  const old = pairOf(node, "admin.conf");
  await ok(node.kubetrust(["renew"]));
  const details = (name) => certificateOf(node, name).publicKey.asymmetricKeyDetails;
  assert.deepEqual(
    [
      details("admin.conf").modulusLength,
      details("apiserver").namedCurve,
      details("etcd/peer").modulusLength,
      details("scheduler.conf").namedCurve,
    ],
    [4096, "secp384r1", 3072, "prime256v1"],
  );
  const renewed = pairOf(node, "admin.conf");
  assert.notEqual(renewed[1], old[1]);
  await ok(node.kubetrust(["renew", "--keep-key"]));
  assert.notEqual(pairOf(node, "admin.conf")[0], renewed[0]);
  assert.equal(pairOf(node, "admin.conf")[1], renewed[1]);
  assertWhole(node);
  for (const [name, ca] of Object.entries(LEAF_FILES)) {
    // The CAs are kubeadm's, and it is what kubetrust issues that must pass.
    await ok(node.run(["openssl", "verify", "-x509_strict", "-CAfile", `${PKI}/${ca}.crt`, `${PKI}/${name}.crt`]));
  }
});

test("a key file that two certificates share is kept", async () => {
  const node = stock.clone();
  await ok(node.run(["cp", `${PKI}/etcd/server.crt`, `${PKI}/etcd/peer.crt`]));
  node.setFlags("etcd", { "peer-key-file": `${PKI}/etcd/server.key` });
  assert.match((await node.kubetrust(["renew", "etcd-server"])).stderr, /keeps its key, because etcd-peer uses/);
  assert.equal(pairOf(node, "etcd/server")[1], pairOf(stock, "etcd/server")[1]);
});

test("a clock set back two minutes changes nothing; not yet valid and expired are told apart, with the gap", async () => {
  const node = stock.clone();
  await ok(node.kubetrust(["renew", "apiserver", "--validity", "15m"]));
  const row = async (minutes) => {
    const table = await ok(node.kubetrust(["status"], withFault({ LAB_CLOCK: String(minutes * 60_000) })));
    return /^apiserver .*UTC +(.*?) {3}/m.exec(table)[1];
  };
  assert.equal(await row(-2), "16m");
  assert.match(await row(-65.5), /^not yet valid, for 1h$/);
  assert.match(await row(135.1), /^expired 2h ago$/);
});

test("a lifetime past the CA's end is capped with a warning, and then not reissued without end", async () => {
  const node = stock.clone();
  redate(node, "ca", -3000, 30);
  const { warnings } = await json(node, "renew", "--validity", "365d");
  assert.match(warnings[0].message, /^ca expires at .* caps the lifetime of .*apiserver/);
  assert.equal(certificateOf(node, "apiserver").validTo, certificateOf(node, "ca").validTo);
  const late = await ok(
    node.kubetrust(["renew", "--if-due", "-o", "json"], withFault({ LAB_CLOCK: String(29 * DAY) })),
  );
  assert.deepEqual(JSON.parse(late).renewed, []);
});

test("a kubeconfig that embeds an earlier CA of the same name is reported and repaired, and keeps its extra CAs", async () => {
  const node = stock.clone();
  const corporate = makeAuthority("corporate").certificate.pem;
  const embed = (name, pem) =>
    editConf(node, name, ({ cluster }) => Object.assign(cluster, { "certificate-authority-data": btoa(pem) }));
  embed("scheduler.conf", other.read(`${PKI}/ca.crt`) + corporate);
  embed("admin.conf", node.read(`${PKI}/ca.crt`) + corporate);
  assert.match((await json(node, "status")).warnings[0].message, /scheduler\.conf embeds an earlier CA/);
  assert.deepEqual(names((await json(node, "renew")).repaired), ["scheduler.conf:ca"]);
  const prints = (name) => trustedBy(node, name).map(({ fingerprint256 }) => fingerprint256);
  const [ca, extra] = [certificateOf(node, "ca").fingerprint256, new X509Certificate(corporate).fingerprint256];
  assert.deepEqual(prints("admin.conf"), [ca, extra]);
  assert.equal(prints("scheduler.conf")[0], ca);
  assert.ok(prints("scheduler.conf").includes(extra));
});

test("a mistyped root, folder, name or value is an error that changes nothing", async () => {
  const [node, empty] = [stock.clone(), scratch()];
  const cases = [
    [["--root", "/no/such"], /is not a folder/],
    [["--root", empty], /no Kubernetes certificates/],
    [["--cert-dir", "/etc/kubernetes/pkj"], /missing or empty/],
    [["apisever"], /did you mean apiserver\?/],
    [["ca"], /is a CA/],
    [["--validity", "15"], /it has no unit/],
    [["--validity", "30s"], /shortest lifetime/],
    [["--key-type", "rsa1024"], /unknown key type/],
    [["--keep-key", "--key-type", "rsa2048"], /cannot be used with/],
    [["--add-san", "https://api:6443"], /host alone/],
    [["admin.conf", "--add-san", "api"], /only a serving certificate/],
    [["--remove-san", "absent.example.com"], /has no SAN absent/],
    [["--also-update", "/root/none"], /does not exist/],
  ];
  for (const [args, message] of cases) {
    const { status, stderr } = await node.kubetrust(["renew", ...args]);
    assert.match(stderr, message);
    assert.equal(status, 2, stderr);
  }
  assert.match(
    await ok(node.kubetrust(["renew", "--dry-run"])),
    /1\. write apiserver.*\n2\. restart kube-controller-manager/,
  );
  assert.deepEqual([node.snapshot(), fs.readdirSync(empty)], [stock.snapshot(), []]);
});

test("a damaged file is named with its cause, hides no other, and init replaces it", async () => {
  const node = stock.clone();
  node.write(`${PKI}/apiserver.crt`, node.read(`${PKI}/apiserver.crt`).slice(0, 300));
  node.write(`${PKI}/etcd/peer.crt`, certificateOf(node, "etcd/peer").raw);
  node.write("/etc/kubernetes/scheduler.conf", "users: [");
  const result = await node.kubetrust(["status", "-o", "json"]);
  const status = JSON.parse(result.stdout);
  assert.equal(result.status, 1);
  for (const cause of [/apiserver\.crt.*cut short/, /peer\.crt is binary DER/, /scheduler\.conf.*line 1/])
    assert.match(result.stderr, cause);
  assert.equal(status.certificates.filter(({ missing }) => !missing).length, 10);

  const renewal = await node.kubetrust(["renew", "-o", "json"]);
  assert.deepEqual([renewal.status, JSON.parse(renewal.stdout).renewed.length], [1, 8]);
  await ok(node.kubetrust(["init", "--advertise-address", node.address]));
  assertWhole(node);
});

test("init makes a new root, but not below a mistyped folder", async () => {
  const folder = scratch();
  const init = (root) =>
    kubetrust(["init", "--root", root, "--advertise-address", "192.0.2.10", "--key-type", "ecdsa-p256"]);
  assert.equal((await init(`${folder}/typo/new`)).status, 2);
  await ok(init(`${folder}/new`));
  assert.ok(fs.existsSync(`${folder}/new${PKI}/ca.crt`));
});

test("init never replaces a CA that is lost", async () => {
  const node = stock.clone();
  for (const end of ["crt", "key"]) fs.rmSync(node.path(`${PKI}/front-proxy-ca.${end}`));
  const result = await node.kubetrust(["init", "--advertise-address", node.address]);
  assert.match(result.stderr, /init never replaces a CA/);
  assert.ok(!node.exists(`${PKI}/front-proxy-ca.crt`));
});

test("init gives the subjects, names and usages that kubeadm gives", async () => {
  const networking = { serviceSubnet: "fd00:10:96::/112,10.96.0.0/12", dnsDomain: "lab.example" };
  const theirs = await createNode({ config: { networking, controlPlaneEndpoint: "api.example.com" } });
  const ours = new LabNode();
  const flags = [
    "--service-cidr",
    networking.serviceSubnet,
    "--dns-domain",
    "lab.example",
    "--control-plane-endpoint",
    "api.example.com",
  ];
  await ok(ours.kubetrust(["init", "--advertise-address", ours.address, "--key-type", "ecdsa-p256", ...flags]));
  for (const name of [...Object.keys(LEAF_FILES), ...CONFS, "kubelet.conf"]) {
    const [mine, wanted] = [ours, theirs].map((node) => {
      const { subject, issuer, subjectAltName = "", keyUsage } = certificateOf(node, name);
      return { subject, issuer, keyUsage, sans: subjectAltName.split(", ").sort() };
    });
    assert.deepEqual(mine, wanted, name);
  }
  await ok(ours.run(["openssl", "verify", "-x509_strict", "-CAfile", `${PKI}/ca.crt`, `${PKI}/apiserver.crt`]));
});

test("the manifests lead to a certificate folder elsewhere, and to credentials that a kubeconfig names by path", async () => {
  const node = await createNode({ config: { certificatesDir: "/var/lib/certs" } });
  node.write("/var/lib/kubelet/config.yaml", node.read("/var/lib/kubelet/config.yaml").replace(PKI, "/var/lib/certs"));
  const [pem, key] = pairOf(node, "admin.conf");
  node.write("/etc/kubernetes/admin.crt", pem);
  node.write("/etc/kubernetes/admin.key", key);
  editConf(node, "admin.conf", ({ config }) =>
    Object.assign(config.users[0], { user: { "client-certificate": "admin.crt", "client-key": "admin.key" } }),
  );
  const text = node.read(ADMIN);
  assert.equal(JSON.parse(await ok(kubetrust(["renew", "--root", node.root, "-o", "json"]))).renewed.length, 11);
  assert.equal(node.read(ADMIN), text);
  assert.notEqual(node.read("/etc/kubernetes/admin.crt"), pem);
  assert.ok(!node.exists(PKI));
});

test("--also-update keeps a user's copy current, with its other contexts and comments", async () => {
  const node = stock.clone();
  const [mine, foreign] = [parse(node.read(ADMIN)), parse(other.read(ADMIN).replaceAll("kubernetes", "other"))];
  for (const list of ["clusters", "users", "contexts"]) mine[list].push(...foreign[list]);
  const path = "/var/lib/home/.kube/config";
  node.write(path, `# my clusters\n${stringify(mine, { lineWidth: 0 })}`, 0o640);
  await ok(node.kubetrust(["renew"]));
  await ok(node.kubetrust(["renew", "admin.conf", "--also-update", path]));
  assert.deepEqual(pairOf(node, path), pairOf(node, "admin.conf"));
  assert.deepEqual(parse(node.read(path)).users[1], foreign.users[0]);
  assert.match(node.snapshot()[path], /^100640 # my clusters\n/);
  assert.deepEqual((await json(node, "renew", "--if-due", "--also-update", path)).changed, []);
  await ok(node.kubetrust(["rollback"]));
  assert.deepEqual(pairOf(node, path), pairOf(stock, "admin.conf"));
});

test("a short lifetime gets a warning with the time at which the cluster stops", async () => {
  const node = stock.clone();
  const { stderr, stdout } = await node.kubetrust(["renew", "--validity", "1m"]);
  const [, time] = /the cluster will stop working at (\S+), in 1m, unless renewal runs again/.exec(stderr);
  assert.equal(Date.parse(time), Date.parse(certificateOf(node, "apiserver").validTo));
  assert.match(stderr, /apiserver-kubelet-client is reread only every 5m/);
  assert.doesNotMatch(stdout + stderr, /PRIVATE KEY|LS0tLS1/);
});
