// needs: control-plane, helm
// takes: 300s
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import type { ApiClient } from "../src/system/kube/client.ts";
import { connect } from "../src/system/kube/connect.ts";
import { watchChanges } from "../src/system/kube/informer.ts";
import { resource, SECRETS, VALIDATING_WEBHOOKS } from "../src/system/kube/resources.ts";
import { installChart, WEBHOOK_CERTIFICATES } from "../test/harness/chart.ts";
import { API_ONLY, createNode, startControlPlane, until } from "../test/harness/lab.ts";
import { configuration } from "../test/harness/webhook-objects.ts";
import { percentile, report, usage } from "./measure.ts";

const namespace = "bench";
const EVENTS = resource("v1", "Event");
/** The controller's default. */
const WORKERS = 16;
const CA_BUNDLE = "/webhooks/0/clientConfig/caBundle";

async function inParallel(count: number, work: (name: string) => Promise<unknown>) {
  let next = 0;
  const worker = async () => {
    while (next < count) await work(`hook-${next++}`);
  };
  await Promise.all(Array.from({ length: WORKERS }, worker));
}

/** A new cluster with `count` WebhookCertificates, each with a Service name, two Secrets and a webhook of its own. */
async function clusterWith(count: number) {
  const node = await createNode();
  const plane = await startControlPlane(node, { components: API_ONLY });
  const { client } = connect({ kubeconfig: node.path(node.adminKubeconfig) });
  const chart = await installChart(node);
  await client.create(resource("v1", "Namespace"), { metadata: { name: namespace } });
  await inParallel(count, async (name) => {
    const hook = configuration("Validating", name, namespace, [{ service: { namespace, name } }]);
    // Without rules: each write would otherwise be matched against a thousand webhooks, which flatters the ratio.
    await client.create(VALIDATING_WEBHOOKS, { ...hook, webhooks: [{ ...hook.webhooks[0], rules: [] }] });
    const spec = { service: name, secret: name, caSecret: `${name}-ca` };
    await client.create(WEBHOOK_CERTIFICATES, { metadata: { namespace, name }, spec });
  });
  const ended = new AbortController();
  const follow = (kind, onChange) =>
    new Promise<void>((onGap) => void watchChanges(client, kind, { onChange, onGap }, ended.signal));
  const ready = new Set<string>();
  let onReady = (_: number) => {};
  const readyAt = new Promise<number>((resolve) => {
    onReady = resolve;
  });
  await follow(WEBHOOK_CERTIFICATES, ({ metadata, status }) => {
    if (status?.conditions[0].status === "True" && ready.add(metadata.name).size === count) onReady(Date.now());
  });
  const stop = () => {
    ended.abort();
    return plane.stop();
  };
  return { client, chart, follow, readyAt, stop };
}

type Cluster = Awaited<ReturnType<typeof clusterWith>>;

/** From winning the Lease, so with the first lists, until every resource is ready. */
async function converge({ chart, readyAt }: Cluster) {
  const controller = await chart.start();
  const end = await readyAt;
  const [, time] = await controller.printed(/"time":"([^"]+)","msg":"leading"/);
  return { controller, time: end - Date.parse(time!) };
}

/** The API server's own count of writes, leaving out Leases and what it writes by itself. */
async function writes(client: ApiClient) {
  const pattern =
    /^apiserver_request_total.*resource="(secrets|events|webhookcertificates|validatingwebhookconfigurations)".*verb="(POST|PUT|PATCH|APPLY|DELETE)"/;
  const lines = (await client.text({ method: "GET", path: "/metrics" })).split("\n");
  return lines.filter((line) => pattern.test(line)).reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
}

async function afterPasses(controller, count: number) {
  const passes = () => controller.metric('kubetrust_reconciles_total{reconciler="WebhookCertificate"');
  await until(async () => (await passes()) >= count || !(await sleep(1000, true)), `${count} passes`, 300_000);
}

// 1,000 resources.
const large = await clusterWith(1000);
const writesBefore = await writes(large.client);
const thousand = await converge(large);
const writesMade = (await writes(large.client)) - writesBefore;
const cpu = usage(thousand.controller.pid).cpuSeconds;

