// needs: control-plane, chromium, packed
// takes: 40s
// `inventory`, and `doctor --cluster` and `status --cluster` on the same graph, against a real API server.
import assert from "node:assert/strict";
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { createServer, rootCertificates } from "node:tls";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { parse } from "yaml";
import { formatPrivateKey, formatPublicKey } from "../../src/core/x509/key.ts";
import { recordInCluster } from "../../src/features/bundles/issued.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS } from "../../src/system/kube/resources.ts";
import { inNamespace, pem, tlsData } from "../controller/fixture.ts";
import {
  API_ONLY,
  createNode,
  kubetrust,
  ok,
  program,
  run,
  runGuide,
  scratch,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { makeAuthority, makeCredential, newKey } from "../harness/pki.ts";
import { deleteSecret } from "../harness/secrets.ts";
import { serviceAccountKubeconfig, startWebhookPod } from "../harness/webhook.ts";
import { apiService, configuration, convertingCrd, serviceObject } from "../harness/webhook-objects.ts";
import { assertNoKeys, authorityOf, brief, inDays, kubeconfigOf } from "./fixture.ts";

const node = await createNode({ kubelet: true });
const plane = await startControlPlane(node, { components: API_ONLY, fill: true });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client, connection } = connect({ kubeconfig: KUBECONFIG });
const command = (...args) => kubetrust(args, { env: { KUBECONFIG } });
const inventory = async (...args) => JSON.parse(await ok(command("inventory", "-o", "json", ...args)));
async function doctor(...args) {
  const { status, stdout } = await command("doctor", "--cluster", "-o", "json", ...args);
  return { status, ...JSON.parse(stdout) };
}
const clusterCa = authorityOf(node);
const ca = makeAuthority("team-ca");
const CLUSTER_INFO = { namespace: "kube-public", name: "cluster-info" };

test("a stock cluster has no finding, and each report says what it did not see", async () => {
  const { status, findings, unchecked } = await doctor("--fail-on", "warning");
  assert.deepEqual([status, findings], [0, []]);
  assert.deepEqual(
    unchecked.map(({ subject }) => subject),
    ["the files of 1 node", "what is served by 1 kubelet"],
  );
  assert.match(
    await ok(command("doctor", "--cluster")),
    /no findings\.\n\nNot checked:\n.*nothing is published by cp1/,
  );
  const blocks = await runGuide("docs/reference/inventory.md", {
    env: { KUBECONFIG },
    cwd: scratch(),
    only: ({ script }) => !/helm|--context|agent/.test(script),
  });
  assert.match(blocks[0].stdout, /ConfigMap kube-public\/cluster-info: kubeconfig/);
});

test("cluster-info with an earlier CA, or an address that the server lacks, is stale-cluster-info", async () => {
  const { data } = await client.get(CONFIG_MAPS, CLUSTER_INFO);
  const store = (kubeconfig) => client.mergePatch(CONFIG_MAPS, CLUSTER_INFO, { data: { kubeconfig } });
  const discover = async () => {
    const path = join(scratch(), "discovery");
    writeFileSync(
      path,
      (await client.get(CONFIG_MAPS, CLUSTER_INFO)).data.kubeconfig.replace(
        "contexts: null",
        'contexts: [{name: x, context: {cluster: ""}}]',
      ),
    );
    return await run(["kubectl", "--kubeconfig", path, "--context", "x", "--token", "-", "get", "--raw", "/version"]);
  };
  assert.doesNotMatch((await discover()).stderr, /x509/);
  for (const [kubeconfig, message] of [
    [data.kubeconfig.replace(/(authority-data: ).*/, `$1${btoa(pem(makeAuthority("kubernetes")))}`), /different key/],
    [data.kubeconfig.replace(node.address, "127.0.0.1"), /not 127\.0\.0\.1/],
  ]) {
    await store(kubeconfig);
    assert.match((await discover()).stderr, /x509/);
    const { status, findings } = await doctor();
    assert.deepEqual([status, brief(findings)], [1, ["error stale-cluster-info ConfigMap kube-public/cluster-info"]]);
    assert.match(findings[0].message, message);
    assert.match(findings[0].fix, /kubetrust repair cluster-info$/);
  }
  await store(data.kubeconfig.replace(/.*authority-data: .*\n/, ""));
  assert.match((await doctor()).findings[0].message, /lacks a readable CA/);
  await store(data.kubeconfig);
});

