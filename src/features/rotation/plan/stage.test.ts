import assert from "node:assert/strict";
import { createPublicKey } from "node:crypto";
import { test } from "node:test";
import fc from "fast-check";
import { makeAuthority, makeCredential, newKey } from "../../../../test/harness/pki.ts";
import { YEAR } from "../../../core/base/duration.ts";
import { reissue } from "../../../core/issuance/reissue.ts";
import { linkFaults } from "../../../core/trust/links.ts";
import { allOf, graphOf, withMaterials } from "../../../core/trust/model.ts";
import { afterSteps, brokenLinks } from "../../../core/trust/plan.ts";
import { blockers } from "./gate.ts";
import { PHASES, STAGE_RULES } from "./model.ts";
import { planStage } from "./stage.ts";
import { createSuccessorCa } from "./succession.ts";

const now = new Date();
const [ca, etcdCa, tokenKey] = [makeAuthority("ca"), makeAuthority("etcd-ca"), newKey()];
const successions = await Promise.all(
  [ca, etcdCa].map((old) => createSuccessorCa(old, { validity: 10 * YEAR, crossSign: old === ca, now })),
);
const tokens = { old: tokenKey, next: newKey() };
const credentials = new Map();

/** A cluster as one graph. Names are NODE/NAME, but each node has the authorities under their own names. */
function cluster(controlPlanes, workers, reloads) {
  const [materials, consumers, links] = [[], [], []];
  const planes = Array.from({ length: controlPlanes }, (_, index) => `cp${index}`);
  const nodes = [...planes, ...Array.from({ length: workers }, (_, index) => `worker${index}`)];
  const credential = (name, issuer) => {
    if (!credentials.has(name)) credentials.set(name, makeCredential(name, issuer));
    materials.push(credentials.get(name));
  };
  const bundle = (name, { certificate }) =>
    materials.push({ kind: "bundle", name, location: { path: name }, certificates: [certificate] });
  const consumer = (node, name, rules) =>
    consumers.push({
      name: `${node}/${name}`,
      reloads: new Map(Object.entries(rules).map(([file, rule]) => [`${node}/${file}`, rule])),
    });
  const link = (from, presenter, shown, to, verifier, trusted, usage) =>
    links.push({
      presenter: `${from}/${presenter}`,
      credential: `${from}/${shown}`,
      verifier: `${to}/${verifier}`,
      bundle: `${to}/${trusted}`,
      usage,
    });

  for (const node of nodes) {
    credential(`${node}/kubelet`, ca);
    bundle(`${node}/ca.crt`, ca);
    if (planes.includes(node)) {
      const own = (delay) => (reloads ? delay : "restart");
      for (const name of ["apiserver", "kubelet-client"]) credential(`${node}/${name}`, ca);
      for (const name of ["etcd", "etcd-client"]) credential(`${node}/${name}`, etcdCa);
      bundle(`${node}/etcd-ca.crt`, etcdCa);
      materials.push({ kind: "token-keys", name: `${node}/sa.key`, location: { path: "sa.key" }, keys: [tokenKey] });
      materials.push({
        kind: "token-keys",
        name: `${node}/sa.pub`,
        location: { path: "sa.pub" },
        keys: [createPublicKey(tokenKey)],
      });
      consumer(node, "etcd", { etcd: own(0), "etcd-ca.crt": "restart" });
      const fixed = { "etcd-ca.crt": "restart", "sa.key": "restart", "sa.pub": "restart" };
      consumer(node, "api", {
        apiserver: own(2000),
        "ca.crt": own(2000),
        "kubelet-client": own(300_000),
        "etcd-client": own(0),
        ...fixed,
      });
      link(node, "api", "etcd-client", node, "etcd", "etcd-ca.crt", "client");
      link(node, "etcd", "etcd", node, "api", "etcd-ca.crt", "server");
      for (const peer of planes) link(node, "etcd", "etcd", peer, "etcd", "etcd-ca.crt", "server");
      for (const peer of planes) link(node, "api", "sa.key", peer, "api", "sa.pub", "token");
    }
    consumer(node, "kubelet", { kubelet: "restart", "ca.crt": "restart" });
    for (const plane of planes) {
      link(node, "kubelet", "kubelet", plane, "api", "ca.crt", "client");
      link(plane, "api", "apiserver", node, "kubelet", "ca.crt", "server");
      link(plane, "api", "kubelet-client", node, "kubelet", "ca.crt", "client");
    }
  }
  return { graph: graphOf(materials, consumers, links), nodes };
}

/** One node's own plan, from what that node alone can see. A worker gets its certificate from the signer. */
async function planOn(graph, node, rotation, stage) {
  const isOwn = (name) => name.startsWith(`${node}/`);
  const own = graphOf(
    [ca, etcdCa, ...[...graph.materials.values()].filter(({ name }) => isOwn(name))],
    graph.consumers.filter(({ name }) => isOwn(name)),
    graph.links.filter(({ presenter, verifier }) => isOwn(presenter) && isOwn(verifier)),
  );
  const signers = rotation.authorities.map(({ name, old, next }) => ({
    ...own.materials.get(name),
    ...(node.startsWith("cp") && stage === "revert" ? next : old),
  }));
  const seen = withMaterials(own, signers);
  if (node.startsWith("cp")) return planStage(seen, rotation, stage, { now });
  const keyless = (generation) => ({ ...generation, key: undefined });
  const authorities = rotation.authorities.map(({ name, old, next }) => ({
    name,
    old: keyless(old),
    next: keyless(next),
  }));
  const { pending } = await planStage(seen, { ...rotation, authorities }, stage, { now });
  const signer = { ...ca, ...successions[0][STAGE_RULES[stage].signer] };
  const issued = pending.map((each) => reissue(each, signer, { key: each.key, validity: YEAR, now }));
  return planStage(seen, { ...rotation, authorities }, stage, { now, issued });
}

