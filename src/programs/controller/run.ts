import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { hostname } from "node:os";
import { Registry } from "prom-client";
import { messageOf } from "../../core/base/errors.ts";
import { ApiClient } from "../../system/kube/client.ts";
import { Lease } from "../../system/kube/lease.ts";
import { LeaderSession, type LeaderSessionOptions } from "../../system/runtime/controller/leader-session.ts";
import { createMetrics } from "../../system/runtime/controller/metrics.ts";
import { cutOffCheck, type ListenAddress, startServer } from "../../system/runtime/server.ts";
import { type BootstrapWebhookOptions, startBootstrapWebhook } from "./bootstrap-webhook.ts";

export interface ControllerOptions extends LeaderSessionOptions {
  readonly lease: { readonly namespace: string; readonly name: string; readonly duration: number };
  /** The annotations that the leader puts on the Lease, to tell others what it does. */
  readonly leaseAnnotations?: ((identity: string) => Record<string, string>) | undefined;
  readonly listen: ListenAddress;
  /** How long the API server may be out of reach before /healthz fails. */
  readonly outageLimit: number;
  /** Every replica serves it, whether or not it leads. */
  readonly bootstrapWebhook?: BootstrapWebhookOptions | undefined;
}

/**
 * Runs the controller with leader election until `stop` aborts. Losing the Lease is not fatal, because an API server
 * restart would otherwise put every replica into CrashLoopBackOff.
 */
export async function runController(options: ControllerOptions, stop: AbortSignal): Promise<void> {
  const { connection, log } = options;
  const metrics = createMetrics();
  const identity = `${hostname()}_${randomBytes(4).toString("hex")}`;
  let session: LeaderSession | undefined;
  let leader: string | undefined;
  let leaseFault: string | undefined = "the Lease has not been read yet";
  // A request that hangs must leave time for another before the lease runs out.
  const client = new ApiClient({ ...connection, timeout: options.lease.duration / 3 });

  const webhook = options.bootstrapWebhook && (await startBootstrapWebhook(options.bootstrapWebhook, connection, log));
  const server = await startServer({
    listen: options.listen,
    registry: {
      contentType: metrics.registry.contentType,
      metrics: (): Promise<string> =>
        Registry.merge([metrics.registry, ...(session ? [session.registry] : [])]).metrics(),
    },
    // Every replica requests the Lease every few seconds, whether or not it is the leader.
    unhealthy: cutOffCheck(client, options.outageLimit),
    unready: (): string | undefined => {
      if (webhook?.unready()) return webhook.unready();
      if (!session) return leaseFault;
      return session.unsynced.length > 0 ? `not yet listed: ${session.unsynced.join(", ")}` : undefined;
    },
  }).catch(async (error: unknown) => {
    await webhook?.close();
    throw error;
  });
  log.info({ identity, port: server.port, reconcilers: options.reconcilers.map(({ name }) => name) }, "started");

  const lease = new Lease(client, {
    ...options.lease,
    part: "controller",
    identity,
    annotations: options.leaseAnnotations?.(identity),
    onError: (error): void => {
      if (leaseFault !== messageOf(error)) log.warn({ error }, "cannot reach the Lease; trying again");
      leaseFault = messageOf(error);
    },
    onWait: (holder): void => {
      if (holder !== leader) log.info({ leader: holder }, "standing by");
      leader = holder;
      leaseFault = undefined;
    },
  });
  try {
    for (let held = await lease.acquire(stop); held; held = await lease.acquire(stop)) {
      log.info("leading");
      leader = undefined;
      metrics.leader.set(1);
      session = new LeaderSession(options, metrics, held.lost);
      const over = AbortSignal.any([stop, held.lost]);
      if (!over.aborted) await once(over, "abort");
      if (held.lost.aborted) log.warn({ error: held.lost.reason }, "no longer leading");
      await session.stop();
      session = undefined;
      metrics.leader.set(0);
      await held.release();
    }
  } finally {
    client.close();
    await webhook?.close();
    await server.close();
  }
  log.info("stopped");
}
