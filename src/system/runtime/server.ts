import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo, Server } from "node:net";
import type { Registry } from "prom-client";
import { formatDuration, MINUTE, SECOND } from "../../core/base/duration.ts";
import { codeOf, InputError, KubetrustError, messageOf } from "../../core/base/errors.ts";
import type { ApiClient } from "../kube/client.ts";
import { formatMetrics } from "./metrics-text.ts";

export interface ListenAddress {
  /** Undefined for every address of the machine. */
  readonly host: string | undefined;
  readonly port: number;
}

/** `:8080`, `8080`, `127.0.0.1:8080` or `[::1]:8080`. Port 0 takes any free one. */
export function parseListenAddress(text: string): ListenAddress {
  const [, bracketed, plain, port] = /^(?:(?:\[([^\]]+)\]|([\w.-]*)):)?(\d{1,5})$/.exec(text.trim()) ?? [];
  if (port === undefined || Number(port) > 65535) {
    throw new InputError(`"${text.slice(0, 64)}" is not an address to listen on`, {
      fix: "write it like :8080, 127.0.0.1:8080 or [::1]:8080",
    });
  }
  return { host: bracketed ?? (plain || undefined), port: Number(port) };
}

/** Why the check fails, or undefined while all is well. */
type Check = () => string | undefined;

/**
 * The limit is longer than any restart of a control plane. The kubelet also restarts a container that has run for ten
 * minutes without back-off, so the container is running when the API server comes back.
 */
export const OUTAGE_LIMIT: number = 15 * MINUTE;

/** Fails once `client` has been unable to reach the API server for `limit` without a break. */
export function cutOffCheck(client: ApiClient, limit = OUTAGE_LIMIT): Check {
  return () => {
    const outage = client.outage();
    if (!outage || outage.duration < limit) return undefined;
    return `cut off from the API server for ${formatDuration(outage.duration)}: ${outage.reason}`;
  };
}

export interface ServerOptions {
  readonly listen: ListenAddress;
  readonly registry: Pick<Registry, "metrics" | "contentType">;
  /** The check behind /healthz. It should fail only for what a restart would fix. */
  readonly unhealthy?: Check;
  /** The check behind /readyz. */
  readonly unready?: Check;
}

export interface StatusServer {
  readonly port: number;
  close(): Promise<void>;
}

/** Serves /healthz, /readyz and /metrics over plain HTTP. */
export async function startServer(options: ServerOptions): Promise<StatusServer> {
  const server = createServer({ requestTimeout: 10 * SECOND, headersTimeout: 10 * SECOND }, (request, response) => {
    void answer(request, options)
      .catch((error: unknown): Answer => ({ status: 500, body: `${messageOf(error)}\n` }))
      .then(({ status, body, type = "text/plain; charset=utf-8" }) => {
        response.writeHead(status, { "content-type": type, "x-content-type-options": "nosniff" }).end(body);
      });
  });
  return {
    port: await listenOn(server, options.listen),
    async close(): Promise<void> {
      server.close().closeAllConnections();
      await once(server, "close");
    },
  };
}

/** Starts to listen, and returns the port. */
export async function listenOn(server: Server, { host, port }: ListenAddress): Promise<number> {
  try {
    await once(server.listen({ host, port }), "listening");
  } catch (cause) {
    const why = codeOf(cause) === "EADDRINUSE" ? "another program listens there" : messageOf(cause);
    throw new KubetrustError(`cannot listen on ${host ?? ""}:${port}: ${why}`, { cause });
  }
  return (server.address() as AddressInfo).port;
}

interface Answer {
  readonly status: number;
  readonly body: string;
  readonly type?: string;
}

async function answer({ method, url = "" }: IncomingMessage, options: ServerOptions): Promise<Answer> {
  const [path] = url.split("?");
  if (method !== "GET" && method !== "HEAD") return { status: 405, body: "only GET is served\n" };
  if (path === "/metrics") {
    return { status: 200, body: await formatMetrics(options.registry), type: options.registry.contentType };
  }
  if (path !== "/healthz" && path !== "/readyz") return { status: 404, body: "try /healthz, /readyz or /metrics\n" };
  const fault = path === "/healthz" ? options.unhealthy?.() : options.unready?.();
  return { status: fault === undefined ? 200 : 503, body: `${fault ?? "ok"}\n` };
}
