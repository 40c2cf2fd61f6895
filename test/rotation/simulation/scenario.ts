// One random life of a CARotation: what happens to the cluster meanwhile, and an operator who does what the status says.
import assert from "node:assert/strict";
import { formatTime, MINUTE } from "../../../src/core/base/duration.ts";
import { activeRotation } from "../../../src/features/rotation/cluster/resources.ts";
import { encodeProgress, newKeyIdOf } from "../../../src/features/rotation/cluster/signed-progress.ts";
import { PHASES } from "../../../src/features/rotation/plan/model.ts";
import { newKey } from "../../harness/pki.ts";
import { CONTROL_PLANE, SimulatedCluster } from "./cluster.ts";
import { Workloads } from "./workloads.ts";

const [MOST_CONTROL_PLANES, MOST_WORKERS] = [3, 20];
/** The default deadline, and a few of the clock's longest strides. */
const DEADLINE = 21 * MINUTE;
const strangersKey = newKey();

const rotationOf = ({ api }: SimulatedCluster) => activeRotation(api.list("carotations"));
const present = ({ nodes }: SimulatedCluster) => nodes.filter(({ isGivenUp }) => !isGivenUp);
/** A node without which the cluster still has an API. */
const spareNode = (cluster: SimulatedCluster) =>
  cluster.pick(present(cluster).filter((node) => node.isAlive && cluster.serving.some((other) => other !== node)));

/** Writes a node's report and annotation as someone without its keys can. */
export async function forge(cluster: SimulatedCluster, name: string, stage: string, key?): Promise<void> {
  const [{ metadata }, id] = [cluster.api.get("nodes", name), rotationOf(cluster).metadata.uid];
  const { rotation } = cluster.nodes.find(({ state }) => state)?.state ?? { rotation: { authorities: [] } };
  const ids = rotation.authorities.map((each) => each[stage === "withdraw" ? "old" : "next"].certificate.keyId);
  const seen = { stores: ids.map((each) => [each]), signers: ids };
  const progress = await encodeProgress(id, metadata, { stage, complete: true, seen }, key);
  const annotations = { "kubetrust.dev/rotation": `${id} ${stage} ${formatTime(new Date())} ${progress}` };
  cluster.api.merge("nodes", name, { metadata: { annotations } });
  cluster.api.put("carotationreports", {
    metadata: { name },
    report: { rotation: id, stage, complete: true, progress },
  });
}

/** Each returns the node that it has befallen, or true; or nothing if it can't happen now. `later` puts off an action. */
const EVENTS = {
  async "a worker joins"(cluster, later) {
    if (present(cluster).filter((node) => !node.controlPlane).length >= MOST_WORKERS) return undefined;
    const node = await cluster.joinWorker(`late${cluster.nodes.length}`);
    if (cluster.random() < 0.5) return node;
    // Its agent is installed some time after.
    cluster.stopAgent(node);
    later(() => node.isAlive && cluster.startAgent(node));
    return node;
  },
  "a control-plane node joins"(cluster) {
    const count = present(cluster).filter((node) => node.controlPlane).length;
    // Turns go by name, so it may come first or last.
    return (
      count < MOST_CONTROL_PLANES && cluster.joinControlPlane(`${cluster.pick(["a", "z"])}-cp${cluster.nodes.length}`)
    );
  },
  "a node leaves"(cluster) {
    const node = spareNode(cluster);
    if (node) cluster.remove(node);
    return node;
  },
  "a node dies"(cluster, later) {
    const node = spareNode(cluster);
    if (node) cluster.kill(node);
    if (node && cluster.random() < 0.5) later(() => node.isGivenUp || node.isUnprotected || cluster.boot(node));
    return node;
  },
  "a Node is deleted and registers again"(cluster) {
    const node = cluster.pick(
      present(cluster).filter(({ name, isAlive }) => isAlive && cluster.api.get("nodes", name)),
    );
    cluster.api.delete("nodes", node.name);
    cluster.register(node);
    return node;
  },
  "a Node is deleted and registers much later"(cluster, later) {
    const node = spareNode(cluster);
    if (!node || !cluster.api.get("nodes", node.name)) return undefined;
    node.isUnprotected = true;
    cluster.api.delete("nodes", node.name);
    later(() => node.isGivenUp || cluster.register(node));
    return node;
  },
  "a report is deleted"(cluster) {
    const node = cluster.pick(present(cluster));
    cluster.api.delete("carotationreports", node.name);
    return node;
  },
  "an agent is killed and starts again"(cluster) {
    const agents = [...cluster.agents.values()];
    const { node } = cluster.pick(agents.filter(({ isPaused }) => isPaused)) ?? cluster.pick(agents);
    cluster.startAgent(node);
    return node;
  },
  "another controller takes the lead"(cluster) {
    cluster.replaceController();
    return true;
  },
  "the operator aborts"(cluster) {
    cluster.patch(rotationOf(cluster).metadata.name, { abort: true });
    return true;
  },
  async "a control-plane node's progress is forged"(cluster) {
    const node = cluster.pick(
      present(cluster).filter(({ name, controlPlane }) => controlPlane && cluster.api.get("nodes", name)),
    );
    if (!rotationOf(cluster).status?.signedProgress) return undefined;
    await forge(
      cluster,
      node.name,
      cluster.pick(["switch", "retire", "withdraw"]),
      cluster.pick([undefined, strangersKey]),
    );
    return node;
  },
  async "a worker claims to have retired the old CA"(cluster) {
    const node = cluster.pick(
      present(cluster).filter(({ name, controlPlane }) => !controlPlane && cluster.api.get("nodes", name)),
    );
    if (!node) return undefined;
    node.isUnprotected = true;
    await forge(cluster, node.name, "retire");
    return node;
  },
};

