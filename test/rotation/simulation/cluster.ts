// A whole cluster in memory, with a clock of its own. The oracle judges it after every step.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { mock } from "node:test";
import { MINUTE, SECOND } from "../../../src/core/base/duration.ts";
import { find } from "../../../src/core/trust/model.ts";
import { formatCertificates } from "../../../src/core/x509/certificate.ts";
import { clusterInfoCas } from "../../../src/features/rotation/cluster/copies.ts";
import { reportStage } from "../../../src/features/rotation/cluster/peers.ts";
import { encodeRotation } from "../../../src/features/rotation/node/format.ts";
import { joinRotation } from "../../../src/features/rotation/node/join.ts";
import { ApiError, isConflict } from "../../../src/system/kube/client.ts";
import { type Call, MemoryApi } from "./api.ts";
import { controlPlaneGraph, FIRST_KEYS, SimulatedNode, workerGraph } from "./nodes.ts";
import { brokenLink, untruth } from "./oracle.ts";
import { Agent, Controller } from "./processes.ts";
import type { Workloads } from "./workloads.ts";

export const CONTROL_PLANE = { "node-role.kubernetes.io/control-plane": "" };
const AUTHENTICATION = { namespace: "kube-system", name: "extension-apiserver-authentication" };
const START = Date.now();

export interface Options {
  controlPlanes: number;
  workers: number;
  seed?: number;
  /** The chance that others act in the middle of a process's round. */
  interleaving?: number;
  /** The chance that a request, or its answer, is lost. */
  loss?: number;
}

export class SimulatedCluster {
  readonly api = new MemoryApi();
  readonly nodes: SimulatedNode[] = [];
  readonly agents = new Map<SimulatedNode, Agent>();
  controller: Controller | undefined;
  /** Leaders that have lost the lease in the middle of a pass, and do not know it yet. */
  deposed: Controller[] = [];
  leaseHolder: Agent | undefined;
  /** The node whose controller-manager leads. Without one, any may. */
  leader: SimulatedNode | undefined;
  /** Without them, no pod runs. */
  workloads: Workloads | undefined;
  interleaving: number;
  loss: number;
  /** What has happened, for the message of a failure. */
  readonly history: string[] = [];
  /** When a node's files or a rotation's status last changed. */
  changedAt: number;
  readonly #seed: number;
  #draws = 0;
  #hasFailed = false;
  #digest: Buffer;
  readonly #judged = new Map<SimulatedNode, unknown[]>();
  readonly #statuses = new Map<string, string>();

  /** One at a time: each takes over the process's clock. */
  constructor({ controlPlanes, workers, seed = 0, interleaving = 0, loss = 0 }: Options) {
    mock.timers.reset();
    mock.timers.enable({ apis: ["Date", "setTimeout"], now: START });
    [this.#seed, this.interleaving, this.loss, this.changedAt] = [seed, interleaving, loss, START];
    const ca = find(FIRST_KEYS, "authority", "ca");
    const cluster = { server: "https://api.invalid", "certificate-authority-data": btoa(ca.certificate.pem) };
    const kubeconfig = `clusters:\n- name: ""\n  cluster:\n${Object.entries(cluster)
      .map(([key, value]) => `    ${key}: ${value}\n`)
      .join("")}`;
    this.api.put("configmaps", { metadata: { namespace: "kube-public", name: "cluster-info" }, data: { kubeconfig } });
    for (let index = 1; index <= controlPlanes; index++)
      this.#add(`cp${index}`, controlPlaneGraph(`cp${index}`, FIRST_KEYS, ca));
    for (let index = 1; index <= workers; index++)
      this.#add(`worker${index}`, workerGraph(`worker${index}`, [ca.certificate], ca));
    this.#publishClientCas();
    this.controller = new Controller(this);
    this.pass(MINUTE);
  }

  close(): void {
    mock.timers.reset();
  }

  /** From 0 up to 1, by the seed. */
  random(): number {
    const offset = (this.#draws++ % 16) * 4;
    if (offset === 0) this.#digest = createHash("sha512").update(`${this.#seed} ${this.#draws}`).digest();
    return this.#digest.readUInt32BE(offset) / 2 ** 32;
  }

  pick<T>(choices: readonly T[]): T {
    return choices[Math.floor(this.random() * choices.length)];
  }

  interleaves(): boolean {
    return this.random() < this.interleaving;
  }

  pass(time: number): void {
    mock.timers.tick(time);
  }

  node(name: string): SimulatedNode {
    return this.nodes.find((each) => each.name === name);
  }

  /** The control-plane nodes that carry the cluster. */
  get serving(): SimulatedNode[] {
    return this.nodes.filter((node) => node.controlPlane && node.isAlive && !node.isUnprotected);
  }

  #signer() {
    return find((this.leader ?? this.pick(this.serving)).loaded, "authority", "ca");
  }

  /** A process's request reaches the API, unless it is lost. */
  deliver(call: Call, send: () => unknown): unknown {
    const fate = this.random();
    if (call.plural === "nodes" && !call.name) this.#noteUnregistered();
    const answer = fate < this.loss / 2 ? undefined : send();
    if (fate < this.loss) throw new ApiError("the connection was reset", undefined);
    return answer;
  }

  #noteUnregistered(): void {
    for (const node of this.nodes) if (!this.api.get("nodes", node.name)) node.isUnprotected = true;
  }

