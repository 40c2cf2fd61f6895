import type { IncomingMessage } from "node:http";
import { Agent, type AgentOptions, type RequestOptions, request } from "node:https";
import { isIP } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { checkServerIdentity, createSecureContext } from "node:tls";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { codeOf, InputError, KubetrustError, messageOf } from "../../core/base/errors.ts";
import type { FailureCode } from "../../core/base/failures.ts";
import { stringAt } from "../../core/base/yaml.ts";
import { parseServer, serverPrefix } from "../../core/kubeconfig/read.ts";
import type { ProxyChoice } from "../host/route.ts";
import { describeRoute } from "../host/tunnel.ts";
import { Deadline } from "./deadline.ts";
import { TunnelAgent, type TunnelOptions } from "./tunnel-agent.ts";

export interface Credentials {
  /** PEM. */
  readonly certificate?: string | undefined;
  /** PEM. */
  readonly key?: string | undefined;
  readonly token?: string | undefined;
}

export interface Connection extends Credentials, ProxyChoice {
  readonly server: string;
  /** The CAs in PEM; by default the system's. As in Go, an intermediate can be a trust anchor too. */
  readonly ca?: string | undefined;
  /** Returns the current content of a `ca` that changes, such as a mounted one. It is called before each request. */
  readonly reloadCa?: (() => string) | undefined;
  readonly tlsServerName?: string | undefined;
  readonly insecureSkipTlsVerify?: boolean | undefined;
  /**
   * Returns credentials that change, such as a mounted token or a plugin's. It is called before each request, and
   * `refused` is true after a 401.
   */
  readonly refresh?: ((refused: boolean) => Promise<Credentials>) | undefined;
  /** `refresh` may wait for a person, so its time does not count towards `timeout`. */
  readonly isAttended?: boolean | undefined;
  /** Sent with each request. */
  readonly headers?: Readonly<Record<string, string | string[]>> | undefined;
  /** The limit for each request, in milliseconds; 30 seconds by default. */
  readonly timeout?: number | undefined;
  /** Aborts every request, present and future. */
  readonly signal?: AbortSignal | undefined;
}

export interface ApiRequest {
  readonly method: "GET" | "POST" | "PUT" | "PATCH" | "DELETE";
  /** With its query, and encoded. */
  readonly path: string;
  /** Completes "cannot …" in an error. */
  readonly action?: string | undefined;
  readonly body?: unknown;
  readonly contentType?: string | undefined;
  readonly accept?: string | undefined;
  readonly timeout?: number | undefined;
  readonly signal?: AbortSignal | undefined;
}

/** A period in which every request got no response, or had its credentials rejected. */
export interface Outage {
  /** In milliseconds. */
  readonly duration: number;
  /** Why the latest request failed. */
  readonly reason: string;
}

const FIXES: Readonly<Record<number, string>> = {
  401: "the credentials are expired or from another cluster; check them with: kubetrust doctor --kubeconfig FILE",
  403: "an API server that is still starting also answers this, so try again; if it persists, grant that right with a Role or ClusterRole",
};

function failureFor(status: number | undefined): FailureCode {
  // A load balancer answers with these statuses for an API server that it can't reach.
  if (status === undefined || [502, 503, 504].includes(status)) return "api-unreachable";
  if (status === 401 || status === 403) return "api-denied";
  return status === 409 ? "changed-meanwhile" : "api-error";
}

/** A request that failed. */
export class ApiError extends KubetrustError {
  /** The HTTP status; undefined when no answer came, and `cause` is then the system's error. */
  readonly status: number | undefined;
  /** The `reason` of the API's Status, such as `AlreadyExists`, `Conflict` or `Expired`. */
  readonly reason: string | undefined;
  /** The API server itself said that the object does not exist. This is false for a proxy's 404 or an unknown kind. */
  readonly isAbsent: boolean;

  constructor(message: string, status: number | undefined, answer?: unknown, cause?: unknown) {
    super(message, { cause, fix: FIXES[status ?? 0], failure: failureFor(status) });
    this.status = status;
    this.reason = stringAt(answer, "reason");
    this.isAbsent = status === 404 && this.reason === "NotFound" && stringAt(answer, "details", "name") !== undefined;
  }
}

