// needs: control-plane
// takes: 80s
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, describe, test } from "node:test";
import { DAY, later, YEAR } from "../../src/core/base/duration.ts";
import { formatPrivateKey, keyId } from "../../src/core/x509/key.ts";
import { listTargets, reconcileWebhook } from "../../src/features/webhook/ensure.ts";
import { keepWebhook } from "../../src/features/webhook/keeper.ts";
import { planWebhook, secretAfter } from "../../src/features/webhook/plan/plan.ts";
import { certificatesIn } from "../../src/features/webhook/plan/secrets.ts";
import { webhookSettings } from "../../src/features/webhook/plan/settings.ts";
import { ApiError } from "../../src/system/kube/client.ts";
import { connect } from "../../src/system/kube/connect.ts";
import {
  API_SERVICES,
  CONFIG_MAPS,
  CRDS,
  resource,
  SECRETS,
  SERVICES,
  VALIDATING_WEBHOOKS,
} from "../../src/system/kube/resources.ts";
import {
  API_ONLY,
  createNode,
  kubetrust,
  ok,
  run,
  scratch,
  spawnKubetrust,
  startControlPlane,
  startRequestLoop,
  until,
} from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { deleteSecret, patchSecret } from "../harness/secrets.ts";
import { routeService, serviceAccountKubeconfig, startWebhookPod } from "../harness/webhook.ts";
import {
  apiService,
  base64,
  configuration,
  convertingCrd,
  INJECT,
  pairAt,
  SECRET_NAME,
  secretObject,
  serviceObject,
} from "../harness/webhook-objects.ts";

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig: KUBECONFIG });
const [CA, TLS] = ["webhook-serving-ca", "manager-serving-cert"];
const resourceOf = ({ apiVersion, kind }) => resource(apiVersion, kind);

/** A namespace with a Service `hook`, and short ways to act on them. */
async function setUp(namespace, annotations?) {
  const create = async (...objects) => {
    for (const object of objects) await client.create(resourceOf(object), object);
  };
  await create(
    { apiVersion: "v1", kind: "Namespace", metadata: { name: namespace } },
    serviceObject(namespace, "hook", annotations),
  );
  const args = (command, ...more) => ["webhook", command, "-n", namespace, "--service", "hook", ...more];
  const settings = webhookSettings({ namespace, service: "hook" });
  const secret = (name) => client.get(SECRETS, { namespace, name });
  const targets = () => listTargets(client, settings);
  const lab = {
    namespace,
    settings,
    service: { namespace, name: "hook" },
    create,
    secret,
    targets,
    ensure: (...more) => kubetrust(args("ensure", ...more), { env: { KUBECONFIG } }),
    install: (objects, ...more) =>
      kubetrust(args("install", ...more), {
        env: { KUBECONFIG },
        stdin: JSON.stringify({ apiVersion: "v1", kind: "List", items: objects }),
      }),
    watch(t, ...more) {
      const process = spawnKubetrust(args("ensure", "--watch", ...more), {
        env: { KUBECONFIG },
        log: `ensure-${namespace}`,
      });
      t.after(() => process.stop());
      return process;
    },
    /** Every target trusts the stored CA and no other. */
    settled: () =>
      until(async () => {
        const ca = (await secret(CA)).data["ca.crt"];
        return (
          (await secret(TLS)).data["ca.crt"] === ca && (await targets()).every(({ caBundle }) => caBundle === ca) && ca
        );
      }, "the targets to hold the stored CA"),
    versions: async () =>
      [...[await secret(CA), await secret(TLS)].map((each) => each?.metadata), ...(await targets())].map(
        (each) => each?.resourceVersion,
      ),
    admission: {
      method: "POST",
      path: `/api/v1/namespaces/${namespace}/configmaps?dryRun=All`,
      json: { metadata: { name: "x" } },
    },
    async pod(t, options = {}) {
      const pod = await startWebhookPod(client, { namespace, service: "hook", ...options });
      t.after(pod.stop);
      const admit = () => client.create(CONFIG_MAPS, { metadata: { namespace, name: "x" } }, { dryRun: true });
      await until(async () => (await admit()) && pod.calls.AdmissionReview > 0, "the first admission call");
      return pod;
    },
  };
  return lab;
}

const apply = (stdin) => ok(node.kubectl(["apply", "--server-side", "--force-conflicts", "-f", "-"], { stdin }));
const issuers = (pod) => new Set(pod.served.map(({ issuer }) => issuer));

