// needs: control-plane, helm
// takes: 35s
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { after, describe, test } from "node:test";
import { parse } from "yaml";
import { formatKubeconfig } from "../../src/core/kubeconfig/write.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { appendToObject } from "../../src/features/bundles/object.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS, SECRETS } from "../../src/system/kube/resources.ts";
import { parseReference } from "../../src/system/kube/sources.ts";
import { conditionOf, inNamespace, MANAGED_BY, pem, tlsData } from "../controller/fixture.ts";
import { installChart } from "../harness/chart.ts";
import {
  addHost,
  bootstrapKubelet,
  bootstrapToken,
  createNode,
  createWorker,
  kubetrust,
  ok,
  scratch,
  servedCertificate,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";

const HOST = "api.corp.example";
const PKI = "/etc/kubernetes/pki";

function corporate(name) {
  const root = makeAuthority(name);
  const issuing = makeAuthority(`${name}-issuing`, { issuer: root });
  const leaf = makeCredential(HOST, issuing, { sans: [HOST], usages: ["server"] });
  return { root, leaf, data: { ...tlsData(leaf, issuing), "ca.crt": pem(root) } };
}

const node = await createNode();
addHost(HOST, node.address);
function present({ data }) {
  // One file, so that the API server never reads the key of one and the certificate of the other.
  node.write(`${PKI}/named.pem`, data["tls.crt"] + data["tls.key"]);
}
const [old, next] = [corporate("old"), corporate("next")];
present(old);
node.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.pem,${PKI}/named.pem` });
const components = ["etcd", "kube-apiserver", "kube-controller-manager"];
const plane = await startControlPlane(node, { components, fill: true });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig: KUBECONFIG });
const controller = await (await installChart(node)).start();

const [a, b] = [makeAuthority("a"), makeAuthority("b")];
const NAMES_IT = { [MANAGED_BY]: "TrustBundle/trust" };
const inline = (...authorities) => [{ inline: pem(...authorities) }];
const kubeconfigWith = (authorities) =>
  formatKubeconfig({
    clusterName: "c",
    server: `https://${HOST}:6443`,
    authorities,
    userName: "bootstrap",
    credential: { token: bootstrapToken },
  });
const caDataOf = (text) => atob(parse(text).clusters[0].cluster["certificate-authority-data"]);
const documentWith = (fields) =>
  JSON.stringify({ apiVersion: "kubetrust.dev/v1alpha1", kind: "ClusterBootstrap", name: "c", ...fields });

async function setUp(namespace) {
  const lab = await inNamespace(client, namespace);
  return {
    ...lab,
    bundle: (sources, targets, more = {}) => lab.declare("TrustBundle", "trust", { sources, targets, ...more }),
    holds: (name, text) => until(async () => (await lab.configMap(name)).data["ca.crt"] === text, `${name} to follow`),
  };
}