const web = makeCredential("web", ca, { sans: ["web.example.com"] });
const root = makeCredential("root", clusterCa, { organizations: ["system:masters"], usages: ["client"] });
const weak = makeCredential("weak", ca, { key: generateKeyPairSync("rsa", { modulusLength: 1024 }).privateKey });

test("certificates and keys are found by content, in every kind of place, and no key is printed", async () => {
  const lab = await inNamespace(client, "team");
  const [tokenKey, alice] = [newKey(), makeCredential("alice", clusterCa)];
  const indented = (text) => text.replace(/^/gm, "    ");
  await lab.putSecret(
    "web",
    { ...tlsData(web), "ca.crt": pem(ca) },
    { "cert-manager.io/certificate-name": "web" },
    "kubernetes.io/tls",
  );
  await lab.putSecret("haproxy", { "all.pem": formatPrivateKey(web.key) + pem(web) });
  await lab.putSecret("admin", { value: kubeconfigOf(connection.server, clusterCa, root) });
  await lab.putSecret("argo", { config: JSON.stringify({ tlsClientConfig: { caData: btoa(pem(ca)) } }) });
  await lab.putSecret("json", { "sa.json": JSON.stringify({ private_key: formatPrivateKey(ca.key) }) });
  await lab.putSecret("locked", {
    key: newKey().export({ type: "pkcs8", format: "pem", cipher: "aes-128-cbc", passphrase: "x" }),
  });
  await lab.putSecret("weak", tlsData(weak));
  await lab.putSecret("signer", tlsData(clusterCa));
  await lab.putSecret("sa", { "tls.crt": formatPublicKey(tokenKey), "tls.key": formatPrivateKey(tokenKey) });
  await lab.putSecret("password", {
    password: "hunter2",
    help: "-----BEGIN CERTIFICATE-----\n...\n-----END CERTIFICATE-----",
  });
  await lab.putConfigMap("values", { "values.yaml": `tls:\n  ca: |\n${indented(pem(ca)).replaceAll("\n", "\r\n")}` });
  const binaryData = { "web.der": web.certificate.der.toString("base64"), "store.jks": "/u3+7QAAAAI=" };
  await client.apply(CONFIG_MAPS, { metadata: { namespace: "team", name: "binary" }, binaryData });
  const target = { service: { namespace: "team", name: "hook" }, caBundle: btoa(pem(ca)) };
  await lab.create(configuration("Mutating", "team", "nowhere", [target]));
  await lab.create(convertingCrd("team.example.com", target));
  await lab.create(apiService("team.example.org", target));
  await recordInCluster(client, { certificate: alice.certificate, issuedAt: new Date(), how: "kubeconfig renew" });

  const { items, unchecked } = await inventory("-n", "team");
  const lines = items.map((each) =>
    [each.name, each.field, each.entry, each.type, each.subject, each.privateKey && "+key", ...each.flags]
      .filter(Boolean)
      .join(" "),
  );
  assert.deepEqual(lines.sort(), [
    "admin value cluster c trusted-ca CN=kubernetes",
    "admin value user u certificate O=system:masters, CN=root +key long-lived-admin",
    "argo config trusted-ca CN=team-ca",
    "binary web.der certificate CN=web",
    "haproxy all.pem certificate CN=web +key",
    "json sa.json private-key +key stray-ca-key",
    "locked key private-key +key",
    "sa tls.crt public-key",
    "sa tls.key private-key +key",
    "signer tls.crt ca CN=kubernetes +key",
    "team caBundle trusted-ca CN=team-ca",
    "things.team.example.com caBundle trusted-ca CN=team-ca",
    "v1.team.example.org caBundle trusted-ca CN=team-ca",
    "values values.yaml trusted-ca CN=team-ca",
    "weak tls.crt certificate CN=weak +key weak-key",
    "web ca.crt trusted-ca CN=team-ca",
    "web tls.crt certificate CN=web +key",
  ]);
  assert.match(JSON.stringify(unchecked), /team\/binary: store.jks","reason":"it is a keystore/);
  const { cluster, issuer, notAfter, keyType, renewedBy, copies, otherCopies, fingerprint } = items.find(
    ({ name, field }) => name === "web" && field === "tls.crt",
  );
  assert.deepEqual(
    { cluster, issuer, end: Date.parse(notAfter), keyType, renewedBy, copies, otherCopies, fingerprint },
    {
      cluster: parse(node.read(node.adminKubeconfig))["current-context"],
      issuer: "CN=team-ca",
      end: web.certificate.notAfter.getTime(),
      keyType: "ECDSA-P256",
      renewedBy: "cert-manager",
      copies: 2,
      otherCopies: ["ConfigMap team/binary: web.der", "Secret team/haproxy: all.pem"],
      fingerprint: web.certificate.fingerprint,
    },
  );

  const whole = await inventory();
  assert.equal(whole.items.find(({ source }) => source === "issued").subject, "CN=alice");
  for (const format of ["table", "json", "yaml", "csv", "html"]) {
    const text = await ok(command("inventory", "-o", format));
    assertNoKeys(text, web.key, root.key, ca.key, clusterCa.key, tokenKey);
    assert.ok(text.includes("CN=alice") && !text.includes("hunter2"), format);
  }
  assert.deepEqual(brief((await doctor()).findings), [
    "warning long-lived-admin Secret team/admin",
    "warning stray-ca-key Secret team/json",
    "warning stray-ca-key Secret team/signer",
    "warning weak-key Secret team/weak",
  ]);
  const status = JSON.parse(await ok(command("status", "--cluster", "-n", "team", "-o", "json")));
  assert.deepEqual(
    status.secrets.map(({ name }) => name),
    ["web"],
  );
  assert.deepEqual(status.unchecked.map(({ subject }) => subject).slice(1, 3), ["8 other Secrets", "2 ConfigMaps"]);
});

