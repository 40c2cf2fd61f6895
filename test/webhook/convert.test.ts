// takes: 15s
import assert from "node:assert/strict";
import { test } from "node:test";
import { editManifests, parseManifests } from "../../src/core/base/manifests.ts";
import { planConversion } from "../../src/features/webhook/plan/convert/conversion.ts";
import { declareWebhook } from "../../src/features/webhook/plan/install/gitops.ts";
import { certificatesIn } from "../../src/features/webhook/plan/secrets.ts";
import { targetsIn } from "../../src/features/webhook/plan/targets.ts";
import { kubetrust, ok, scratch } from "../harness/lab.ts";
import {
  admission,
  certificate,
  clusterApi,
  INJECT_FROM,
  ingressNginx,
  issuer,
  kubebuilder,
  metalLb,
  object,
  objectsOf,
  stream,
} from "../harness/operator-shapes.ts";
import { makeAuthority } from "../harness/pki.ts";
import { apiService, INJECT, pairAt, SECRET_NAME, secretObject } from "../harness/webhook-objects.ts";

const home = scratch();
function install(stdin, ...flags) {
  const env = { HOME: home, KUBECONFIG: undefined, KUBERNETES_SERVICE_HOST: undefined };
  return kubetrust(["webhook", "install", "--take-over", ...flags], { stdin, env, cwd: home });
}

/** The GitOps form for the controller, in this process. */
function convert(input, given = {}) {
  const files = [parseManifests(typeof input === "string" ? input : stream(input), "input")];
  const { webhooks, edit, removed, warnings } = planConversion(files, { given });
  const declared = webhooks.map(({ settings }) => declareWebhook({ settings, files, isConverted: true }));
  const text = editManifests(files, [edit, ...declared.map((each) => each.edit)]);
  const said = [warnings, ...declared.map((each) => each.warnings)].flat().map(({ message }) => message);
  return { text, removed, settings: webhooks.map(({ settings }) => settings), said: said.join("\n") };
}

const find = (objects, kind, name?) =>
  objects.find((each) => each.kind === kind && (name ?? each.metadata.name) === each.metadata.name);
const changed = (objects, change) => {
  change((kind, name?) => find(objects, kind, name), objects);
  return objects;
};
const namesOf = (objects, kind) => objects.filter((each) => each.kind === kind).map(({ metadata }) => metadata.name);

test("with no other flag, every operator of a stream is converted, and each target trusts its own server", async () => {
  const aggregated = apiService("api.example.com", { service: { namespace: "a", name: "hook" } });
  aggregated.metadata.annotations = { "cert-manager.io/inject-ca-from-secret": "a/hook-cert" };
  const input = [...kubebuilder("kb"), ...clusterApi("a"), aggregated, ...clusterApi("b"), ...ingressNginx("ing")];
  const { status, stdout, stderr } = await install(stream(input));
  assert.equal(status, 0, stderr);
  assert.doesNotMatch(stdout, /cert-manager|certgen/);
  assert.doesNotMatch(stderr, /not converted/);
  const output = objectsOf(stdout);
  const dataOf = (namespace, name) =>
    find(
      output.filter(({ metadata }) => metadata.namespace === namespace),
      "Secret",
      name,
    ).data;
  const served = { kb: "webhook-server-cert", a: "hook-cert", b: "hook-cert", ing: "admission" };
  const targets = output.flatMap(targetsIn);
  assert.equal(targets.length, 11);
  for (const { service, caBundle, host } of targets) {
    const [namespace] = service.split("/");
    const [leaf] = certificatesIn(dataOf(namespace, served[namespace])["tls.crt"]);
    assert.ok(leaf.isSignedBy(certificatesIn(caBundle)[0]) && leaf.sans.some(({ value }) => value === host), host);
  }
  assert.equal(new Set(targets.map(({ caBundle }) => caBundle)).size, 4);
  assert.equal(
    certificatesIn(dataOf("kb", "metrics-server-cert")["tls.crt"])[0].sans[0].value,
    "metrics-service.kb.svc",
  );
  const nginx = dataOf("ing", "admission");
  assert.deepEqual([nginx.cert, nginx.key, nginx.ca], [nginx["tls.crt"], nginx["tls.key"], nginx["ca.crt"]]);
  assert.deepEqual(
    ["Job", "Role", "RoleBinding", "ClusterRole"].map((kind) => namesOf(output, kind)),
    [[], ["manager"], ["manager"], ["a-manager", "b-manager"]],
  );
  assert.ok(!namesOf(output, "ServiceAccount").includes("admission"));

  const again = await install(stdout);
  assert.deepEqual([again.status, again.stdout], [0, stdout]);
  assert.match(again.stderr, /nothing to convert/);
});

