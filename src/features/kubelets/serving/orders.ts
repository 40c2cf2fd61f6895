// Gives orders to the nodes' agents, and waits for their answers.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { MAX_BATCH_SIZE } from "../../../core/base/batches.ts";
import { forEachLimited } from "../../../core/base/concurrency.ts";
import { formatDuration, formatTime, later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { type ApiClient, ApiError, isLostRace } from "../../../system/kube/client.ts";
import { CONFIG_MAPS, type ConfigMap, NODES, resource } from "../../../system/kube/resources.ts";
import { type Action, ORDER_ANNOTATION, ORDERS, type Order, parseOrder } from "../plan/serving/messages.ts";
import { servingNodeOf } from "../plan/serving/nodes.ts";
import { CONCURRENCY } from "./handshakes.ts";

const RBAC = "rbac.authorization.k8s.io";
/** An API server that has just started refuses requests until it has read the roles. A longer refusal is meant. */
const STARTING: number = 20 * SECOND;

/** Repeats `attempt` while the API server is away, as it is during its own restart. */
export async function throughOutage<T>(timeout: number, attempt: () => Promise<T>): Promise<T> {
  const end: number = performance.now() + timeout;
  let refusedSince: number | undefined;
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      const status: number | undefined = error instanceof ApiError ? (error.status ?? 500) : undefined;
      refusedSince = status === 403 ? (refusedSince ?? performance.now()) : undefined;
      const isStarting: boolean = refusedSince !== undefined && performance.now() - refusedSince < STARTING;
      const isPassing: boolean = isStarting || (status !== undefined && (status >= 500 || status === 429));
      if (!(isPassing || isLostRace(error)) || performance.now() >= end) throw error;
      await sleep(SECOND);
    }
  }
}

export interface OrderOptions {
  readonly ignored: readonly string[];
  /** How long an agent may take over one order. */
  readonly timeout: number;
  progress(message: string): void;
}

/** One run's orders. The newest run takes the ConfigMap, and an older one stops when it sees that. */
export class Orders {
  readonly #client: ApiClient;
  readonly #options: OrderOptions;
  readonly #run: string = randomUUID();
  #hasOrdered: boolean = false;

  constructor(client: ApiClient, options: OrderOptions) {
    this.#client = client;
    this.#options = options;
  }

  /** Lets nodes read the orders. The role stays, so that an agent that returns can see that there is none. */
  async open(): Promise<void> {
    const metadata = labelled(ORDERS, "agent");
    const rules = [{ apiGroups: [""], resources: ["configmaps"], resourceNames: [ORDERS.name], verbs: ["get"] }];
    await this.#client.apply(resource(`${RBAC}/v1`, "Role"), { metadata, rules });
    await this.#client.apply(resource(`${RBAC}/v1`, "RoleBinding"), {
      metadata,
      roleRef: { apiGroup: RBAC, kind: "Role", name: ORDERS.name },
      subjects: [{ apiGroup: RBAC, kind: "Group", name: "system:nodes" }],
    });
  }

  /** Withdraws the last order. One that can't be withdrawn expires. */
  async close(): Promise<void> {
    try {
      const stored: ConfigMap | undefined = this.#hasOrdered ? await this.requireOwn() : undefined;
      if (stored) await this.#client.delete(CONFIG_MAPS, stored.metadata);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
    }
  }

  /** Throws if another run has taken over. */
  async requireOwn(): Promise<ConfigMap | undefined> {
    const stored: ConfigMap | undefined = await this.#client.get<ConfigMap>(CONFIG_MAPS, ORDERS);
    const run: string | undefined = parseOrder(stored?.data?.order)?.run;
    if (!this.#hasOrdered || run === this.#run) return stored;
    throw new KubetrustError("another run of kubetrust kubelet-serving has taken over", {
      fix: "see the progress with: kubetrust kubelet-serving status",
      failure: "locked",
    });
  }

  /** Returns why it failed, for each node where it did. A Node that is deleted meanwhile has not failed. */
  async give(action: Action, nodes: readonly string[], timeout = this.#options.timeout): Promise<Map<string, string>> {
    const failures: Map<string, string> = new Map();
    for (let first = 0; first < nodes.length; first += MAX_BATCH_SIZE) {
      const some: string[] = nodes.slice(first, first + MAX_BATCH_SIZE);
      const id: string = randomUUID();
      await throughOutage(timeout, () => this.#publish(id, action, some, timeout));
      const patch = { metadata: { annotations: { [ORDER_ANNOTATION]: id } } };
      await forEachLimited(some, CONCURRENCY, async (name: string) => {
        await throughOutage(timeout, () => this.#client.mergePatch(NODES, { name }, patch)).catch((error: unknown) => {
          if (!(error instanceof ApiError && error.isAbsent)) throw error;
        });
      });
      await this.#awaitAnswers(id, some, timeout, failures);
    }
    return failures;
  }

  async #publish(id: string, action: Action, nodes: readonly string[], timeout: number): Promise<void> {
    const stored: ConfigMap | undefined = await this.requireOwn();
    const expires: string = formatTime(later(this.#client.serverTime() ?? new Date(), timeout));
    const order: Order = { version: 1, run: this.#run, id, action, nodes, ignored: this.#options.ignored, expires };
    const data = { order: JSON.stringify(order) };
    if (stored) await this.#client.replace(CONFIG_MAPS, { ...stored, data });
    else await this.#client.create(CONFIG_MAPS, { metadata: labelled(ORDERS, "agent"), data });
    this.#hasOrdered = true;
  }

  async #awaitAnswers(
    id: string,
    nodes: readonly string[],
    timeout: number,
    failures: Map<string, string>,
  ): Promise<void> {
    const start: number = performance.now();
    // An agent says nothing during a restart, so silence is a failure only once the time is up.
    const waiting: Map<string, string | undefined> = new Map(nodes.map((name: string) => [name, undefined]));
    const told: Set<string> = new Set();
    const poll = async (name: string): Promise<void> => {
      const object = await this.#client.get(NODES, { name });
      const answer = servingNodeOf(object).report?.answer;
      if (object && answer?.order !== id) return;
      if (answer?.state === "failed") failures.set(name, answer.message ?? "its agent gave no reason");
      if (answer?.state === "working") waiting.set(name, answer.message);
      else waiting.delete(name);
    };
    for (let elapsed = 0; waiting.size > 0 && elapsed < timeout; elapsed = performance.now() - start) {
      await sleep(Math.min(SECOND / 2 + elapsed / 20, 3 * SECOND));
      await throughOutage(timeout - elapsed, async () => {
        await this.requireOwn();
        await forEachLimited(waiting.keys(), CONCURRENCY, poll);
      });
      for (const [name, message] of elapsed > 5 * SECOND ? waiting : []) {
        const line: string = message ? `${name}: ${message}` : `waiting for ${name}`;
        if (!told.has(line)) this.#options.progress(line);
        told.add(line);
      }
    }
    for (const [name, message] of waiting)
      failures.set(name, `${message ?? "its agent has not answered"} after ${formatDuration(timeout)}`);
  }
}