describe("under the chart's ServiceAccount", { concurrency: 4 }, () => {
  test("a replaced named certificate reaches the bootstrap kubeconfig, and a real kubelet joins with it", async () => {
    const lab = await setUp("hosted");
    const worker = await createWorker(node);
    await lab.putSecret("named", old.data, undefined, "kubernetes.io/tls");
    await lab.putSecret("bootstrap", { kubeconfig: kubeconfigWith(node.read(`${PKI}/ca.crt`)) }, NAMES_IT);
    const sources = [{ configMap: { name: "kube-root-ca.crt" } }, { namedCertificate: { name: "named" } }];
    await lab.reaches(await lab.bundle(sources, [{ kubeconfig: { name: "bootstrap" } }]));
    const stored = () => lab.secretText("bootstrap", "kubeconfig");
    const before = await stored();

    present(next);
    const isServed = async () =>
      (await servedCertificate(node.address, 6443, HOST)).raw.equals(next.leaf.certificate.der);
    await until(isServed, "the new named certificate", 90_000);
    assert.match((await bootstrapKubelet(worker, before)).error, /signed by unknown authority/);
    await lab.putSecret("named", next.data, undefined, "kubernetes.io/tls");
    await until(async () => (await stored()) !== before, "the kubeconfig to follow");
    const { certificate, error } = await bootstrapKubelet(worker, await stored());
    assert.match(certificate?.subject ?? error, /CN=system:node:/);
    const cas = caDataOf(await stored());
    assert.ok(
      cas.startsWith(node.read(`${PKI}/ca.crt`)) && cas.includes(pem(old.root)) && cas.includes(pem(next.root)),
    );
  });

  for (const format of ["nodepool", "machineconfig", "ignition", "cloud-init"]) {
    test(`a rendered ${format} has the command's hash, before and after a rotation`, async () => {
      const lab = await setUp(format);
      await lab.putSecret("named", old.data);
      await lab.putSecret("root", tlsData(a));
      await lab.putSecret("join", { token: bootstrapToken }, { "kubetrust.dev/render-for": "TrustBundle/trust" });
      const document = documentWith({
        endpoint: HOST,
        cas: { root: `secret:${format}/root`, kube: false },
        namedCertificates: [`secret:${format}/named`],
        kubelet: { token: `secret:${format}/join` },
      });
      await lab.putConfigMap("cluster", { "cluster.yaml": document });
      const render = { format, role: "worker", document: { name: "cluster" } };
      const kind = format === "nodepool" ? "configMap" : "secret";
      const sources = [{ namedCertificate: { name: "named" } }];
      await lab.reaches(await lab.bundle(sources, [{ [kind]: { name: "out" }, render }], { overlap: "1s" }));
      const args = ["bootstrap", "render", "-f", "-", "--format", format, "--role", "worker"];
      const command = (...more) => ok(kubetrust([...args, ...more], { stdin: document, env: { KUBECONFIG } }));
      const hash = async () => `${(await lab[kind]("out")).metadata.annotations["kubetrust.dev/content-hash"]}\n`;
      const first = await command("--hash");
      assert.equal(await hash(), first);

      await lab.putSecret("named", next.data);
      const [second, text] = await Promise.all([command("--hash"), command()]);
      assert.notEqual(second, first);
      await until(async () => (await hash()) === second, "the overlap to end");
      const { data } = await lab[kind]("out");
      if (format === "nodepool") assert.deepEqual(data, parse(text).data);
      else assert.equal(atob(data.config ?? data.value), text);
    });
  }

  test("a former CA stays for the overlap; a kubeconfig keeps its comments and a CA that was never the bundle's", async () => {
    const lab = await setUp("overlap");
    const own = makeAuthority("own");
    await lab.putSecret("admin", { value: `# mine\n${kubeconfigWith(pem(own, a))}` }, NAMES_IT);
    await lab.putConfigMap("source", {
      "ca-bundle.crt": `\ufeffBag Attributes\r\n${pem(a, a).replaceAll("\n", "\r\n")}`,
    });
    const targets = [{ configMap: { name: "out" } }, { kubeconfig: { name: "admin" } }];
    const bundle = await lab.bundle([{ configMap: { name: "source" } }], targets);
    await lab.holds("out", pem(a));
    await lab.putConfigMap("source", { "ca-bundle.crt": pem(b) });
    await lab.holds("out", pem(b, a));
    const [, former] = (await lab.reaches(bundle, "Current", /^2 CAs/)).status.authorities;
    assert.equal(Date.parse(former.dropAt) - Date.parse(former.leftAt), 7 * 86_400_000);
    await lab.patch(bundle, { spec: { overlap: "3s" } });
    await lab.reaches(bundle, "Current", /^1 CA /);
    await lab.holds("out", pem(b));
    assert.equal(await lab.secretText("admin", "value"), `# mine\n${kubeconfigWith(pem(own, b))}`);
  });

  test("an unreadable source leaves the target as it was, until it is back", async () => {
    const lab = await setUp("unreadable");
    await lab.putSecret("source", { "ca.crt": pem(a) });
    const sources = [{ secret: { name: "source" } }, ...inline(b)];
    const bundle = await lab.bundle(sources, [{ configMap: { name: "out" } }], { overlap: "0" });
    await lab.reaches(bundle);
    const before = await lab.configMap("out");
    await lab.putSecret("source", { "ca.crt": pem(a).slice(0, 200) });
    await lab.reaches(bundle, "SourceUnreadable", /cut short/);
    await client.delete(SECRETS, { namespace: "unreadable", name: "source" });
    await lab.reaches(bundle, "SourceUnreadable", /does not exist/);
    assert.deepEqual(await lab.configMap("out"), before);
    await lab.putSecret("source", { "ca.crt": pem(a) });
    await lab.reaches(bundle);
    await until(async () => (await lab.events()).some(({ reason }) => reason === "Recovered"), "an Event");
  });

  test("a target that another controller keeps rewriting gets Conflict, and the fight stops", async () => {
    const lab = await setUp("fight");
    const bundle = await lab.bundle(inline(a), [{ configMap: { name: "out" } }]);
    const path = "/api/v1/namespaces/fight/configmaps/out?fieldManager=rival-operator";
    const body = { data: { "ca.crt": pem(b) } };
    for (let round = 0; round < 6; round++) {
      await lab.holds("out", pem(a));
      await client.json({ method: "PATCH", path, body, contentType: "application/merge-patch+json" });
    }
    const conflict = conditionOf(await lab.reaches(bundle, "Conflict"), "Conflict");
    assert.match(`${conflict.status} ${conflict.message}`, /^True "rival-operator" keeps rewriting/);
    await lab.holds("out", pem(b));
    await lab.patch(bundle, { spec: { targets: [{ configMap: { name: "other" } }] } });
    assert.equal(conditionOf(await lab.reaches(bundle), "Conflict").status, "False");
  });

  test("only objects that are new or name the bundle are written, and never the system's", async () => {
    const lab = await setUp("kube-system");
    const untouched = [
      await lab.putSecret("plain", { "ca.crt": "x" }),
      await lab.putConfigMap("other", { "ca.crt": "x" }, { [MANAGED_BY]: "TrustBundle/trusted" }),
      await lab.putSecret("pair", tlsData(a), NAMES_IT),
    ];
    const system = ["extension-apiserver-authentication", "kube-root-ca.crt"];
    for (const name of system) {
      const annotate = { metadata: { annotations: NAMES_IT } };
      await until(() => client.mergePatch(CONFIG_MAPS, { namespace: "kube-system", name }, annotate), name);
    }
    const bundle = await lab.bundle(inline(b), [
      { secret: { name: "plain" } },
      { secret: { name: "pair", key: "tls.key" } },
      ...["other", ...system, "openshift-service-ca.crt", "new"].map((name) => ({ configMap: { name } })),
    ]);
    const { message } = conditionOf(await lab.reaches(bundle, "NotPermitted"));
    assert.equal(message.match(/belongs to Kubernetes/g).length, 3);
    for (const object of untouched) assert.deepEqual(await lab.read(object), object);
    for (const name of system) assert.notEqual((await lab.configMap(name)).data["ca.crt"], pem(b));
    await lab.holds("new", pem(b));
  });

  test("only certificates leave a Secret, and nothing leaves another namespace", async () => {
    const lab = await setUp("leak");
    await (await setUp("elsewhere")).putSecret("root", tlsData(a));
    await lab.putSecret("mixed", {
      ...tlsData(a),
      "tls.crt": `hunter2\n${formatPrivateKey(a.key)}${pem(a)}`,
      token: "hunter2",
    });
    const out = { configMap: { name: "out" } };
    const bundle = await lab.bundle([{ secret: { name: "mixed" } }], [out]);
    await lab.holds("out", pem(a));
    await lab.patch(bundle, { spec: { sources: [{ secret: { name: "mixed", key: "token" } }] } });
    await lab.reaches(bundle, "SourceUnreadable");

    const render = async (fields, target, role, reason, message) => {
      const document = documentWith({ endpoint: HOST, cas: { root: "secret:leak/mixed" }, ...fields });
      await lab.putConfigMap("cluster", { "cluster.yaml": document });
      const targets = [{ ...target, render: { format: "cloud-init", role, document: { name: "cluster" } } }];
      await client.mergePatch({ ...bundle, plural: "trustbundles" }, bundle.metadata, {
        spec: { sources: inline(b), targets },
      });
      await lab.reaches(bundle, reason, message);
    };
    const secret = { secret: { name: "out" } };
    const kubelet = { token: "secret:leak/mixed" };
    const both = { root: "secret:leak/mixed", client: "secret:leak/mixed" };
    await render({ cas: { root: "secret:elsewhere/root" } }, secret, "worker", "NotPermitted", /outside this/);
    await render({ cas: { root: node.path(`${PKI}/ca.crt`) } }, secret, "worker", "InvalidInput", /not a file/);
    await render({ kubelet }, secret, "worker", "NotPermitted", /render-for/);
    await render(
      { cas: { root: "secret:leak/mixed:token" } },
      secret,
      "worker",
      "InvalidInput",
      /readable certificates/,
    );
    await render({ cas: both }, secret, "control-plane", "NotPermitted", /render-for/);
    // The document changes before the spec does, so a worker's render may have been written in between.
    assert.doesNotMatch(atob((await lab.secret("out"))?.data.value ?? ""), /hunter2|PRIVATE KEY/);
    const optIn = { metadata: { annotations: { "kubetrust.dev/render-for": "TrustBundle/trust" } } };
    await lab.patch(await lab.secret("mixed"), optIn);
    await render({ kubelet }, out, "worker", "NotPermitted", /only to a Secret/);
    await render({ cas: both }, secret, "control-plane", "Current", /./);
    assert.match(await lab.secretText("out", "value"), /PRIVATE KEY/);
    const visible = [await lab.events(), await lab.read(bundle), await lab.configMap("out"), controller.stderr];
    assert.doesNotMatch(JSON.stringify(visible), /hunter2|BEGIN EC/);

    // A render replaces its own copies of keys, and no other key.
    await render({ cas: { root: both.root } }, secret, "worker", "Current", /./);
    assert.doesNotMatch(await lab.secretText("out", "value"), /PRIVATE KEY/);
    const own = await lab.putSecret("own", { value: formatPrivateKey(b.key) }, { [MANAGED_BY]: "TrustBundle/trust" });
    await render({ cas: { root: both.root } }, { secret: { name: "own" } }, "worker", "InvalidInput", /would destroy/);
    assert.deepEqual(await lab.read(own), own);
  });

  test("the schema refuses what cannot be meant, and a namespace's editor cannot write the status", async () => {
    const lab = await setUp("schema");
    const out = [{ configMap: { name: "out" } }];
    await assert.rejects(lab.bundle([{}], out), /exactly one of/);
    await assert.rejects(lab.bundle([{ inline: formatPrivateKey(a.key) }], out), /holds a private key/);
    await assert.rejects(lab.bundle(inline(a), [{ ...out[0], secret: { name: "out" } }]), /exactly one of/);
    await assert.rejects(lab.bundle(inline(a), out, { overlap: "7 days" }), /spec.overlap/);
    const kubectl = (line) => node.kubectl([...line.split(" "), "-n", "schema"]);
    await ok(kubectl("create rolebinding editor --clusterrole edit --user editor"));
    await until(async () => (await kubectl("auth can-i --as editor create trustbundles")).status === 0, "aggregation");
    assert.equal((await kubectl("auth can-i --as editor patch trustbundles --subresource status")).stdout, "no\n");
  });
});

