// takes: 20s
// Simulated nodes: no API server runs. The controller's and the agents' own functions make each decision.
import assert from "node:assert/strict";
import { isDeepStrictEqual } from "node:util";
import { assess } from "../src/daemon/controller/ca-rotation-status.ts";
import { YEAR } from "../src/input/duration.ts";
import { graphOf } from "../src/trust/model.ts";
import { afterSteps, brokenLinks } from "../src/trust/plan.ts";
import { isLast } from "../src/trust/rotation/model.ts";
import { stageFor } from "../src/trust/rotation/progress.ts";
import { planStage } from "../src/trust/rotation/stage.ts";
import { succeed } from "../src/trust/rotation/succession.ts";
import { makeAuthority, makeBundle, makeCredential, newKey } from "../test/harness/pki.ts";
import { report, usage } from "./measure.ts";

const NODES = 5000;
const PLANES = 3;
/** How many reports the controller gathers for one pass. It waits 5 s at this size, so this is a slow cluster. */
const BATCH = 100;

/** A whole rotation. Gives the controller's time, and how often a report, a Node or the status changed. */
function simulate(count: number) {
  const rotation = {
    metadata: { name: "all", uid: "id" },
    spec: { targets: ["ca"], validity: "10y" },
    status: undefined,
  };
  const members = Array.from({ length: count }, (_, index) => ({ name: `node${index}`, controlPlane: index < PLANES }));
  const role = { "node-role.kubernetes.io/control-plane": "" };
  const nodes = members.map(({ name, controlPlane }) => ({ metadata: { name, labels: controlPlane ? role : {} } }));
  const reports = new Map();
  let [planning, writes] = [0, 0];

  function nextReport(member) {
    const [standing, orders] = [reports.get(member.name)?.report, rotation.status];
    if (!standing) return {};
    if (standing.ended) return undefined;
    if (standing.stage && isLast(standing.stage))
      return orders.workers === standing.stage ? { ...standing, ended: true } : undefined;
    const mayJoin = member.controlPlane ? orders.turn === member.name : orders.workers;
    const stage = standing.stage ? stageFor(member, standing, orders, {}) : mayJoin && "prepare";
    return stage && { stage, complete: true };
  }

  while (rotation.status?.state !== "Rotated") {
    const started = performance.now();
    const { status } = assess(rotation, nodes, [...reports.values()]);
    planning += performance.now() - started;
    const isNews = !isDeepStrictEqual(status, rotation.status);
    rotation.status = status;
    // Its message changes with each pass, so each is counted as a write.
    writes++;
    let moved = 0;
    for (const member of members) {
      const next = moved < BATCH && nextReport(member);
      if (!next) continue;
      moved++;
      reports.set(member.name, { metadata: { name: member.name }, report: { rotation: "id", ...next } });
      // A completed stage is also noted on the Node.
      writes += next.stage && !next.ended ? 2 : 1;
    }
    assert.ok(isNews || moved > 0, `stuck at ${JSON.stringify(status)}`);
  }
  return { planning, writes };
}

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

const [small, large] = [simulate(NODES / 10), simulate(NODES)];
report({ what: "rotation of 5,000 nodes: all the controller's planning", ours: large.planning, max: 5000 });
report({
  what: "rotation of 5,000 nodes: API writes a node",
  ours: large.writes / NODES,
  unit: "writes",
  baseline: { name: "of 500 nodes", value: small.writes / (NODES / 10) },
  maxRatio: 1.05,
});
report({
  what: "rotation of 5,000 nodes: the controller's memory",
  ours: usage(process.pid).peakMemory,
  unit: "MB",
  max: 500,
});

// No node plans more than its own graph. This is the same planner and check, given the whole cluster as one.
const [ca, now] = [makeAuthority("ca"), new Date()];
const graph = clusterGraph(ca);
const authorities = [await succeed(ca, { validity: YEAR, crossSign: true, now })];
const started = performance.now();
const plan = await planStage(graph, { id: "id", compromised: false, authorities }, "trust", { now });
assert.deepEqual(brokenLinks(graph, plan, now), []);
report({ what: "5,000 nodes as one graph: plan and check trust", ours: performance.now() - started, max: 5000 });
assert.equal(afterSteps(graph, plan.steps).materials.get(`kubelet${NODES - 1}/ca.crt`).certificates.length, 2);
report({ what: "5,000 nodes as one graph: memory", ours: usage(process.pid).peakMemory, unit: "MB", max: 500 });