test("the GitOps forms hold no key and no CA, give the same bytes, and pass their own output unchanged", async () => {
  const input = stream([...kubebuilder("kb"), ...clusterApi("a"), ...ingressNginx("ing")]);
  for (const [flags, kind, count] of [
    [["--gitops"], "WebhookCertificate", 4],
    [["--gitops", "--with-renewer", "--image", "kubetrust"], "Deployment", 7],
  ]) {
    const output = await ok(install(input, ...flags));
    assert.doesNotMatch(output, /caBundle|kind: Secret|cert-manager/);
    assert.equal(namesOf(objectsOf(output), kind).length, count);
    assert.equal(
      await ok(install(`\ufeff${input.replaceAll("\n", "\r\n")}`, ...flags)).then((text) => text.replaceAll("\r", "")),
      output,
    );
    assert.equal(await ok(install(output, ...flags)), output);
  }
});

test("an operator that keeps its own certificate is left alone, unless it is told not to or is named", async () => {
  const input = stream(metalLb("lb"));
  const { status, stdout, stderr } = await install(input);
  assert.deepEqual([status, stdout], [0, input]);
  assert.match(stderr, /Deployment lb\/manager .* keep its own certificate[\s\S]*nothing to convert/);
  const off = convert(metalLb("lb", { args: ["--disable-cert-rotation=true"] }));
  assert.deepEqual([off.settings[0].secret, namesOf(objectsOf(off.text), "Secret")], ["webhook-cert", []]);
  assert.equal(convert(input, { namespace: "lb", service: "hook" }).settings[0].secret, "webhook-cert");
});

test("a Secret that another Deployment keeps is left alone too", () => {
  const input = changed(metalLb("lb"), (get, objects) => {
    const keeper = structuredClone(get("Deployment"));
    keeper.metadata.name = "keeper";
    keeper.spec.template.metadata.labels = { app: "keeper" };
    get("Deployment").spec.template.spec.serviceAccountName = "powerless";
    objects.push(keeper);
  });
  const { text, said } = convert(input);
  assert.equal(text, stream(input));
  assert.match(said, /Deployment lb\/keeper .* keep its own certificate/);
});

test("a key that the manifests bring is named, with a fix that keeps the GitOps form", async () => {
  const input = changed(metalLb("lb", { args: ["--disable-cert-rotation"] }), (get) => {
    get("Secret").stringData = { "tls.crt": "a certificate", "tls.key": "a key" };
  });
  const first = await install(stream(input), "--gitops");
  assert.match(first.stderr, /certificate and key, which stay in the output/);
  const [, flags] = /with the same flags and: (.*)/.exec(first.stderr);
  const second = objectsOf(await ok(install(first.stdout, "--gitops", ...flags.split(" "))));
  assert.deepEqual([namesOf(second, "Secret"), namesOf(second, "WebhookCertificate")], [[], ["hook"]]);
});