test("--depends-on takes a CA in each of its forms, and refuses what is none", async () => {
  const file = join(scratch(), "ca.crt");
  writeFileSync(file, pem(ca));
  for (const name of [file, ca.certificate.keyId.slice(0, 12), "secret:team/web"]) {
    const places = (await inventory("--depends-on", name)).dependents.map(({ kind, place }) => `${kind} ${place}`);
    assert.equal(places.length, 11);
    for (const place of [
      "certificate Secret team/web: tls.crt",
      "copy Secret team/json: sa.json",
      "copy APIService v1.team.example.org: caBundle",
    ])
      assert.ok(places.includes(place), place);
  }
  for (const [name, message] of [
    ["sa", /is not a CA or a file/],
    ["0123456789", /no CA was found/],
    ["etcd-ca", /on a control-plane node/],
  ]) {
    const { status, stderr } = await command("inventory", "--depends-on", name);
    assert.equal(status, 2);
    assert.match(stderr, message);
  }
});

test("a Cluster API CA that ends tomorrow is reported, however short its life was", async () => {
  const lab = await inNamespace(client, "capi");
  for (const [name, age] of [
    ["old-ca", 3649],
    ["young-ca", 1],
  ]) {
    const authority = makeAuthority("kubernetes", { notBefore: inDays(-age), notAfter: inDays(1) });
    await lab.putSecret(name, tlsData(authority), undefined, "cluster.x-k8s.io/secret");
  }
  const other = makeAuthority("kubernetes");
  const ended = makeCredential("admin", other, { notBefore: inDays(-9), notAfter: inDays(-1) });
  await lab.putSecret(
    "old-kubeconfig",
    { value: kubeconfigOf(connection.server, other, ended) },
    undefined,
    "cluster.x-k8s.io/secret",
  );
  const { findings } = await doctor("-n", "capi");
  assert.deepEqual(brief(findings), [
    "error expired Secret capi/old-kubeconfig",
    "warning expires-soon Secret capi/old-ca",
    "warning expires-soon Secret capi/young-ca",
  ]);
  assert.match(findings[1].fix, /^Cluster API never renews a CA/);
  await deleteSecret(client, { namespace: "capi", name: "old-kubeconfig" });
});