  /** A process may fail only of what the network, or a Node that is deleted under it, has done to it. */
  failed(who: string, error: Error) {
    const cause = error instanceof ApiError ? error : error.cause;
    if (!(cause instanceof ApiError)) throw new Error(`${who} failed: ${error.message}`, { cause: error });
    if (who.includes("controller")) this.#hasFailed = true;
    return { next: new Date(Date.now() + SECOND) };
  }

  surroundings(client, pause = async () => undefined) {
    const api = (use) => use(client).catch((error) => (isConflict(error) ? api(use) : Promise.reject(error)));
    const restarted = (node, isResumed) => {
      if (node.controlPlane) this.#publishClientCas();
      else if (!isResumed) this.workloads?.restarted(node);
    };
    return { api, pause, restarted, signer: () => this.#signer() };
  }

  #publishClientCas(): void {
    const cas = this.serving.flatMap(({ loaded }) => find(loaded, "bundle", "ca.crt").certificates);
    const pem = formatCertificates([...new Map(cas.map((each) => [each.keyId, each])).values()]);
    this.api.put("configmaps", { metadata: AUTHENTICATION, data: { "client-ca-file": pem } });
  }

  #add(name: string, graph): SimulatedNode {
    const node = new SimulatedNode(name, graph);
    this.nodes.push(node);
    this.register(node, node.controlPlane ? CONTROL_PLANE : {});
    this.startAgent(node);
    return node;
  }

  /** A kubelet that registers again does not bring back the label of a control-plane node. */
  register(node: SimulatedNode, labels = {}): void {
    this.api.put("nodes", { metadata: { name: node.name, labels } });
  }

  async joinWorker(name: string): Promise<SimulatedNode> {
    return this.#add(name, workerGraph(name, await clusterInfoCas(this.api.client("kubeadm")), this.#signer()));
  }

  joinControlPlane(name: string, donor = this.pick(this.serving)): SimulatedNode {
    return this.#add(name, controlPlaneGraph(name, donor.disk, this.#signer()));
  }

  stopAgent(node: SimulatedNode): void {
    if (this.leaseHolder?.node === node) this.leaseHolder = undefined;
    this.agents.delete(node);
  }

  /** One that runs is killed wherever it is. */
  startAgent(node: SimulatedNode): void {
    this.stopAgent(node);
    this.agents.set(node, new Agent(this, node));
  }

  kill(node: SimulatedNode): void {
    this.stopAgent(node);
    node.isAlive = false;
  }

  boot(node: SimulatedNode): void {
    [node.isAlive, node.loaded] = [true, node.disk];
    if (node.controlPlane) this.#publishClientCas();
    this.startAgent(node);
  }

  remove(node: SimulatedNode): void {
    this.kill(node);
    node.isGivenUp = true;
    this.api.delete("nodes", node.name);
  }

  replaceController(): void {
    if (this.controller?.isPaused) this.deposed.push(this.controller);
    this.#noteUnregistered();
    this.controller = new Controller(this);
  }

  declare(name: string, spec: object = {}, status?: object): void {
    this.api.put("carotations", {
      metadata: { name },
      spec: { targets: ["ca"], validity: "10y", settle: "1s", ...spec },
      status,
    });
  }

  patch(name: string, spec: object): void {
    this.api.merge("carotations", name, { spec });
  }

  /** The status, with the reason and message of its conditions. */
  status(name: string) {
    const { status } = this.api.get("carotations", name);
    return { ...status, reason: status?.conditions?.[0].reason, message: status?.conditions?.[0].message };
  }

  /** A person at the node's terminal. */
  byHand(node: SimulatedNode) {
    const around = this.surroundings(this.api.client(`${node.name} by hand`));
    const enter = async (stage, first?) => {
      assert.equal(await node.enter(stage, { first }, around), undefined);
      await around.api((client) => reportStage(client, node.disk, node.state));
      this.judge();
    };
    /** `rotate-ca --from FILE --until prepare`. */
    const join = (from: SimulatedNode) => {
      const file = encodeRotation(from.state.rotation, node.controlPlane ? "new" : "none");
      const first = joinRotation(node.disk, JSON.parse(JSON.stringify(file)), "the file");
      return enter(first.stage, first);
    };
    return { enter, join, end: () => node.end(around), access: () => ({ graph: node.disk, api: around.api }) };
  }

  /** Lets one process or watch go on. Returns false if all are waiting. */
  async step(): Promise<boolean> {
    this.deposed = this.deposed.filter(({ isPaused }) => isPaused);
    const processes = [...this.agents.values(), ...(this.controller ? [this.controller] : [])];
    const ready = [
      ...processes.filter((each) => each.isPaused || each.isDue),
      ...(this.controller?.informers.filter(({ isBehind }) => isBehind) ?? []),
      ...(this.random() < 0.1 ? this.deposed : []),
    ];
    if (ready.length === 0) return false;
    const chosen = this.pick(ready);
    if ("sync" in chosen) {
      if (chosen.resource.plural === "nodes") this.#noteUnregistered();
      chosen.sync();
    } else await chosen.step();
    this.pass(10);
    this.judge();
    return true;
  }

  /** While nothing happens, the clock takes ever longer strides, but none past the controller's next try. */
  idle(): void {
    this.pass(this.#hasFailed ? SECOND : Math.min(Math.max(SECOND, Date.now() - this.changedAt), 2 * MINUTE));
    this.#hasFailed = false;
  }

  /** Runs until the condition holds. Fails if nothing has changed for `patience`. */
  async until(condition: () => unknown, patience = 20 * MINUTE): Promise<void> {
    const start = Date.now();
    while (!condition()) {
      assert.ok(
        Date.now() - Math.max(start, this.changedAt) < patience,
        `stuck:\n${this.history.slice(-8).join("\n")}`,
      );
      if (!(await this.step())) this.idle();
    }
  }

  async reaches(name: string, state: string, patience?: number) {
    const stored = () => this.api.get("carotations", name);
    await this.until(
      () => stored().status?.state === state && stored().status.observedGeneration === stored().metadata.generation,
      patience,
    );
    return this.status(name);
  }

  async runFor(time: number): Promise<void> {
    const end = Date.now() + time;
    await this.until(() => Date.now() >= end, 2 * time + 5 * MINUTE);
  }

  /** A node that is dead counts too, unless it has been given up: it must find the cluster working when it boots. */
  judge(): void {
    for (const node of this.nodes) {
      const [disk, loaded, state] = this.#judged.get(node) ?? [];
      if (disk === node.disk && loaded === node.loaded && state === node.state) continue;
      this.#judged.set(node, [node.disk, node.loaded, node.state]);
      this.changedAt = Date.now();
      if (node.state?.stage !== state?.stage)
        this.history.push(`${node.name} ${node.state ? `enters ${node.state.stage}` : "ends"}`);
      if (disk !== node.disk || loaded !== node.loaded) for (const other of this.nodes) this.#judgeLinks(node, other);
    }
    const rotations = this.api.list("carotations");
    for (const rotation of rotations) this.#judgeStatus(rotation);
    const running = rotations.filter(({ status }) => status?.offer && status.conditions?.[0].status === "False");
    assert.ok(running.length <= 1, "two rotations run at once");
  }

  #judgeLinks(a: SimulatedNode, b: SimulatedNode): void {
    const broken = a.isGivenUp || b.isGivenUp ? undefined : (brokenLink(a, b) ?? brokenLink(b, a));
    if (!broken) return;
    // Workers first: one that has lied is cut off by a control-plane node that was right.
    const cutOff = [a, b].sort((x, y) => x.controlPlane - y.controlPlane).find(({ isUnprotected }) => isUnprotected);
    assert.ok(cutOff, `a link is broken: ${broken}`);
    if (cutOff.isAlive) this.history.push(`${cutOff.name} is cut off: ${broken}`);
    this.kill(cutOff);
  }

  #judgeStatus({ metadata: { name }, spec, status }): void {
    const summary =
      status?.conditions &&
      `${name} is ${status.conditions[0].reason} at ${status.stage}: ${status.conditions[0].message}`;
    if (summary === this.#statuses.get(name)) return;
    this.#statuses.set(name, summary);
    this.history.push(summary);
    this.changedAt = Date.now();
    if (status.state !== "Rotated" && status.state !== "Aborted") return;
    // Only the first rotation of a cluster starts from the keys that the oracle knows.
    if (this.api.list("carotations").filter((each) => each.status?.conditions?.[0].status === "True").length > 1)
      return;
    for (const node of this.nodes.filter(({ isGivenUp, isUnprotected }) => !isGivenUp && !isUnprotected)) {
      const fault = untruth(node, status.state, spec.targets);
      assert.ok(!fault, `${status.state} is not true: ${fault}`);
    }
  }
}