/** What needs no thought: going on from a pause, and carrying a leaked CA's successor to a node that asks for it. */
async function attend(cluster: SimulatedCluster, name: string, duringPause): Promise<boolean> {
  const { state, reason, message, waitingFor } = cluster.status(name);
  if (state === "Paused" && cluster.api.get("carotations", name).spec.until) {
    await duringPause();
    cluster.patch(name, { until: null });
    return true;
  }
  const holder = cluster.nodes.find((node) => node.isAlive && node.controlPlane && node.state);
  if (reason !== "NodesHeld" || !/needs the new \w+ by hand/.test(message) || !holder) return false;
  const asking = waitingFor
    .map((each) => cluster.node(each))
    .filter((node) => node.isAlive && !node.state && message.includes(node.name));
  for (const node of asking) await cluster.byHand(node).join(holder);
  return asking.length > 0;
}

/** Nothing has moved for longer than the deadline, so the status must give a true cause. Returns false if it has no cure. */
async function resolve(cluster: SimulatedCluster, name: string): Promise<boolean> {
  const { state, reason, message } = cluster.status(name);
  const { spec } = cluster.api.get("carotations", name);
  assert.equal(state, "Held", `no progress, and not Held: ${message}`);
  const living = present(cluster).filter(({ isAlive }) => isAlive);
  const unlabelled = living.filter(
    (node) =>
      node.controlPlane &&
      cluster.api.get("nodes", node.name)?.metadata.labels[Object.keys(CONTROL_PLANE)[0]] === undefined,
  );
  if (unlabelled.length > 0 && /the label/.test(message)) {
    for (const node of unlabelled) cluster.api.merge("nodes", node.name, { metadata: { labels: CONTROL_PLANE } });
    return true;
  }
  if (reason === "KeysLost") {
    assert.ok(!living.some((node) => node.controlPlane && node.state), `a node has the keys, but: ${message}`);
    cluster.patch(name, { abort: true });
    return !spec.abort;
  }
  if (/new keys differ from those that the rotation offers/.test(message) && !spec.abort) {
    assert.ok(
      new Set(cluster.nodes.flatMap(({ state }) => (state ? newKeyIdOf(state.rotation) : []))).size > 1,
      message,
    );
    cluster.patch(name, { abort: true });
    return true;
  }
  const words = message.split(/[\s,:;()]+/);
  const astray = living.find(
    (node) => /has generated different keys/.test(message) && node.state && words.includes(node.name),
  );
  if (astray) {
    cluster.history.push(`the operator aborts by hand on ${astray.name}`);
    const operator = cluster.byHand(astray);
    for (const stage of ["revert", "withdraw"]) if (astray.state.stage !== "withdraw") await operator.enter(stage);
    await operator.end();
    return true;
  }
  const dead = present(cluster).filter((node) => !node.isAlive && words.includes(node.name));
  assert.ok(dead.length > 0, `deadlock, or the wrong node is named: ${message}`);
  for (const node of dead) {
    cluster.history.push(`the operator gives up ${node.name}`);
    node.isGivenUp = true;
    if (cluster.random() < 0.5) cluster.remove(node);
    else cluster.patch(name, { ignore: [...(cluster.api.get("carotations", name).spec.ignore ?? []), node.name] });
  }
  return true;
}

