// needs: kubernetes
// takes: 15s
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { parse } from "yaml";
import { HOUR } from "../../src/core/base/duration.ts";
import { formatCertificates, parseCertificates } from "../../src/core/x509/certificate.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import {
  addNamedCertificate,
  corporate,
  doctor,
  editFile,
  kubeconfigFor,
  NAME,
  PKI,
  readPair,
  trustedBy,
} from "../doctor/fixtures.ts";
import { createNode, createWorker, LabNode, ok } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";

const stock = await createNode({ kubelet: true });
const ca = readPair(stock, "ca");
const corp = corporate();
const [OWN, ROOT, ISSUING] = ["CN=kubernetes", "CN=Corp Root CA", "CN=Corp Issuing CA"];
const SERVER = ["--server", `https://${NAME}:6443`];
const KUBELET = "/etc/kubernetes/kubelet.conf";

function withFiles(node: LabNode): LabNode {
  const files = { leaf: [corp.leaf], sent: [corp.leaf, corp.issuing], chain: [corp.leaf, corp.issuing, corp.root] };
  for (const [name, list] of Object.entries({ ...files, root: [corp.root], issuing: [corp.issuing], cluster: [ca] })) {
    node.write(`/root/${name}.pem`, formatCertificates(list.map(({ certificate }) => certificate)));
  }
  return node;
}
const plain = withFiles(stock.clone());
const hosted = withFiles(stock.clone());
addNamedCertificate(hosted, corp);
const laptop = withFiles(new LabNode({ name: "laptop" }));

const create = (node: LabNode, ...args: string[]) => node.kubetrust(["kubeconfig", "create", ...args]);
const sync = (node: LabNode, ...args: string[]) => node.kubetrust(["kubeconfig", "sync", ...args]);
const clientOf = (text: string) => parseCertificates(atob(parse(text).users[0].user["client-certificate-data"]), "")[0];

async function refuses(pending, cause: RegExp) {
  const { status, stdout, stderr } = await pending;
  assert.deepEqual([status, stdout], [2, ""], stderr);
  assert.match(stderr, cause);
}

test("all three kinds get the same CA data as sync gives", async () => {
  const kinds = [["admin"], ["bootstrap", "--token", "abcdef.0123456789abcdef"], ["user", "--name", "ci"]];
  const made = await Promise.all(kinds.map((kind) => ok(create(hosted, ...kind, ...SERVER))));
  const node = hosted.clone();
  await ok(sync(node));
  const data = [...made, node.read(KUBELET)].map(
    (text) => parse(text).clusters[0].cluster["certificate-authority-data"],
  );
  assert.equal(new Set(data).size, 1);
  assert.deepEqual(trustedBy(made[0]), [OWN, ROOT]);
  assert.equal(clientOf(made[0]).subject, "O=kubeadm:cluster-admins, CN=kubernetes-admin");
});

test("the highest CA that is supplied is trusted, and a lone leaf needs its CA or --pin-leaf", async () => {
  const trusts = async (...flags: string[]) => trustedBy(await ok(create(plain, "admin", ...SERVER, ...flags))).sort();
  assert.deepEqual(await trusts("--named-cert", "sent.pem"), [ISSUING, OWN]);
  assert.deepEqual(await trusts("--named-cert", "sent.pem", "--ca", "root.pem"), [ROOT, OWN]);
  await refuses(create(plain, "admin", ...SERVER, "--named-cert", "leaf.pem"), /without its CA.*--ca.*--pin-leaf/s);
  assert.deepEqual(await trusts("--named-cert", "leaf.pem", "--ca", "issuing.pem"), [ISSUING, OWN]);
  assert.deepEqual(await trusts("--named-cert", "leaf.pem", "--pin-leaf"), [`CN=${NAME}`, OWN]);
});