test("what cannot be converted is named, and stays exactly as it was", () => {
  const spec = (more) => (at) => Object.assign(at("Certificate").spec, more);
  const cases = [
    [
      (at) => Object.assign(at("Issuer"), { spec: { acme: {} } }),
      /Issuer a\/selfsigned is neither self-signed nor a CA/,
    ],
    [spec({ issuerRef: { kind: "ClusterIssuer", name: "vault" } }), /issuer "vault" is not in the manifests/],
    [spec({ issuerRef: { group: "pca.example.com", name: "selfsigned" } }), /is not in the manifests/],
    [spec({ usages: ["server auth", "client auth"] }), /usage "client auth"/],
    [spec({ keystores: { jks: { create: true } } }), /a keystore/],
    [spec({ privateKey: { algorithm: "Ed25519" } }), /a type of key/],
    [spec({ privateKey: { encoding: "PKCS8" } }), /PKCS#8/],
    [spec({ duration: "soon" }), /not a duration/],
    [spec({ duration: "1m" }), /too short/],
    [spec({ dnsNames: ["www.example.com"] }), /names no Service/],
    [
      (at) =>
        Object.assign(at("ValidatingWebhookConfiguration").metadata.annotations, {
          "cert-manager.io/inject-apiserver-ca": "true",
        }),
      /cluster's own CA/,
    ],
    [(_, all) => all.splice(all.indexOf(find(all, "Certificate")), 1), /no Certificate here names the Service/],
    [
      (at) =>
        at("MutatingWebhookConfiguration").webhooks.push({ name: "u", clientConfig: { url: "https://u.example.com" } }),
      /\(u\) relies on the same injection/,
    ],
    [
      (at) => {
        at("Certificate").spec.dnsNames.push("other.a.svc");
        at("MutatingWebhookConfiguration").webhooks[0].clientConfig.service.name = "other";
      },
      /serves both a\/hook and a\/other/,
    ],
  ];
  for (const [change, reason] of cases) {
    const input = stream(changed(clusterApi("a"), change));
    const { text, said } = convert(input);
    assert.match(said, reason);
    assert.equal(text, input, String(reason));
  }
});

test("an Issuer stays while anything else uses it, and a ClusterIssuer always", () => {
  const ingress = object("networking.k8s.io/v1", "Ingress", "a", "web");
  ingress.metadata.annotations = { "cert-manager.io/issuer": "selfsigned" };
  for (const [user, reason] of [
    [certificate("a", "site", "site", "", { dnsNames: ["www.example.com"] }), /Certificate a\/site uses it/],
    [ingress, /Ingress a\/web uses it/],
  ]) {
    const { removed, said } = convert([...clusterApi("a"), user]);
    assert.deepEqual(removed, ["Certificate a/serving-cert"]);
    assert.match(said, reason);
  }
  const wide = changed(clusterApi("a"), (at) => {
    at("Certificate").spec.issuerRef.kind = at("Issuer").kind = "ClusterIssuer";
  });
  assert.deepEqual(convert(wide).removed, ["Certificate a/serving-cert"]);
  assert.match(convert(wide).said, /ClusterIssuer selfsigned is not converted, since other namespaces/);
});

const underCa = (...more) =>
  changed([...clusterApi("a"), issuer("a", "ca", { ca: { secretName: "root" } }), ...more], (at) => {
    Object.assign(at("Certificate").spec, {
      issuerRef: { name: "ca" },
      duration: "720h0m0s",
      privateKey: { size: 3072 },
    });
    at("Certificate").spec.dnsNames.push("hook.a.svc.corp.internal");
  });

test("a CA that the manifests generate goes with its Issuers, unless a pod or another Certificate relies on it", () => {
  const root = certificate("a", "root", "root", "", { dnsNames: undefined, isCA: true, commonName: "root" });
  const { text, settings, said } = convert(underCa(root));
  assert.deepEqual([said, /cert-manager/.test(text)], ["", false]);
  const [{ sans, validity, keyType, caSecret }] = settings;
  assert.deepEqual(
    [sans, validity, keyType, caSecret],
    [["hook.a.svc.corp.internal"], 720 * 3_600_000, "RSA-3072", "hook-serving-ca"],
  );

  const peer = [certificate("a", "db", "db", "db", { issuerRef: { name: "ca" } }), object("v1", "Service", "a", "db")];
  const shared = convert(underCa(root, ...peer));
  assert.deepEqual(shared.removed, ["Certificate a/serving-cert"]);
  assert.match(shared.said, /a\/db is not converted, since no webhook calls/);
  const client = object("v1", "Pod", "a", "client", {
    spec: { containers: [{}], volumes: [{ secret: { secretName: "root" } }] },
  });
  assert.match(convert(underCa(root, client)).said, /Pod a\/client reads its CA's Secret/);
  root.spec.issuerRef.name = "ca";
  assert.match(convert(underCa(root)).said, /has no root/);
});

test("a CA that the user supplies goes on signing, and is never made up", async () => {
  const ca = makeAuthority("corporate");
  const quick = (objects) => stream(changed(objects, (at) => delete at("Certificate").spec.privateKey));
  const output = objectsOf(await ok(install(quick(underCa(secretObject("a", "root", pairAt("tls", ca)))))));
  assert.deepEqual(namesOf(output, "Secret"), ["hook-cert", "root"]);
  assert.ok(certificatesIn(find(output, "Secret", "hook-cert").data["tls.crt"])[0].isSignedBy(ca.certificate));
  const input = quick(underCa());
  const { stdout, stderr } = await install(input);
  assert.equal(stdout, input);
  assert.match(stderr, /Secret root of its CA is neither in the manifests nor in the cluster/);
  assert.match(await ok(install(input, "--gitops", "--with-renewer", "--image", "kubetrust")), /- --require-ca\n/);
});

test("namespaces come from the targets, and a Secret and its key names from the pods when nothing else tells", () => {
  const bare = (objects) => objects.map((each) => ({ ...each, metadata: { ...each.metadata, namespace: undefined } }));
  assert.deepEqual(
    convert(bare(kubebuilder("kb"))).settings.map(({ namespace }) => namespace),
    ["kb", "kb"],
  );
  assert.equal(convert(bare(ingressNginx("ing"))).removed.length, 7);
  const withoutJobs = ingressNginx("ing").filter(({ kind }) => kind !== "Job");
  const [{ secret, secretKeys }] = convert(withoutJobs).settings;
  assert.deepEqual([secret, secretKeys], ["admission", { cert: "cert", key: "key", ca: "ca" }]);
  const withoutIssuer = kubebuilder("kb").filter(({ apiVersion }) => apiVersion !== "cert-manager.io/v1");
  for (const { metadata } of withoutIssuer) metadata.annotations = undefined;
  assert.equal(convert(withoutIssuer).settings[0].secret, "webhook-server-cert");
  assert.match(convert([admission("Validating", "x")]).said, /its pods are not in the manifests/);
  const external = object("external-secrets.io/v1", "ExternalSecret", "ing", "admission");
  assert.match(convert([...withoutJobs, external]).said, /ExternalSecret ing\/admission brings its certificate/);
});

test("certgen's key names and failure policy carry over, and an account that something else uses stays", () => {
  const input = changed(ingressNginx("ing"), (at) => {
    at("Job").spec.template.spec.containers[0].args.push("--cert-name", "cert.pem", "--key-name=key.pem");
    at("ValidatingWebhookConfiguration").webhooks[0].failurePolicy = "Ignore";
    at("Deployment").spec.template.spec.serviceAccountName = "admission";
  });
  const { text, settings, removed, said } = convert(input);
  assert.deepEqual(settings[0].secretKeys, { cert: "cert.pem", key: "key.pem", ca: "ca" });
  assert.deepEqual(removed, ["Job ing/admission-create", "Job ing/admission-patch"]);
  assert.equal(find(objectsOf(text), "ValidatingWebhookConfiguration").webhooks[0].failurePolicy, "Fail");
  assert.match(said, /Fail from the start/);
  find(input, "Job").spec.template.spec.containers.push({ name: "migrate" });
  assert.deepEqual([convert(input).text, /other work/.test(convert(input).said)], [stream(input), true]);
});

test("the Jobs' account and its rights stay for a pod with the older field, and for a custom resource", () => {
  for (const user of [
    object("v1", "Pod", "ing", "old", { spec: { serviceAccount: "admission", containers: [{}] } }),
    object("example.com/v1", "Agent", "ing", "agent", { spec: { serviceAccountName: "admission" } }),
  ]) {
    const { removed } = convert([...ingressNginx("ing"), user]);
    assert.deepEqual(removed, ["Job ing/admission-create", "Job ing/admission-patch"]);
  }
});

test("service-ca's annotations name the Secret, and a ConfigMap that asks for its CA is named", () => {
  const trust = object("v1", "ConfigMap", "os", "trust");
  trust.metadata.annotations = { [INJECT]: "true" };
  const input = changed([...metalLb("os"), trust], (at) => {
    at("Service").metadata.annotations = { [SECRET_NAME]: "from-openshift" };
    at("ValidatingWebhookConfiguration").metadata.annotations = { [INJECT]: "true" };
  });
  const { text, settings, said } = convert(input);
  assert.deepEqual([settings[0].secret, text.match(/openshift\.io/g).length], ["from-openshift", 1]);
  assert.match(said, /ConfigMap os\/trust is not converted/);
});

test("what would keep a pod from starting or from seeing a renewal is warned of", () => {
  const input = changed(clusterApi("a"), (at) => {
    at("Deployment").spec.template.spec.containers[0].volumeMounts[0].subPath = "tls.crt";
    const [webhook] = at("ValidatingWebhookConfiguration").webhooks;
    Object.assign(webhook, { namespaceSelector: undefined, objectSelector: undefined });
    webhook.rules[0].resources = ["*"];
  });
  assert.match(convert(input).said, /with a subPath[\s\S]*must admit new secrets in a/);
  const [webhook] = find(input, "ValidatingWebhookConfiguration").webhooks;
  webhook.namespaceSelector = {
    matchExpressions: [{ key: "kubernetes.io/metadata.name", operator: "NotIn", values: ["a"] }],
  };
  assert.doesNotMatch(convert(input).said, /must admit/);
});

test("a live take-over warns that a client-side apply would remove the caBundle that had a placeholder", () => {
  assert.match(convert(clusterApi("a"), { fromCertManager: true }).said, /a client-side apply would remove/);
  assert.equal(convert(kubebuilder("kb"), { fromCertManager: true }).said, "");
});

test("a removed document takes only its own text, in a stream or in a List", () => {
  const objects = clusterApi("a");
  const [first, second] = [find(objects, "Issuer"), find(objects, "Certificate")];
  const rest = objects.filter((each) => each !== first && each !== second);
  const input = `# Licence.\n${stream([first])}---\n# Source: certificate\n${stream([second])}---\n# Stays.\n${stream(rest)}`;
  const { text } = convert(input);
  assert.match(text, /^# Licence.\n---\n# Stays.\napiVersion: v1\n/);
  const list = convert(JSON.stringify({ apiVersion: "v1", kind: "List", items: objects })).text;
  const sorted = (output) =>
    objectsOf(output).sort((a, b) => (a.kind + a.metadata.name < b.kind + b.metadata.name ? -1 : 1));
  assert.deepEqual(sorted(list), sorted(text));
  // The CRD is changed, and comes before the items that are removed.
  const commented = stream([{ apiVersion: "v1", kind: "List", items: objects }]).replace(
    /strategy: Webhook/,
    "$& # Why.",
  );
  assert.match(convert(commented).text, /strategy: Webhook # Why\./);
});

test("--service converts one webhook, and flags that cannot work end with status 2 and no output", async () => {
  const input = stream([...clusterApi("a"), ...clusterApi("b")]);
  const { text, said } = convert(input, { namespace: "b", service: "hook" });
  assert.deepEqual([said, text.includes(`${INJECT_FROM}: a/`), text.includes(`${INJECT_FROM}: b/`)], ["", true, false]);
  assert.match(convert(input, { namespace: "b", service: "hock" }).said, /no webhook.* is for the Service b\/hock/);
  for (const [flags, message] of [
    [["--secret", "x"], /for one webhook/],
    [["--service", "hook"], /not named/],
    [["--validity", "1m"], /too short/],
    [["--from-cert-manager"], /needs something in the cluster/],
    [["-n", "a", "--service", "hook", "--secret-keys", "tls.key,key,ca"], /cannot name the keys/],
  ]) {
    const { status, stdout, stderr } = await install(input, ...flags);
    assert.deepEqual([status, stdout], [2, ""]);
    assert.match(stderr, message);
  }
  const many = Array.from({ length: 201 }, (_, index) => certificate("a", `c${index}`, `s${index}`, "hook"));
  assert.throws(() => convert(many), /limit of 200/);
});
