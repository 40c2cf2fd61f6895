import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { type ApiClient, ApiError, type ListOptions } from "./client.ts";
import type { ApiObject, ObjectRef, Resource } from "./resources.ts";

export interface WatchLoopOptions extends Omit<ListOptions, "signal"> {
  /** This is called for each failure. The list and watch are then retried. */
  readonly onError?: ((error: unknown) => void) | undefined;
  /** A watch that delivers no event for this long is treated as dead; 90 seconds by default. */
  readonly silence?: number | undefined;
}

interface WatchHandler<T> {
  /** Lists the current state, and returns the resourceVersion to watch from. */
  list(): Promise<string>;
  event(object: T, deleted: boolean): void;
  /** Changes may be missed from now until the next list has ended. */
  interrupted?(): void;
}

/** `namespace/name`, or `/name` for a cluster-scoped object. */
export function keyOf({ namespace, name }: ObjectRef): string {
  return `${namespace ?? ""}/${name}`;
}

/**
 * Lists, then watches until `signal` aborts. A watch that the server closes normally is resumed. After any other end it
 * lists again, since the server may have been restored from a backup, whose versions a resumed watch would skip.
 */
async function listAndWatch<T extends ApiObject>(
  client: ApiClient,
  resource: Resource,
  options: WatchLoopOptions,
  handler: WatchHandler<T>,
  signal: AbortSignal,
): Promise<void> {
  const { silence = 90 * SECOND } = options;
  let resourceVersion: string | undefined;
  let requestFailures = 0;
  let connectionFailures = 0;

  async function watch(): Promise<void> {
    const watching = new AbortController();
    const stop = (): void => watching.abort();
    const timer = setTimeout(stop, silence);
    signal.addEventListener("abort", stop);
    // This timeout makes the server end a healthy watch before the idle timer fires, even if it sends no bookmarks.
    const timeoutSeconds = Math.max(1, Math.floor((silence / SECOND) * (0.5 + Math.random() / 4)));
    try {
      const request = { ...options, resourceVersion, timeoutSeconds, signal: watching.signal };
      for await (const { type, object } of client.watch<T>(resource, request)) {
        timer.refresh();
        resourceVersion = object.metadata.resourceVersion;
        if (type !== "BOOKMARK") handler.event(object, type === "DELETED");
      }
    } catch (error) {
      if (!watching.signal.aborted) throw error;
      throw new KubetrustError(`the watch of ${resource.plural} was silent for ${formatDuration(silence)}`);
    } finally {
      clearTimeout(timer);
      signal.removeEventListener("abort", stop);
    }
  }

  while (!signal.aborted) {
    const started = performance.now();
    let pause: number;
    try {
      resourceVersion ??= await handler.list();
      if (!signal.aborted) await watch();
      requestFailures = connectionFailures = 0;
      pause = started + SECOND - performance.now();
    } catch (error) {
      if (signal.aborted) return;
      handler.interrupted?.();
      if (performance.now() - started > 30 * SECOND) requestFailures = connectionFailures = 0;
      const status = error instanceof ApiError ? error.status : undefined;
      if (status !== 410) options.onError?.(error);
      // Retrying a server that is down is cheap, but repeated lists put load on one that is up, so those back off
      // longer.
      const isUnreachable = status === undefined && resourceVersion === undefined;
      pause = isUnreachable ? backoff(connectionFailures++, 2 * SECOND) : backoff(requestFailures++, 30 * SECOND);
      resourceVersion = undefined;
    }
    if (pause > 0) await sleep(pause, undefined, { signal }).catch(() => undefined);
  }
}

function backoff(failures: number, longest: number): number {
  return Math.min(200 * 2 ** failures, longest) * (0.5 + Math.random() / 2);
}

export interface ChangeListener<T> {
  readonly onChange: (object: T, deleted: boolean) => void;
  /** This is called whenever changes may have been missed: at the start, and after each interruption of the watch. */
  readonly onGap: () => void;
}

/**
 * Reports changes from now on, until `signal` aborts. It lists only one object and caches none, so its cost does not
 * depend on the number of objects. With `metadataOnly`, their data never reaches this process.
 */
export function watchChanges<T extends ApiObject = ApiObject>(
  client: ApiClient,
  resource: Resource,
  options: WatchLoopOptions & ChangeListener<T>,
  signal: AbortSignal,
): Promise<void> {
  async function list(): Promise<string> {
    const first = await client.pages(resource, { ...options, pageSize: 1, signal }).next();
    options.onGap();
    return first.value.resourceVersion;
  }
  return listAndWatch<T>(client, resource, options, { list, event: options.onChange }, signal);
}

export interface InformerOptions<T> extends WatchLoopOptions {
  /** Returns the part of an object to cache, or undefined to treat the object as absent. */
  readonly keep?: ((object: T) => T | undefined) | undefined;
}

/** `current` is undefined for a deleted object, and `previous` for a new one. */
export type Listener<T> = (current: T | undefined, previous: T | undefined) => void;

/** An in-memory cache of the objects of one kind, kept current by a watch. */
export class Informer<T extends ApiObject = ApiObject> {
  readonly resource: Resource;
  /** Resolves after the first complete list. It stays pending while listing fails, so never wait for it alone. */
  readonly synced: Promise<void>;
  readonly #client: ApiClient;
  readonly #options: InformerOptions<T>;
  readonly #objects = new Map<string, T>();
  readonly #listeners: Listener<T>[] = [];
  #onSynced = (): void => undefined;
  #isInterrupted: boolean = false;

