// needs: control-plane, systemd-analyze
// takes: 20s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { parse, stringify } from "yaml";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { parsePrivateKey } from "../../src/core/x509/key.ts";
import {
  API_ONLY,
  addAddress,
  addHost,
  createNode,
  createWorker,
  kubetrust,
  ok,
  program,
  readClient,
  run,
  scratch,
  servedCertificate,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { makeCredential } from "../harness/pki.ts";
import {
  clusterYaml,
  corporate,
  example,
  FILES,
  HOST,
  ignitionFiles,
  issuing,
  keyPem,
  kube,
  named,
  pem,
  root,
  writeFiles,
} from "./fixture.ts";

const ENDPOINT = "172.16.2.235";
const PKI = "/etc/kubernetes/pki";
addAddress(ENDPOINT);
addHost(HOST, ENDPOINT);

const node = await createNode();
const worker = await createWorker(node);
node.write(`${PKI}/named.crt`, pem(named, issuing));
node.write(`${PKI}/named.key`, keyPem(named));
node.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.crt,${PKI}/named.key` });
await startControlPlane(node, { components: API_ONLY });

const admin = readClient(node).options;
const cwd = writeFiles(scratch(), { ...FILES, "admin.crt": String(admin.cert), "admin.key": String(admin.key) });
const render = (fields, ...flags) =>
  ok(kubetrust(["bootstrap", "render", "-f", "-", ...flags], { cwd, stdin: clusterYaml(fields) }));

/** Has the API server present a certificate from `issuer`, as the snap issues it: the node's own names, and `sans`. */
async function serve(issuer, sans) {
  const leaf = makeCredential("kube-apiserver", issuer, { sans: ["kubernetes", "10.0.0.120", "127.0.0.1", ...sans] });
  node.write(`${PKI}/apiserver.key`, keyPem(leaf));
  node.write(`${PKI}/apiserver.crt`, pem(leaf));
  await until(
    async () => (await servedCertificate(ENDPOINT, 6443)).raw.equals(leaf.certificate.der),
    "the new certificate",
  );
}

function kubectlTrusting(authorities) {
  writeFiles(cwd, { trusted: authorities });
  const flags = [
    `--server=https://${ENDPOINT}:6443`,
    "--certificate-authority=trusted",
    "--client-certificate=admin.crt",
    "--client-key=admin.key",
  ];
  return run([program("kubectl"), "--kubeconfig=/dev/null", ...flags, "get", "--raw", "/readyz"], { cwd });
}

test("the reported case: kubectl reaches the endpoint with the merged config, and not without its extra-sans", async () => {
  const generated = example("generated.yaml") + stringify({ "ca-crt": pem(root), "ca-key": keyPem(root) });
  writeFiles(cwd, { "generated.yaml": generated, "user.yaml": example("user.yaml") });
  const config = parse(
    await ok(kubetrust(["bootstrap", "merge", "--generated", "generated.yaml", "--user", "user.yaml"], { cwd })),
  );
  const ca = { certificate: parseCertificates(config["ca-crt"], "")[0], key: parsePrivateKey(config["ca-key"], "") };
  await serve(ca, config["extra-sans"]);
  assert.equal(await ok(kubectlTrusting(pem(root))), "ok");

  await serve(ca, []);
  const { status, stderr } = await kubectlTrusting(pem(root));
  assert.equal(status, 1);
  assert.match(stderr, /x509: certificate is valid for 10.0.0.120, 127.0.0.1, not 172.16.2.235/);
  assert.match(await ok(kubetrust(["explain"], { stdin: stderr })), /add 172.16.2.235 to extra-sans/);
});

test("kubectl with the rendered ca.crt reaches a server signed by either CA, and with the root CA alone only one", async () => {
  const { spec } = parse(await render({}, "--format", "machineconfig", "--role", "worker"));
  for (const issuer of [root, kube]) {
    await serve(issuer, [ENDPOINT]);
    assert.equal(await ok(kubectlTrusting(ignitionFiles(spec.config)["/etc/kubernetes/ca.crt"])), "ok");
  }
  assert.match((await kubectlTrusting(pem(root))).stderr, /unknown authority/);
});

const whoami = (on, kubeconfig) =>
  on.run([
    program("kubectl"),
    "--kubeconfig",
    kubeconfig,
    "auth",
    "whoami",
    "-o",
    "jsonpath={.status.userInfo.username}",
  ]);

test("the rendered bootstrap kubeconfig is let in through the named certificate", async () => {
  const fields = {
    cas: { root: node.path(`${PKI}/ca.crt`) },
    namedCertificates: ["named.crt"],
    kubelet: { certificate: "admin.crt" },
  };
  const files = ignitionFiles(JSON.parse(await render(fields, "--format", "ignition", "--role", "worker")));
  worker.write("/etc/kubernetes/rendered", files["/etc/kubernetes/kubeconfig"]);
  assert.equal(await ok(whoami(worker, "/etc/kubernetes/rendered")), "kubernetes-super-admin");
});

