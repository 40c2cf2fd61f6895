// needs: control-plane, helm
// takes: 60s
// run by: test:long
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { listTargets, reconcileWebhook } from "../../src/features/webhook/ensure.ts";
import { certificatesIn } from "../../src/features/webhook/plan/secrets.ts";
import { webhookSettings } from "../../src/features/webhook/plan/settings.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { resource, SECRETS, SERVICES, VALIDATING_WEBHOOKS } from "../../src/system/kube/resources.ts";
import { inNamespace, resourceOf } from "../controller/fixture.ts";
import { CERTIFICATES, installCertManagerCrds, startCertManager } from "../harness/cert-manager.ts";
import { installChart } from "../harness/chart.ts";
import {
  API_ONLY,
  cli,
  createNode,
  kubetrust,
  ok,
  program,
  repository,
  run,
  scratch,
  spawnKubetrust,
  startControlPlane,
  startRequestLoop,
  until,
} from "../harness/lab.ts";
import {
  admissionCall,
  clusterApi,
  conversionCall,
  ingressNginx,
  issuer,
  kubebuilder,
  metalLb,
  objectsOf,
  stream,
} from "../harness/operator-shapes.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { deleteSecret } from "../harness/secrets.ts";
import { serviceAccountKubeconfig, startWebhookPod } from "../harness/webhook.ts";
import { base64, INJECT, pairAt, SECRET_NAME, secretObject } from "../harness/webhook-objects.ts";

const node = await createNode();
node.setFlags("kube-apiserver", { "enable-admission-plugins": "OwnerReferencesPermissionEnforcement" });
node.setFlags("kube-controller-manager", { controllers: "garbagecollector", "leader-elect": "false" });
const plane = await startControlPlane(node, { components: API_ONLY });
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig: KUBECONFIG });
await installCertManagerCrds(client);
// It starts after the CRDs exist, because it looks for new kinds only every 30 seconds.
const collector = await startControlPlane(node, { components: ["kube-controller-manager"] });
after(() => collector.stop().then(() => plane.stop()));
await (await installChart(node, ["controller.fromCertManager=true"])).start();

const GRACE = ["--grace", "4s"];
const RENEWER = ["--with-renewer", "--image", "kubetrust"];
const install = (objects, ...flags) =>
  kubetrust(["webhook", "install", ...flags], { stdin: stream(objects), env: { KUBECONFIG } });
const apply = (stdin, ...flags) => ok(node.kubectl(["apply", "--validate=false", ...flags, "-f", "-"], { stdin }));

/** Short ways to act on the operator in one namespace, whose pod mounts `secret`. */
function operator(t, namespace, secret, { keys, converts = true } = {}) {
  const read = (name = secret) => client.get(SECRETS, { namespace, name });
  const targets = async () => (await listTargets(client)).filter(({ service }) => service === `${namespace}/hook`);
  const flags = ["-n", namespace, "--service", "hook", "--secret", secret, "--ca-secret", "hook-serving-ca", ...GRACE];
  const certificates = async () => (await client.list(CERTIFICATES, { namespace })).items;
  return {
    read,
    targets,
    certificates,
    ensure: (...more) => kubetrust(["webhook", "ensure", ...flags, ...more], { env: { KUBECONFIG } }),
    versions: async () =>
      [
        ...[await read(), await read("hook-serving-ca"), ...(await certificates())].map((each) => each?.metadata),
        ...(await targets()),
      ].map((each) => each?.resourceVersion),
    /** Starts the pod, and then calls it until `finish`, which requires that no call failed. */
    async call() {
      const pod = await startWebhookPod(client, { namespace, service: "hook", secret, keys, lag: 1000 });
      t.after(pod.stop);
      const calls = [admissionCall(namespace), ...(converts ? [conversionCall(namespace)] : [])];
      const answers = async () => {
        for (const call of calls) await client.json({ ...call, body: call.json });
        return pod.calls.AdmissionReview > 0 && (!converts || pod.calls.ConversionReview > 0);
      };
      await until(answers, `the webhook of ${namespace}`);
      const loop = await startRequestLoop(node, { call: (index) => calls[index % calls.length], interval: 200 });
      return { pod, loop, finish: async () => assert.deepEqual((await loop.stop()).failures, []) };
    },
    /** Runs a renewer of the manifests with its own arguments and rights. */
    async renewer(service = "hook") {
      const name = `${service}-cert-renewer`;
      const { spec } = await client.get(resource("apps/v1", "Deployment"), { namespace, name });
      const args = spec.template.spec.containers[0].args.filter((each) => !each.startsWith("--listen"));
      const env = { KUBECONFIG: await serviceAccountKubeconfig(node, namespace, name) };
      const process = spawnKubetrust(args, { env, log: `${namespace}-${name}` });
      t.after(() => process.stop());
      return process;
    },
    settled: () =>
      until(async () => {
        const ca = (await read("hook-serving-ca")).data["ca.crt"];
        const isAlone = (await targets()).every(({ caBundle, injector }) => caBundle === ca && !injector);
        return isAlone && (await read()).data["ca.crt"] === ca;
      }, `the targets of ${namespace} to trust only kubetrust's CA`),
  };
}

