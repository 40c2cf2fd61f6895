import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { type ApiClient, isConflict } from "./client.ts";
import { type ApiObject, describeObject, type Resource, resource } from "./resources.ts";

const LEASES: Resource = resource("coordination.k8s.io/v1", "Lease");

interface LeaseObject extends ApiObject {
  readonly spec?: {
    readonly holderIdentity?: string | undefined;
    readonly leaseDurationSeconds?: number | undefined;
    readonly acquireTime?: string | undefined;
    readonly renewTime?: string | undefined;
    readonly leaseTransitions?: number | undefined;
  };
}

export interface LeaseOptions {
  readonly namespace: string;
  readonly name: string;
  /** Unique among the contenders. A process that comes back under the same identity has its lease again at once. */
  readonly identity: string;
  /** How long the others wait for a holder that has gone quiet. The holder gives up after two thirds of it. */
  readonly duration: number;
  /** Told of each failed request. Trying goes on. */
  readonly onError?: ((error: unknown) => void) | undefined;
  /** Told each time that another is found to hold the lease. */
  readonly onWait?: ((holder: string) => void) | undefined;
}

export interface HeldLease {
  /** Aborts, with the reason, before anyone else can take the lease. Stop acting on it then. */
  readonly lost: AbortSignal;
  /** Stops renewing, and lets the next contender in at once. It never rejects: an unreleased lease runs out. */
  release(): Promise<void>;
}

/**
 * A lock among machines, on a Lease object. No machine's clock is compared with another's: a lease has run out when
 * this process has itself seen it unchanged for its whole duration.
 */
export class Lease {
  readonly #client: ApiClient;
  readonly #options: LeaseOptions;
  readonly #interval: number;
  #seen: { readonly lease: LeaseObject; readonly since: number } | undefined;

  constructor(client: ApiClient, options: LeaseOptions) {
    this.#client = client;
    this.#options = options;
    this.#interval = Math.min(options.duration / 7, 2 * SECOND);
  }

  /** Waits for the lease, which is then renewed until it is released or lost. Undefined if `signal` aborts first. */
  async acquire(signal: AbortSignal): Promise<HeldLease | undefined> {
    while (!signal.aborted) {
      const held = await this.tryAcquire().catch((error: unknown) => void this.#options.onError?.(error));
      if (held) return held;
      await sleep(this.#interval * (1 + Math.random() / 5), undefined, { signal }).catch(() => undefined);
    }
    return undefined;
  }

  /** One attempt: undefined if another holds the lease. Keep this object between attempts, as it times the holder. */
  async tryAcquire(): Promise<HeldLease | undefined> {
    const asked = performance.now();
    if (await this.#claim()) return this.#hold(asked);
    const holder = this.#seen?.lease.spec?.holderIdentity;
    if (holder && holder !== this.#options.identity) this.#options.onWait?.(holder);
    return undefined;
  }

  async #read(): Promise<LeaseObject | undefined> {
    const { namespace, name } = this.#options;
    const lease = await this.#client.get<LeaseObject>(LEASES, { namespace, name });
    if (lease && lease.metadata.resourceVersion !== this.#seen?.lease.metadata.resourceVersion) {
      this.#seen = { lease, since: performance.now() };
    }
    return lease;
  }

  /** Takes or renews the lease, by a write that only one contender can win. */
  async #claim(): Promise<boolean> {
    const { namespace, name, identity, duration } = this.#options;
    const stored = await this.#read();
    // Deleting the object does not stop its holder, so the last one seen still counts.
    const { lease: { spec = {} } = {}, since = 0 } = this.#seen ?? {};
    const mine = spec.holderIdentity === identity;
    const running = performance.now() - since < (spec.leaseDurationSeconds ?? 0) * SECOND;
    if (spec.holderIdentity && !mine && running) return false;

    const now = new Date().toISOString().replace("Z", "000Z");
    const wanted = {
      metadata: stored?.metadata ?? { namespace, name },
      spec: {
        holderIdentity: identity,
        leaseDurationSeconds: Math.ceil(duration / SECOND),
        acquireTime: mine ? spec.acquireTime : now,
        renewTime: now,
        leaseTransitions: (spec.leaseTransitions ?? 0) + (stored && !mine ? 1 : 0),
      },
    };
    try {
      const lease = await (stored ? this.#client.replace(LEASES, wanted) : this.#client.create(LEASES, wanted));
      this.#seen = { lease, since: performance.now() };
      return true;
    } catch (error) {
      if (isConflict(error)) return false;
      throw error;
    }
  }

  #hold(acquired: number): HeldLease {
    const { identity, duration, onError } = this.#options;
    const lost = new AbortController();
    const ended = new AbortController();
    const lose = (why: string): void => {
      ended.abort();
      lost.abort(new KubetrustError(`lost ${describeObject(LEASES, this.#options)}: ${why}`));
    };
    // Counted from when the request left, which is before any rival can have seen its effect.
    const deadlineFrom = (asked: number): NodeJS.Timeout =>
      setTimeout(
        () => lose(`it could not be renewed for ${formatDuration((2 * duration) / 3)}`),
        asked + (2 * duration) / 3 - performance.now(),
      );
    let deadline = deadlineFrom(acquired);
    ended.signal.addEventListener("abort", () => clearTimeout(deadline));

    const renewing = (async (): Promise<void> => {
      while (await sleep(this.#interval, true, { signal: ended.signal }).catch(() => false)) {
        const asked = performance.now();
        const renewed = await this.#claim().catch((error: unknown) => void onError?.(error));
        const holder = this.#seen?.lease.spec?.holderIdentity;
        if (ended.signal.aborted) return;
        if (renewed) {
          clearTimeout(deadline);
          deadline = deadlineFrom(asked);
        } else if (holder && holder !== identity) lose(`${holder} holds it now`);
      }
    })();

    const release = async (): Promise<void> => {
      ended.abort();
      await renewing;
      const lease = await this.#read();
      if (lease?.spec?.holderIdentity !== identity) return;
      await this.#client.replace(LEASES, { ...lease, spec: { ...lease.spec, holderIdentity: undefined } });
    };
    return { lost: lost.signal, release: (): Promise<void> => release().catch((error: unknown) => onError?.(error)) };
  }
}