const [BOOTSTRAP, KUBELET] = ["/etc/kubernetes/kubeconfig", "/var/lib/kubelet/kubeconfig"];
const { config: pool } = parse(
  parse(await render({ namedCertificates: ["named.crt"] }, "--format", "nodepool")).data.config,
).spec;
const [unit] = pool.systemd.units;
for (const [path, text] of Object.entries(ignitionFiles(pool))) worker.write(path, text);
// Without the lab's PATH, so without kubetrust.
const runUnit = () =>
  worker.run(["env", "PATH=/usr/bin:/bin", .../^ExecStart=(.*)$/m.exec(unit.contents)[1].split(" ")]);
const viaName = (text) => text.replace(/https:\/\/[\d.]+/, `https://${HOST}`);
const withoutCaData = (text) => text.replace(/^( *"?certificate-authority-data"?: ['"]?)[\w+/=]+/gm, "$1");

test("systemd accepts the NodePool's unit, which runs before the kubelet", async () => {
  const folder = writeFiles(scratch(), { [unit.name]: unit.contents });
  assert.deepEqual(await run([program("systemd-analyze"), "verify", `${folder}/${unit.name}`]), {
    status: 0,
    stdout: "",
    stderr: "",
  });
  assert.match(unit.contents, /^Before=kubelet.service$/m);
});

test("the NodePool's script lets a worker's kubeconfigs in, changes nothing else, and does so once", async () => {
  const originals = {
    [BOOTSTRAP]: viaName(node.read(node.adminKubeconfig)),
    [KUBELET]: viaName(worker.read("/etc/kubernetes/kubelet.conf")),
  };
  worker.write(BOOTSTRAP, originals[BOOTSTRAP], 0o640);
  assert.match((await whoami(worker, BOOTSTRAP)).stderr, /certificate signed by unknown authority/);
  await ok(runUnit());
  assert.equal(worker.exists(KUBELET), false);
  assert.equal(await ok(whoami(worker, BOOTSTRAP)), "kubernetes-super-admin");
  assert.equal(fs.statSync(worker.path(BOOTSTRAP)).mode & 0o777, 0o640);

  worker.write(`${KUBELET}-target`, originals[KUBELET]);
  fs.symlinkSync("kubeconfig-target", worker.path(KUBELET));
  await ok(runUnit());
  assert.equal(await ok(whoami(worker, KUBELET)), "system:node:worker1");
  assert.ok(fs.lstatSync(worker.path(KUBELET)).isSymbolicLink());
  for (const [path, text] of Object.entries(originals)) {
    assert.equal(withoutCaData(worker.read(path)), withoutCaData(text));
    assert.equal(String(readClient(worker, path).options.ca), node.read(`${PKI}/ca.crt`) + pem(corporate));
  }
  const before = worker.snapshot();
  assert.equal(await ok(runUnit()), "");
  assert.deepEqual(worker.snapshot(), before);
});

test("the script reads kubeconfigs in other styles", async () => {
  const config = parse(viaName(node.read(node.adminKubeconfig)));
  const plain = stringify(config, { lineWidth: 0 });
  const unended = plain.replace(/(?<=authority-data: ).*/, (data) => btoa(atob(data).trim()));
  const twoClusters = {
    ...config,
    clusters: [
      { name: "first", cluster: { server: "https://first", "certificate-authority-data": btoa(pem(kube)) } },
      ...config.clusters,
    ],
  };
  const styles = [
    JSON.stringify(config, null, 2),
    JSON.stringify(twoClusters),
    `# certificate-authority-data: old\n${unended.replace(/(?<=authority-data: )(.*)/, "'$1' # ours").replaceAll("\n", "\r\n")}`,
    stringify(twoClusters, { lineWidth: 0 }),
  ];
  for (const text of styles) {
    worker.write(BOOTSTRAP, text);
    await ok(runUnit());
    assert.equal(await ok(whoami(worker, BOOTSTRAP)), "kubernetes-super-admin");
    for (const { cluster } of parse(worker.read(BOOTSTRAP)).clusters)
      assert.ok(atob(cluster["certificate-authority-data"]).endsWith(pem(corporate)));
  }
});

test("a kubeconfig that the script can't edit is reported and left whole, and the other is still done", async () => {
  const text = viaName(node.read(node.adminKubeconfig));
  const others = [
    text.replace(/certificate-authority-data: .*/, "certificate-authority: /etc/kubernetes/ca.crt"),
    text.replace(/certificate-authority-data: (.{64})/, "certificate-authority-data: $1\n      "),
  ];
  for (const other of others) {
    worker.write(BOOTSTRAP, other);
    worker.write(KUBELET, text);
    const before = worker.snapshot("/etc/kubernetes");
    const { status, stderr } = await runUnit();
    assert.equal(status, 1);
    assert.match(stderr, /^\/etc\/kubernetes\/kubeconfig: .*certificate-authority-data/);
    assert.deepEqual(worker.snapshot("/etc/kubernetes"), before);
    assert.notEqual(worker.read(KUBELET), text);
  }
});
