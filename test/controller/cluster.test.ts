// needs: control-plane, helm, packed
// takes: 15s
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, describe, test } from "node:test";
import { DAY, later } from "../../src/core/base/duration.ts";
import { formatKubeconfig } from "../../src/core/kubeconfig/write.ts";
import { isConflict } from "../../src/system/kube/client.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS, resource, SECRETS } from "../../src/system/kube/resources.ts";
import { installedController } from "../harness/chart.ts";
import {
  API_ONLY,
  createNode,
  kubetrust,
  ok,
  repository,
  runGuide,
  scratch,
  startControlPlane,
} from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { serviceAccountKubeconfig } from "../harness/webhook.ts";
import { apiService, configuration, convertingCrd } from "../harness/webhook-objects.ts";
import { inNamespace, pem, tlsData } from "./fixture.ts";

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client, connection } = connect({ kubeconfig: KUBECONFIG });
const ca = makeAuthority("hook-ca");
const inDays = (days) => later(new Date(), days * DAY);
const command = (...args) => kubetrust(args, { env: { KUBECONFIG } });

async function setUp(namespace) {
  const lab = await inNamespace(client, namespace);
  const service = { namespace, name: "hook" };
  return {
    ...lab,
    service,
    leaf: (options = {}, issuer = ca) =>
      makeCredential("hook", issuer, { sans: [`hook.${namespace}.svc`], ...options }),
    tls: (name, data, annotations?) => lab.putSecret(name, data, annotations, "kubernetes.io/tls"),
    hook: (name, caBundle) => lab.create(configuration("Validating", name, "nowhere", [{ service, caBundle }])),
    async doctor(...flags) {
      const { status, stdout } = await command("doctor", "--cluster", "-n", namespace, "-o", "json", ...flags);
      const { findings } = JSON.parse(stdout);
      const short = findings.map(({ severity, code, subject }) => `${severity} ${code} ${subject.split(" ")[1]}`);
      return { status, findings, short: short.sort() };
    },
  };
}