test("a kubeconfig of this cluster whose user is from another CA is refused, and doctor says so", async () => {
  const lab = await inNamespace(client, "ci");
  const text = kubeconfigOf(connection.server, clusterCa, makeCredential("ci", makeAuthority("kubernetes")));
  const path = join(scratch(), "config");
  writeFileSync(path, text);
  assert.match(
    (await run(["kubectl", "--kubeconfig", path, "get", "--raw", "/api"])).stderr,
    /logged in|provide credentials/,
  );
  await lab.putSecret("deploy", { config: text });
  assert.equal(brief((await doctor()).findings)[0], "error unknown-authority Secret ci/deploy");
  await deleteSecret(client, { namespace: "ci", name: "deploy" });
});

test("what the caller may not list is unchecked, and the rest is still read", async () => {
  const kubectl = (line) => ok(node.kubectl(line.split(" ")));
  await kubectl("create serviceaccount reader -n team");
  await kubectl("create role reader -n team --verb list --resource secrets");
  await kubectl("create rolebinding reader -n team --role reader --serviceaccount team:reader");
  const kubeconfig = await serviceAccountKubeconfig(node, "team", "reader");
  const first = await doctor("--kubeconfig", kubeconfig);
  assert.equal(first.status, 0);
  assert.ok(brief(first.findings).includes("warning weak-key Secret team/weak"));
  const subjects = first.unchecked.map(({ subject }) => subject);
  for (const subject of ["secrets outside team", "configmaps", "nodes", "apiservices", "nodeinventories"])
    assert.ok(subjects.includes(subject), `${subject} in ${subjects}`);

  await kubectl("create clusterrole namespaces --verb list --resource namespaces");
  await kubectl("create clusterrolebinding namespaces --clusterrole namespaces --serviceaccount team:reader");
  await until(async () => {
    const { unchecked } = await inventory("--kubeconfig", kubeconfig);
    return unchecked.some(
      ({ subject, reason }) => subject.startsWith("secrets in") && /forbidden in capi, ci, default/.test(reason),
    );
  }, "the forbidden namespaces");
});

test("servers are dialled only with --live, and one that serves an older certificate is found", async () => {
  const lab = await inNamespace(client, "live");
  const leaf = (issuer) => makeCredential("hook", issuer, { sans: ["hook.live.svc"] });
  const [old, service] = [makeAuthority("old"), { namespace: "live", name: "hook" }];
  await lab.create(serviceObject("live", "hook"));
  await lab.putSecret("serving", tlsData(leaf(old)));
  const pod = await startWebhookPod(client, { namespace: "live", service: "hook", secret: "serving", lag: 1e8 });
  await lab.putSecret("serving", tlsData(leaf(ca)));
  await lab.create(configuration("Validating", "live", "live", [{ service, caBundle: btoa(pem(ca)) }]));
  await until(
    () =>
      lab.putConfigMap(`probe-${Date.now()}`, {}).then(
        () => false,
        (error) => /x509/.test(error.message),
      ),
    "a refused call",
  );
  let dials = 0;
  const ended = makeCredential("cp1@1", makeAuthority("cp1-ca@1"), { notBefore: inDays(-400), notAfter: inDays(-35) });
  const kubelet = createServer({ cert: pem(ended), key: formatPrivateKey(ended.key) }).on("connection", () => dials++);
  await once(kubelet.listen(10250, node.address).unref(), "listening");

  const relevant = ({ findings }) => brief(findings).filter((line) => / live |Kubelet/.test(line));
  assert.deepEqual([relevant(await doctor()), dials], [[], 0]);
  const live = await doctor("--live");
  assert.deepEqual(relevant(live), [
    "error stale-in-memory ValidatingWebhookConfiguration live (hook0.example.com)",
    "warning expired Kubelet cp1",
  ]);
  assert.ok(live.unchecked.some(({ subject }) => subject === "Server hook.team.svc:443"));
  const served = (await inventory("--live")).items.filter(({ source }) => source === "handshake");
  assert.deepEqual(served.map(({ holder }) => holder).sort(), [
    "Kubelet cp1",
    "Server hook.live.svc:443",
    "the API server",
  ]);
  pod.stop();
  kubelet.close();
});

