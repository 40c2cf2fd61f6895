// needs: helm
// takes: 5s
// What the chart renders from a user's values.
import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { parse, parseAllDocuments } from "yaml";
import { CHART } from "../harness/chart.ts";
import { ok, program, run, scratch } from "../harness/lab.ts";

for (const [value, own] of [
  ["podAnnotations=null", {}],
  ["podAnnotations.team=a", { team: "a" }],
] as const) {
  test(`with ${value}, the controller's pod says that it rereads its CA`, async () => {
    const args = ["--show-only", "templates/controller.yaml", "--set", `image.repository=x,controller.${value}`];
    const objects = parseAllDocuments(await ok(run([program("helm"), "template", CHART, ...args])));
    const { spec } = objects.map((each) => each.toJS()).find(({ kind }) => kind === "Deployment");
    assert.deepEqual(spec.template.metadata.annotations, { ...own, "kubetrust.dev/reloads-ca": "true" });
  });
}

const DEFAULTS = parse(readFileSync(join(CHART, "values.yaml"), "utf8"));
/** Every switch is on, so that every template is rendered. */
const allOn = (values) =>
  Object.fromEntries(
    Object.entries(values).flatMap(([key, value]) => {
      if (value === false) return [[key, true]];
      if (key === "ranges") return [[key, ["10.0.0.0/24"]]];
      return value?.constructor === Object && Object.keys(value).length > 0 ? [[key, allOn(value)]] : [];
    }),
  );

function template(values, { release = "kubetrust", chart = CHART, base = allOn(DEFAULTS) } = {}) {
  const files = [{ ...base, image: { repository: "x" } }, values].flatMap((each) => {
    const path = join(scratch(), "values.json");
    writeFileSync(path, JSON.stringify(each));
    return ["-f", path];
  });
  return run([program("helm"), "template", release, chart, "-n", "platform", "--kube-version", "1.34.0", ...files]);
}

async function render(values, options?) {
  const documents = parseAllDocuments(await ok(template(values, options)));
  assert.deepEqual(
    documents.flatMap(({ errors }) => errors),
    [],
  );
  const objects = documents.map((each) => each.toJS()).filter(Boolean);
  const only = (kind) => objects.find((each) => each.kind === kind);
  return { objects, only, pod: (kind) => only(kind).spec.template.spec };
}

test("the overrides name every object, and leave the selectors alone", async () => {
  for (const [release, values, prefix] of [
    ["kubetrust", {}, "kubetrust"],
    ["prod", {}, "prod-kubetrust"],
    ["prod", { nameOverride: "pki" }, "prod-pki"],
    ["pki-eu", { nameOverride: "pki" }, "pki-eu"],
    ["prod", { nameOverride: "pki", fullnameOverride: "trust" }, "trust"],
    ["prod", { fullnameOverride: "x".repeat(70) }, "x".repeat(48)],
  ]) {
    const { objects, only, pod } = await render(values, { release });
    for (const { kind, metadata } of objects) {
      // A CRD's name is fixed, and so is that of the policy that guards it.
      if (metadata.name.endsWith(".kubetrust.dev")) continue;
      assert.match(metadata.name, new RegExp(`^(platform[:.-])?${prefix}-`), kind);
      if (kind === "Service") assert.ok(metadata.name.length <= 63, metadata.name);
    }
    assert.ok(pod("Deployment").containers[0].args.includes(`--lease-name=${prefix}-controller`));
    assert.deepEqual(only("Deployment").spec.selector.matchLabels, {
      "app.kubernetes.io/name": "kubetrust",
      "app.kubernetes.io/instance": release,
      "app.kubernetes.io/component": "controller",
    });
  }
});

test("every object and pod has the common labels and kubetrust's own, and no selector has them", async () => {
  const commonLabels = { "example.com/cost-center": "0123", audited: "true", "app.kubernetes.io/part-of": "platform" };
  const { objects } = await render({ commonLabels });
  for (const { kind, metadata, spec } of objects) {
    for (const { labels } of [metadata, spec?.template?.metadata ?? metadata])
      assert.deepEqual(labels, { ...labels, ...commonLabels, "kubetrust.dev/part": "chart" }, kind);
    assert.doesNotMatch(JSON.stringify(spec?.selector ?? {}), /audited|kubetrust.dev\/part/);
  }
});

test("every binding and the pod use the ServiceAccount that is named", async () => {
  for (const create of [true, false]) {
    const serviceAccount = { create, name: "1234", annotations: { role: "a: b" } };
    const { objects, only, pod } = await render({ serviceAccount });
    assert.deepEqual(only("ServiceAccount")?.metadata.annotations, create ? { role: "a: b" } : undefined);
    assert.equal(only("ServiceAccount")?.metadata.name, create ? "1234" : undefined);
    assert.equal(pod("Deployment").serviceAccountName, "1234");
    assert.equal(pod("Deployment").automountServiceAccountToken, true);
    const subjects = objects.flatMap((each) => each.subjects ?? []).filter(({ kind }) => kind === "ServiceAccount");
    assert.ok(subjects.length >= 5);
    for (const each of subjects)
      assert.deepEqual(each, { kind: "ServiceAccount", name: "1234", namespace: "platform" });
  }
});