const finishRotation = ({ ensure }) =>
  until(async () => (await ok(sleep(4000).then(() => ensure()))).includes("to renew"), "the old CA to be dropped");

/** Helm in a folder that has these objects as ./chart, and the post-renderer of the manual. */
function helmWithChart(objects, namespace) {
  const folder = scratch("helm");
  const write = (path, text, mode?) => {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), text, { mode });
  };
  write("chart/Chart.yaml", "apiVersion: v2\nname: ingress\nversion: 1.0.0\n");
  write("chart/templates/all.yaml", stream(objects));
  const manual = readFileSync(join(repository, "docs/guides/converting.md"), "utf8");
  write("plugins/kubetrust/plugin.yaml", /```yaml\n(apiVersion: v1\ntype: postrenderer[^`]*)```/.exec(manual)[1]);
  write("bin/kubetrust", `#!/bin/sh\nexec "${process.execPath}" "${cli}" "$@"\n`, 0o755);
  const env = {
    KUBECONFIG,
    HOME: folder,
    HELM_PLUGINS: join(folder, "plugins"),
    PATH: `${folder}/bin:${process.env.PATH}`,
  };
  return (...args) => ok(run([program("helm"), ...args, "-n", namespace], { env, cwd: folder }));
}

describe("unchanged manifests", { concurrency: 2 }, () => {
  test("four shapes are applied at once, and serve; and a later install applies over what ensure wrote", async (t) => {
    const off = { args: ["--disable-cert-rotation"] };
    const input = [...kubebuilder("kb"), ...clusterApi("capi"), ...ingressNginx("nginx"), ...metalLb("lb", off)];
    await apply(await ok(install(input, "--take-over")), "--server-side");
    const operators = [
      operator(t, "kb", "webhook-server-cert"),
      operator(t, "capi", "hook-cert"),
      operator(t, "nginx", "admission", { keys: ["cert", "key"], converts: false }),
      operator(t, "lb", "webhook-cert"),
    ];
    for (const each of operators) await (await each.call()).finish();

    // No flag names the keys: the CA's Secret remembers them.
    const nginx = operators[2];
    await deleteSecret(client, { namespace: "nginx", name: "admission" });
    await ok(nginx.ensure());
    const { data } = await nginx.read();
    assert.deepEqual([data.cert, data.key, data.ca], [data["tls.crt"], data["tls.key"], data["ca.crt"]]);

    // After this, ensure has written both Secrets and the target. The next install changes all three.
    await ok(nginx.ensure("--ca-validity", "5y"));
    await finishRotation(nginx);
    const next = await ok(
      install(ingressNginx("nginx"), "--take-over", "--ca-validity", "2y", "--key-type", "ECDSA-P384"),
    );
    await apply(next, "--server-side");
    assert.equal(certificatesIn((await nginx.targets())[0].caBundle).length, 2);
  });

  test("Helm installs and upgrades through the post-renderer of the manual, and runs no hook Job", async (t) => {
    const objects = ingressNginx("charted").slice(1);
    for (const each of objects) {
      each.metadata.namespace = undefined;
      if (/admission/.test(each.metadata.name))
        each.metadata.annotations = { "helm.sh/hook": "pre-install,pre-upgrade" };
    }
    const helm = helmWithChart(objects, "charted");
    const release = ["ingress", "./chart", "--post-renderer", "kubetrust", "--timeout", "20s"];
    await helm("install", ...release, "--create-namespace");
    const lab = operator(t, "charted", "admission", { keys: ["cert", "key"], converts: false });
    const calls = await lab.call();
    const before = await lab.read();
    await helm("upgrade", ...release);
    await calls.finish();
    assert.deepEqual([await lab.read(), (await helm("get", "hooks", "ingress")).trim()], [before, ""]);
    assert.equal(await helm("get", "manifest", "ingress", "--revision=1"), await helm("get", "manifest", "ingress"));
  });

  test("Helm keeps a Secret that only the take-over's output names", async () => {
    const helm = helmWithChart(kubebuilder("kept").slice(1), "kept");
    const release = ["kept", "./chart", "--post-renderer", "kubetrust"];
    const uid = async () =>
      (await client.get(SECRETS, { namespace: "kept", name: "metrics-server-cert" }))?.metadata.uid;
    await helm("install", ...release, "--create-namespace", "--post-renderer-args", "--from-cert-manager");
    assert.match(await helm("get", "manifest", "kept"), /kind: Secret/);
    const before = await uid();
    await helm("upgrade", ...release);
    assert.doesNotMatch(await helm("get", "manifest", "kept"), /kind: Secret/);
    assert.deepEqual([typeof before, await uid()], ["string", before]);
  });
});