describe("bundle --into an object", () => {
  const cwd = scratch();
  const add = (stdin, into, ...flags) =>
    kubetrust(["bundle", "-", "--into", into, ...flags], { stdin, cwd, env: { KUBECONFIG } });

  test("one key gains the CA, all else stays, and a second run or a dry run writes nothing", async () => {
    const lab = await inNamespace(client, "into");
    const before = await lab.putSecret("tls", old.data, { note: "kept" }, "kubernetes.io/tls");
    assert.match(await ok(add(pem(a), "secret:into/tls", "--dry-run")), /1\. write secret:into\/tls:ca.crt/);
    assert.deepEqual(await lab.secret("tls"), before);
    const { changed } = JSON.parse(await ok(add(pem(a), "secret:into/tls", "-o", "json")));
    const updated = await lab.secret("tls");
    assert.deepEqual(changed, ["secret:into/tls:ca.crt"]);
    assert.deepEqual(updated.data, { ...before.data, "ca.crt": btoa(pem(old.root, a)) });
    assert.deepEqual([updated.type, updated.metadata.annotations], [before.type, { note: "kept" }]);
    await ok(add(pem(a), "secret:into/tls"));
    assert.deepEqual(await lab.secret("tls"), updated);

    assert.match((await add(pem(a), "configmap:into/new:roots.pem")).stderr, /did not exist/);
    await ok(add(pem(b), "configmap:into/new"));
    assert.deepEqual((await lab.configMap("new")).data, { "roots.pem": pem(a, b) });
    await client.apply(CONFIG_MAPS, {
      metadata: { namespace: "into", name: "binary" },
      binaryData: { cas: btoa(`# A comment may go.\n${pem(a)}`) },
    });
    await ok(add(pem(b), "configmap:into/binary"));
    assert.deepEqual((await lab.configMap("binary")).binaryData, { cas: btoa(pem(a, b)) });
    await until(() => lab.configMap("kube-root-ca.crt"), "the cluster's CA");
    assert.match((await add(pem(b), "configmap:into/kube-root-ca.crt")).stderr, /managed by kube-controller-manager/);
    assert.deepEqual(readdirSync(cwd), []);
  });

  test("a private key, its certificate and other data are refused", async () => {
    const lab = await inNamespace(client, "into-refused");
    const both = pem(a) + formatPrivateKey(a.key);
    const others = { password: "x", "config.toml": `token = "x"\nca = """\n${pem(a)}"""\n` };
    const before = await lab.putSecret("s", { ...old.data, ...others, both, "client-ca-file": pem(next.root) });
    const causes = {
      "tls.key": /PRIVATE KEY" block/,
      both: /PRIVATE KEY" block/,
      "tls.crt": /private key in tls.key/,
      password: /no PEM/,
      "config.toml": /other text beside its certificates/,
      "client-ca-file": /--allow-client-ca/,
    };
    for (const [key, cause] of Object.entries(causes)) {
      const { status, stderr } = await add(pem(b), `secret:into-refused/s:${key}`);
      assert.equal(status, 2);
      assert.match(stderr, cause);
    }
    assert.deepEqual(await lab.secret("s"), before);
  });

  test("what another writer adds between the read and the write is kept", async () => {
    const lab = await inNamespace(client, "into-raced");
    await lab.putConfigMap("cas", { "ca.crt": pem(old.root) });
    const racing = {
      mergePatch: client.mergePatch.bind(client),
      async get(...args) {
        const read = await client.get(...args);
        await lab.putConfigMap("cas", { "ca.crt": pem(a) });
        return read;
      },
    };
    await appendToObject(racing, parseReference("configmap:into-raced/cas"), { certificates: [b.certificate] });
    assert.deepEqual((await lab.configMap("cas")).data, { "ca.crt": pem(a, b) });
  });
});