test("a fleet is one list, and a cluster that is down does not hide the others", async () => {
  const config = parse(node.read(node.adminKubeconfig));
  const [{ context }] = config.contexts;
  config.clusters.push({ name: "down", cluster: { ...config.clusters[0].cluster, server: "https://127.0.0.1:1" } });
  config.contexts = [
    { name: "a", context },
    { name: "b", context },
    { name: "c", context: { ...context, cluster: "down" } },
  ];
  const path = join(scratch(), "fleet");
  writeFileSync(path, JSON.stringify(config));
  const contexts = (...names) => [
    "inventory",
    "--kubeconfig",
    path,
    "-o",
    "json",
    ...names.flatMap((name) => ["--context", name]),
  ];
  const { status, stdout, stderr } = await command(...contexts("a", "c", "b"));
  const { items, unchecked } = JSON.parse(stdout);
  assert.equal(status, 1);
  assert.match(stderr, /^error: c: .*ECONNREFUSED/);
  assert.deepEqual(
    items.filter(({ subject }) => subject === "CN=weak").map(({ cluster, otherCopies }) => [cluster, ...otherCopies]),
    [
      ["a", "b: Secret team/weak: tls.crt"],
      ["b", "a: Secret team/weak: tls.crt"],
    ],
  );
  assert.match(unchecked.find(({ cluster }) => cluster === "c").reason, /ECONNREFUSED/);
  assert.equal((await command(...contexts("a", "typo"))).status, 2);
});

test("on a node its own files are listed, even with no kubeconfig given, and even if it is in another cluster", async () => {
  const { items, unchecked } = JSON.parse(await ok(node.kubetrust(["inventory", "-o", "json"])));
  const at = (path) => items.filter(({ node: name, field }) => name === "cp1" && field === `/etc/kubernetes/${path}`);
  assert.deepEqual(
    at("pki/ca.crt").map(({ type, privateKey, flags }) => [type, privateKey, flags]),
    [["ca", "/etc/kubernetes/pki/ca.key", []]],
  );
  assert.deepEqual(
    at("super-admin.conf").flatMap(({ flags }) => flags),
    ["long-lived-admin"],
  );
  assert.deepEqual(at("pki/sa.key")[0].otherCopies, ["Node cp1: /etc/kubernetes/pki/sa.pub"]);
  assert.ok(items.some(({ name }) => name === "haproxy"));
  assert.doesNotMatch(JSON.stringify(unchecked), /nothing is published/);
  const stranger = await createNode({ name: "other", address: "192.0.2.11", kubelet: true });
  const apart = await inventory("--root", stranger.root);
  assert.deepEqual(
    [...new Set(apart.items.filter(({ node: name }) => name === "other").map(({ cluster }) => cluster))],
    ["other"],
  );
});

