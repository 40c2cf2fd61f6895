import type { Registry } from "prom-client";
import type { ApiClient } from "../../kube/client.ts";
import type { Informer, InformerOptions } from "../../kube/informer.ts";
import type { ApiObject, Resource } from "../../kube/resources.ts";
import type { Log } from "../log.ts";
import type { Objects } from "./dependencies.ts";
import type { EventRecorder } from "./events.ts";

/** What a reconciler has while this process leads. All of it ends with the lease. */
export interface ReconcilerContext {
  /** Closed the moment the lease is lost, so that no write follows. */
  readonly client: ApiClient;
  readonly log: Log;
  readonly events: EventRecorder;
  /** For gauges of the reconciler's own. It is emptied when the lease ends. */
  readonly registry: Registry;
  /** The only namespace to look at, or undefined for all. */
  readonly namespace: string | undefined;
  /** A running informer. No key is reconciled before all that were asked for in `start` hold a whole list. */
  inform<T extends ApiObject>(resource: Resource, options?: InformerOptions<T>): Informer<T>;
  enqueue(key: string): void;
}

export interface Work {
  /** Every key, for the periodic resync. */
  keys(): Iterable<string>;
  /**
   * One pass, which may return the milliseconds until the next. It also runs again when a Secret or ConfigMap that it
   * read through `objects` changes, and with back-off when it throws.
   */
  reconcile(key: string, objects: Objects): Promise<number | undefined>;
}

export interface Reconciler {
  /** In logs and metrics. */
  readonly name: string;
  start(context: ReconcilerContext): Work;
}