let restored = (_: unknown) => {};
await large.follow(VALIDATING_WEBHOOKS, ({ webhooks }) => webhooks[0].clientConfig.caBundle && restored(true));
const latencies: number[] = [];
const wipes: number[] = [];
for (let index = 0; index < 300; index++) {
  const back = new Promise((resolve) => {
    restored = resolve;
  });
  const started = performance.now();
  await large.client.jsonPatch(VALIDATING_WEBHOOKS, { name: `hook-${index}` }, [{ op: "remove", path: CA_BUNDLE }]);
  wipes.push(performance.now() - started);
  await back;
  latencies.push(performance.now() - started);
}
report({
  what: "controller, wiped caBundle restored, p99",
  ours: percentile(latencies, 0.99),
  baseline: { name: "the wipe itself", value: percentile(wipes, 0.99) },
  max: 250,
});
report({
  what: "controller, 1,000 certificates, memory",
  ours: usage(thousand.controller.pid).peakMemory,
  unit: "MB",
  max: 250,
});
await thousand.controller.stop();

const atRest = await writes(large.client);
const resting = await large.chart.start("--resync", "5s");
await afterPasses(resting, 3000);
report({
  what: "controller, writes in 3,000 passes at rest",
  ours: (await writes(large.client)) - atRest,
  unit: "writes",
  max: 0,
});
const ref = { namespace, name: "hook-999" };
const [ca, tls] = [
  await large.client.get(SECRETS, { ...ref, name: "hook-999-ca" }),
  await large.client.get(SECRETS, ref),
];
const { status } = await large.client.get(WEBHOOK_CERTIFICATES, ref);
const [event] = (await large.client.list(EVENTS, { namespace, fieldSelector: "involvedObject.name=hook-999" })).items;
await resting.stop();
await large.stop();

// The floor: the same writes, with the same rights and as many at once, but no read, watch or cryptography.
const bare = await clusterWith(1000);
const writer = connect(bare.chart).client;
const floorBefore = await writes(bare.client);
const started = Date.now();
await inParallel(1000, async (name) => {
  const like = (object, name) => {
    const { labels, annotations } = object.metadata;
    return { ...object, metadata: { namespace, name, labels, annotations } };
  };
  await writer.create(SECRETS, like(ca, `${name}-ca`));
  await writer.jsonPatch(VALIDATING_WEBHOOKS, { name }, [{ op: "add", path: CA_BUNDLE, value: tls.data["ca.crt"] }]);
  await writer.create(SECRETS, like(tls, name));
  await writer.create(EVENTS, like(event, name));
  const patch = [{ op: "add", path: "/status", value: status }] as const;
  await writer.jsonPatch(WEBHOOK_CERTIFICATES, { namespace, name }, patch, { subresource: "status" });
});
const floor = (await bare.readyAt) - started;
assert.equal((await writes(bare.client)) - floorBefore, writesMade, "the floor makes as many writes as the controller");
await bare.stop();

report({
  what: "controller, 1,000 certificates converge",
  ours: thousand.time,
  baseline: { name: "the writes alone", value: floor },
  maxRatio: 2,
});
report({ what: "controller, 1,000 certificates, processor time", ours: cpu * 1000 });

// 100 resources, and then 10,000 Secrets that are none of the controller's business.
const small = await clusterWith(100);
const hundred = await converge(small);
report({
  what: "controller, time for each of 1,000",
  ours: thousand.time / 1000,
  baseline: { name: "each of 100", value: hundred.time / 100 },
  maxRatio: 1.25,
});
const memoryAfterStart = async () => {
  const controller = await small.chart.start();
  await afterPasses(controller, 100);
  return controller;
};
await hundred.controller.stop();
const alone = await memoryAfterStart();
const without = usage(alone.pid).peakMemory;
const stringData = { value: "x".repeat(4096) };
await inParallel(10_000, (name) =>
  small.client.create(SECRETS, { metadata: { namespace: "default", name }, stringData }),
);
const whileCreated = usage(alone.pid).peakMemory;
await alone.stop();
const among = await memoryAfterStart();
const baseline = { name: "without them", value: without };
report({
  what: "controller, memory among 10,000 Secrets",
  ours: usage(among.pid).peakMemory,
  unit: "MB",
  baseline,
  maxRatio: 1.05,
});
report({ what: "controller, memory as they are created", ours: whileCreated, unit: "MB", baseline });
await among.stop();
await small.stop();