test("security contexts are merged over the chart's, and the environment is passed on", async () => {
  const env = [
    { name: "NO_PROXY", value: "a: b,\n{{ c }}" },
    { name: "HTTPS_PROXY", valueFrom: { secretKeyRef: { name: "proxy", key: "url" } } },
  ];
  const envFrom = [{ configMapRef: { name: "proxy" } }];
  const { pod } = await render({
    controller: {
      podSecurityContext: { runAsUser: 1000680000, fsGroup: 0, seccompProfile: null },
      securityContext: { readOnlyRootFilesystem: false, capabilities: { add: ["NET_BIND_SERVICE"] } },
      env,
      envFrom,
    },
    agent: {
      podSecurityContext: { seLinuxOptions: { level: "s0" } },
      securityContext: { runAsGroup: 7 },
      env,
      envFrom,
    },
  });
  const [controller, agent] = [pod("Deployment"), pod("DaemonSet")];
  assert.deepEqual(controller.securityContext, { runAsNonRoot: true, runAsUser: 1000680000, fsGroup: 0 });
  assert.deepEqual(controller.containers[0].securityContext, {
    allowPrivilegeEscalation: false,
    readOnlyRootFilesystem: false,
    capabilities: { drop: ["ALL"], add: ["NET_BIND_SERVICE"] },
  });
  assert.deepEqual(agent.securityContext.seLinuxOptions, { type: "spc_t", level: "s0" });
  assert.equal(agent.containers[0].securityContext.runAsGroup, 7);
  for (const { containers } of [controller, agent])
    assert.deepEqual([containers[0].env, containers[0].envFrom], [env, envFrom]);
});

test("the disruption budget selects the controller's pods, and has one bound", async () => {
  for (const [given, expected] of [
    [{}, { maxUnavailable: 1 }],
    [{ maxUnavailable: 0 }, { maxUnavailable: 0 }],
    [{ minAvailable: "50%", maxUnavailable: null }, { minAvailable: "50%" }],
    [{ unhealthyPodEvictionPolicy: "AlwaysAllow" }, { maxUnavailable: 1, unhealthyPodEvictionPolicy: "AlwaysAllow" }],
  ]) {
    const { only } = await render({ controller: { podDisruptionBudget: given } });
    assert.deepEqual(only("PodDisruptionBudget").spec, { selector: only("Deployment").spec.selector, ...expected });
  }
  assert.equal((await render({}, { base: {} })).only("PodDisruptionBudget"), undefined);
});

test("a spread constraint selects the controller's pods, unless it has a selector", async () => {
  const zones = { maxSkew: 1, topologyKey: "topology.kubernetes.io/zone", whenUnsatisfiable: "DoNotSchedule" };
  const nodes = { maxSkew: 1, topologyKey: "kubernetes.io/hostname", whenUnsatisfiable: "ScheduleAnyway" };
  const own = { ...nodes, labelSelector: { matchLabels: { team: "a" } } };
  for (const [given, expected] of [
    [[], [nodes]],
    [
      [zones, own],
      [zones, own],
    ],
  ]) {
    const { spec } = (await render({ controller: { topologySpreadConstraints: given } })).only("Deployment");
    assert.deepEqual(
      spec.template.spec.topologySpreadConstraints,
      expected.map((each) => ({ labelSelector: spec.selector, ...each })),
    );
  }
});

test("an image tag that is a number keeps its digits", async () => {
  const { spec } = (await render({ image: { tag: 20260131 } })).only("Deployment");
  assert.equal(spec.template.spec.containers[0].image, "x:20260131");
});

test("values that can't work are refused by name", async () => {
  for (const [values, message] of [
    [{ serviceAccount: { create: false } }, /needs serviceAccount.name/],
    [{ commonLabels: { "app.kubernetes.io/name": "x" } }, /commonLabels can't set app.kubernetes.io\/name/],
    [{ commonLabels: { "rbac.authorization.k8s.io/aggregate-to-view": "true" } }, /commonLabels can't set rbac/],
    [{ commonLabels: { team: "a b" } }, /commonLabels.team/],
    [{ kubeletApprover: { ranges: [] } }, /kubeletApprover.enabled needs kubeletApprover.ranges/],
    [{ kubeletApprover: { ranges: ["10.0.0.0"] } }, /kubeletApprover.ranges/],
    [{ kubeletApprover: { sharedServices: ["traefik"] } }, /kubeletApprover.sharedServices/],
    [{ fullnameOverride: "My_Trust" }, /fullnameOverride/],
    [{ controller: { env: { HTTPS_PROXY: "x" } } }, /controller.env/],
    [{ controller: { podDisruptionBudget: { minAvailable: 1, maxUnavailable: 1 } } }, /not both/],
  ]) {
    const { status, stderr } = await template(values);
    assert.notEqual(status, 0);
    assert.match(stderr, message);
  }
});

test("without today's defaults, as under --reuse-values, the chart renders the same", async () => {
  const chart = join(scratch(), "chart");
  cpSync(CHART, chart, { recursive: true });
  const { nameOverride, fullnameOverride, commonLabels, serviceAccount, kubeletApprover, ...earlier } =
    structuredClone(DEFAULTS);
  for (const part of [earlier.controller, earlier.agent])
    for (const key of ["podSecurityContext", "securityContext", "env", "envFrom", "podDisruptionBudget"])
      delete part[key];
  writeFileSync(join(chart, "values.yaml"), JSON.stringify(earlier));
  const base = { agent: { enabled: true } };
  assert.deepEqual((await render({}, { chart, base })).objects, (await render({}, { base })).objects);
});
