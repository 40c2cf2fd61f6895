// needs: control-plane, helm, java, packed
// takes: 80s
// run by: test:long
// One cluster goes through three installations: without SharedTrustBundle, with the narrowest rights, and with all.
import assert from "node:assert/strict";
import { readFileSync, realpathSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { after, describe, test } from "node:test";
import { rootCertificates } from "node:tls";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS, resource, SECRETS } from "../../src/system/kube/resources.ts";
import { conditionOf, inNamespace, MANAGED_BY, pem, resourceOf, tlsData } from "../controller/fixture.ts";
import { CHART, helm, installChart, installedController } from "../harness/chart.ts";
import {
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
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { applySecret, patchSecret } from "../harness/secrets.ts";

const BUNDLES = resource("kubetrust.dev/v1alpha1", "SharedTrustBundle");
const NAMESPACES = resource("v1", "Namespace");
const CLUSTER_TRUST_BUNDLES = resource("certificates.k8s.io/v1beta1", "ClusterTrustBundle");
const LABEL = "kubetrust.dev/shared-trust-bundle";

const node = await createNode();
// Without the namespace controller, a deleted namespace stays terminating.
node.setFlags("kube-controller-manager", {
  controllers: "garbagecollector,clusterrole-aggregation",
  "leader-elect": "false",
});
const plane = await startControlPlane(node, {
  components: ["etcd", "kube-apiserver", "kube-controller-manager"],
});
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig: KUBECONFIG });
const pki = await inNamespace(client, "corporate-pki");
let chart = await installChart(node, ["controller.watchNamespace=kubetrust"]);
let controller = await chart.start("--shared-bundles");

const [a, b] = [makeAuthority("a"), makeAuthority("b")];
const inline = (...authorities) => [{ inline: pem(...authorities) }];
const from = (kind, name, key?) => ({ [kind]: { namespace: pki.namespace, name, key } });
const out = [{ configMap: { name: "out" } }];
const folder = scratch();
const fingerprints = (...holders) => holders.map(({ certificate }) => certificate.fingerprint).toSorted();

async function upgrade(...values) {
  await controller.stop();
  const sets = values.flatMap((each) => ["--set", each]);
  await ok(helm(node, ["upgrade", "kubetrust", CHART, "-n", "kubetrust", "--reuse-values", ...sets]));
  await until(() => client.list(BUNDLES), "the CRD");
  chart = await installedController(node);
  controller = await chart.start();
}

/** A namespace that the bundles of the test `team` select. */
async function namespaceOf(team, name = team) {
  const lab = await inNamespace(client, name);
  const label = (value) => client.mergePatch(NAMESPACES, { name }, { metadata: { labels: { team: value } } });
  await label(team);
  return {
    ...lab,
    label,
    holds: (text, target = "out") =>
      until(async () => (await lab.configMap(target)).data["ca.crt"] === text, `${name}/${target} to follow`),
    lacks: (target = "out") => until(async () => !(await lab.configMap(target)), `${name}/${target} to go`),
    edit: (patch, target = "out") => client.mergePatch(CONFIG_MAPS, { namespace: name, name: target }, patch),
  };
}

const declare = (name, sources, targets, more = {}) =>
  client.create(BUNDLES, {
    metadata: { name },
    spec: { sources, targets, namespaceSelector: { matchLabels: { team: name } }, ...more },
  });
const { reaches, patch } = pki;

const keytool = (...args) =>
  ok(run([join(dirname(realpathSync(program("java"))), "keytool"), "-J-XX:TieredStopAtLevel=1", ...args]));

/** The fingerprints that Java trusts in a store. */
async function trustedIn(base64, type) {
  const file = join(scratch(), "store");
  writeFileSync(file, base64, "base64");
  const listing = await keytool("-list", "-keystore", file, "-storetype", type, "-storepass", "changeit");
  const entries = [...listing.matchAll(/trustedCertEntry, \n.*\(SHA-256\): (.*)$/gm)];
  return entries.map(([, digest]) => digest.replaceAll(":", "").toLowerCase()).toSorted();
}