describe("the controller, given converted manifests", { concurrency: 2 }, () => {
  const WEBHOOK_CERTIFICATES = resource("kubetrust.dev/v1alpha1", "WebhookCertificate");
  const reports = (namespace, pattern) =>
    until(async () => {
      const { status } = await client.get(WEBHOOK_CERTIFICATES, { namespace, name: "hook" });
      return status?.conditions.some(({ message }) => pattern.test(message));
    }, `the resource in ${namespace} to report ${pattern}`);

  test("takes over the Secret that certgen wrote for the annotated webhook, and no other", async (t) => {
    const ca = makeAuthority("certgen");
    const written = (name, host) => {
      const pair = pairAt("tls", makeCredential("hook", ca, { sans: [host] }));
      return secretObject("jobs", name, { ca: ca.certificate.pem, cert: pair["tls.crt"], key: pair["tls.key"] });
    };
    const objects = ingressNginx("jobs");
    await apply(stream(objects));
    await client.create(SECRETS, written("admission", "hook.jobs.svc"));
    const other = await client.create(SECRETS, written("other", "other.jobs.svc"));
    const caBundle = { op: "add", path: "/webhooks/0/clientConfig/caBundle", value: other.data.ca };
    await client.jsonPatch(VALIDATING_WEBHOOKS, { name: "jobs" }, [caBundle]);
    const lab = operator(t, "jobs", "admission", { keys: ["cert", "key"], converts: false });
    const calls = await lab.call();
    const author = await inNamespace(client, "jobs");
    const spec = { service: "hook", secret: "admission", takeOver: true };
    await author.declare("WebhookCertificate", "hook", spec);
    await reports("jobs", /Secret jobs\/admission has no kubetrust.dev\/managed-by/);

    await apply(await ok(install(objects, "--take-over", "--gitops", ...GRACE)));
    await lab.settled();
    await calls.finish();
    await client.mergePatch(WEBHOOK_CERTIFICATES, { namespace: "jobs", name: "hook" }, { spec: { secret: "other" } });
    await reports("jobs", /Secret jobs\/other has no kubetrust.dev\/managed-by/);
    assert.equal((await lab.read("other")).metadata.resourceVersion, other.metadata.resourceVersion);
  });

  test("waits for a CA Issuer's Secret that comes late, and makes no CA in its place", async (t) => {
    const objects = [...clusterApi("late"), issuer("late", "ca", { ca: { secretName: "corporate" } })];
    objects.find(({ kind }) => kind === "Certificate").spec.issuerRef.name = "ca";
    await apply(await ok(install(objects, "--take-over", "--gitops", ...GRACE)));
    await reports("late", /late\/corporate holds no CA yet/);
    const ca = makeAuthority("corporate");
    const secret = secretObject("late", "corporate", pairAt("tls", ca));
    secret.metadata.annotations = { "kubetrust.dev/managed-by": "WebhookCertificate/hook" };
    await client.create(SECRETS, secret);
    const { data } = await until(() => operator(t, "late", "hook-cert").read(), "the certificate");
    assert.ok(certificatesIn(data["tls.crt"])[0].isSignedBy(ca.certificate));
  });
});

