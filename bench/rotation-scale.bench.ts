// takes: 60s
// Large clusters, without an API server. rotation-writes.bench.ts counts the requests that a real one gets.
import assert from "node:assert/strict";
import { YEAR } from "../src/core/base/duration.ts";
import { graphOf } from "../src/core/trust/model.ts";
import { afterSteps, brokenLinks } from "../src/core/trust/plan.ts";
import { signOffer } from "../src/features/rotation/cluster/sealing.ts";
import { encodeProgress } from "../src/features/rotation/cluster/signed-progress.ts";
import { readReports } from "../src/features/rotation/controller/reports.ts";
import { assess } from "../src/features/rotation/controller/status.ts";
import { PHASES, STAGE_RULES } from "../src/features/rotation/plan/model.ts";
import { planStage } from "../src/features/rotation/plan/stage.ts";
import { createSuccessorCa, signSuccessors } from "../src/features/rotation/plan/succession.ts";
import { makeAuthority, makeBundle, makeCredential, newKey } from "../test/harness/pki.ts";
import { progress } from "../test/harness/progress.ts";
import { MemoryApi } from "../test/rotation/simulation/api.ts";
import { SimulatedCluster } from "../test/rotation/simulation/cluster.ts";
import { report, usage } from "./measure.ts";

const NODES = 5000;
const PLANES = 3;
/** How many reports the controller gathers for one pass. It waits 5 s at this size, so this is a slow cluster. */
const BATCH = 100;

const [ca, now] = [makeAuthority("ca"), new Date()];
const authorities = [await createSuccessorCa(ca, { validity: YEAR, crossSign: true, now })];
const rotation = { id: "id", compromised: false, authorities };
await signSuccessors(rotation);

/** The controller's time for a whole rotation, in which each node reports as its agent would. */
async function planningTime(): Promise<number> {
  const resource = { metadata: { name: "all", uid: "id" }, spec: { targets: ["ca"] }, status: undefined };
  const role = { "node-role.kubernetes.io/control-plane": "" };
  const nodes = Array.from({ length: NODES }, (_, index) => ({
    metadata: { name: `node${index}`, uid: `uid${index}`, labels: index < PLANES ? role : {} },
  }));
  const [offer, reports] = [await signOffer(rotation, ca.key), new Map()];
  const idOf = (side) => authorities[0][side].certificate.keyId;
  const steps = [
    {},
    ...PHASES.map((stage) => ({ stage, complete: true })),
    { stage: "retire", complete: true, ended: true },
  ];
  const client = new MemoryApi().client("controller");
  let planning = 0;
  for (const step of steps) {
    const { signer, other, inactiveTrust } = STAGE_RULES[step.stage ?? "prepare"];
    const seen = {
      stores: [(inactiveTrust === "add" ? [signer, other] : [signer]).map(idOf)],
      signers: [idOf(signer)],
    };
    for (const [index, { metadata }] of nodes.entries()) {
      const token = await encodeProgress("id", metadata, { ...step, seen }, index < PLANES ? ca.key : undefined);
      const offered = index === 0 && step.stage === "prepare" ? offer : undefined;
      reports.set(metadata.name, { metadata, report: { rotation: "id", progress: token, offer: offered } });
      if (index >= PLANES && (index + 1) % BATCH !== 0) continue;
      const started = performance.now();
      const reading = await readReports(resource, nodes, [...reports.values()], async () => [ca.certificate.publicKey]);
      resource.status = (await assess(client, resource, reading, now)).status;
      planning += performance.now() - started;
    }
  }
  assert.equal(resource.status.state, "Rotated");
  return planning;
}

/** The write requests that the real participants and controller send in a whole rotation, for each node. */
async function writesPerNode(nodes: number): Promise<number> {
  const cluster = new SimulatedCluster({ controlPlanes: PLANES, workers: nodes - PLANES });
  cluster.declare("all");
  await cluster.reaches("all", "Rotated");
  cluster.close();
  progress(`${nodes} nodes`);
  return cluster.api.calls.filter(({ method }) => method !== "GET").length / nodes;
}

report({ what: "rotation of 5,000 nodes: all the controller's planning", ours: await planningTime(), max: 5000 });
report({
  what: "rotation of 5,000 nodes: the controller's memory",
  ours: usage(process.pid).peakMemory,
  unit: "MB",
  max: 500,
});

/** Every kubelet against every API server, in both directions. */
function clusterGraph(ca) {
  const [materials, consumers, links, key] = [[ca], [], [], newKey()];
  const link = (presenter, credential, verifier, usage) =>
    links.push({ presenter, credential, verifier, bundle: `${verifier}/ca.crt`, usage });
  const add = (name, credentials, reload) => {
    const own = [makeBundle(`${name}/ca.crt`, ca), ...credentials.map((each) => makeCredential(each, ca, { key }))];
    materials.push(...own);
    consumers.push({ name, reloads: new Map(own.map((material) => [material.name, reload])) });
  };
  for (let plane = 0; plane < PLANES; plane++) add(`api${plane}`, [`serving${plane}`, `client${plane}`], 2000);
  for (let node = 0; node < NODES; node++) {
    add(`kubelet${node}`, [`node${node}`], "restart");
    for (let plane = 0; plane < PLANES; plane++) {
      link(`kubelet${node}`, `node${node}`, `api${plane}`, "client");
      link(`api${plane}`, `serving${plane}`, `kubelet${node}`, "server");
      link(`api${plane}`, `client${plane}`, `kubelet${node}`, "client");
    }
  }
  return graphOf(materials, consumers, links);
}

// No node plans more than its own graph. This is the same planner and check, given the whole cluster as one.
const graph = clusterGraph(ca);
const started = performance.now();
const plan = await planStage(graph, rotation, "trust", { now });
assert.deepEqual(brokenLinks(graph, plan, now), []);
report({ what: "5,000 nodes as one graph: plan and check trust", ours: performance.now() - started, max: 5000 });
assert.equal(afterSteps(graph, plan.steps).materials.get(`kubelet${NODES - 1}/ca.crt`).certificates.length, 2);
report({ what: "5,000 nodes as one graph: memory", ours: usage(process.pid).peakMemory, unit: "MB", max: 500 });

report({
  what: "rotation of 200 simulated nodes: write requests a node",
  ours: await writesPerNode(200),
  unit: "writes",
  baseline: { name: "of 50 nodes", value: await writesPerNode(50) },
  maxRatio: 1.05,
});