test("a server name that no certificate covers is refused", async () => {
  await refuses(
    create(hosted, "admin", "--server", "https://other.example"),
    /no serving certificate covers other\.example/,
  );
  const made = await ok(create(hosted, "admin", "--server", "127.0.0.1:8443", "--tls-server-name", NAME));
  assert.match(made, /server: https:\/\/127.0.0.1:8443\n +tls-server-name: api.corp.example/);
  // The API server presents a named certificate only for the names after the colon.
  const narrow = hosted.clone();
  narrow.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.crt,${PKI}/named.key:other.example` });
  await refuses(create(narrow, "admin", ...SERVER), /no serving certificate covers/);
});

test("a user has the name, groups and lifetime that were asked for", async () => {
  const certificate = clientOf(
    await ok(create(plain, "user", "--name", "Zoë: #1", "--group", "a, b", "--validity", "8h")),
  );
  assert.equal(certificate.subject, "O=a, O=b, CN=Zoë: #1");
  assert.ok(Math.abs(certificate.notAfter.getTime() - Date.now() - 8 * HOUR) < HOUR / 10);
});

test("without the CA's key, bootstrap works, admin copies admin.conf, and user says what it needs", async () => {
  const node = plain.clone();
  rmSync(node.path(`${PKI}/ca.key`));
  await ok(create(node, "bootstrap", "--token", "t"));
  assert.ok(clientOf(await ok(create(node, "admin"))).equals(clientOf(node.read("/etc/kubernetes/admin.conf"))));
  await refuses(create(node, "user", "--name", "ci"), /--signer/);
  laptop.write("/root/cluster.key", formatPrivateKey(ca.key));
  const flags = ["--cluster-ca", "cluster.pem", "--signer-key", "cluster.key", "--named-cert", "chain.pem", ...SERVER];
  assert.ok(clientOf(await ok(create(laptop, "user", "--name", "ci", ...flags))).isSignedBy(ca.certificate));
});

test("another cluster's CA brings none of this node's CAs or keys with it", async () => {
  hosted.write("/root/other.pem", makeAuthority("other").certificate.pem);
  const flags = ["--cluster-ca", "other.pem", "--server", "https://other.example"];
  assert.deepEqual(trustedBy(await ok(create(hosted, "bootstrap", "--token", "t", ...flags))), ["CN=other"]);
  await refuses(create(hosted, "admin", ...flags), /--signer/);
  await refuses(sync(hosted, "--cluster-ca", "other.pem"), /not the CA of this node's cluster/);
});

test("an encrypted, a wrong or a foreign key or certificate is refused with its cause", async () => {
  const client = makeCredential("client", ca);
  const foreign = makeCredential("client", corp.root);
  const encrypted = client.key.export({ type: "pkcs8", format: "pem", cipher: "aes-256-cbc", passphrase: "x" });
  const causes = [
    [client.certificate.pem + encrypted, /encrypted key/],
    [client.certificate.pem + formatPrivateKey(foreign.key), /not the key of any certificate/],
    [foreign.certificate.pem + formatPrivateKey(foreign.key), /would refuse this client certificate/],
  ] as const;
  for (const [content, cause] of causes) {
    plain.write("/root/client.pem", content);
    await refuses(create(plain, "bootstrap", "--client-cert", "client.pem"), cause);
  }
  await refuses(create(plain, "bootstrap", "--token", ""), /token is empty/);
});

const data = (...list) => btoa(formatCertificates(list.map(({ certificate }) => certificate)));
const other = makeAuthority("kubernetes");
const personal = (ours: string) => `# my clusters
apiVersion: v1
kind: Config
current-context: other   # on purpose
clusters:
  - name: other
    cluster: {server: "https://192.0.2.10:6443", certificate-authority-data: ${data(other)}}
  - name: ours
    cluster:
      server: 'https://${NAME}'
      certificate-authority-data: ${ours} # from the admins
      extensions:
        - {name: notes, extension: {enabled: yes, mode: 0400}}
  - name: cloud
    cluster: {server: "https://cloud.example"}
contexts:
  - {name: other, context: {cluster: other, user: sso}}
  - {name: ours, context: {cluster: ours, user: sso, namespace: team}}
  - {name: cloud, context: {cluster: cloud, user: sso}}
users:
  - name: sso
    user:
      exec: {apiVersion: client.authentication.k8s.io/v1, command: login, interactiveMode: Never}
`;

test("of three contexts with comments, an exec user and extensions, only this cluster's CA data changes", async () => {
  const flags = ["config", "--cluster-ca", "cluster.pem", "--named-cert", "chain.pem"];
  const asJson = (text: string) => `${JSON.stringify(parse(text), null, 4)}\n`;
  for (const form of [(text: string) => text, asJson, (text: string) => text.replaceAll("\n", "\r\n")]) {
    laptop.write("/root/config", form(personal(data(ca))));
    await ok(sync(laptop, ...flags));
    assert.equal(laptop.read("/root/config"), form(personal(data(ca, corp.root))));
  }
  await ok(laptop.kubectl(["--kubeconfig", "config", "config", "view"]));
  const before = laptop.snapshot();
  assert.match(await ok(sync(laptop, ...flags)), /ours +none/);
  assert.deepEqual(laptop.snapshot(), before);
});

test("a file with no entry of this cluster is refused, and a named entry gains only what was given", async () => {
  const node = hosted.clone();
  node.write("/root/config", personal(data(other)));
  await refuses(sync(node, "config"), /no entry .* --entry \(other, ours, cloud\)/s);
  await ok(sync(node, "config", "--entry", "ours", "--ca", "root.pem"));
  assert.equal(node.read("/root/config"), personal(data(other, corp.root)));
});

test("a certificate-authority path is replaced by data, and its file is not written", async () => {
  const node = hosted.clone();
  editFile(node, KUBELET, /certificate-authority-data: .*/, "certificate-authority: pki/ca.crt");
  const before = node.snapshot();
  await ok(sync(node, "--dry-run"));
  assert.deepEqual(node.snapshot(), before);
  await ok(sync(node));
  assert.deepEqual(trustedBy(node.read(KUBELET)), [OWN, ROOT]);
  assert.deepEqual(parse(node.read(KUBELET)).users, parse(stock.read(KUBELET)).users);
  assert.doesNotMatch(node.read(KUBELET), /certificate-authority:/);
  assert.deepEqual(node.snapshot(PKI), hosted.snapshot(PKI));
  assert.deepEqual(node.systemctlCalls, ["restart kubelet"]);
  await ok(node.kubetrust(["rollback"]));
  assert.equal(node.snapshot()[KUBELET], before[KUBELET]);
});

test("a worker is checked and synced from the flags alone, and pruned only where the server is known", async () => {
  const worker = withFiles(await createWorker(stock));
  editFile(worker, KUBELET, stock.address, NAME);
  const [{ code, fix }] = await doctor(worker, "--named-cert", "chain.pem");
  assert.equal(code, "unknown-authority");
  await ok(worker.run(["sh", "-ec", fix]));
  assert.deepEqual(await doctor(worker, "--named-cert", "chain.pem"), []);
  await refuses(sync(worker, "--prune"), /cannot prune .*--named-cert/s);
  assert.deepEqual(trustedBy(worker.read(KUBELET)), [OWN, ROOT]);
  assert.equal(worker.read(`${PKI}/ca.crt`), ca.certificate.pem);
});

test("on OpenShift's paths both kubeconfigs gain the CA, and the kubelet's client CA stays out of it", async () => {
  const worker = withFiles(new LabNode({ name: "worker1" }));
  const [paths, clientCa] = [
    ["/etc/kubernetes/kubeconfig", "/var/lib/kubelet/kubeconfig"],
    "/etc/kubernetes/kubelet-ca.crt",
  ];
  const authentication = { x509: { clientCAFile: clientCa } };
  worker.write(KUBELET, JSON.stringify({ kind: "KubeletConfiguration", authentication }, null, 2));
  worker.write(clientCa, makeAuthority("kube-control-plane-signer").certificate.pem, 0o644);
  for (const path of paths) worker.write(path, kubeconfigFor(`https://${NAME}:6443`, [ca.certificate]));
  const before = worker.read(clientCa);
  const findings = await doctor(worker, "--named-cert", "chain.pem");
  assert.deepEqual(findings.map(({ subject }) => subject).sort(), paths);
  await ok(worker.run(["sh", "-ec", findings[0].fix]));
  for (const path of paths) assert.deepEqual(trustedBy(worker.read(path)), [OWN, ROOT]);
  assert.equal(worker.read(clientCa), before);
  assert.deepEqual(await doctor(worker, "--named-cert", "chain.pem", "--cluster-ca", "cluster.pem"), []);
});

test("a key or token that stands in place of its file's name is never printed", async () => {
  const key = formatPrivateKey(ca.key);
  const node = plain.clone();
  editFile(node, "/etc/kubernetes/admin.conf", "client-key-data:", "client-key:");
  const cases = [
    [node.kubetrust(["doctor"]), /client-key holds PEM.*client-key-data/s],
    [node.kubetrust(["status"]), /client-key holds PEM/],
    [create(plain, "admin", "--signer", "cluster.pem", "--signer-key", key), /name of its file/],
    [create(plain, "admin", "--signer", "cluster.pem", "--signer-key", btoa(key)), /name of its file/],
    [create(plain, "bootstrap", "--token-file", "abcdef.hunter2"), /--token-file: no such file/],
  ] as const;
  for (const [pending, cause] of cases) {
    const { stdout, stderr } = await pending;
    assert.match(stdout + stderr, cause);
    assert.doesNotMatch(stdout + stderr, /BEGIN|LS0tLS1CRUdJTi|hunter2/);
  }
});