describe("from an imitation of cert-manager, with no failed call", { concurrency: 2 }, () => {
  async function running(t, objects, secret, options?) {
    const namespace = objects[0].metadata.name;
    await apply(stream(objects), "--server-side");
    const certManager = startCertManager(client, namespace, options);
    t.after(certManager.stop);
    const lab = operator(t, namespace, secret);
    return { ...lab, certManager, calls: await lab.call() };
  }
  const withoutPlaceholder = (objects) => JSON.parse(JSON.stringify(objects).replace(',"caBundle":"Cg=="', ""));

  test("ensure needs its own flag, keeps a Secret that the Certificate owns, and does not fight a re-apply", async (t) => {
    const objects = withoutPlaceholder(clusterApi("live"));
    const lab = await running(t, objects, "hook-cert", { ownerReferences: true });
    const [before, { uid }] = [await lab.versions(), (await lab.read()).metadata];
    for (const [attempt, message] of [
      [lab.ensure("--take-over"), /belongs to cert-manager.*\n.*--from-cert-manager/],
      [lab.ensure("--from-cert-manager", "--secret", "another"), /not in the Secret another/],
      [install(objects, "--take-over"), /first run: kubetrust webhook ensure -n live .* --from-cert-manager/],
    ]) {
      const { status, stderr } = await attempt;
      assert.match(stderr, message);
      assert.equal(status, 1);
    }
    assert.match(await ok(lab.ensure("--from-cert-manager", "--dry-run")), /^Certificate live\/serving-cert: delete/);
    assert.deepEqual(await lab.versions(), before);

    await ok(lab.ensure("--from-cert-manager"));
    await finishRotation(lab);
    await lab.settled();
    await lab.calls.finish();
    const { metadata } = await lab.read();
    assert.deepEqual(
      [metadata.uid, metadata.ownerReferences, metadata.annotations, metadata.labels],
      [uid, undefined, undefined, undefined],
    );
    assert.deepEqual([await lab.certificates(), lab.certManager.issued(), lab.calls.pod.served.length], [[], 1, 2]);

    await apply(stream(objects), "--server-side");
    const isBack = async () => {
      const { data } = await lab.read();
      return (await lab.targets()).every(({ caBundle }) => caBundle === data["tls.crt"]);
    };
    await until(isBack, "cert-manager to be in charge again");
    const back = await lab.versions();
    assert.match((await lab.ensure("--from-cert-manager")).stderr, /applied it again after the take-over/);
    assert.deepEqual(await lab.versions(), back);
  });

  test("renewers in the converted manifests do it with their own rights, though a GitOps tool does not prune", async (t) => {
    const objects = kubebuilder("flux");
    for (const each of objects) each.metadata.labels = { "kustomize.toolkit.fluxcd.io/name": "operator" };
    const lab = await running(t, objects, "webhook-server-cert", { ownerReferences: true });
    assert.match((await lab.ensure("--from-cert-manager")).stderr, /a GitOps tool would apply it again/);
    await apply(await ok(install(objects, "--from-cert-manager", ...RENEWER, ...GRACE)), "--server-side");
    const { uid } = (await lab.read()).metadata;
    const renewers = [await lab.renewer(), await lab.renewer("metrics-service")];
    await lab.settled();
    const metrics = async () =>
      certificatesIn((await lab.read("metrics-server-cert")).data["tls.crt"])[0].sans[0].value;
    await until(async () => (await metrics()) === "metrics-service.flux.svc", "the metrics certificate");
    await lab.calls.finish();
    assert.deepEqual([await lab.certificates(), lab.certManager.issued(), lab.calls.pod.served.length], [[], 2, 2]);
    assert.equal((await lab.read()).metadata.uid, uid);
    for (const each of renewers) assert.doesNotMatch((await each.stop()).stderr, /"level":"error"/);
  });

  test("the controller does it for the converted manifests, under a client-side apply", async (t) => {
    const objects = withoutPlaceholder(clusterApi("declared"));
    await apply(stream(objects));
    const lab = await running(t, objects.slice(0, 1), "hook-cert");
    // A resource alone does not lend its author the right to delete a Certificate.
    const author = await inNamespace(client, "declared");
    const spec = { service: "hook", secret: "hook-cert", fromCertManager: true };
    const unasked = await author.reaches(await author.declare("WebhookCertificate", "unasked", spec), "NotPermitted");
    assert.equal((await lab.certificates()).length, 1);
    await client.delete(resourceOf(unasked), { namespace: "declared", name: "unasked" });

    // Without its flag nothing is taken over, and the resource says what that will lead to.
    await apply(await ok(install(objects, "--take-over", "--gitops", ...GRACE)));
    const declared = () => client.get(resourceOf(unasked), { namespace: "declared", name: "hook" });
    await until(async () => /nothing injects its CA/.test(JSON.stringify((await declared()).status)), "the warning");
    assert.equal((await lab.certificates()).length, 1);

    const converted = await ok(install(objects, "--from-cert-manager", "--gitops", ...GRACE));
    assert.doesNotMatch(converted, /kind: Secret/);
    await apply(converted);
    await lab.settled();
    await lab.calls.finish();
    assert.deepEqual([await lab.certificates(), lab.calls.pod.served.length], [[], 2]);
  });

  test("a Certificate that kubetrust could not stand in for is left alone, and nothing is written", async (t) => {
    const lab = await running(t, withoutPlaceholder(clusterApi("needy")), "hook-cert");
    await lab.calls.finish();
    await lab.certManager.stop();
    const settings = webhookSettings({
      namespace: "needy",
      service: "hook",
      secret: "hook-cert",
      caSecret: "hook-serving-ca",
      fromCertManager: true,
    });
    const isRefused = async (message) => {
      const [before, targets] = [await lab.versions(), await lab.targets()];
      const { problems } = await reconcileWebhook(client, settings, { targets, allTargets: () => listTargets(client) });
      assert.match(problems[0].message, message);
      assert.deepEqual(await lab.versions(), before);
    };
    const ref = { namespace: "needy", name: "serving-cert" };
    const [webhook] = (await client.get(VALIDATING_WEBHOOKS, { name: "needy" })).webhooks;
    const other = {
      ...webhook,
      name: "other.example.com",
      clientConfig: { service: { namespace: "needy", name: "other" } },
    };
    await client.mergePatch(VALIDATING_WEBHOOKS, { name: "needy" }, { webhooks: [webhook, other] });
    await isRefused(/points elsewhere, and shares its annotation/);
    const corporate = makeAuthority("corporate");
    const signed = pairAt("tls", makeCredential("hook", corporate, { sans: ["hook.needy.svc"] }));
    await deleteSecret(client, { namespace: "needy", name: "hook-cert" });
    await client.create(SECRETS, {
      metadata: {
        namespace: "needy",
        name: "hook-cert",
        annotations: { "cert-manager.io/certificate-name": ref.name },
      },
      data: secretObject("needy", "hook-cert", { ...signed, "ca.crt": corporate.certificate.pem }).data,
    });
    await isRefused(/signed by the CA "CN=corporate", which kubetrust would replace/);
    const { uid } = (await client.get(SERVICES, { namespace: "needy", name: "hook" })).metadata;
    const ownerReferences = [{ apiVersion: "v1", kind: "Service", name: "hook", uid, controller: true }];
    for (const [patch, message] of [
      [{ metadata: { ownerReferences } }, /would create it again/],
      [{ spec: { ipAddresses: ["192.0.2.1"] } }, /also names 192.0.2.1/],
      [{ spec: { usages: ["client auth"] } }, /usage "client auth"/],
    ]) {
      await client.mergePatch(CERTIFICATES, ref, patch);
      await isRefused(message);
    }
  });

  test("pruning the Certificate first, and its Secret with it, fails no call either", async (t) => {
    const objects = withoutPlaceholder(clusterApi("pruned"));
    const lab = await running(t, objects, "hook-cert", { ownerReferences: true });
    await apply(await ok(install(objects, "--from-cert-manager", ...RENEWER, ...GRACE)), "--server-side");
    await client.delete(CERTIFICATES, { namespace: "pruned", name: "serving-cert" });
    await until(async () => !(await lab.read()), "the garbage collector");
    await lab.renewer();
    await lab.settled();
    await lab.calls.finish();
    assert.equal(lab.calls.pod.served.length, 2);
  });
});