test("names stay text in CSV and on the page, which works offline and can be searched and sorted", async () => {
  const lab = await inNamespace(client, "hostile");
  const markup = "</td></script><img src=x onerror=alert(1)>";
  const config = JSON.parse(JSON.stringify(parse(kubeconfigOf("https://x", ca, makeCredential(markup, ca)))));
  await lab.putSecret("markup", { "-2-3": JSON.stringify(config) });
  await lab.putSecret("formula", tlsData(makeCredential('a";=cmd|x', ca, { notAfter: inDays(3) })));
  await lab.putConfigMap("many", {
    "all.crt": pem(...Array.from({ length: 520 }, (_, index) => makeAuthority(`many-${index}`, { key: ca.key }))),
  });

  const csv = await ok(command("inventory", "-n", "hostile", "-o", "csv"));
  const [header, ...lines] = csv.trimEnd().split("\r\n");
  const rows = lines.map((line) =>
    [...line.matchAll(/"((?:[^"]|"")*)"(?:,|$)/g)].map(([, cell]) => cell.replaceAll('""', '"')),
  );
  assert.deepEqual([rows.length, ...new Set(rows.map(({ length }) => length))], [523, header.split(",").length]);
  assert.deepEqual(
    rows
      .flat()
      .flatMap((cell) => cell.split(";"))
      .filter((cell) => /^\s*[=+\-@]/.test(cell)),
    [],
  );
  assert.ok(rows.flat().includes("'-2-3") && csv.includes(";'=cmd"));

  const path = join(scratch(), "inventory.html");
  writeFileSync(path, await ok(command("inventory", "-n", "hostile", "-o", "html")));
  const browser = await chromium.launch({ executablePath: program("chromium") });
  try {
    const page = await browser.newPage({ viewport: { width: 1400, height: 700 }, offline: true });
    const events: string[] = [];
    page.on("request", (request) => events.push(request.url())).on("console", (message) => events.push(message.text()));
    page.on("pageerror", (error) => events.push(error.message));
    await page.goto(pathToFileURL(path).href);
    const subjects = () => page.locator("tbody td:nth-child(3) span").allTextContents();
    assert.deepEqual(
      [(await subjects()).length, await page.locator("output").textContent()],
      [500, "523 of 523 match"],
    );
    assert.match((await subjects())[0], /=cmd/);
    if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
    await page.getByText("Show more").click();
    assert.equal((await subjects()).length, 523);
    await page.getByRole("searchbox").fill("ONERROR hostile");
    assert.match((await subjects()).join(), /^CN=[^,]*img src=x onerror=alert\(1\)[^,]*$/);
    await page.getByRole("searchbox").fill("many-");
    await page.getByRole("button", { name: "Subject" }).click();
    assert.deepEqual((await subjects()).slice(9, 11), ["CN=many-9", "CN=many-10"]);
    await page.keyboard.press("Enter");
    assert.equal((await subjects())[0], "CN=many-519");
    assert.match(await page.locator("#unchecked + ul").textContent(), /only hostile was asked for/);
    await page.setViewportSize({ width: 380, height: 700 });
    assert.ok((await page.evaluate("document.documentElement.scrollWidth")) <= 380);
    assert.deepEqual([await page.locator("img").count(), events], [0, [pathToFileURL(path).href]]);
  } finally {
    await browser.close();
  }
});

test("a config with two CAs has no stray key, and the copies of a large Java store are one entry", async () => {
  const lab = await inNamespace(client, "platform");
  const pairs = ["server-ca", "client-ca"].map((name) => makeAuthority(name));
  await lab.putSecret("config", {
    "config.yaml": pairs.map((each) => pem(each) + formatPrivateKey(each.key)).join(""),
  });
  await lab.putSecret("copy", { key: formatPrivateKey(pairs[1].key) });
  const [roots, store] = [join(scratch(), "roots.pem"), join(scratch(), "store.p12")];
  writeFileSync(roots, rootCertificates.join("\n"));
  await ok(run(["openssl", "pkcs12", "-export", "-nokeys", "-passout", "pass:changeit", "-in", roots, "-out", store]));
  const binaryData = { "store.p12": readFileSync(store, "base64") };
  for (const name of ["a", "b", "c"])
    await client.apply(CONFIG_MAPS, { metadata: { namespace: "platform", name }, binaryData });

  const { items, unchecked } = await inventory("-n", "platform");
  assert.deepEqual(
    items.filter(({ flags }) => flags.includes("stray-ca-key")).map(({ name }) => name),
    ["copy"],
  );
  assert.deepEqual(
    unchecked.filter(({ reason }) => reason.includes("keystore")).map(({ subject }) => subject),
    ["ConfigMap platform/a: store.p12 and 2 alike"],
  );
});
