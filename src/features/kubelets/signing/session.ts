// Watches for approved requests, and answers them while this agent holds the Lease. It runs beside the agent's rounds,
// since a round may wait minutes for a restart, or for a kubelet that waits for its certificate.
import { once } from "node:events";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { MINUTE, SECOND } from "../../../core/base/duration.ts";
import { messageOf } from "../../../core/base/errors.ts";
import type { SignerName } from "../../../core/trust/signer-names.ts";
import { type ApiClient, ApiError } from "../../../system/kube/client.ts";
import { Informer } from "../../../system/kube/informer.ts";
import { REQUESTS } from "../../../system/kube/kubelet-csr.ts";
import { type HeldLease, Lease } from "../../../system/kube/lease.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { SIGNING_LEASE } from "../../../system/node/signing-agent.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { WorkQueue } from "../../../system/runtime/queue.ts";
import { type CertificateSigningRequest, isWaiting } from "../plan/requests.ts";
import { SigningAccount } from "./account.ts";
import type { SigningStatus } from "./metrics.ts";
import { type Responder, SignerOutage } from "./responder.ts";

/** The controller-manager's own Lease lasts as long. */
const LEASE_DURATION = 15 * SECOND;
/** After this many failures of its signer, an agent lets another try. */
const FAILURES_PER_TURN = 3;
/** Another candidate asks for the Lease at least twice in this time. */
const HANDOVER = 5 * SECOND;
/** A request that got no answer is looked at again after this time, since the node's files may have been mid-change. */
const SECOND_LOOK = SECOND;
/** An API server that is starting refuses for a moment, and a deleted role is put back at once. */
const REFUSAL_PATIENCE = 20 * SECOND;

/** A run of refusals by the API server, with the times of the first and the last on the monotonic clock. */
interface Refusal {
  readonly error: unknown;
  readonly since: number;
  readonly at: number;
}

export class SigningSession {
  readonly #context: DutyContext;
  readonly #responder: Responder;
  readonly #signers: readonly SignerName[];
  readonly #account: SigningAccount;
  readonly #client: ApiClient;
  readonly #informer: Informer<CertificateSigningRequest>;
  readonly #stop = new AbortController();
  readonly #running: Promise<unknown>;
  /** The last failure of each request that still waits. */
  readonly #errors = new Map<string, unknown>();
  #queue: WorkQueue | undefined;
  #refusal: Refusal | undefined;
  /** When each warning was last logged. */
  readonly #warned = new Map<string, number>();

  /** It throws if the node has no valid administrator's credential now. */
  constructor(context: DutyContext, responder: Responder, signers: readonly SignerName[]) {
    this.#context = context;
    this.#responder = responder;
    this.#signers = signers;
    this.#account = new SigningAccount(context.node);
    this.#client = this.#account.client;
    this.#informer = new Informer<CertificateSigningRequest>(this.#client, REQUESTS, {
      keep: (request): CertificateSigningRequest | undefined => (isWaiting(request, signers) ? request : undefined),
      onError: (error): void => this.#onApiError(error),
    });
    this.#informer.subscribe((current, previous) => {
      if (current) this.#queue?.add(current.metadata.name);
      else if (previous) this.#errors.delete(previous.metadata.name);
    });
    this.#running = Promise.all([this.#informer.run(this.#stop.signal), this.#takeTurns()]);
  }

  get status(): SigningStatus {
    return { signers: this.#signers, waiting: this.#informer.values(), isActive: this.#queue !== undefined };
  }

  /** Why requests are left waiting, if the cause is here. An API server that is down is not a fault of the agent. */
  get fault(): unknown {
    const refusal = this.#currentRefusal();
    if (refusal && refusal.at - refusal.since > REFUSAL_PATIENCE) return refusal.error;
    return this.#errors.values().next().value;
  }

  /** The watch and the Lease are both retried within a minute, so a refusal that is not repeated has ended. */
  #currentRefusal(): Refusal | undefined {
    return this.#refusal && performance.now() - this.#refusal.at < MINUTE ? this.#refusal : undefined;
  }

  async close(): Promise<void> {
    this.#stop.abort();
    await this.#running;
    this.#client.close();
  }

  async #takeTurns(): Promise<void> {
    const { signal } = this.#stop;
    const address = flagOf(this.#context.node.graph.pods.get("kube-apiserver"), "advertise-address");
    const lease = new Lease(this.#client, {
      ...SIGNING_LEASE,
      part: "agent",
      identity: [hostname(), address].filter(Boolean).join("_"),
      duration: LEASE_DURATION,
      onError: (error): void => this.#onApiError(error),
    });
    for (let held = await lease.acquire(signal); held; held = await lease.acquire(signal)) {
      await this.#serve(held);
      if (held.lost.aborted) continue;
      await held.release();
      await sleep(HANDOVER, undefined, { signal }).catch(() => undefined);
    }
  }

  /** Answers requests until the Lease is lost, the signer keeps failing, or the session ends. */
  async #serve({ lost }: HeldLease): Promise<void> {
    const turn = new AbortController();
    const end = (): void => turn.abort();
    for (const signal of [lost, this.#stop.signal]) signal.addEventListener("abort", end, { signal: turn.signal });
    if (lost.aborted || this.#stop.signal.aborted) return end();
    const earlierFailures = this.#responder.failures;
    const queue = new WorkQueue({
      work: async (name): Promise<number | undefined> => {
        const retryIn = await this.#answer(name);
        const { failures } = this.#responder;
        if (failures >= FAILURES_PER_TURN && failures > earlierFailures) end();
        return retryIn;
      },
      onError: (_, error): void => this.#warn(error, "cannot answer a request; trying again"),
    });
    this.#queue = queue;
    if (earlierFailures === 0) this.#context.log.info({ signers: this.#signers }, "signing approved requests");
    for (const { metadata } of this.#informer.values()) queue.add(metadata.name);
    await once(turn.signal, "abort");
    this.#queue = undefined;
    await queue.stop();
  }

  /** Returns when to try again, if the request may still be waiting. */
  async #answer(name: string): Promise<number | undefined> {
    const request = this.#informer.get({ name });
    if (!request) return undefined;
    try {
      const written = await this.#responder.answer(this.#client, request);
      if (!written) return SECOND_LOOK;
      this.#informer.remember(written);
      return undefined;
    } catch (error) {
      // The queue tries again after an outage or a refusal, which are about the API server and not about this request.
      const isAboutServer = error instanceof ApiError && [undefined, 401, 403].includes(error.status);
      if (isAboutServer) this.#onApiError(error);
      else if (this.#informer.get({ name })) this.#errors.set(name, error);
      if (!(error instanceof SignerOutage)) throw error;
      return error.retryIn;
    }
  }

  #onApiError(error: unknown): void {
    if (this.#stop.signal.aborted) return;
    this.#warn(error, "cannot follow CertificateSigningRequests; trying again");
    if (!(error instanceof ApiError) || (error.status !== 401 && error.status !== 403)) return;
    const at = performance.now();
    this.#refusal = { error, since: this.#currentRefusal()?.since ?? at, at };
    this.#account.reset();
  }

  #warn(error: unknown, message: string): void {
    for (const [text, at] of this.#warned) if (performance.now() - at > 10 * MINUTE) this.#warned.delete(text);
    if (this.#warned.has(messageOf(error))) return;
    this.#warned.set(messageOf(error), performance.now());
    this.#context.log.warn({ error }, message);
  }
}