test("service-ca is taken over by a renewer that may not change owners, or not at all if a target is out of reach", async (t) => {
  const ca = makeAuthority("openshift-service-serving-signer");
  const objects = metalLb("openshift").filter(({ kind }) => !/Secret|CustomResourceDefinition/.test(kind));
  const [service, hook] = ["Service", "ValidatingWebhookConfiguration"].map((kind) =>
    objects.find((each) => each.kind === kind),
  );
  service.metadata.annotations = { [SECRET_NAME]: "webhook-cert" };
  hook.metadata.annotations = { [INJECT]: "true" };
  const renewer = objectsOf(await ok(install(objects, "--take-over", "--gitops", ...RENEWER, ...GRACE))).filter(
    ({ metadata }) => /cert-renewer/.test(metadata.name),
  );
  hook.webhooks[0].clientConfig.caBundle = base64(ca.certificate.pem);
  const role = renewer.find(({ kind }) => kind === "ClusterRole");
  const readOnly = { ...role, rules: role.rules.filter(({ verbs }) => !verbs.includes("patch")) };
  await apply(stream([...objects, ...renewer.map((each) => (each === role ? readOnly : each))]));
  const { uid } = (await client.get(SERVICES, service.metadata)).metadata;
  const secret = secretObject(
    "openshift",
    "webhook-cert",
    pairAt("tls", makeCredential("hook", ca, { sans: ["hook.openshift.svc"] })),
  );
  secret.metadata.annotations = { "service.beta.openshift.io/originating-service-name": "hook" };
  secret.metadata.ownerReferences = [{ apiVersion: "v1", kind: "Service", name: "hook", uid }];
  await client.create(SECRETS, secret);

  const lab = operator(t, "openshift", "webhook-cert", { converts: false });
  const [calls, before] = [await lab.call(), await lab.versions()];
  await (await lab.renewer()).printed(/cannot patch ValidatingWebhookConfiguration/);
  assert.deepEqual(await lab.versions(), before);
  assert.equal((await client.get(SERVICES, service.metadata)).metadata.annotations[SECRET_NAME], "webhook-cert");
  await client.apply(resourceOf(role), role);
  await lab.settled();
  await calls.finish();
  assert.deepEqual([(await lab.read()).metadata.annotations, calls.pod.served.length], [undefined, 2]);
});