describe("under a loop of calls", { concurrency: true }, () => {
  test("none fails through three leaf renewals and two CA rotations, with the Secret seen late", async (t) => {
    const lab = await setUp("loop");
    const { namespace, service } = lab;
    const groups = ["one.example.com", "two.example.org"];
    const objects = [
      configuration("Validating", "loop", namespace, [{ service }]),
      configuration("Mutating", "loop", namespace, [{ service }]),
      ...groups.map((group) => convertingCrd(group, { service })),
    ];
    await apply(await ok(lab.install(objects)));
    const pod = await lab.pod(t, { lag: 2000 });
    const conversions = groups.map((group) => ({
      method: "POST",
      path: `/apis/${group}/v2/things?dryRun=All`,
      json: { apiVersion: `${group}/v2`, kind: "Thing", metadata: { name: "x" } },
    }));
    for (const { path, json } of conversions)
      await until(() => client.json({ method: "POST", path, body: json }), "conversion");
    const calls = [lab.admission, ...conversions];
    const loop = await startRequestLoop(node, { call: (index) => calls[index % calls.length] });

    // Two replicas with no leader, one of which is killed in the middle of a rotation.
    const flags = ["--validity", "15s", "--ca-validity", "36s", "--grace", "5s"];
    const [doomed] = [lab.watch(t, ...flags), lab.watch(t, ...flags)];
    await until(async () => (await lab.secret(CA)).data["retiring.crt"], "a rotation");
    doomed.kill();
    const renewals = () => pod.served.length - issuers(pod).size;
    await until(() => renewals() >= 3 && issuers(pod).size >= 3, "three renewals and two rotations", 180_000);
    await lab.settled();
    await loop.more(6);
    assert.deepEqual((await loop.stop()).failures, []);
    assert.ok(pod.calls.ConversionReview > 50 && pod.calls.AdmissionReview > 50);
    t.diagnostic(`${loop.requests} requests, ${renewals()} renewals, ${issuers(pod).size - 1} rotations`);
  });

  test("calls do fail when the grace period is shorter than the lag, so the loop can tell", async (t) => {
    const lab = await setUp("short");
    await lab.create(configuration("Validating", "short", "short", [{ service: lab.service }]));
    await ok(lab.ensure());
    await lab.pod(t, { lag: 60_000 });
    const loop = await startRequestLoop(node, { call: () => lab.admission, interval: 200 });
    const renewer = lab.watch(t, "--grace", "1s", "--ca-validity", "1y");
    await until(() => loop.failed > 0, "a failed call");
    assert.match((await loop.stop()).failures[0], /failed to verify certificate/);
    await renewer.stop();
  });

  async function takeOver(t, lab, owner, pod) {
    const loop = await startRequestLoop(node, { call: () => lab.admission, interval: 100 });
    const before = await lab.versions();
    const refused = await lab.ensure();
    assert.equal(refused.status, 1);
    assert.match(refused.stderr, new RegExp(`belongs to ${owner}.*\\n.*--take-over`));
    assert.deepEqual(await lab.versions(), before);

    assert.match(await ok(lab.ensure("--take-over", "--grace", "5s")), /to drop the old CA/);
    const renewer = lab.watch(t, "--grace", "5s");
    await lab.settled();
    await loop.more(5);
    assert.deepEqual([(await loop.stop()).failures, issuers(pod).size], [[], 2]);
    assert.doesNotMatch((await renewer.stop()).stderr, /"level":"(warn|error)"/);
  }

  test("none fails while service-ca is taken over", async (t) => {
    const lab = await setUp("openshift", { [SECRET_NAME]: TLS, team: "a" });
    const ca = makeAuthority("openshift-service-serving-signer");
    const { certificate, key } = makeCredential("hook", ca, { sans: ["hook.openshift.svc"] });
    const { uid } = (await client.get(SERVICES, lab.service)).metadata;
    const metadata = {
      namespace: lab.namespace,
      name: TLS,
      annotations: { "service.beta.openshift.io/originating-service-name": "hook" },
      ownerReferences: [{ apiVersion: "v1", kind: "Service", name: "hook", uid }],
    };
    const stringData = { "tls.crt": certificate.pem + ca.certificate.pem, "tls.key": formatPrivateKey(key) };
    const clients = [{ service: lab.service, caBundle: base64(ca.certificate.pem) }];
    await lab.create(
      { apiVersion: "v1", kind: "Secret", type: "kubernetes.io/tls", metadata, stringData },
      configuration("Validating", "openshift", "openshift", clients, { [INJECT]: "true", team: "a" }),
    );
    const wrong = await lab.ensure("--take-over", "--secret", "another");
    assert.deepEqual([wrong.status, await lab.secret(CA)], [2, undefined]);
    assert.match(wrong.stderr, /--secret manager-serving-cert/);

    assert.match(await ok(lab.ensure("--take-over", "--dry-run")), /^Service openshift\/hook: remove service-ca/);
    // An install, too, would trust both CAs and go on serving the old certificate.
    const output = await ok(
      lab.install([configuration("Validating", "openshift", "openshift", [{ service: lab.service }])]),
    );
    assert.ok(output.includes(base64(stringData["tls.crt"])));
    assert.equal(certificatesIn(/"caBundle": ?"(.*?)"/.exec(output)[1]).length, 2);

    await takeOver(t, lab, "service-ca", await lab.pod(t, { lag: 2000 }));
    assert.deepEqual((await client.get(SERVICES, lab.service)).metadata.annotations, { team: "a" });
    assert.deepEqual((await lab.targets())[0].annotations, { team: "a" });
    const { annotations, ownerReferences } = (await lab.secret(TLS)).metadata;
    assert.deepEqual([annotations, ownerReferences], [undefined, undefined]);
  });

  test("none fails while kube-webhook-certgen is taken over, with the pod still reading cert and key", async (t) => {
    const lab = await setUp("certgen");
    const folder = scratch();
    const openssl = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"];
    await ok(run([...openssl, "-subj", "/O=nil1", "-keyout", "ca.key", "-out", "ca"], { cwd: folder }));
    const leaf = ["-addext", "subjectAltName=DNS:hook.certgen.svc", "-addext", "basicConstraints=CA:FALSE"];
    await ok(
      run(
        [...openssl, "-subj", "/O=nil2", "-CA", "ca", "-CAkey", "ca.key", ...leaf, "-keyout", "key", "-out", "cert"],
        { cwd: folder },
      ),
    );
    const data = Object.fromEntries(
      ["ca", "cert", "key"].map((name) => [name, readFileSync(join(folder, name), "base64")]),
    );
    await lab.create(
      { apiVersion: "v1", kind: "Secret", metadata: { namespace: lab.namespace, name: TLS }, data },
      configuration("Validating", "certgen", "certgen", [{ service: lab.service, caBundle: data.ca }]),
    );
    assert.match(
      (await lab.ensure("--secret", "another", "--dry-run")).stderr,
      /certgen \(hook0.*belongs to kube-webhook-certgen/,
    );
    const misnamed = await lab.ensure("--secret", "another", "--take-over", "--dry-run");
    assert.match(misnamed.stderr, /not in the Secret another/);
    assert.doesNotMatch(misnamed.stdout, /set caBundle/);
    await takeOver(t, lab, "kube-webhook-certgen", await lab.pod(t, { lag: 2000, keys: ["cert", "key"] }));
  });
});

describe("what kubetrust did not make", { concurrency: true }, () => {
  const root = makeAuthority("Corporate Root");
  const policy = makeAuthority("Corporate Policy", { issuer: root });
  const aged = { notBefore: later(new Date(), -4 * YEAR), notAfter: later(new Date(), YEAR) };
  const layouts = {
    "ca-layout": (ca) => pairAt("ca", ca, policy, root),
    "tls-layout": (ca) => ({ ...pairAt("tls", ca, policy), "ca.crt": root.certificate.pem }),
    "no-root": (ca) => pairAt("tls", ca),
  };
  for (const [namespace, layout] of Object.entries(layouts)) {
    test(`a corporate intermediate with a fifth of its life left signs, and is never written: ${namespace}`, async (t) => {
      const lab = await setUp(namespace);
      const issuing = makeAuthority("Corporate Issuing", { issuer: policy, ...aged });
      const hook = configuration("Validating", namespace, namespace, [{ service: lab.service }]);
      await lab.create(secretObject(namespace, "corp", layout(issuing)), hook);
      const before = await lab.secret("corp");
      const { status, stderr } = await lab.ensure("--ca-secret", "corp", "--ca-validity", "30d");
      assert.equal(status, 0, stderr);
      assert.match(stderr, /warning: the CA in Secret .*corp expires at .*does not replace a CA that it did not make/);
      const pod = await lab.pod(t);
      assert.ok(pod.served[0].isSignedBy(issuing.certificate));
      const output = await ok(lab.install([hook], "--ca-secret", "corp"));
      assert.ok(!output.includes(base64(formatPrivateKey(issuing.key))));
      await apply(output);
      assert.deepEqual(JSON.parse(await ok(lab.ensure("--ca-secret", "corp", "-o", "json"))).changes, []);
      assert.deepEqual(await lab.secret("corp"), before);
    });
  }

  test("a CA that is stored over kubetrust's own is followed with no failed call, and stays", async (t) => {
    const lab = await setUp("swapped");
    await lab.create(configuration("Validating", "swapped", "swapped", [{ service: lab.service }]));
    const renewer = lab.watch(t, "--grace", "4s");
    const pod = await lab.pod(t, { lag: 1000 });
    const loop = await startRequestLoop(node, { call: () => lab.admission, interval: 200 });
    const issuing = makeAuthority("Corporate Issuing", { issuer: root, ...aged });
    const { data, metadata } = secretObject("swapped", CA, pairAt("ca", issuing, root));
    const stored = await patchSecret(client, metadata, { data });
    await until(async () => (await lab.targets())[0].caBundle === base64(root.certificate.pem), "the root alone");
    await loop.more(3);
    assert.deepEqual([(await loop.stop()).failures, pod.served.at(-1).issuer], [[], "CN=Corporate Issuing"]);
    assert.deepEqual(await lab.secret(CA), stored);
    assert.equal(renewer.stderr.match(/"level":"warn".*did not make/g).length, 1);
    await deleteSecret(client, metadata);
    await renewer.printed(/is not found, and it held a CA that kubetrust did not make/);
    assert.equal(await lab.secret(CA), undefined);
  });

  test("a take-over of a Secret that serves another Service is refused before any write", async (t) => {
    const lab = await setUp("neighbour");
    const certgen = (name, ca, sans) => {
      const { certificate, key } = makeCredential("certgen", ca, { sans });
      const texts = { ca: ca.certificate.pem, cert: certificate.pem, key: formatPrivateKey(key) };
      return secretObject("neighbour", name, texts);
    };
    const ca = makeAuthority("certgen");
    const caBundle = base64(ca.certificate.pem);
    await lab.create(
      certgen("alone", ca, ["hook.neighbour.svc"]),
      certgen("shared", ca, ["hook.neighbour.svc", "b.neighbour.svc"]),
      configuration("Validating", "neighbour", "neighbour", [{ service: lab.service, caBundle }]),
      configuration("Validating", "neighbour-b", "nowhere", [{ service: { ...lab.service, name: "b" }, caBundle }]),
    );
    const everything = async () => [
      (await client.list(SECRETS, { namespace: "neighbour" })).items,
      await client.get(VALIDATING_WEBHOOKS, { name: "neighbour-b" }),
      await lab.targets(),
    ];
    const before = await everything();
    for (const [secret, cause] of [
      ["alone", /holds a certificate for hook.neighbour.svc, not for the Service neighbour\/b/],
      ["shared", /also serves hook.neighbour.svc, for ValidatingWebhookConfiguration neighbour/],
    ]) {
      const { status, stderr } = await lab.ensure("--take-over", "--service", "b", "--secret", secret);
      assert.deepEqual([status, await everything()], [1, before]);
      assert.match(stderr, cause);
    }
    await lab.pod(t, { secret: "alone", keys: ["cert", "key"] });
  });

  test("a foreign CA stays while the server presents its certificate, and goes once it does not", async (t) => {
    const lab = await setUp("elsewhere");
    const ca = makeAuthority("theirs");
    const theirs = [{ service: lab.service, caBundle: base64(ca.certificate.pem) }];
    await lab.create(
      secretObject("elsewhere", "x", pairAt("tls", makeCredential("hook", ca, { sans: ["hook.elsewhere.svc"] }))),
      configuration("Validating", "elsewhere", "elsewhere", theirs),
    );
    const pod = await lab.pod(t, { secret: "x" });
    const loop = await startRequestLoop(node, { call: () => lab.admission, interval: 200 });
    const ensure = async (...more) => JSON.parse(await ok(lab.ensure("--grace", "1s", "-o", "json", ...more)));
    const isTrusted = async () =>
      certificatesIn((await lab.targets())[0].caBundle).some((each) => each.equals(ca.certificate));
    const { nextRun } = await ensure();
    await until(() => Date.now() > Date.parse(nextRun) + 1000, "the grace period to pass");
    // What is seen counts for more than the user's word.
    for (const flags of [[], ["--drop-foreign-cas"]]) {
      const { problems } = await ensure(...flags);
      assert.deepEqual([await isTrusted(), problems.map(({ code }) => code)], [true, ["ca-kept"]]);
    }
    await loop.more(3);
    assert.deepEqual((await loop.stop()).failures, []);

    pod.stop();
    const moved = await lab.pod(t);
    const renewer = lab.watch(t, "--grace", "1s");
    await lab.settled();
    await renewer.stop();

    // The manifests come back with the first certificate, now that kubetrust has a CA already.
    moved.stop();
    await client.jsonPatch(VALIDATING_WEBHOOKS, { name: "elsewhere" }, [
      { op: "add", path: "/webhooks/0/clientConfig/caBundle", value: theirs[0].caBundle },
    ]);
    await lab.pod(t, { secret: "x" });
    await ensure();
    assert.ok(await isTrusted());
  });

  test("no method of the client loses a private key that the caller has not named", async () => {
    const lab = await setUp("guarded");
    const ca = makeAuthority();
    const kubeconfig = `users:\n- user:\n    client-key-data: ${base64(formatPrivateKey(ca.key))}\n`;
    const encrypted = ca.key.export({ type: "pkcs8", format: "pem", cipher: "aes-128-cbc", passphrase: "x" });
    for (const [name, text] of Object.entries({ plain: formatPrivateKey(ca.key), kubeconfig, encrypted })) {
      const stored = await client.apply(SECRETS, secretObject("guarded", name, { value: text }));
      const ref = { namespace: "guarded", name };
      for (const write of [
        () => client.replace(SECRETS, { ...stored, data: {} }),
        () => client.replace(SECRETS, { metadata: ref, stringData: { value: "other" } }),
        () => client.mergePatch(SECRETS, ref, { data: { value: null } }),
        () => client.jsonPatch(SECRETS, ref, [{ op: "remove", path: "/data" }]),
        () => client.apply(SECRETS, { metadata: ref, stringData: { value: "other" } }),
        () => client.delete(SECRETS, ref),
      ]) {
        await assert.rejects(write(), /holds a private key in value, which this change would destroy/);
      }
      assert.deepEqual(await lab.secret(name), stored);
    }
    const ref = { namespace: "guarded", name: "plain" };
    const { data } = await lab.secret("plain");
    await client.mergePatch(SECRETS, ref, { data: { value: null, moved: data.value } });
    assert.equal(await client.delete(SECRETS, ref, { discards: [keyId(ca.key)] }), true);
    assert.equal(await client.delete(SECRETS, ref), false);

    // A key that arrives between the guard's look and the write is not lost either.
    await lab.create(secretObject("guarded", "late", { value: "none" }));
    const late = { namespace: "guarded", name: "late" };
    const racing = intercepted(async ({ method }) => {
      if (method === "DELETE") await patchSecret(client, late, { data });
    });
    await assert.rejects(racing.delete(SECRETS, late), { status: 409 });
  });
});

test("a certificate is not stored once the CA or a target that its plan read has changed", async () => {
  const lab = await setUp("assumed");
  await lab.create(configuration("Validating", "assumed", "nowhere", [{ service: lab.service }]));
  const settings = webhookSettings({ namespace: "assumed", service: "hook", grace: 1000 });
  const pass = async (own = client, targets = undefined) =>
    reconcileWebhook(own, settings, { targets: targets ?? (await lab.targets()) });
  const first = await pass();
  const [{ caBundle }] = await lab.targets();

  // A cache says that the target has the new CA, which it has lost during the wait.
  await deleteSecret(client, { namespace: "assumed", name: CA });
  const { next } = await pass();
  const cached = await lab.targets();
  await client.jsonPatch(VALIDATING_WEBHOOKS, { name: "assumed" }, [
    { op: "add", path: "/webhooks/0/clientConfig/caBundle", value: caBundle },
  ]);
  await until(() => Date.now() > next, "the wait to end");
  const second = await pass(client, cached);
  assert.deepEqual([second.waiting, second.leaf.certificate.equals(first.leaf.certificate)], ["propagation", true]);

  // Somebody stores another CA just after the pass has read the Secret.
  const corporate = makeAuthority("Corporate");
  await deleteSecret(client, { namespace: "assumed", name: TLS });
  let swap = secretObject("assumed", CA, pairAt("ca", corporate));
  const racing = intercepted(async (request) => {
    if (!swap || !request.path.endsWith(CA)) return undefined;
    const answer = await client.text(request);
    await patchSecret(client, swap.metadata, { data: swap.data });
    swap = undefined;
    return answer;
  });
  await patchSecret(client, swap.metadata, { data: { "state.json": null } });
  assert.ok((await pass(racing)).leaf.certificate.isSignedBy(corporate.certificate));
});

test("a rotation goes on past a target that may only be listed, and past a refused webhook beside its own", async () => {
  const lab = await setUp("listed");
  const { service } = lab;
  const caBundle = base64(makeAuthority("Theirs").certificate.pem);
  await lab.create(
    configuration("Mutating", "listed", "nowhere", [{ service }]),
    configuration("Validating", "listed", "nowhere", [{ service }, { service, caBundle }]),
  );
  const settings = webhookSettings({ namespace: "listed", service: "hook", grace: 1000 });
  const refuseTarget = (target) =>
    target.caBundle === caBundle ? { code: "theirs", message: "", fix: "" } : undefined;
  const pass = async (own = client) => reconcileWebhook(own, settings, { targets: await lab.targets(), refuseTarget });
  await pass();
  await deleteSecret(client, { namespace: "listed", name: CA });
  const { next } = await pass();
  await until(() => Date.now() > next, "the wait to end");
  const narrow = intercepted(({ path }) => {
    if (path.includes("mutatingwebhookconfigurations/")) throw new ApiError("forbidden", 403);
  });
  const { ca, leaf } = await pass(narrow);
  assert.ok(leaf.certificate.isSignedBy(ca.certificate));
});

test("a wrong clock issues nothing, and what one did issue is repaired", async (t) => {
  const lab = await setUp("clock");
  await lab.create(configuration("Validating", "clock", "clock", [{ service: lab.service }]));
  const ahead = later(new Date(), 400 * DAY);
  const targets = await lab.targets();
  await assert.rejects(reconcileWebhook(client, lab.settings, { targets, clock: () => ahead }), /clock is ahead of/);
  assert.equal(await lab.secret(CA), undefined);

  // An offline install has no API server to ask.
  const { moves } = await planWebhook(lab.settings, { targets }, ahead);
  await lab.create(...moves.filter(({ ca }) => ca).map((move) => secretAfter(move, undefined, lab.settings)));
  const { stderr } = await lab.ensure("--validity", "1h");
  assert.match(stderr, /the CA was created while a clock was ahead/);
  assert.match(
    stderr,
    /warning: the serving certificate in \S+ expires soon, at .*\n.*\n.*the CA in \S+ expires at \d{4}/,
  );
  await lab.pod(t);
});

test("with both Secrets missing, ensure fills every kind of target, keeps the rest, and then writes nothing", async (t) => {
  const lab = await setUp("kinds");
  const { namespace, service } = lab;
  const elsewhere = { service: { namespace: "other", name: "hook" }, caBundle: base64("theirs") };
  await lab.create(
    configuration("Mutating", "kinds", "nowhere", [
      elsewhere,
      { service, caBundle: "Cg==" },
      { url: "https://localhost/" },
    ]),
    configuration(
      "Validating",
      "kinds",
      namespace,
      [{ url: `https://${await routeService(client, namespace, "hook")}/` }],
      { "kubetrust.dev/inject-ca-from": "kinds/hook" },
    ),
    convertingCrd("a.example.com", { service }, { keep: "me" }),
    convertingCrd("b.example.net", { service }),
    apiService("c.example.com", { service }),
  );
  t.after(() => client.delete(API_SERVICES, { name: "v1.c.example.com" }));
  assert.match(await ok(lab.ensure("--dry-run")), /make a new CA.*\n(.*set caBundle\n){5}.*issue a certificate/);
  assert.equal(await lab.secret(CA), undefined);

  const folder = join(scratch(), "certs");
  const { status, stdout, stderr } = await lab.ensure("-o", "json", "--cert-dir", folder);
  assert.deepEqual([status, JSON.parse(stdout).targets.length], [0, 5]);
  assert.doesNotMatch(stdout + stderr, /PRIVATE KEY|LS0t/);
  const ca = await lab.settled();
  await lab.pod(t);
  const { webhooks } = await client.get(resource("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"), {
    name: "kinds",
  });
  assert.deepEqual(
    webhooks.map(({ clientConfig }) => clientConfig.caBundle),
    [elsewhere.caBundle, ca, undefined],
  );
  assert.deepEqual((await client.get(CRDS, { name: "things.a.example.com" })).metadata.annotations, { keep: "me" });

  writeFileSync(join(folder, "ca.crt"), Buffer.from(ca, "base64"));
  await ok(
    run(["openssl", "verify", "-x509_strict", "-purpose", "sslserver", "-CAfile", "ca.crt", "tls.crt"], {
      cwd: folder,
    }),
  );
  assert.equal(statSync(join(folder, "tls.key")).mode & 0o777, 0o600);
  assert.deepEqual(JSON.parse(await ok(lab.ensure("-o", "json"))).changes, []);
});

test("a second install reuses the cluster's Secrets, and install and ensure agree on them", async () => {
  const [first, second] = [await setUp("installed"), await setUp("ensured")];
  const objects = [configuration("Validating", "installed", "nowhere", [{ service: first.service }])];
  const output = await ok(first.install(objects));
  await apply(output);
  assert.equal(await ok(first.install(objects)), output);
  assert.deepEqual(JSON.parse(await ok(first.ensure("-o", "json"))).changes, []);

  await ok(second.ensure());
  for (const [name, type] of [
    [CA, "Opaque"],
    [TLS, "kubernetes.io/tls"],
  ]) {
    const [a, b] = [await first.secret(name), await second.secret(name)];
    assert.deepEqual(
      [a.type, b.type, Object.keys(a.data), a.metadata.labels],
      [type, type, Object.keys(b.data), b.metadata.labels],
    );
  }
});

test("of three replicas that start at once, one wins, and only the stored CA is ever injected", async () => {
  const lab = await setUp("race");
  await lab.create(configuration("Validating", "race", "nowhere", [{ service: lab.service }]));
  const targets = await lab.targets();
  const injected = new Set();
  const onWrite = (_, object) => object.webhooks && injected.add(object.webhooks[0].clientConfig.caBundle);
  const passes = await Promise.all([1, 2, 3].map(() => reconcileWebhook(client, lab.settings, { targets, onWrite })));
  assert.deepEqual([...injected], [await lab.settled()]);
  assert.equal(new Set(passes.map(({ leaf }) => leaf.certificate.fingerprint)).size, 1);
  assert.deepEqual(passes.flatMap(({ changes }) => changes.map(({ action }) => action)).sort(), [
    "inject",
    "issue",
    "store-ca",
  ]);
});

test("a mistyped --service or a forgotten --ca-secret changes nothing", async () => {
  const lab = await setUp("slips");
  const corporate = makeAuthority("Corporate", { notAfter: new Date(Date.now() + 100 * 86_400_000) });
  const hook = configuration("Validating", "slips", "slips", [{ service: lab.service }]);
  await lab.create(secretObject("slips", "corp", pairAt("tls", corporate)), hook);
  assert.match(await ok(lab.ensure("--ca-secret", "corp")), /well before then, store the next CA in corp/);
  const refused = async (flags, pattern) => {
    const before = await lab.secret("manager-serving-cert");
    const { status, stderr } = await lab.ensure(...flags);
    assert.match(stderr, pattern);
    assert.deepEqual([status, await lab.secret("manager-serving-cert")], [1, before]);
    return stderr;
  };
  await refused(["--ca-secret", "crop"], /fix: .*--ca-secret corp;/);
  const [, words, patch] = /kubectl (patch .* -p) '(.*)'/.exec(await refused([], /fix: .*--ca-secret corp;/));
  await ok(node.kubectl([...words.split(" "), patch]));
  await ok(lab.ensure("--grace", "1s"));
  await refused(["--service", "mistyped"], /error: .*nothing in the cluster points at the Service slips\/mistyped/);
});

test("a renamed Service gets a new leaf under the same CA", async (t) => {
  const lab = await setUp("renamed");
  await ok(kubetrust(["webhook", "ensure", "-n", "renamed", "--service", "former"], { env: { KUBECONFIG } }));
  const before = await lab.secret(CA);
  await lab.create(configuration("Validating", "renamed", "renamed", [{ service: lab.service }]));
  await ok(lab.ensure());
  await lab.pod(t);
  assert.deepEqual(await lab.secret(CA), before);
});

test("--watch repairs what GitOps or a person undoes, and stops fighting another injector", async (t) => {
  const lab = await setUp("gitops");
  const manifest = configuration("Validating", "gitops", "nowhere", [{ service: lab.service, caBundle: "Cg==" }]);
  const renewer = lab.watch(t, "--listen", "127.0.0.1:0");
  const [, port] = await renewer.printed(/"port":(\d+)/);
  const get = (path) => fetch(`http://127.0.0.1:${port}${path}`);
  await until(async () => (await get("/readyz")).ok, "readiness");
  assert.match(
    await (await get("/metrics")).text(),
    /kubetrust_webhook_not_after_seconds\{.*manager-serving-cert"\} \d{10}/,
  );

  for (const _ of [1, 2]) {
    await ok(
      node.kubectl(["apply", "--server-side", "--force-conflicts", "-f", "-"], { stdin: JSON.stringify(manifest) }),
    );
    await lab.settled();
  }
  const { managedFields } = (await client.get(VALIDATING_WEBHOOKS, manifest.metadata)).metadata;
  assert.deepEqual(managedFields.find(({ manager }) => manager === "kubetrust").fieldsV1, {
    "f:webhooks": { 'k:{"name":"hook0.example.com"}': { "f:clientConfig": { "f:caBundle": {} } } },
  });

  const ca = await lab.settled();
  await patchSecret(client, { namespace: "gitops", name: TLS }, { data: { "tls.key": base64("junk") } });
  await renewer.printed(/tls.key holds no PEM/);
  await deleteSecret(client, { namespace: "gitops", name: TLS });
  assert.equal(await lab.settled(), ca);

  const theirs = [
    { op: "add", path: "/webhooks/0/clientConfig/caBundle", value: base64(makeAuthority().certificate.pem) },
  ];
  await until(async () => {
    await client.jsonPatch(VALIDATING_WEBHOOKS, manifest.metadata, theirs);
    return /keeps rewriting ValidatingWebhookConfiguration gitops/.test(renewer.stderr);
  }, "the fight to be reported");
  const { status, stderr } = await renewer.stop();
  assert.equal(status, 0);
  for (const line of stderr.trim().split("\n")) assert.doesNotMatch(JSON.parse(line).msg, /PRIVATE KEY|LS0t/);
});

test("the renewer that install adds is admitted as restricted, and rotates with its own rights alone", async (t) => {
  const lab = await setUp("renewer");
  const labels = { "pod-security.kubernetes.io/warn": "restricted" };
  await client.mergePatch(resource("v1", "Namespace"), { name: "renewer" }, { metadata: { labels } });
  const objects = [
    configuration("Validating", "renewer", "nowhere", [{ service: lab.service }]),
    convertingCrd("r.example.com", { service: lab.service }),
  ];
  const stdin = await ok(lab.install(objects, "--with-renewer", "--image", "kubetrust:test", "--grace", "1s"));
  await ok(node.kubectl(["apply", "--warnings-as-errors", "-f", "-"], { stdin }));
  const before = await lab.settled();

  const deployment = await client.get(resource("apps/v1", "Deployment"), {
    namespace: "renewer",
    name: "hook-cert-renewer",
  });
  const { containers, serviceAccountName } = deployment.spec.template.spec;
  const kubeconfig = await serviceAccountKubeconfig(node, "renewer", serviceAccountName);
  const renewer = spawnKubetrust(containers[0].args, { env: { KUBECONFIG: kubeconfig } });
  t.after(() => renewer.stop());
  await until(async () => (await fetch("http://127.0.0.1:8080/readyz")).ok, "readiness");
  await deleteSecret(client, { namespace: "renewer", name: CA });
  assert.notEqual(await lab.settled(), before);
  assert.doesNotMatch(renewer.stderr, /"level":"(warn|error)"/);

  const { client: own } = connect({ kubeconfig });
  await assert.rejects(own.list(SECRETS, { namespace: "renewer" }), { status: 403 });
  await assert.rejects(own.mergePatch(VALIDATING_WEBHOOKS, { name: "loop" }, {}), { status: 403 });

  // A target that came later is beyond its rights: that is reported, and the rest goes on.
  await lab.create(configuration("Validating", "latecomer", "nowhere", [{ service: lab.service }]));
  await renewer.printed(/cannot patch ValidatingWebhookConfiguration latecomer/);
  await deleteSecret(client, { namespace: "renewer", name: TLS });
  await until(() => lab.secret(TLS), "a new leaf");
});

test("a CA Secret that may not be read is reported and tried again, never taken for absent", async () => {
  const lab = await setUp("forbidden");
  await ok(lab.ensure());
  const before = await lab.versions();
  const kubectl = (line) => ok(node.kubectl(["-n", "forbidden", ...line.split(" ")]));
  const rbac = "rbac.authorization.k8s.io/v1";
  const rules = (resourceNames) => [
    { apiGroups: ["*"], resources: ["*"], verbs: ["list", "create", "update"] },
    { apiGroups: [""], resources: ["secrets"], verbs: ["get"], resourceNames },
  ];
  await lab.create({ apiVersion: rbac, kind: "ClusterRole", metadata: { name: "forbidden" }, rules: rules([TLS]) });
  await kubectl("create serviceaccount job");
  await kubectl("create clusterrolebinding forbidden --clusterrole forbidden --serviceaccount forbidden:job");
  const kubeconfig = await serviceAccountKubeconfig(node, "forbidden", "job");

  const manifests = [configuration("Validating", "forbidden", "nowhere", [{ service: lab.service }])];
  const install = await lab.install(manifests, "--kubeconfig", kubeconfig);
  assert.deepEqual([install.status, install.stdout], [1, ""]);
  assert.equal((await lab.ensure("--kubeconfig", kubeconfig, "--timeout", "0")).status, 1);
  const job = spawnKubetrust(["webhook", "ensure", "--service", "hook", "--kubeconfig", kubeconfig]);
  await job.printed(/cannot read Secret forbidden\/webhook-serving-ca.*trying again/);
  await client.mergePatch(resource(rbac, "ClusterRole"), { name: "forbidden" }, { rules: rules([TLS, CA]) });
  assert.equal((await job.wait()).status, 0);
  assert.deepEqual(await lab.versions(), before);
});

/** A client whose requests pass through `intercept`, for faults that a real server can't be asked to show. */
function intercepted(intercept) {
  const { client: own } = connect({ kubeconfig: KUBECONFIG });
  const text = own.text.bind(own);
  own.text = async (request) => (await intercept(request)) ?? text(request);
  return own;
}

test("a 500 for the CA Secret stops the pass before any write; a pass at rest is two reads", async () => {
  const lab = await setUp("failing");
  await lab.create(configuration("Validating", "failing", "nowhere", [{ service: lab.service }]));
  let methods = [];
  let failing = true;
  const own = intercepted(({ method, path }) => {
    methods.push(method);
    if (failing && path.endsWith(CA)) throw new ApiError("etcdserver: request timed out", 500);
  });
  const pass = async () => {
    methods = [];
    await reconcileWebhook(own, lab.settings, { targets: await lab.targets() });
    return methods;
  };
  await assert.rejects(pass(), { status: 500 });
  assert.deepEqual(methods, ["GET", "GET"]);
  failing = false;
  assert.deepEqual(await pass(), ["GET", "GET", "POST", "PATCH", "POST"]);
  assert.deepEqual(await pass(), ["GET", "GET"]);
});

test("when every watch is silent, the timer still repairs", async (t) => {
  const lab = await setUp("silent");
  await lab.create(configuration("Validating", "silent", "nowhere", [{ service: lab.service }]));
  const { client: own } = connect({ kubeconfig: KUBECONFIG });
  own.watch = (_, { signal }) => ({
    [Symbol.asyncIterator]: () => ({ next: () => once(signal, "abort").then(() => ({ done: true })) }),
  });
  const stop = new AbortController();
  t.after(() => stop.abort());
  void keepWebhook(own, lab.settings, { onEvent() {}, resync: 500 }, stop.signal);
  const ca = await lab.settled();
  await client.jsonPatch(VALIDATING_WEBHOOKS, { name: "silent" }, [
    { op: "remove", path: "/webhooks/0/clientConfig/caBundle" },
  ]);
  assert.equal(await lab.settled(), ca);
});

test("--watch carries on after the API server restarts", async (t) => {
  const lab = await setUp("restart");
  await lab.create(configuration("Validating", "restart", "nowhere", [{ service: lab.service }]));
  lab.watch(t);
  const ca = await lab.settled();
  await plane.restart("kube-apiserver");
  await plane.ready();
  await until(
    () =>
      client.jsonPatch(VALIDATING_WEBHOOKS, { name: "restart" }, [
        { op: "remove", path: "/webhooks/0/clientConfig/caBundle" },
      ]),
    "a wipe",
  );
  assert.equal(await lab.settled(), ca);
});