/** The error for an unsuccessful response, or for a watch's ERROR event. */
export function errorFromResponse(action: string, status: number, answer: unknown): ApiError {
  const statusMessage = stringAt(answer, "kind") === "Status" ? stringAt(answer, "message") : undefined;
  // The API quotes the values that it refuses, and those may be a Secret's data.
  const safe = statusMessage?.slice(0, 4000).replace(/-----BEGIN.*|[A-Za-z0-9+/]{64,}={0,2}/gs, "[redacted]");
  return new ApiError(
    `cannot ${action}: ${safe?.slice(0, 600) ?? "unexpected answer"} (HTTP ${status})`,
    status,
    answer,
  );
}

const MAX_ATTEMPTS = 6;
const MAX_ANSWER_BYTES = 256 * 1024 * 1024;

/** HTTPS to one API server: kept-alive connections, deadlines, and the retries that are always safe. */
export class Transport {
  readonly #connection: Connection;
  readonly #target: { host: string; port: number; prefix: string };
  readonly #open = new Set<AbortController>();
  #pool: { agent: Agent; certificate: string | undefined; ca: string | undefined } | undefined;
  #failing: { since: number; reason: string } | undefined;
  #closed = false;
  #lastDate: { time: number; receivedAt: number } | undefined;

  constructor(connection: Connection) {
    this.#connection = connection;
    this.#target = { ...parseServer(connection.server), prefix: serverPrefix(connection.server) };
    connection.signal?.addEventListener("abort", () => this.close(), { once: true });
    this.#closed = connection.signal?.aborted ?? false;
  }

