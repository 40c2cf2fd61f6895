// A client that keeps calling the API server while a test changes things under it.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Client, type KubeconfigHolder, readClient, request } from "./request.ts";
import { until } from "./until.ts";

const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";
const BROKEN = ["ECONNRESET", "ECONNREFUSED", "EPIPE", "ETIMEDOUT"];

export interface Call {
  path: string;
  method?: string;
  json?: unknown;
}

export interface LoopOptions {
  /** A path on the node; its `adminKubeconfig` by default. */
  kubeconfig?: string;
  /** Keep the CAs and credentials read at the start, like a client out of reach. Otherwise each request reads them. */
  fixed?: boolean;
  /** Dial this URL instead of the kubeconfig's. */
  server?: string;
  /** Make every second request the creation of a ConfigMap. */
  writes?: boolean;
  /** Make this call instead of the default read, which needs the rights of an administrator. */
  call?: (index: number) => Call;
  /** Try once more when the connection breaks. A refused certificate or an error status is never retried. */
  retry?: boolean;
  /** Milliseconds between requests; 100 by default. */
  interval?: number;
  /** Milliseconds after which the loop ends with a failure, should nobody stop it; none by default. */
  limit?: number;
}

export class RequestLoop {
  requests = 0;
  failed = 0;
  /** First tries that failed, whether or not a retry made up for it. */
  rawFailed = 0;
  /** The first 100 failures, each with its time and cause. */
  readonly failures: string[] = [];
  /** The ConfigMaps whose creation the server acknowledged. */
  readonly written: string[] = [];
  /** The longest time between two successes, in milliseconds. */
  longestGap = 0;
  readonly #options: LoopOptions;
  readonly #client: () => Client;
  readonly #prefix = `loop-${randomBytes(4).toString("hex")}`;
  #state: "running" | "stopping" | "stopped" = "running";

  constructor(node: KubeconfigHolder, options: LoopOptions) {
    const first = readClient(node, options.kubeconfig);
    this.#options = options;
    this.#client = options.fixed ? () => first : () => readClient(node, options.kubeconfig);
    void this.#run();
  }

  /** Waits until `count` more requests have been made. */
  async more(count: number): Promise<void> {
    const goal = this.requests + count;
    await until(() => this.requests >= goal || this.#state === "stopped", `${count} more requests`);
  }

  /** Ends the loop after a few last requests, so that the final state is tried too. */
  async stop(): Promise<this> {
    await this.more(3);
    if (this.#state === "running") this.#state = "stopping";
    await until(() => this.#state === "stopped", "the request loop to end");
    return this;
  }

  /** The acknowledged writes that the cluster no longer has. */
  async lostWrites(): Promise<string[]> {
    const { status, body } = await this.#send({ path: CONFIG_MAPS });
    if (status !== 200) throw new Error(`cannot list ConfigMaps: ${status} ${body}`);
    const names = new Set(JSON.parse(body).items.map((item: { metadata: { name: string } }) => item.metadata.name));
    return this.written.filter((name) => !names.has(name));
  }

  async #run(): Promise<void> {
    const deadline = performance.now() + (this.#options.limit ?? Infinity);
    let lastSuccess = performance.now();
    while (this.#state === "running" && performance.now() < deadline) {
      const failure = await this.#once().catch((error: Error) => error);
      this.requests++;
      this.longestGap = Math.max(this.longestGap, performance.now() - lastSuccess);
      if (failure) this.#fail(failure.message);
      else lastSuccess = performance.now();
      // Unreferenced, so that a failed test's loop does not keep its file running.
      await sleep(this.#options.interval ?? 100, undefined, { ref: false });
    }
    if (this.#state === "running") this.#fail("the loop reached its limit before it was stopped");
    this.#state = "stopped";
  }

  async #once(): Promise<void> {
    const name = this.#options.writes && this.requests % 2 === 1 ? `${this.#prefix}-${this.requests}` : undefined;
    const call = name
      ? { method: "POST", path: CONFIG_MAPS, json: { metadata: { name } } }
      : (this.#options.call?.(this.requests) ?? { path: "/api/v1/namespaces/default" });
    const attempt = async (retried: boolean) => {
      const { status, body } = await this.#send(call);
      // The first try of a write may have been stored before its connection broke.
      if (status < 300 || (retried && name && status === 409)) return;
      throw new Error(`${call.method ?? "GET"} ${call.path}: ${status} ${body.slice(0, 300)}`);
    };
    await attempt(false).catch((error) => {
      this.rawFailed++;
      if (!this.#options.retry || !BROKEN.includes(error.code)) throw error;
      return attempt(true);
    });
    if (name) this.written.push(name);
  }

  #send({ path, method, json }: Call): ReturnType<typeof request> {
    const { server, options } = this.#client();
    return request((this.#options.server ?? server) + path, { ...options, method, json, timeout: 30_000 });
  }

  #fail(cause: string): void {
    this.failed++;
    if (this.failures.length < 100) this.failures.push(`${new Date().toISOString()} ${cause}`);
  }
}

/** Starts a loop, and returns once its first request has succeeded. */
export async function startRequestLoop(node: KubeconfigHolder, options: LoopOptions = {}): Promise<RequestLoop> {
  const loop = new RequestLoop(node, options);
  await loop.more(1);
  if (loop.failed === 0) return loop;
  await loop.stop();
  throw new Error(`the request loop failed from the start: ${loop.failures[0]}`);
}