describe("status and doctor with --cluster", { concurrency: 3 }, () => {
  test("sound Secrets and caBundles of every kind are listed, whoever manages them, and give no finding", async () => {
    const lab = await setUp("sound");
    const shortCa = makeAuthority("short", { notAfter: inDays(100) });
    const caBundle = btoa(pem(ca));
    await lab.tls("hook", tlsData(lab.leaf()), { "cert-manager.io/certificate-name": "hook" });
    await lab.tls("web", tlsData(makeCredential("web", shortCa), shortCa));
    await lab.putSecret("opaque", { password: "hunter2" });
    await lab.hook("sound", caBundle);
    await lab.create(convertingCrd("sound.example.com", { service: lab.service, caBundle }));
    await lab.create(apiService("sound.example.org", { service: lab.service, caBundle }));
    const json = await ok(command("status", "--cluster", "-n", "sound", "-o", "json"));
    const { secrets, caBundles } = JSON.parse(json);
    assert.deepEqual(
      secrets.map(({ name, managedBy }) => [name, managedBy]),
      [
        ["hook", "cert-manager"],
        ["web", null],
      ],
    );
    assert.equal(Date.parse(secrets[1].effectiveExpirationDate), shortCa.certificate.notAfter.getTime());
    const fingerprints = caBundles.map((each) => each.certificateAuthorities[0].fingerprint);
    assert.deepEqual(fingerprints, Array(3).fill(ca.certificate.fingerprint));
    assert.doesNotMatch(json, /PRIVATE|LS0t|hunter2/);
    const table = await ok(command("status", "--cluster"));
    assert.match(table, /^sound\/hook +CN=hook .* 364d +same +cert-manager$/m);
    assert.match(table, /^APIService v1.sound.example.org +CN=hook-ca /m);
    assert.deepEqual(await lab.doctor(), { status: 0, findings: [], short: [] });
    const soon = ["warning expires-soon sound/web"];
    assert.deepEqual((await lab.doctor("--horizon", "200d")).short, soon);
  });

  test("each fault of a Secret or a caBundle is named", async () => {
    const lab = await setUp("broken");
    const other = (options) => makeCredential("other", ca, options);
    await lab.tls("expired", tlsData(other({ notBefore: inDays(-9), notAfter: inDays(-1) })));
    await lab.tls("early", tlsData(other({ notBefore: inDays(1) })));
    await lab.tls("soon", tlsData(other({ notBefore: inDays(-90), notAfter: inDays(2) })));
    await lab.tls("mixed", { ...tlsData(other({})), "tls.crt": pem(other({})) });
    await lab.tls("twice", { "tls.crt": btoa(pem(other({}))), "tls.key": "" });
    await lab.hook("empty", undefined);
    await lab.hook("placeholder", "Cg==");
    await lab.hook("ended", btoa(pem(makeAuthority("ended", { notBefore: inDays(-9), notAfter: inDays(-1) }))));
    await lab.create(apiService("broken.example.org", { service: lab.service, insecureSkipTLSVerify: true }));
    const { status, short } = await lab.doctor();
    assert.equal(status, 1);
    assert.deepEqual(short, [
      "error expired broken/expired",
      "error expired ended",
      "error key-mismatch broken/mixed",
      "error missing empty",
      "error not-yet-valid broken/early",
      "error unreadable broken/twice",
      "error unreadable placeholder",
      "warning expires-soon broken/soon",
      "warning insecure-skip-verify v1.broken.example.org",
    ]);
    assert.match(await ok(command("status", "--cluster", "-n", "broken")), /^broken\/twice +\(unreadable\)/m);
  });

  test("a caBundle that does not trust its Service's Secret is found, and the printed fix cures it", async () => {
    const lab = await setUp("drift");
    await lab.tls("serving", tlsData(lab.leaf()));
    await lab.hook("drift", btoa(pem(makeAuthority("hook-ca"))));
    const { short, findings } = await lab.doctor();
    assert.deepEqual(short, ["error unknown-authority drift"]);
    await ok(command(...findings[0].fix.split(" ").slice(1)));
    assert.deepEqual((await lab.doctor()).short, []);
  });

  test("a kind that may not be listed is reported, never taken for empty", async () => {
    await setUp("limited");
    await ok(node.kubectl(["create", "serviceaccount", "nobody", "-n", "limited"]));
    const kubeconfig = await serviceAccountKubeconfig(node, "limited", "nobody");
    for (const name of ["status", "doctor"]) {
      const { status, stdout, stderr } = await command(name, "--cluster", "--kubeconfig", kubeconfig);
      assert.equal(status, name === "status" ? 1 : 0);
      assert.match(stdout, /Not checked:/);
      assert.match(
        stdout + stderr,
        name === "status" ? /cannot list secrets.*forbidden/ : /secrets: listing is forbidden/,
      );
    }
  });

  test("flags of the other mode are refused", async () => {
    for (const line of ["status -n a", "status --cluster --root /", "doctor --cluster -o html"]) {
      assert.equal((await command(...line.split(" "))).status, 2, line);
    }
  });
});

