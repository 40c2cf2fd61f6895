// The agents and the controller of a simulated cluster: the product's own code, run one step at a time.
import { Registry } from "prom-client";
import { MINUTE, SECOND } from "../../../src/core/base/duration.ts";
import { rotationParticipant } from "../../../src/features/rotation/agent/participant.ts";
import { CA_ROTATIONS } from "../../../src/features/rotation/cluster/resources.ts";
import { caRotations } from "../../../src/features/rotation/controller/reconciler.ts";
import { EventRecorder } from "../../../src/system/runtime/controller/events.ts";
import { LaggingInformer } from "./api.ts";
import type { SimulatedCluster } from "./cluster.ts";
import type { SimulatedNode } from "./nodes.ts";

const quiet = { debug() {}, info() {}, warn() {}, error() {} };

/** Only one process runs at a time, from one pause to the next, so a seed decides the whole run. One that is dropped is killed. */
abstract class Process {
  #resume: (() => void) | undefined;
  #yield: { resolve(): void; reject(error): void };
  protected readonly cluster: SimulatedCluster;

  constructor(cluster: SimulatedCluster) {
    this.cluster = cluster;
  }

  /** It is in the middle of a round. */
  get isPaused(): boolean {
    return this.#resume !== undefined;
  }

  abstract get isDue(): boolean;
  protected abstract round(): Promise<void>;

  pause = async (): Promise<void> => {
    if (!this.cluster.interleaves()) return;
    await new Promise<void>((resume) => {
      this.#resume = resume;
      this.#yield.resolve();
    });
  };

  step(): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#yield = { resolve, reject };
      const resume = this.#resume;
      this.#resume = undefined;
      if (resume) resume();
      else
        this.round().then(
          () => this.#yield.resolve(),
          (error) => this.#yield.reject(error),
        );
    });
  }

  protected client(user: string) {
    return this.cluster.api.client(user, async (call, send) => {
      // Several nodes' pods are asked for at once, and a process can pause at only one point.
      if (call.plural !== "pods") await this.pause();
      return this.cluster.deliver(call, send);
    });
  }
}

export class Agent extends Process {
  readonly node: SimulatedNode;
  readonly #watch: LaggingInformer;
  readonly #follow;
  #dueAt = 0;

  constructor(cluster: SimulatedCluster, node: SimulatedNode) {
    super(cluster);
    this.node = node;
    this.#watch = new LaggingInformer(cluster.api, CA_ROTATIONS);
    const around = cluster.surroundings(this.client(node.name), this.pause);
    const enter = async (stage, _spec, entry) => {
      if (node.controlPlane && cluster.leaseHolder) return `${cluster.leaseHolder.node.name} holds the restart Lease`;
      if (node.controlPlane) cluster.leaseHolder = this;
      return await node.enter(stage, entry, around).finally(() => {
        if (cluster.leaseHolder === this) cluster.leaseHolder = undefined;
      });
    };
    const machine = {
      read: () => ({ graph: node.disk, state: node.state, api: around.api }),
      limitation: () => undefined,
      quorumObstacle: async () => undefined,
      enter: (...args) => enter(...args).then((message) => (message ? { message } : undefined)),
      end: () => node.end(around),
    };
    this.#follow = rotationParticipant(machine, quiet);
  }

  get isDue(): boolean {
    return this.#watch.isBehind || Date.now() >= this.#dueAt;
  }

  /** As the agent's loop does it. A round that is due for another reason may not have heard the news yet. */
  protected async round(): Promise<void> {
    if (Date.now() < this.#dueAt || !this.cluster.interleaves()) this.#watch.sync();
    const { next } = await this.#follow(this.#watch.values()).catch((error) =>
      this.cluster.failed(this.node.name, error),
    );
    this.#dueAt = Math.min(next?.getTime() ?? Number.POSITIVE_INFINITY, Date.now() + MINUTE);
  }
}

export class Controller extends Process {
  readonly informers: LaggingInformer[] = [];
  readonly #work;
  /** When each key is to be reconciled. */
  readonly #queue = new Map<string, number>();

  constructor(cluster: SimulatedCluster) {
    super(cluster);
    const client = this.client("controller");
    this.#work = caRotations.start({
      client,
      log: quiet,
      events: new EventRecorder(client, quiet),
      registry: new Registry(),
      enqueue: (key) => this.#queue.set(key, 0),
      inform: (resource) => this.informers[this.informers.push(new LaggingInformer(cluster.api, resource)) - 1],
    });
  }

  get #dueKeys(): string[] {
    return [...this.#queue].filter(([, at]) => at <= Date.now()).map(([key]) => key);
  }

  get isDue(): boolean {
    return this.#dueKeys.length > 0;
  }

  /** Any of the keys that are due: the work queue promises no order. */
  protected async round(): Promise<void> {
    const key = this.cluster.pick(this.#dueKeys);
    this.#queue.delete(key);
    const again = await this.#work
      .reconcile(key)
      .catch((error) => this.cluster.failed("the controller", error) && SECOND);
    if (again !== undefined && !this.#queue.has(key)) this.#queue.set(key, Date.now() + again);
  }
}