describe("with the flag, but without the CRD or its rights", () => {
  test("the controller is ready, says what it lacks, and gives a TrustBundle's truststore.jks a real store", async () => {
    const lab = await inNamespace(client, "kubetrust");
    const named = { [MANAGED_BY]: "TrustBundle/java" };
    await lab.putConfigMap("java", { "truststore.jks": "", other: "kept" }, named);
    const source = { metadata: { namespace: "kubetrust", name: "der" } };
    await client.apply(CONFIG_MAPS, { ...source, binaryData: { "ca.crt": a.certificate.der.toString("base64") } });
    const bundle = await lab.declare("TrustBundle", "java", {
      sources: [{ configMap: { name: "der" } }],
      targets: [{ configMap: { name: "java", key: "truststore.jks" } }, { secret: { name: "java" }, format: "pkcs12" }],
    });
    await reaches(bundle);
    await client.apply(CONFIG_MAPS, { ...source, binaryData: { "ca.crt": b.certificate.der.toString("base64") } });
    await reaches(bundle, "Current", /^2 CAs/);
    const { data, binaryData } = await lab.configMap("java");
    assert.deepEqual(data, { other: "kept" });
    assert.deepEqual(await trustedIn(binaryData["truststore.jks"], "JKS"), fingerprints(a, b));
    assert.deepEqual((await lab.secret("java")).data, { "truststore.p12": binaryData["truststore.jks"] });
    assert.equal((await controller.get("/readyz")).status, 200);
    assert.match(controller.stderr, /cannot follow sharedtrustbundles/);
  });

  test("a TrustBundle's key that holds PEM stays PEM whatever its name, until the target names a format", async () => {
    const lab = await inNamespace(client, "kubetrust");
    const holding = (text) => ({ "ca.pfx": text, "ca.bks": text });
    await lab.putConfigMap("released", holding(pem(a)), { [MANAGED_BY]: "TrustBundle/released" });
    const before = await lab.configMap("released");
    const targets = Object.keys(before.data).map((key) => ({ configMap: { name: "released", key } }));
    const bundle = await lab.declare("TrustBundle", "released", { sources: inline(a), targets });
    await until(async () => conditionOf(await lab.read(bundle)), "a status");
    assert.deepEqual(await lab.configMap("released"), before);
    await patch(bundle, { spec: { sources: inline(a, b) } });
    await reaches(bundle);
    assert.deepEqual((await lab.configMap("released")).data, holding(pem(a, b)));
    await patch(bundle, { spec: { targets: [{ configMap: { name: "released", key: "ca.pfx" }, format: "pkcs12" }] } });
    await reaches(bundle);
    const { data, binaryData } = await lab.configMap("released");
    assert.deepEqual([Object.keys(data), Object.keys(binaryData)], [["ca.bks"], ["ca.pfx"]]);
  });

  test("a key store with a private key is not replaced, and a kind of store that is not written is refused", async () => {
    const lab = await inNamespace(client, "kubetrust");
    const data = {};
    for (const type of ["pkcs12", "jks"]) {
      const store = ["-keystore", join(folder, type), "-storetype", type, "-storepass", "changeit"];
      await keytool("-genkeypair", "-keyalg", "EC", "-dname", "CN=app", "-keypass", "changeit", ...store);
      data[`keys.${type}`] = readFileSync(join(folder, type), "base64");
    }
    const metadata = { namespace: "kubetrust", name: "keys", annotations: { [MANAGED_BY]: "TrustBundle/keys" } };
    const before = await applySecret(client, { metadata, data });
    const targets = [...Object.keys(data), "store.bcfks"].map((key) => ({ secret: { name: "keys", key } }));
    const bundle = await lab.declare("TrustBundle", "keys", { sources: inline(a), targets });
    await reaches(bundle, "InvalidInput", /pkcs12 holds a private key.*jks holds a private key.*does not write/);
    assert.deepEqual(await lab.secret("keys"), before);
  });

  test("the flags of SharedTrustBundle are refused without it", async () => {
    const { status, stderr } = await kubetrust(["controller", "--source-namespace", "pki"]);
    assert.equal(status, 2);
    assert.match(stderr, /need --shared-bundles/);
  });
});