describe("the API client", { concurrency: 3 }, () => {
  test("a lost race, an absent object and an unknown kind are told apart, and a refusal quotes no data", async () => {
    await setUp("client");
    const metadata = { namespace: "client", name: "a" };
    const first = await client.create(CONFIG_MAPS, { metadata });
    await assert.rejects(client.create(CONFIG_MAPS, { metadata }), isConflict);
    await client.replace(CONFIG_MAPS, { ...first, data: { a: "ü" } });
    await assert.rejects(client.replace(CONFIG_MAPS, first), isConflict);
    await assert.rejects(client.delete(CONFIG_MAPS, first.metadata), isConflict);
    assert.deepEqual(
      [await client.delete(CONFIG_MAPS, metadata), await client.delete(CONFIG_MAPS, metadata)],
      [true, false],
    );
    assert.equal(await client.get(CONFIG_MAPS, metadata), undefined);
    await assert.rejects(client.get(resource("absent.example.com/v1", "Thing"), metadata), { status: 404 });
    const labels = { a: tlsData(ca)["tls.key"] };
    await assert.rejects(
      client.create(SECRETS, { metadata: { ...metadata, labels } }),
      /Invalid value: "\[redacted\] \(HTTP 422\)$/,
    );
  });

  async function tokenFor(namespace) {
    await setUp(namespace);
    await ok(node.kubectl(["create", "serviceaccount", "me", "-n", namespace]));
    return (await ok(node.kubectl(["create", "token", "me", "-n", namespace]))).trim();
  }
  const whoAmI = async (as) => {
    const path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    const body = { apiVersion: "authentication.k8s.io/v1", kind: "SelfSubjectReview" };
    return (await as.json({ method: "POST", path, body })).status.userInfo.username;
  };

  test("in a pod it uses the mounted token, and reads it again once it is refused", async () => {
    const folder = scratch();
    const files = { token: "stale", "ca.crt": connection.ca, namespace: "pod\n" };
    for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text);
    const env = { HOME: folder, KUBERNETES_SERVICE_HOST: node.address, KUBERNETES_SERVICE_PORT: "6443" };
    const pod = connect({}, env, folder);
    await assert.rejects(whoAmI(pod.client), { status: 401 });
    writeFileSync(join(folder, "token"), await tokenFor("pod"));
    assert.equal(await whoAmI(pod.client), `system:serviceaccount:${pod.namespace}:me`);
  });

  test("a credential plugin is run, and its output never reaches an error", async () => {
    const apiVersion = "client.authentication.k8s.io/v1";
    const withPlugin = (output) => {
      const kubeconfig = join(scratch(), "config");
      const cluster = { server: connection.server, "certificate-authority-data": btoa(connection.ca) };
      const config = {
        clusters: [{ name: "c", cluster }],
        users: [{ name: "u", user: { exec: { apiVersion, command: "echo", args: [output] } } }],
        contexts: [{ name: "x", context: { cluster: "c", user: "u" } }],
      };
      writeFileSync(kubeconfig, JSON.stringify(config));
      return connect({ kubeconfig }).client;
    };
    const credential = JSON.stringify({
      apiVersion,
      kind: "ExecCredential",
      status: { token: await tokenFor("plugin") },
    });
    assert.equal(await whoAmI(withPlugin(credential)), "system:serviceaccount:plugin:me");
    await assert.rejects(whoAmI(withPlugin("hunter2")), /did not print an ExecCredential$/);
  });
});

test("docs/reference/controller.md works as it is written", async () => {
  const lab = await inNamespace(client, "clusters-demo");
  await inNamespace(client, "my-operator");
  const named = makeCredential("api", ca, { sans: ["api.example.com"] });
  await lab.putConfigMap("kube-root-ca.crt", { "ca.crt": connection.ca });
  await lab.putSecret("api-corp-tls", tlsData(named, ca));
  const credential = { token: "t" };
  const config = { clusterName: "c", server: "https://api.example.com", authorities: connection.ca, credential };
  await lab.putSecret("bootstrap-kubeconfig", { kubeconfig: formatKubeconfig({ ...config, userName: "u" }) });
  let controller;
  const before = async ({ heading }) => {
    if (heading !== "Install") controller ??= await (await installedController(node)).start();
  };
  const env = { KUBECONFIG, IMAGE: "registry.example.com/kubetrust" };
  const blocks = await runGuide("docs/reference/controller.md", { cwd: repository, env, before });
  assert.match(blocks.at(-1).stdout, /my-operator\/manager-serving-cert .* kubetrust\n[\s\S]*no findings/);
  assert.match((await lab.configMap("demo-trust")).data.config, /99-worker-kubetrust/);
  await controller.stop();
});