  /** Yields the body of a successful response as it arrives. The deadline covers the retries and the whole body. */
  async *stream(call: ApiRequest): AsyncGenerator<string> {
    const action = call.action ?? `${call.method} ${call.path}`;
    const timeout = call.timeout ?? this.#connection.timeout ?? 30 * SECOND;
    const controller = new AbortController();
    const stop = (): void => controller.abort(new Error("the request was cancelled"));
    const deadline: Deadline = new Deadline(timeout, () =>
      controller.abort(new Error(`no answer within ${formatDuration(timeout)}`)),
    );
    call.signal?.addEventListener("abort", stop);
    this.#open.add(controller);
    if (this.#closed || call.signal?.aborted) stop();
    try {
      yield* await this.#sendWithRetries(call, action, controller.signal, deadline);
    } catch (error) {
      const cause: unknown = controller.signal.aborted ? controller.signal.reason : error;
      const why = messageOf(cause) || codeOf(cause);
      const serverResponded = error instanceof ApiError && error.status !== 401;
      if (!serverResponded && !call.signal?.aborted)
        this.#failing = { since: this.#failing?.since ?? performance.now(), reason: String(why) };
      if (error instanceof KubetrustError) throw error;
      const { host, port } = this.#target;
      const through: string = describeRoute(this.#connection);
      throw new ApiError(`cannot ${action} at ${host}:${port}${through}: ${why}`, undefined, undefined, cause);
    } finally {
      deadline.cancel();
      call.signal?.removeEventListener("abort", stop);
      this.#open.delete(controller);
    }
  }

  async text(call: ApiRequest): Promise<string> {
    return await readAll(this.stream(call));
  }

  /** The server's own time, from the Date header of its last answer. It does not depend on this machine's clock. */
  serverTime(): Date | undefined {
    return this.#lastDate && new Date(this.#lastDate.time + performance.now() - this.#lastDate.receivedAt);
  }

  outage(): Outage | undefined {
    return this.#failing && { duration: performance.now() - this.#failing.since, reason: this.#failing.reason };
  }

  close(): void {
    this.#closed = true;
    for (const controller of this.#open) controller.abort(new Error("the request was cancelled"));
    this.#pool?.agent.destroy();
  }

  async #sendWithRetries(
    call: ApiRequest,
    action: string,
    signal: AbortSignal,
    deadline: Deadline,
  ): Promise<AsyncIterable<string>> {
    const { refresh, isAttended } = this.#connection;
    let refused = false;
    for (let attempt = 1; ; attempt++) {
      signal.throwIfAborted();
      const fresh: Promise<Credentials> | undefined = refresh && abortable(signal, refresh(refused));
      const credentials = { ...this.#connection, ...(await (fresh && isAttended ? deadline.excluding(fresh) : fresh)) };
      const response = await this.#send(call, credentials, signal);
      const time = Date.parse(response.headers.date ?? "");
      if (!Number.isNaN(time)) this.#lastDate = { time, receivedAt: performance.now() };
      const status = response.statusCode ?? 0;
      if (status !== 401) this.#failing = undefined;
      if (status >= 200 && status < 300) return response;
      const error = errorFromResponse(action, status, parseJson(await readAll(response)));
      if (status === 401 && refresh && attempt === 1) {
        refused = true;
        continue;
      }
      if (status !== 429 || attempt === MAX_ATTEMPTS) throw error;
      refused = false;
      const retryAfter = Number(response.headers["retry-after"]);
      await sleep(Math.min(retryAfter >= 0 ? retryAfter : 1, 60) * SECOND, undefined, { signal }).catch(() => {
        throw error;
      });
    }
  }

  #send(call: ApiRequest, credentials: Credentials, signal: AbortSignal): Promise<IncomingMessage> {
    const { host, port, prefix } = this.#target;
    const body = call.body === undefined ? undefined : Buffer.from(JSON.stringify(call.body));
    const headers = {
      ...this.#connection.headers,
      accept: call.accept ?? "application/json, */*",
      "user-agent": "kubetrust",
      ...(credentials.token && { authorization: `Bearer ${credentials.token.trim()}` }),
      // Node frames the body of a DELETE only when it is told the length.
      ...(body && { "content-type": call.contentType ?? "application/json", "content-length": body.length }),
    };
    const options: RequestOptions & TunnelOptions = {
      host,
      port,
      path: prefix + call.path,
      method: call.method,
      headers,
      signal,
      tunnelSignal: signal,
    };
    return new Promise((resolve, reject) => {
      let answered = false;
      const outgoing = request({ ...options, agent: this.#agent(credentials) }, (response) => {
        answered = true;
        resolve(response.setEncoding("utf8"));
      });
      outgoing.on("error", (error) => {
        // The server may close an idle connection just as it is taken from the pool.
        const wasIdle = !answered && outgoing.reusedSocket && codeOf(error) === "ECONNRESET";
        if (wasIdle && call.method === "GET") resolve(this.#send(call, credentials, signal));
        else reject(error);
      });
      outgoing.end(body);
    });
  }

  #agent({ certificate, key }: Credentials): Agent {
    const ca = this.#connection.reloadCa?.() ?? this.#connection.ca;
    if (this.#pool && this.#pool.certificate === certificate && this.#pool.ca === ca) return this.#pool.agent;
    const { tlsServerName, insecureSkipTlsVerify, proxy } = this.#connection;
    const name = tlsServerName ?? this.#target.host;
    try {
      const options: AgentOptions = {
        keepAlive: true,
        timeout: 30 * SECOND,
        secureContext: createSecureContext({ ca, cert: certificate, key, allowPartialTrustChain: true }),
        servername: isIP(name) ? "" : name,
        checkServerIdentity: (_, peer): Error | undefined => checkServerIdentity(name, peer),
        rejectUnauthorized: !insecureSkipTlsVerify,
      };
      const agent: Agent = proxy
        ? new TunnelAgent(options, proxy, { ...this.#connection, ca, certificate, key })
        : new Agent(options);
      this.#pool = { agent, certificate, ca };
      return agent;
    } catch (cause) {
      throw new InputError(`cannot use the client certificate and key: ${messageOf(cause)}`);
    }
  }
}

async function readAll(chunks: AsyncIterable<string>): Promise<string> {
  let text = "";
  for await (const chunk of chunks) {
    text += chunk;
    if (text.length > MAX_ANSWER_BYTES) throw new KubetrustError("the API server's answer is larger than 256 MiB");
  }
  return text;
}

/** Returns undefined for invalid JSON, because the parser's own error would quote the text. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

function abortable<T>(signal: AbortSignal, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason), { once: true });
    work.then(resolve, reject);
  });
}

export type Refresh = NonNullable<Connection["refresh"]>;
