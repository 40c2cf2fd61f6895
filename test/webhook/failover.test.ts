// needs: control-plane, helm
// takes: 45s
// run by: test:long
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { inNamespace, pem } from "../controller/fixture.ts";
import { installChart } from "../harness/chart.ts";
import { API_ONLY, createNode, startControlPlane, startRequestLoop, until } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { startWebhookPod } from "../harness/webhook.ts";
import { configuration, serviceObject } from "../harness/webhook-objects.ts";

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const { client } = connect({ kubeconfig: node.path(node.adminKubeconfig) });
const chart = await installChart(node);
const start = () => chart.start("--lease-duration", "4s");
const replicas = [await start(), await start()];

async function leader() {
  const running = replicas.filter((each) => each.running);
  const leads = await Promise.all(running.map((each) => each.metric("kubetrust_leader")));
  const leaders = running.filter((_, index) => leads[index]);
  assert.equal(leaders.length, 1);
  return leaders[0];
}

const namespace = "failover";
const lab = await inNamespace(client, namespace);
await lab.create(serviceObject(namespace, "hook"));
const hook = await lab.create(
  configuration("Validating", "hook", namespace, [{ service: { namespace, name: "hook" } }]),
);
const certificate = await lab.declare("WebhookCertificate", "hook", { service: "hook", grace: "4s" });
await lab.reaches(certificate);
const pod = await startWebhookPod(client, { namespace, service: "hook", lag: 1000 });
const call = () => ({
  method: "POST",
  path: `/api/v1/namespaces/${namespace}/configmaps?dryRun=All`,
  json: { metadata: { name: "x" } },
});
await until(() => client.json({ ...call(), body: call().json }), "admission");

const storedCa = () => lab.secretText("webhook-serving-ca", "ca.crt");
const inPhase = (phase) =>
  until(async () => (await lab.secretText("webhook-serving-ca", "state.json")).includes(phase), `the phase ${phase}`);

/** A CA that lives longer than the spec allows is replaced. Gives the new one. */
async function rotate(caValidity) {
  await lab.patch(certificate, { spec: { caValidity } });
  await inPhase("published");
  return await storedCa();
}

async function assertCompleted(ca) {
  await until(async () => atob((await lab.read(hook)).webhooks[0].clientConfig.caBundle) === ca, "the new CA alone");
  await until(async () => !(await lab.reaches(certificate)).status.rotation, "the status");
  assert.equal(await storedCa(), ca, "the rotation was resumed, not started again");
  assert.ok(pod.served.at(-1).isSignedBy(parseCertificates(ca, "ca")[0]));
}

test("killing the leader in each phase of a rotation fails no call, and loses no overlap", async () => {
  const bundles = await inNamespace(client, "bundles");
  const [first, second] = [makeAuthority("first"), makeAuthority("second")];
  await bundles.putConfigMap("source", { "ca.crt": pem(first) });
  const spec = { sources: [{ configMap: { name: "source" } }], targets: [{ configMap: { name: "target" } }] };
  await bundles.reaches(await bundles.declare("TrustBundle", "bundle", spec));
  replicas.push(await start());
  const loop = await startRequestLoop(node, { call });

  const ca = await rotate("5y");
  (await leader()).kill();
  await bundles.putConfigMap("source", { "ca.crt": pem(second) });
  await inPhase("switched");
  (await until(leader, "one leader")).kill();
  await assertCompleted(ca);
  assert.deepEqual((await loop.stop()).failures, []);
  assert.ok(pod.calls.AdmissionReview > 20);
  assert.equal((await bundles.configMap("target")).data["ca.crt"], pem(second, first));
});

test("a restart of the API server in mid-rotation fails no webhook call, and ends no replica", async () => {
  const survivor = await until(leader, "one leader");
  const loop = await startRequestLoop(node, { call, interval: 200 });
  const ca = await rotate("2y");
  await plane.stop("kube-apiserver");
  await survivor.printed(/no longer leading/);
  await until(async () => (await survivor.get("/readyz")).status === 503, "it to be unready");
  assert.equal((await survivor.get("/healthz")).status, 200);
  await plane.start("kube-apiserver");
  await assertCompleted(ca);
  await loop.more(3);
  assert.deepEqual(
    (await loop.stop()).failures.filter((each) => /x509|verify certificate/.test(each)),
    [],
  );
  assert.equal(await until(leader, "one leader"), survivor);
});

test("SIGTERM hands the Lease over without waiting for it to run out", async () => {
  assert.equal((await (await leader()).stop()).status, 0);
  // With an hour's lease, only a release can let the second in.
  const first = await chart.start("--lease-duration", "1h");
  const second = await chart.start("--lease-duration", "1h");
  assert.match(second.stderr, /standing by/);
  const { status, stderr } = await first.stop();
  assert.equal(status, 0);
  assert.match(stderr, /"msg":"stopped"}\n$/);
  await second.printed(/"msg":"leading"/);
  await second.stop();
});