export interface Result {
  /** `Rotated`, `Aborted`, or `KeysLost` if every node that had the keys is gone. */
  ending: string;
  events: string[];
  controlPlanes: number;
  workers: number;
}

export async function simulate(seed: number): Promise<Result> {
  const controlPlanes = 1 + (seed % MOST_CONTROL_PLANES);
  // Most faults need few nodes, and small clusters are quick.
  const workers = seed % 25 === 14 ? MOST_WORKERS : seed % 10 === 1 ? seed % 19 : seed % 4;
  const cluster = new SimulatedCluster({ controlPlanes, workers, seed });
  const chance = (probability: number) => cluster.random() < probability;
  cluster.interleaving = cluster.pick([0.1, 0.3, 0.7]);
  cluster.loss = cluster.pick([0, 0.02, 0.1]);
  const targets = [...(chance(0.85) ? ["ca"] : []), ...["etcd-ca", "front-proxy-ca", "sa"].filter(() => chance(0.2))];
  const spec = {
    targets: targets.length > 0 ? targets : ["sa"],
    compromised: chance(0.2),
    until: chance(0.3) ? cluster.pick([...PHASES.slice(0, -1), "switch"]) : undefined,
    maxUnavailable: cluster.pick([undefined, 2, "50%", "100%"]),
  };
  if (workers > 0 && chance(0.7)) {
    cluster.workloads = new Workloads(cluster);
    for (const name of ["a", "b"]) {
      const nodes = Array.from({ length: 3 }, () => `worker${1 + Math.floor(cluster.random() * workers)}`);
      cluster.workloads.addService(name, [...new Set(nodes)]);
    }
  }
  // A status with a stage and without the mark of signed progress is that of kubetrust 0.1.0.
  cluster.declare("one", spec, chance(0.1) ? { state: "Progressing", stage: "prepare" } : undefined);
  if (chance(0.15)) cluster.declare("another", spec);

  // Events are spread over the changes that a rotation makes to the API.
  const span = 14 * (controlPlanes + (spec.targets.includes("ca") ? workers : 0)) + 20 * controlPlanes;
  const agenda = [];
  const schedule = (within: number, action) => {
    agenda.push({ at: cluster.api.version + cluster.random() * within, action });
    agenda.sort((a, b) => a.at - b.at);
  };
  const events = [];
  const kinds = Array.from({ length: cluster.pick([1, 2, 3, 4, 6, 9]) }, () => cluster.pick(Object.keys(EVENTS)));
  async function happen(kind: string): Promise<void> {
    const subject = await EVENTS[kind](cluster, (action) => schedule(span / 3, action));
    if (!subject) return;
    events.push(kind);
    cluster.history.push(`* ${kind}${subject.name ? `: ${subject.name}` : ""}`);
  }
  for (const kind of [...kinds, ...(chance(0.2) ? ["the operator aborts"] : [])]) schedule(span, () => happen(kind));
  // A pause may last days, and is where an operator decides.
  async function duringPause(): Promise<void> {
    for (const kind of ["a worker joins", "a control-plane node joins", "the operator aborts"])
      if (chance(0.4)) await happen(kind);
  }
  try {
    return { ending: await live(cluster, agenda, duringPause), events, controlPlanes, workers };
  } catch (cause) {
    const story = [JSON.stringify({ controlPlanes, workers, spec }), ...cluster.history.slice(-80)].join("\n  ");
    throw new Error(`seed ${seed}: ${cause.message}\n  ${story}`, { cause });
  } finally {
    cluster.close();
  }
}

async function live(cluster: SimulatedCluster, agenda, duringPause): Promise<string> {
  for (let steps = 0; steps < 100_000; steps++) {
    const over = cluster.api.list("carotations").find(({ status }) => status?.conditions?.[0].status === "True");
    if (over) return over.status.state;
    const quiet = Date.now() - cluster.changedAt;
    if (agenda.length > 0 && (agenda[0].at <= cluster.api.version || quiet > MINUTE)) {
      await agenda.shift().action();
      cluster.judge();
      cluster.changedAt = Date.now();
    } else if (!(await cluster.step())) {
      const { name } = rotationOf(cluster).metadata;
      if (await attend(cluster, name, duringPause)) continue;
      if (quiet < DEADLINE) cluster.idle();
      else if (await resolve(cluster, name)) cluster.changedAt = Date.now();
      else return "KeysLost";
    }
  }
  assert.fail("it goes on for ever");
}
