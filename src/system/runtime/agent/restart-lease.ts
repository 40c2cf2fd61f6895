// Control-plane nodes restart one at a time, by holding a Lease.
import { hostname } from "node:os";
import { SECOND } from "../../../core/base/duration.ts";
import { type ApiClient, ApiError } from "../../kube/client.ts";
import { type HeldLease, Lease } from "../../kube/lease.ts";
import type { Credentials } from "../../kube/transport.ts";
import { flagOf } from "../../layouts/static-pod.ts";
import { nodeClient, nodeConnection } from "../../node/api-client.ts";
import type { DutyContext } from "./duty.ts";

/** How long a holder that has died is waited for, and an API that does not answer. */
const PATIENCE = 20 * SECOND;

interface LeaseAttempt {
  readonly client: ApiClient;
  readonly lease: Lease;
  held?: HeldLease | undefined;
  rival?: string;
  failingSince?: number | undefined;
  gaveUp?: boolean;
}

export class RestartLease {
  readonly #context: DutyContext;
  #contest: LeaseAttempt | undefined;

  constructor(context: DutyContext) {
    this.#context = context;
  }

  /** One attempt. Returns what to wait for, or undefined if this node may go ahead, with the Lease or without. */
  async tryAcquire(): Promise<string | undefined> {
    if (this.#contest?.held?.lost.aborted) await this.release();
    this.#contest ??= this.#enter();
    const contest = this.#contest;
    if (!contest || contest.held || contest.gaveUp) return undefined;
    try {
      contest.held = await contest.lease.tryAcquire();
      contest.failingSince = undefined;
      return contest.held ? undefined : `it is the turn of ${contest.rival ?? "another node"}`;
    } catch (error) {
      contest.failingSince ??= performance.now();
      // A short outage may be the holder's own restart. A refusal will not pass.
      const isRefused = error instanceof ApiError && (error.status === 401 || error.status === 403);
      if (!isRefused && performance.now() - contest.failingSince < PATIENCE) return "the Lease can't be reached";
      this.#context.log.warn({ error }, "going ahead without the Lease");
      contest.gaveUp = true;
      return undefined;
    }
  }

  /** Lets the next node in. */
  async release(): Promise<void> {
    const contest = this.#contest;
    this.#contest = undefined;
    await contest?.held?.release();
    contest?.client.close();
  }

  /** Undefined on a worker, whose kubelet restarts without a turn. */
  #enter(): LeaseAttempt | undefined {
    const { node, log, settings } = this.#context;
    const { graph } = node;
    if (!settings.lease || !graph.apiServer) return undefined;
    let client: ApiClient;
    try {
      // A turn may outlast the certificate that it began with.
      const refresh = async (): Promise<Credentials> => nodeConnection(node.graph, "administrator");
      client = nodeClient(graph, "administrator", { refresh });
    } catch (error) {
      log.warn({ error }, "going ahead without the Lease");
      return undefined;
    }
    const address = flagOf(graph.pods.get("kube-apiserver"), "advertise-address");
    const lease = new Lease(client, {
      namespace: "kube-system",
      name: "kubetrust-agent",
      identity: [hostname(), address].filter(Boolean).join("_"),
      duration: PATIENCE,
      onError: (error: unknown): void => log.debug({ error }, "a request for the Lease failed"),
      onWait: (holder: string): void => {
        contest.rival = holder;
      },
    });
    const contest: LeaseAttempt = { client, lease };
    return contest;
  }
}
