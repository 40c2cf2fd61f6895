import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { labelled, type Part } from "../../core/trust/labels.ts";
import { type ApiClient, isConflict } from "./client.ts";
import { type ApiObject, describeObject, type ObjectRef, type Resource, resource } from "./resources.ts";

export const LEASES: Resource = resource("coordination.k8s.io/v1", "Lease");

interface LeaseObject extends ApiObject {
  readonly spec?: {
    readonly holderIdentity?: string | undefined;
    readonly leaseDurationSeconds?: number | undefined;
    readonly acquireTime?: string | undefined;
    readonly renewTime?: string | undefined;
    readonly leaseTransitions?: number | undefined;
  };
}

/** Who holds a Lease, if it was renewed within its duration by the API server's clock. This is for reports alone. */
export async function liveHolderOf(client: ApiClient, ref: ObjectRef): Promise<string | undefined> {
  const {
    holderIdentity,
    renewTime = "",
    leaseDurationSeconds = 0,
  } = (await client.get<LeaseObject>(LEASES, ref))?.spec ?? {};
  const age = (client.serverTime() ?? new Date()).getTime() - Date.parse(renewTime);
  return age < leaseDurationSeconds * SECOND ? holderIdentity : undefined;
}

export interface LeaseOptions {
  readonly namespace: string;
  readonly name: string;
  /** The program that takes it, for its label. */
  readonly part: Part;
  /**
   * This must be unique among the candidates. A process that restarts with the same identity regains its lease at once.
   */
  readonly identity: string;
  /**
   * How long other candidates wait after the last renewal. The holder treats the lease as lost after two thirds of it.
   */
  readonly duration: number;
  /** These are set on the Lease whenever this candidate takes or renews it. */
  readonly annotations?: Readonly<Record<string, string>> | undefined;
  /** This is called for each failed request. The request is then retried. */
  readonly onError?: ((error: unknown) => void) | undefined;
  /** This is called each time that another candidate is found to hold the lease. */
  readonly onWait?: ((holder: string) => void) | undefined;
}

export interface HeldLease {
  /** Aborts, with the reason, before anyone else can take the lease. Stop acting on it then. */
  readonly lost: AbortSignal;
  /** Stops renewing, and frees the lease for the next candidate. It never rejects: an unreleased lease expires. */
  release(): Promise<void>;
}

/**
 * A distributed lock on a Lease object. It never compares the clocks of different machines: a lease has expired when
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

  /**
   * Tries once, and returns undefined if another holds the lease. Reuse this object, which tracks when that expires.
   */
  async tryAcquire(): Promise<HeldLease | undefined> {
    const sentAt = performance.now();
    if (await this.#claim()) return this.#hold(sentAt);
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

  /** Acquires or renews the lease, with a conditional write that only one candidate can win. */
  async #claim(): Promise<boolean> {
    const { namespace, name, identity, duration } = this.#options;
    const stored = await this.#read();
    // Deleting the Lease does not stop its holder, so the last version that was seen still applies.
    const { lease: { spec = {} } = {}, since = 0 } = this.#seen ?? {};
    const isHolder = spec.holderIdentity === identity;
    const isUnexpired = performance.now() - since < (spec.leaseDurationSeconds ?? 0) * SECOND;
    if (spec.holderIdentity && !isHolder && isUnexpired) return false;

    const now = new Date().toISOString().replace("Z", "000Z");
    const annotations = { ...stored?.metadata.annotations, ...this.#options.annotations };
    const wanted = {
      metadata: labelled({ namespace, name, ...stored?.metadata, annotations }, this.#options.part),
      spec: {
        holderIdentity: identity,
        leaseDurationSeconds: Math.ceil(duration / SECOND),
        acquireTime: isHolder ? spec.acquireTime : now,
        renewTime: now,
        leaseTransitions: (spec.leaseTransitions ?? 0) + (stored && !isHolder ? 1 : 0),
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
    // The deadline counts from when the request was sent, which is before any other candidate can have seen the
    // renewal.
    const deadlineFrom = (sentAt: number): NodeJS.Timeout =>
      setTimeout(
        () => lose(`it could not be renewed for ${formatDuration((2 * duration) / 3)}`),
        sentAt + (2 * duration) / 3 - performance.now(),
      );
    let deadline = deadlineFrom(acquired);
    ended.signal.addEventListener("abort", () => clearTimeout(deadline));

    const renewing = (async (): Promise<void> => {
      while (await sleep(this.#interval, true, { signal: ended.signal }).catch(() => false)) {
        const sentAt = performance.now();
        const renewed = await this.#claim().catch((error: unknown) => void onError?.(error));
        const holder = this.#seen?.lease.spec?.holderIdentity;
        if (ended.signal.aborted) return;
        if (renewed) {
          clearTimeout(deadline);
          deadline = deadlineFrom(sentAt);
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