/** Whether the gate lets a node enter `stage` beside one that has completed `theirs`. */
function permits(theirs, stage) {
  const other = { name: "other", controlPlane: true, status: { stage: theirs ?? "prepare", complete: true } };
  return blockers(stage, [other], { changes: [] }).length === 0;
}

const scenarios = fc.record({
  controlPlanes: fc.integer({ min: 1, max: 3 }),
  workers: fc.integer({ min: 0, max: 2 }),
  reloads: fc.boolean(),
  targets: fc.subarray(["ca", "etcd-ca", "sa"], { minLength: 1 }),
  abortAfter: fc.option(fc.nat(40), { freq: 2 }),
  dice: fc.infiniteStream(fc.nat(999)),
});

/**
 * Nodes take single steps in any order that `permits` allows. A write lands one material at a time. A crash loses the
 * rest of a plan but for its restarts, which the journal keeps. Returns each link that can fail on the way.
 */
async function simulate(
  { controlPlanes, workers, reloads, targets, abortAfter, dice },
  phases = PHASES,
  gate = permits,
) {
  const roll = (sides) => dice.next().value % sides;
  const { graph: start, nodes } = cluster(controlPlanes, workers, reloads);
  const rotation = {
    id: "1",
    compromised: false,
    authorities: successions.filter(({ name }) => targets.includes(name)),
    tokens: targets.includes("sa") ? tokens : undefined,
  };
  const states = nodes.map((name) => ({
    name,
    ahead: [...phases],
    done: undefined,
    stage: undefined,
    queue: undefined,
  }));
  const steps = [];
  let [graph, aborting] = [start, false];
  for (let turn = 0; ; turn++) {
    if (turn === abortAfter && states.every(({ stage }) => stage !== "retire")) {
      aborting = true;
      for (const state of states) {
        const owed = state.queue?.filter(({ action }) => action === "restart") ?? [];
        Object.assign(state, { ahead: ["revert", "withdraw"], queue: undefined, owed });
      }
    }
    const able = states.filter(
      (state) =>
        state.queue || (state.ahead[0] && states.every((other) => other === state || gate(other.done, state.ahead[0]))),
    );
    const state = able[roll(able.length || 1)];
    if (!state) break;
    if (!state.queue) {
      state.stage = state.ahead[0];
      // The hold before the last stage.
      if (STAGE_RULES[state.stage].inactiveTrust === "drop")
        steps.push({ action: "wait", duration: 300_000, reason: "" });
      const plan = await planOn(graph, state.name, rotation, state.stage);
      const single = plan.steps.flatMap((step) =>
        step.action === "write"
          ? step.materials.filter(({ kind }) => kind !== "authority").map((each) => ({ ...step, materials: [each] }))
          : [step],
      );
      state.queue = [...single, ...(state.owed ?? [])];
      state.owed = undefined;
    }
    const step = state.queue.shift();
    if (step) steps.push(step);
    if (step) graph = afterSteps(graph, [step]);
    if (state.queue.length === 0) Object.assign(state, { queue: undefined, done: state.ahead.shift() });
    else if (roll(8) === 0)
      Object.assign(state, { owed: state.queue.filter(({ action }) => action !== "write"), queue: undefined });
  }
  assert.deepEqual(
    states.map(({ ahead }) => ahead.length),
    states.map(() => 0),
    "no node is stuck",
  );
  return { graph, aborting, rotation, breaks: brokenLinks(start, { steps }, now) };
}

test("no order of steps, crashes and aborts breaks a link, and the end trusts one CA", async () => {
  const property = fc.asyncProperty(scenarios, async (scenario) => {
    const { graph, aborting, rotation, breaks } = await simulate(scenario);
    assert.deepEqual(
      breaks.map(({ link, fault }) => `${link.credential} -> ${link.bundle}: ${fault.message}`),
      [],
    );
    assert.deepEqual(
      graph.links.flatMap((link) => linkFaults(graph, link, now)),
      [],
    );
    const gone = rotation.authorities.map((each) => each[aborting ? "next" : "old"].certificate);
    for (const { certificates } of allOf(graph, "bundle"))
      assert.ok(certificates.length === 1 && !gone.includes(certificates[0]));
  });
  await fc.assert(property, { seed: 7, numRuns: 80 });
});

/** The planner may also refuse outright. */
const isCaught = (scenario, ...rest) =>
  simulate({ ...scenario, abortAfter: null }, ...rest).then(
    ({ breaks }) => breaks.length > 0,
    ({ message }) => /^cannot retire/.test(message),
  );

test("the same check fails when two phases are swapped", async () => {
  for (const phases of [
    ["prepare", "switch", "trust", "retire"],
    ["prepare", "trust", "retire", "switch"],
  ]) {
    for (const scenario of fc.sample(scenarios, { seed: 7, numRuns: 6 })) {
      const gate = (theirs, stage) => phases.indexOf(theirs) >= phases.indexOf(stage) - 1;
      assert.ok(await isCaught({ ...scenario, controlPlanes: 2 }, phases, gate), phases.join());
    }
  }
});

test("the same check fails when nodes do not wait for each other", async () => {
  const caught = await Promise.all(
    fc
      .sample(scenarios, { seed: 7, numRuns: 6 })
      .map((scenario) => isCaught({ ...scenario, workers: 2 }, PHASES, () => true)),
  );
  assert.ok(caught.includes(true));
});
