// needs: control-plane, helm
// takes: 270s
// APPROVER_REQUESTS sets another number of requests than 1,000.
import assert from "node:assert/strict";
import { stateOf } from "../src/features/kubelets/plan/requests.ts";
import { connect } from "../src/system/kube/connect.ts";
import { watchChanges } from "../src/system/kube/informer.ts";
import { REQUESTS } from "../src/system/kube/kubelet-csr.ts";
import { NODES, resource, SERVICES } from "../src/system/kube/resources.ts";
import { installChart } from "../test/harness/chart.ts";
import { API_ONLY, createNode, startControlPlane, until } from "../test/harness/lab.ts";
import { progress } from "../test/harness/progress.ts";
import { asKubelet, listing, servingRequest } from "../test/kubelets/serving-requests.ts";
import { percentile, report, usage } from "./measure.ts";

const COUNT = Number(process.env.APPROVER_REQUESTS ?? 1000);
const FEW = Math.ceil(COUNT / 10);
const ROUNDS = 3;
/** The controller's default. */
const WORKERS = 16;
const EVENTS = resource("v1", "Event");
const shown = (count: number) => count.toLocaleString("en");
const addressOf = (index: number) => `10.0.${index >> 8}.${index & 255}`;

async function inParallel(from: number, to: number, work: (index: number) => Promise<unknown>) {
  let next = from;
  const worker = async () => {
    while (next < to) await work(next++);
  };
  await Promise.all(Array.from({ length: WORKERS }, worker));
}

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY, fill: true });
const { client, connection } = connect({ kubeconfig: node.path(node.adminKubeconfig) });
const chart = await installChart(node, ["kubeletApprover.enabled=true", "kubeletApprover.ranges={10.0.0.0/16}"]);

/** Adds a Node and a Service for each index. */
const grow = (from: number, to: number) =>
  inParallel(from, to, async (index) => {
    await client.create(NODES, { metadata: { name: `node-${index}` }, status: listing(addressOf(index)) });
    const metadata = { namespace: "default", name: `service-${index}` };
    await client.create(SERVICES, { metadata, spec: { ports: [{ port: 80 }] } });
  });

let batches = 0;

/** Makes COUNT requests, spread over `nodes`. `end` gives the time at which the last of them has its Event. */
async function batch(nodes: number) {
  await client.json({ method: "DELETE", path: "/apis/certificates.k8s.io/v1/certificatesigningrequests" });
  const prefix = `batch-${++batches}-`;
  const requests = [];
  await inParallel(0, COUNT, async (index) => {
    const name = `node-${index % nodes}`;
    const kubelet = asKubelet(connection, name);
    const request = servingRequest(prefix + index, name, [name, addressOf(index % nodes)]);
    requests[index] = await kubelet.create(REQUESTS, request).finally(() => kubelet.close());
  });
  progress(prefix);
  const ended = new AbortController();
  const events = [];
  let endedAt = 0;
  const onChange = (event) => {
    if (event.involvedObject.name?.startsWith(prefix) && events.push(event) === COUNT) endedAt = Date.now();
  };
  await new Promise<void>((onGap) => void watchChanges(client, EVENTS, { onChange, onGap }, ended.signal));
  const end = async () => {
    await until(() => endedAt, `the Events of ${prefix}`, 300_000);
    ended.abort();
    const { items } = await client.list(REQUESTS);
    assert.equal(items.filter((each) => stateOf(each) === "approved").length, COUNT);
    assert.equal(events.length, COUNT, "there is one Event for each request");
    return { endedAt, event: events[0], status: items[0].status };
  };
  return { requests, end };
}

/** From winning the Lease, so with the first lists of requests, Nodes and Services. */
async function approver(nodes: number) {
  const { end } = await batch(nodes);
  const controller = await chart.start();
  const { endedAt, ...written } = await end();
  const [, leading] = await controller.printed(/"time":"([^"]+)","msg":"leading"/);
  const { peakMemory } = usage(controller.pid);
  await controller.stop();
  return { time: endedAt - Date.parse(leading!), peakMemory, written };
}

/** The floor: the same writes, with the same rights and as many at once, but no read, watch or cryptography. */
async function writesAlone({ event, status }) {
  const { requests, end } = await batch(COUNT);
  const writer = connect(chart).client;
  const started = Date.now();
  await inParallel(0, COUNT, async (index) => {
    const { name, uid } = requests[index].metadata;
    // The controller sends no managedFields, and they would make these writes slower than its own.
    const request = { ...requests[index], metadata: { ...requests[index].metadata, managedFields: undefined } };
    await writer.replace(REQUESTS, { ...request, status }, { subresource: "approval" });
    const metadata = { namespace: "default", name, labels: event.metadata.labels };
    await writer.create(EVENTS, { ...event, metadata, involvedObject: { ...event.involvedObject, name, uid } });
  });
  writer.close();
  return (await end()).endedAt - started;
}

const median = (samples: number[]) => percentile(samples, 0.5);
const [small, large, floors] = [[], [], []];
await grow(0, FEW);
// A cold API server would slow the first rounds, which are a baseline.
await approver(FEW);
for (let round = 0; round < ROUNDS; round++) small.push(await approver(FEW));
await grow(FEW, COUNT);
for (let round = 0; round < ROUNDS; round++) {
  large.push(await approver(COUNT));
  floors.push(await writesAlone(large[round].written));
}
await plane.stop();

const ours = median(large.map(({ time }) => time));
report({
  what: `approver, ${shown(COUNT)} requests`,
  ours,
  baseline: { name: "the writes alone", value: median(floors) },
  maxRatio: 2,
});
report({
  what: `approver, the same among ${shown(COUNT)} Nodes and Services`,
  ours,
  baseline: { name: `among ${shown(FEW)}`, value: median(small.map(({ time }) => time)) },
  maxRatio: 1.5,
});
report({
  what: "approver, memory",
  ours: Math.max(...large.map(({ peakMemory }) => peakMemory)),
  unit: "MB",
  max: 250,
});
