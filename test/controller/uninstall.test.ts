// needs: control-plane, helm, packed
// takes: 50s
// run by: test:long
// The chart with a platform's values, all that kubetrust then makes, and the uninstall of docs/reference/chart.md, word for word.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { after, test } from "node:test";
import { formatTrustStore } from "../../src/core/x509/formats/trust-store.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { resource } from "../../src/system/kube/resources.ts";
import { CHART, helm, installChart } from "../harness/chart.ts";
import {
  createNode,
  kubetrust,
  ok,
  program,
  repository,
  runGuide,
  scratch,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { configuration, serviceObject } from "../harness/webhook-objects.ts";
import { inNamespace, MANAGED_BY, pem } from "./fixture.ts";

const PART = "kubetrust.dev/part";
const node = await createNode({ kubelet: true });
node.setFlags("kube-controller-manager", { controllers: "garbagecollector", "leader-elect": "false" });
const components = ["etcd", "kube-apiserver", "kube-controller-manager"];
const plane = await startControlPlane(node, { components, fill: true });
after(() => plane.stop());
const env = { KUBECONFIG: node.path(node.adminKubeconfig) };
const { client } = connect({ kubeconfig: env.KUBECONFIG });
const kubectl = (...args) => ok(node.kubectl(args));
const guide = async (...headings) => {
  const PATH = `${dirname(program("helm"))}:${process.env.PATH}`;
  const blocks = await runGuide("docs/reference/chart.md", {
    env: { ...env, PATH },
    only: ({ heading }) => headings.includes(heading),
  });
  return blocks.map(({ stdout }) => stdout).join("");
};

/** Every object of the cluster by kind and name, with its label. The API server's own come and go by themselves. */
async function everything() {
  const kinds = (await kubectl("api-resources", "--verbs=list,delete", "-o", "name")).trim().split("\n");
  const { items } = JSON.parse(await kubectl("get", kinds.join(), "-A", "-o", "json"));
  const isKubernetes = ({ kind, metadata, source, deprecatedSource }) =>
    ["IPAddress", "APIService"].includes(kind) ||
    metadata.labels?.owner === "helm" ||
    (kind === "Event" && (source ?? deprecatedSource)?.component !== "kubetrust");
  return new Map(
    items
      .filter((each) => !isKubernetes(each))
      .map(({ kind, metadata }) => [`${kind} ${metadata.namespace ?? ""}/${metadata.name}`, metadata.labels?.[PART]]),
  );
}

const [platform, apps] = [await inNamespace(client, "kubetrust"), await inNamespace(client, "apps")];
const ca = makeAuthority("corporate");
const hooks = ["declared", "renewed"].map((name) =>
  configuration("Validating", name, "elsewhere", [{ service: { namespace: "apps", name } }]),
);
for (const object of [...hooks, serviceObject("apps", "declared"), serviceObject("apps", "renewed")])
  await apps.create(object);
await kubectl("create", "configmap", "mine", "-n", "apps", "--from-literal", "other=kept");
await kubectl("annotate", "configmap", "mine", "-n", "apps", `${MANAGED_BY}=TrustBundle/trust`);
await platform.create({ apiVersion: "v1", kind: "ServiceAccount", metadata: { namespace: "kubetrust", name: "pki" } });
const before = await everything();
const added = async () => [...(await everything())].filter(([name]) => !before.has(name));
let controller;

test("everything that the chart, the controller, the agent and a renewer make has the label", async () => {
  const chart = await installChart(node, [
    "serviceAccount.create=false,serviceAccount.name=pki,commonLabels.team=platform",
    "controller.podDisruptionBudget.enabled=true,controller.podSecurityContext.runAsUser=10001",
    "controller.env[0].name=TZ,controller.env[0].value=UTC,controller.envFrom[0].configMapRef.name=settings",
    "agent.enabled=true,caRotation.enabled=true,inventory.publish=true,sharedTrustBundles.enabled=true,bootstrapMerge.enabled=true",
  ]);
  assert.equal(chart.pod.serviceAccountName, "pki");
  const shared = resource("kubetrust.dev/v1alpha1", "SharedTrustBundle");
  await until(() => client.list(shared), "the CRD");
  controller = await chart.start("--webhook-listen", "127.0.0.1:0");
  const sources = [{ inline: pem(ca) }];
  const namespaceSelector = { matchLabels: { "kubernetes.io/metadata.name": "apps" } };
  const spec = { sources, namespaceSelector, targets: [{ configMap: { name: "shared" } }] };
  const targets = [{ configMap: { name: "trust" } }, { secret: { name: "trust" } }, { configMap: { name: "mine" } }];
  for (const declared of [
    await client.create(shared, { metadata: { name: "corporate" }, spec }),
    await apps.declare("TrustBundle", "trust", { sources, targets }),
    await apps.declare("WebhookCertificate", "hook", { service: "declared" }),
  ])
    await apps.reaches(declared);
  await ok(node.kubetrust(["agent", "--once", "--no-restart", "--publish-inventory"]));
  const stdin = [serviceObject("apps", "renewed"), hooks[1]].map((each) => JSON.stringify(each)).join("\n---\n");
  const own = ["-n", "apps", "--service", "renewed", "--secret", "renewed", "--ca-secret", "renewed-ca"];
  const manifests = await ok(
    kubetrust(["webhook", "install", ...own, "--with-renewer", "--image", "x"], { stdin, env }),
  );
  await ok(node.kubectl(["apply", "-f", "-"], { stdin: manifests }));

  const made = await added();
  assert.deepEqual(
    made
      .filter(([, part]) => !part)
      .map(([name]) => name)
      .toSorted(),
    ["SharedTrustBundle /corporate", "TrustBundle apps/trust", "WebhookCertificate apps/hook"],
  );
  assert.deepEqual([...new Set(made.flatMap(([, part]) => part ?? []))].toSorted(), [
    "agent",
    "bundle",
    "chart",
    "controller",
    "renewer",
    "webhook",
  ]);
  assert.equal((await apps.configMap("mine")).metadata.labels, undefined);
});

test("the Lease tells whether a controller runs", async () => {
  assert.match(await guide("Is the controller running?"), /^kubetrust +\S+_[0-9a-f]{8} +2\d+-/m);
  await controller.stop();
  assert.match(await guide("Is the controller running?"), /^kubetrust +<none> /m);
});

test("the manual's values can be set on a running release", async () => {
  const values = join(scratch(), "values.yaml");
  writeFileSync(
    values,
    /```yaml\n(.*?)```/s.exec(readFileSync(join(repository, "docs/reference/chart.md"), "utf8"))[1],
  );
  const upgrade = (...args) =>
    ok(helm(node, ["upgrade", "kubetrust", CHART, "-n", "kubetrust", "--reuse-values", ...args]));
  await upgrade("--set", "nameOverride=trust,commonLabels.tier=one");
  await upgrade("-f", values);
  const names = await kubectl(
    "get",
    "deployment,daemonset,pdb",
    "-n",
    "kubetrust",
    "-l",
    "example.com/team",
    "-o",
    "name",
  );
  assert.match(names, /^deployment.apps\/trust-controller\ndaemonset.apps\/trust-agent\n.*\/trust-controller\n$/);
});

test("the uninstall keeps what workloads use", async () => {
  const inUse = async () => {
    const { items } = JSON.parse(
      await kubectl("get", "secret,configmap,validatingwebhookconfiguration", "-n", "apps", "-o", "json"),
    );
    return items.map(({ metadata, data, webhooks }) => [metadata.name, data, webhooks]);
  };
  const used = await inUse();
  await guide("Remove the release");
  const ofChart = (await added()).filter(([, part]) => part === "chart");
  assert.ok(
    ofChart.length > 0 &&
      ofChart.every(([name]) =>
        /^CustomResourceDefinition |^ValidatingAdmissionPolicy\w* \/bootstrap-config\./.test(name),
      ),
    ofChart.join(),
  );
  await guide("Remove the resources");
  // With no owner left, the garbage collector can't take it later either.
  assert.equal((await apps.configMap("shared")).metadata.ownerReferences, undefined);
  assert.deepEqual(await inUse(), used);
  const left = await added();
  assert.deepEqual([...new Set(left.map(([, part]) => part))].toSorted(), ["bundle", "chart", "renewer", "webhook"]);
  assert.equal((await guide("See what is left")).trim().split("\n").length, left.length + 1);
});

test("its last step leaves the cluster with the objects that it had before", async () => {
  await guide("See what is left", "Remove the rest");
  assert.deepEqual(await everything(), before);
  assert.equal(await kubectl("get", "secret", "-A", "-l", "owner=helm", "-o", "name"), "");
  assert.equal((await apps.configMap("mine")).data.other, "kept");
});

test("with no controller, bundle --into keeps a store in a ConfigMap or a Secret, and writes it once", async () => {
  const other = makeAuthority("other");
  await apps.putConfigMap("waiting", { "truststore.p12": "" });
  for (const [kind, name] of [
    ["configmap", "java"],
    ["secret", "java"],
    ["configmap", "waiting"],
  ]) {
    const add = (holder) =>
      ok(
        kubetrust(["bundle", "-", "--format", "pkcs12", "--into", `${kind}:apps/${name}`], { stdin: pem(holder), env }),
      );
    const read = () => (kind === "secret" ? apps.secret(name) : apps.configMap(name));
    for (const holder of [ca, other]) await add(holder);
    const stored = await read();
    const store = formatTrustStore([ca.certificate, other.certificate]).toString("base64");
    assert.deepEqual(kind === "secret" ? stored.data : stored.binaryData, { "truststore.p12": store });
    await add(ca);
    assert.deepEqual(await read(), stored);
  }
});

test("without --format, an object's name does not choose a store, and a key that holds PEM keeps it", async () => {
  const other = makeAuthority("other");
  await apps.putConfigMap("old", { "trust.jks": pem(ca) });
  for (const target of ["configmap:apps/trust.jks", "configmap:apps/old:trust.jks"])
    await ok(kubetrust(["bundle", "-", "--into", target], { stdin: pem(ca, other), env }));
  assert.deepEqual((await apps.configMap("trust.jks")).data, { "ca.crt": pem(ca, other) });
  assert.deepEqual((await apps.configMap("old")).data, { "trust.jks": pem(ca, other) });
});