test("helm upgrade adds the resource, and only its sources' namespaces to the Secrets that can be read", async () => {
  await upgrade("sharedTrustBundles.enabled=true", "sharedTrustBundles.sourceNamespaces={corporate-pki}");
  const can = async (user, line) => (await node.kubectl(["auth", "can-i", "--as", user, ...line.split(" ")])).stdout;
  const account = "system:serviceaccount:kubetrust:kubetrust-controller";
  assert.equal(await can(account, "get secrets -n corporate-pki"), "yes\n");
  assert.equal(await can(account, "update secrets -n corporate-pki"), "no\n");
  assert.equal(await can(account, "get secrets -n kube-system"), "no\n");
  await ok(node.kubectl(["create", "clusterrolebinding", "tenant", "--clusterrole=admin", "--user=tenant"]));
  await until(async () => (await can("tenant", "create trustbundles")) === "yes\n", "aggregation");
  assert.equal(await can("tenant", "create sharedtrustbundles"), "no\n");
});

describe("with the narrowest rights", { concurrency: 4 }, () => {
  test("targets follow the selector, the spec and the source, with an overlap", async () => {
    const [first, outside] = [await namespaceOf("follow"), await namespaceOf("other", "outside")];
    await pki.putSecret("follow", tlsData(a));
    const target = { configMap: { name: "out" }, labels: { tier: "1", old: "x" }, annotations: { note: "hello" } };
    const store = { configMap: { name: "out" }, format: "pkcs12" };
    const bundle = await declare("follow", [from("secret", "follow")], [target, store]);
    await reaches(bundle, "Current", /^1 CA in 1 namespace$/);
    const { metadata, data } = await first.configMap("out");
    assert.deepEqual(data, { "ca.crt": pem(a) });
    assert.deepEqual([metadata.labels.tier, metadata.annotations.note], ["1", "hello"]);
    assert.equal(await outside.configMap("out"), undefined);

    const second = await namespaceOf("follow", "follow-2");
    await second.holds(pem(a));
    await pki.putSecret("follow", tlsData(b));
    for (const each of [first, second]) await each.holds(pem(b, a));
    const stored = (await second.configMap("out")).binaryData["truststore.p12"];
    assert.deepEqual(await trustedIn(stored, "PKCS12"), fingerprints(a, b));

    await first.edit({ metadata: { labels: { mine: "kept" } } });
    await patch(bundle, { spec: { overlap: "2s", targets: [{ ...target, labels: { tier: "2" } }] } });
    await first.holds(pem(b));
    const changed = await first.configMap("out");
    assert.deepEqual([changed.metadata.labels.tier, changed.metadata.labels.mine], ["2", "kept"]);
    assert.deepEqual([changed.metadata.labels.old, changed.binaryData], [undefined, undefined]);

    await second.label("other");
    await second.lacks();
    await patch(bundle, { spec: { targets: [{ configMap: { name: "renamed" } }] } });
    await first.holds(pem(b), "renamed");
    await first.lacks();
    const { status } = await reaches(bundle, "Current", /^1 CA in 1 namespace$/);
    assert.deepEqual(status.namespaces, { selected: 1, current: 1, failed: 0 });
    assert.equal(await controller.metric('kubetrust_sharedtrustbundle_namespaces{name="follow",state="current"'), 1);
  });

  test("a target that is edited, unlabelled or deleted is repaired, until that becomes a fight", async () => {
    const lab = await namespaceOf("repair");
    const bundle = await declare("repair", inline(a), out);
    await lab.holds(pem(a));
    await client.delete(CONFIG_MAPS, { namespace: "repair", name: "out" });
    await lab.holds(pem(a));
    await lab.edit({ metadata: { labels: { [LABEL]: null } } });
    await until(async () => (await lab.configMap("out")).metadata.labels[LABEL], "the label");
    for (let round = 0; round < 4; round++) {
      await lab.holds(pem(a));
      await lab.edit({ data: { "ca.crt": pem(b) } });
    }
    await reaches(bundle, "Conflict", /is not as declared/);
    await lab.holds(pem(b));
    await patch(bundle, { spec: { sources: inline(a, b) } });
    await lab.holds(pem(a, b));
    assert.equal(conditionOf(await reaches(bundle), "Conflict").status, "False");
  });

  test("what it did not make is neither overwritten nor deleted, whatever its labels say", async () => {
    const [served, own, copied] = await Promise.all(
      ["a", "b", "c"].map((id) => namespaceOf("foreign", `foreign-${id}`)),
    );
    const marks = { labels: { [LABEL]: "foreign" }, annotations: { [MANAGED_BY]: "SharedTrustBundle/foreign" } };
    const create = ({ namespace }, name, { labels, annotations }) =>
      client.create(CONFIG_MAPS, { metadata: { namespace, name, labels, annotations }, data: { "ca.crt": "mine" } });
    await copied.label("none");
    const untouched = [await create(own, "out", marks), await create(served, "forged", marks)];
    const bundle = await declare("foreign", inline(a), out);
    await served.holds(pem(a));
    const { metadata } = await served.configMap("out");
    untouched.push(await create(copied, "out", metadata), await create(served, "copy", metadata));
    await copied.label("foreign");
    const failed = await reaches(bundle, "ForeignObject", /^2 namespaces failed, first foreign-b: .*did not make it/);
    assert.deepEqual(failed.status.namespaces, { selected: 3, current: 1, failed: 2 });
    assert.equal(conditionOf(failed, "Conflict").status, "True");

    const selector = {
      matchExpressions: [{ key: "kubernetes.io/metadata.name", operator: "In", values: ["foreign-a"] }],
    };
    const rival = await declare("rival", inline(b), out, { namespaceSelector: selector });
    await reaches(rival, "ForeignObject", /belongs to SharedTrustBundle foreign/);
    await served.holds(pem(a));
    await patch(bundle, { spec: { targets: [{ configMap: { name: "elsewhere" } }] } });
    await reaches(bundle, "Current", /3 namespaces/);
    await served.holds(pem(b));
    for (const object of untouched) assert.deepEqual(await pki.read(object), object);

    await patch(bundle, { spec: { targets: out } });
    await reaches(bundle, "ForeignObject", /^3 namespaces/);
    await client.delete(CONFIG_MAPS, untouched[0].metadata);
    await own.holds(pem(a));
  });

  test("a target never takes the place of a source, not even while that is being replaced", async () => {
    const lab = await namespaceOf("namesake");
    await pki.putConfigMap("namesake", { "ca.crt": pem(a) });
    const values = [lab.namespace, pki.namespace];
    const namespaceSelector = { matchExpressions: [{ key: "kubernetes.io/metadata.name", operator: "In", values }] };
    const targets = [{ configMap: { name: "namesake" } }];
    const bundle = await declare("namesake", [from("configMap", "namesake")], targets, { namespaceSelector });
    await lab.holds(pem(a), "namesake");
    await client.delete(CONFIG_MAPS, { namespace: pki.namespace, name: "namesake" });
    await patch(bundle, { spec: { overlap: "0" } });
    await until(async () => conditionOf(await pki.read(bundle)).observedGeneration === 2, "every namespace's pass");
    assert.equal(await pki.configMap("namesake"), undefined);
    await pki.putConfigMap("namesake", { "ca.crt": pem(b) });
    await lab.holds(pem(b), "namesake");
    await reaches(bundle, "InvalidInput", /^1 namespace failed, corporate-pki: .*both a source and a target/);
  });

  test("a TrustBundle leaves a shared target alone, whatever its annotation says", async () => {
    const lab = await namespaceOf("both", "kubetrust");
    await reaches(await declare("both", inline(a), out));
    const own = await lab.declare("TrustBundle", "both", { sources: inline(b), targets: out });
    await until(async () => conditionOf(await lab.read(own)), "a status");
    assert.match(conditionOf(await lab.read(own)).message, /belongs to SharedTrustBundle both \(fix: give/);
    await lab.edit({ metadata: { annotations: { [MANAGED_BY]: "SharedTrustBundle/both,TrustBundle/both" } } });
    await patch(own, { spec: { overlap: "0" } });
    await reaches(own, "NotPermitted", /belongs to SharedTrustBundle both/);
    assert.deepEqual((await lab.configMap("out")).data, { "ca.crt": pem(a) });
    await client.delete(resourceOf(own), { namespace: "kubetrust", name: "both" });
  });

  test("a key that a tenant adds outlives the target, and an immutable target is reported", async () => {
    const [lab, frozen] = [await namespaceOf("added"), await namespaceOf("added", "frozen")];
    const bundle = await declare("added", inline(a), out, { overlap: "0" });
    await reaches(bundle);
    await lab.edit({ data: { mine: "kept" } });
    await frozen.edit({ immutable: true });
    await until(async () => !(await lab.configMap("out")).metadata.ownerReferences, "the owner to go");
    await patch(bundle, { spec: { sources: inline(b) } });
    await reaches(bundle, "ImmutableTarget", /^1 namespace failed, frozen: /);
    await lab.holds(pem(b));
    await patch(bundle, { spec: { targets: [...out, { configMap: { name: "out", key: "mine" } }] } });
    await reaches(bundle, "ForeignObject", /has a key mine that this bundle did not write/);
    await patch(bundle, { spec: { namespaceSelector: { matchLabels: { team: "nobody" } } } });
    await reaches(bundle, "Current", /0 namespaces/);
    const { data, metadata } = await lab.configMap("out");
    assert.deepEqual([data, metadata.labels, metadata.annotations], [{ mine: "kept" }, undefined, undefined]);
    assert.equal(await frozen.configMap("out"), undefined);
  });

  test("a terminating namespace is passed over, and one that refuses the write holds up no other", async () => {
    const [ending, full, fine] = await Promise.all(["a", "b", "c"].map((id) => namespaceOf("odd", `odd-${id}`)));
    await client.delete(NAMESPACES, { name: ending.namespace });
    const quotas = resource("v1", "ResourceQuota");
    const hard = { configmaps: "0" };
    const quota = await client.create(quotas, {
      metadata: { namespace: full.namespace, name: "none" },
      spec: { hard },
    });
    await client.replace(quotas, { ...quota, status: { hard, used: hard } }, { subresource: "status" });
    const probe = { metadata: { namespace: full.namespace, name: "probe" } };
    await until(
      () => assert.rejects(client.create(CONFIG_MAPS, probe, { dryRun: true })).then(() => true),
      "the quota",
    );
    const bundle = await declare("odd", inline(a), out);
    const { status } = await reaches(bundle, "RequestFailed", /odd-b: .*exceeded quota/);
    assert.deepEqual(status.namespaces, { selected: 2, current: 1, failed: 1 });
    await fine.holds(pem(a));
    await client.delete(quotas, { namespace: full.namespace, name: "none" });
    await reaches(bundle, "Current", /2 namespaces/);
  });

  test("Kubernetes' own ConfigMaps are never written, nor Secrets unless the installation allows it", async () => {
    const [open, system] = [await namespaceOf("system", "kube-public"), await namespaceOf("system", "kube-system")];
    const before = await system.configMap("extension-apiserver-authentication");
    const names = ["kube-root-ca.crt", "cluster-info", "extension-apiserver-authentication", "out"];
    const targets = [...names.map((name) => ({ configMap: { name } })), { secret: { name: "out" } }];
    const failed = await reaches(await declare("system", inline(a), targets), "NotPermitted", /secretTargets/);
    assert.equal(failed.status.failures.filter(({ message }) => /belongs to Kubernetes/.test(message)).length, 2);
    assert.deepEqual(await system.configMap("extension-apiserver-authentication"), before);
    for (const name of names.slice(0, 2)) assert.equal(await open.configMap(name), undefined);
    await open.holds(pem(a));
  });

  test("only certificates leave a source, and while one is unreadable a new namespace gets the last CAs", async () => {
    const lab = await namespaceOf("leak");
    await (await inNamespace(client, "kubetrust")).putSecret("unlisted", tlsData(b));
    const mixed = `hunter2\n${formatPrivateKey(a.key)}${pem(a)}`;
    await pki.putSecret("mixed", { ...tlsData(a), "tls.crt": mixed, token: "hunter2" });
    const bundle = await declare("leak", [from("secret", "mixed")], out, { overlap: "0" });
    await lab.holds(pem(a));
    const seen = [];
    for (const [source, reason] of [
      [from("secret", "mixed", "token"), "SourceUnreadable"],
      [from("secret", "mixed", "tls.key"), "SourceUnreadable"],
      [{ secret: { namespace: "kubetrust", name: "unlisted" } }, "NotPermitted"],
    ]) {
      await patch(bundle, { spec: { sources: [source] } });
      seen.push(await reaches(bundle, reason));
    }
    await (await namespaceOf("leak", "leak-2")).holds(pem(a));
    await lab.holds(pem(a));
    const { items: events } = await client.list(resource("v1", "Event"), { namespace: "default" });
    assert.ok(events.some(({ message }) => /unlisted is not in a source namespace/.test(message)));
    const visible = JSON.stringify([seen, events, await lab.configMap("out"), controller.stderr]);
    for (const secret of ["hunter2", formatPrivateKey(a.key).split("\n")[2]]) assert.ok(!visible.includes(secret));
  });

  test("PKCS#7 is a source, and the public CAs are one too, with an overlap but no copy in the status", async () => {
    const lab = await namespaceOf("public");
    writeFileSync(join(folder, "a.pem"), pem(a));
    const convert = ["crl2pkcs7", "-nocrl", "-certfile", "a.pem", "-outform", "der", "-out", "a.p7b"];
    await ok(run(["openssl", ...convert], { cwd: folder }));
    const data = { "chain.p7b": readFileSync(join(folder, "a.p7b"), "base64") };
    await client.create(SECRETS, { metadata: { namespace: pki.namespace, name: "p7b" }, data });
    const own = from("secret", "p7b", "chain.p7b");
    const bundle = await declare("public", [{ publicCAs: true }, own], out);
    const { status } = await reaches(bundle);
    assert.deepEqual(status.publicCAs, { version: `Node.js ${process.version}`, count: rootCertificates.length });
    assert.ok(JSON.stringify(status).length < 2000);
    const before = await lab.configMap("out");
    const digests = (text) => parseCertificates(text, "PEM").map(({ fingerprint }) => fingerprint);
    assert.deepEqual(digests(before.data["ca.crt"]), [
      ...digests(pem(a)),
      ...digests(rootCertificates.join("\n")).sort(),
    ]);

    await patch(bundle, { spec: { sources: [own] } });
    const { leftAt, dropAt } = (await reaches(bundle)).status.publicCAs;
    assert.equal(Date.parse(dropAt) - Date.parse(leftAt), 7 * 86_400_000);
    assert.deepEqual(await lab.configMap("out"), before);
    await patch(bundle, { spec: { overlap: "3s" } });
    await lab.holds(pem(a));
  });

  test("a spec that cannot be meant is refused, and a faulty target keeps the objects that it had", async () => {
    const refused = (pattern, ...args) => assert.rejects(declare(...args), pattern);
    await refused(/at most 63/, "x".repeat(64), inline(a), out, { namespaceSelector: {} });
    await refused(/namespace: Required/, "schema", [{ secret: { name: "x" } }], out);
    await refused(/exactly one of/, "schema", [{ publicCAs: true, inline: pem(a) }], out);
    await refused(/begins with/, "schema", inline(a), [{ clusterTrustBundle: { name: "x", signerName: "a.b/c" } }]);
    const namespaceSelector = { matchExpressions: [{ key: "team", operator: "NotIn" }] };
    await refused(/need values/, "schema", inline(a), out, { namespaceSelector });

    const lab = await namespaceOf("schema");
    const bundle = await declare("schema", inline(a), out);
    await reaches(bundle);
    const before = await lab.configMap("out");
    const many = Array.from({ length: 6 }, (_, index) => ({ configMap: { name: "out", key: `${index}.crt` } }));
    for (const [message, targets, sources = inline(b)] of [
      [/two targets write/, [...out, ...out]],
      [/not a name that Kubernetes accepts/, [{ ...out[0], labels: { "two words": "x" } }]],
      [/set by kubetrust itself/, [{ ...out[0], labels: { [LABEL]: "other" } }]],
      [/limit of 1 MiB/, many, [{ publicCAs: true }]],
    ]) {
      await patch(bundle, { spec: { targets, sources } });
      await reaches(bundle, "InvalidInput", message);
    }
    assert.deepEqual(await lab.configMap("out"), before);
  });
});

describe("with all rights", () => {
  test("where the API has no ClusterTrustBundles it says so, and it publishes in whichever version the API then has", async () => {
    await upgrade(
      "controller.watchNamespace=",
      "sharedTrustBundles.secretTargets=true",
      "sharedTrustBundles.signerNames={example.com/corp}",
    );
    const lab = await namespaceOf("published");
    const signed = { name: "example.com:corp:roots", signerName: "example.com/corp" };
    const targets = [...out, { clusterTrustBundle: { name: "corp" } }, { clusterTrustBundle: signed }];
    const bundle = await declare("published", [...inline(a), { publicCAs: true }], targets, { overlap: "0" });
    await reaches(bundle, "ApiNotServed", /has no ClusterTrustBundles/);
    assert.ok(await lab.configMap("out"));

    // As in an upgrade of Kubernetes, the API appears in one version, and then moves to another.
    for (const [version, authority] of [
      ["v1alpha1", b],
      ["v1beta1", a],
    ]) {
      const apiVersion = `certificates.k8s.io/${version}`;
      node.setFlags("kube-apiserver", {
        "feature-gates": "ClusterTrustBundle=true",
        "runtime-config": `${apiVersion}=true`,
      });
      await until(() => client.list(resource(apiVersion, "ClusterTrustBundle")), "the API");
      await reaches(bundle, "Current", /in 1 namespace and 2 ClusterTrustBundles/);
      await patch(bundle, { spec: { sources: [...inline(authority), { publicCAs: true }] } });
      await reaches(bundle);
    }
    const { data } = await lab.configMap("out");
    const specOf = async (name) => (await client.get(CLUSTER_TRUST_BUNDLES, { name }))?.spec;
    assert.deepEqual(await specOf(signed.name), { signerName: signed.signerName, trustBundle: data["ca.crt"] });
    await client.mergePatch(CLUSTER_TRUST_BUNDLES, { name: "corp" }, { spec: { trustBundle: pem(b) } });
    await until(async () => (await specOf("corp")).trustBundle === data["ca.crt"], "the repair");

    await client.create(CLUSTER_TRUST_BUNDLES, { metadata: { name: "theirs" }, spec: { trustBundle: pem(a) } });
    const own = { name: "kubernetes.io:kube-apiserver-serving:x", signerName: "kubernetes.io/kube-apiserver-serving" };
    const others = [{ name: "corp" }, { name: "theirs" }, own].map((clusterTrustBundle) => ({ clusterTrustBundle }));
    await patch(bundle, { spec: { sources: inline(b), targets: others } });
    await reaches(bundle, "NotPermitted", /belongs to Kubernetes.*theirs exists, and this bundle did not make it/);
    assert.deepEqual(await Promise.all(["corp", "theirs", signed.name].map(specOf)), [
      { trustBundle: pem(b) },
      { trustBundle: pem(a) },
      undefined,
    ]);

    // A leaf that has left the source is in its overlap, but must not hold up the CA that replaces it.
    await pki.putConfigMap("published", { "ca.crt": pem(b, makeCredential("leaf", a)) });
    const spec = { sources: [from("configMap", "published")], targets: others.slice(0, 1), overlap: "7d" };
    await patch(bundle, { spec });
    await reaches(bundle, "InvalidInput", /can hold only CAs/);
    await pki.putConfigMap("published", { "ca.crt": pem(b) });
    await reaches(bundle);
    await pki.putConfigMap("published", { "ca.crt": pem(a) });
    await until(async () => (await specOf("corp")).trustBundle === pem(a, b), "the next CA");
    await reaches(bundle);
  });

  test("a Secret is a target, and a private key that is put in it is never lost", async () => {
    const [lab, plain] = [await namespaceOf("secrets"), await namespaceOf("secrets", "secrets-2")];
    const bundle = await declare("secrets", inline(a), [{ secret: { name: "out" } }]);
    await reaches(bundle);
    assert.equal(await plain.secretText("out", "ca.crt"), pem(a));
    const key = formatPrivateKey(b.key);
    await patchSecret(client, { namespace: "secrets", name: "out" }, { stringData: { "ca.crt": key } });
    await reaches(bundle, "InvalidInput", /holds a private key/);
    await until(async () => !(await lab.secret("out")).metadata.ownerReferences, "the owner to go");
    await patch(bundle, { spec: { targets: out } });
    await reaches(bundle, "InvalidInput", /holds a private key/);
    assert.equal(await plain.secret("out"), undefined);
    assert.equal(await lab.secretText("out", "ca.crt"), key);
  });

  test("nothing is written at rest, not by a new leader either", async () => {
    await namespaceOf("rest");
    await reaches(await declare("rest", inline(a, b), [...out, { secret: { name: "out" }, format: "pkcs12" }]));
    const pattern =
      /^apiserver_request_total.*resource="(configmaps|secrets|events|\w*trustbundles)".*verb="(POST|PUT|PATCH|APPLY|DELETE)"/;
    const writes = async () =>
      (await client.text({ method: "GET", path: "/metrics" })).split("\n").filter((line) => pattern.test(line));
    await controller.stop();
    const before = await writes();
    assert.notDeepEqual(before, []);
    controller = await chart.start("--resync", "1s");
    const scopes = (await client.list(BUNDLES)).items.length * ((await client.list(NAMESPACES)).items.length + 2);
    const passes = () => controller.metric('kubetrust_reconciles_total{reconciler="SharedTrustBundle"');
    await until(async () => (await passes()) >= 3 * scopes, "three rounds");
    assert.deepEqual(await writes(), before);
    await controller.stop();
    controller = await chart.start();
  });

  test("deleting it deletes its targets, unless they are orphaned; then a new one of its name goes on with them", async () => {
    const lab = await namespaceOf("deleted");
    const targets = [...out, { clusterTrustBundle: { name: "deleted" } }];
    await reaches(await declare("deleted", inline(a), targets));
    const { uid } = (await lab.configMap("out")).metadata;
    // The garbage collector orphans only what it has seen, and its watch is slow to return after the API server's restarts.
    const ownerReferences = [{ apiVersion: "v1", kind: "ConfigMap", name: "absent", uid: "absent" }];
    await client.create(CONFIG_MAPS, { metadata: { namespace: "deleted", name: "garbage", ownerReferences } });
    await lab.lacks("garbage");
    await ok(node.kubectl(["delete", "sharedtrustbundle", "deleted", "--cascade=orphan"]));
    assert.equal((await lab.configMap("out")).metadata.ownerReferences, undefined);
    const bundle = await declare("deleted", inline(b), targets);
    await reaches(bundle);
    const { metadata, data } = await lab.configMap("out");
    assert.deepEqual([metadata.uid, data["ca.crt"]], [uid, pem(b)]);
    await client.delete(BUNDLES, { name: "deleted" });
    await lab.lacks();
    await until(async () => !(await client.get(CLUSTER_TRUST_BUNDLES, { name: "deleted" })), "the published one to go");
  });

  test("the manual's example works word for word", async () => {
    writeFileSync(join(folder, "corporate-ca.crt"), pem(a));
    const only = ({ heading }) => heading === "An example";
    const blocks = await runGuide("docs/guides/shared-bundles.md", { cwd: folder, env: { KUBECONFIG }, only });
    assert.match(blocks.at(-1).stdout, /corporate +True +Current +\d+ +\d+ +0 /);
    const { data, binaryData } = await (await inNamespace(client, "default")).configMap("trusted-cas");
    assert.ok(data["ca.crt"].startsWith(pem(a)) && binaryData["truststore.p12"]);
  });
});