  constructor(client: ApiClient, resource: Resource, options: InformerOptions<T> = {}) {
    this.#client = client;
    this.resource = resource;
    this.#options = options;
    this.synced = new Promise((resolve) => {
      this.#onSynced = resolve;
    });
  }

  /** Whether the watch of `run` has failed, and the objects have not been listed since. */
  get isInterrupted(): boolean {
    return this.#isInterrupted;
  }

  /** Keeps the cache current until `signal` aborts. It never rejects. */
  run(signal: AbortSignal): Promise<void> {
    const handler: WatchHandler<T> = {
      list: () => this.#list(signal),
      event: (object: T, deleted: boolean): void => this.#apply(object, deleted),
      interrupted: (): void => {
        this.#isInterrupted = true;
      },
    };
    return listAndWatch(this.#client, this.resource, this.#options, handler, signal);
  }

  /**
   * In place of `run`: the listener with which a wider watch, which runs anyway, keeps the cache current. That watch
   * has no selector, so `keep` must drop the objects that this informer's selectors leave out.
   */
  listener(signal: AbortSignal): ChangeListener<T> {
    let isStale: boolean = false;
    /** The changes that come during a list. Some are older than it, but in order they end at the present state. */
    let backlog: [object: T, deleted: boolean][] | undefined;
    const listAgain = async (): Promise<void> => {
      for (let failures: number = 0; isStale && !signal.aborted; ) {
        isStale = false;
        backlog = [];
        try {
          await this.#list(signal);
        } catch (error) {
          if (signal.aborted) return;
          isStale = true;
          this.#options.onError?.(error);
          await sleep(backoff(failures++, 30 * SECOND), undefined, { signal }).catch(() => undefined);
        }
      }
      for (const [object, deleted] of backlog ?? []) this.#apply(object, deleted);
      backlog = undefined;
    };
    return {
      onChange: (object, deleted): void =>
        backlog ? void backlog.push([object, deleted]) : this.#apply(object, deleted),
      onGap: (): void => {
        isStale = true;
        if (!backlog) void listAgain();
      },
    };
  }

  get(ref: ObjectRef): T | undefined {
    return this.#objects.get(keyOf(ref));
  }

  values(): T[] {
    return [...this.#objects.values()];
  }

  /** Calls `listener` for each cached object, and then for each change. */
  subscribe(listener: Listener<T>): void {
    this.#listeners.push(listener);
    for (const object of this.#objects.values()) listener(object, undefined);
  }

  /** Indexes the objects by the terms that `termsOf` returns. Call it before subscribing a listener that uses it. */
  index(termsOf: (object: T) => Iterable<string>): (term: string) => T[] {
    const index = new Map<string, Set<T>>();
    this.subscribe((current, previous) => {
      if (previous) {
        for (const term of termsOf(previous)) {
          if (index.get(term)?.delete(previous) && index.get(term)?.size === 0) index.delete(term);
        }
      }
      if (current) for (const term of termsOf(current)) index.set(term, (index.get(term) ?? new Set<T>()).add(current));
    });
    return (term): T[] => [...(index.get(term) ?? [])];
  }

  /** Caches the response to a write, so that the next read does not return an older version. */
  remember(object: T): void {
    const known = this.get(object.metadata);
    if (known && isOlder(known, object)) this.#store(keyOf(object.metadata), this.#trim(object));
  }

  async #list(signal: AbortSignal): Promise<string> {
    const listed = new Map<string, T>();
    let version = "";
    for await (const page of this.#client.pages<T>(this.resource, { pageSize: 250, ...this.#options, signal })) {
      version = page.resourceVersion;
      for (const item of page.items) {
        const kept = this.#trim(item);
        if (kept) listed.set(keyOf(item.metadata), kept);
      }
    }
    for (const key of new Set([...this.#objects.keys(), ...listed.keys()])) this.#store(key, listed.get(key));
    this.#isInterrupted = false;
    this.#onSynced();
    return version;
  }

  #apply(object: T, deleted: boolean): void {
    const key: string = keyOf(object.metadata);
    if (deleted) this.#store(key, undefined);
    else if (!isOlder(object, this.#objects.get(key))) this.#store(key, this.#trim(object));
  }

  #trim(object: T): T | undefined {
    const slim = { ...object, metadata: { ...object.metadata, managedFields: undefined } };
    return this.#options.keep ? this.#options.keep(slim) : slim;
  }

  #store(key: string, current: T | undefined): void {
    const previous = this.#objects.get(key);
    if (current?.metadata.resourceVersion === previous?.metadata.resourceVersion) return;
    if (current) this.#objects.set(key, current);
    else this.#objects.delete(key);
    for (const listener of this.#listeners) listener(current, previous);
  }
}

/** Compares resourceVersions. It returns false if they are not numbers, as may happen with an aggregated API. */
export function isOlder(object: ApiObject, than: ApiObject | undefined): boolean {
  return Number(object.metadata.resourceVersion) < Number(than?.metadata.resourceVersion);
}
