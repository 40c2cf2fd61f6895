import type { ApiClient } from "../../kube/client.ts";
import { isOlder } from "../../kube/informer.ts";
import { type ApiObject, describeObject, type ObjectRef, type Resource } from "../../kube/resources.ts";

/** Live reads and writes of Secrets and ConfigMaps. Nothing is cached, so other people's Secrets cost no memory. */
export type Objects = Pick<ApiClient, "get" | "create" | "replace">;

/** An object's identity and version, or undefined while it does not exist. */
type Version = ApiObject | undefined;

interface Reader {
  readonly wake: () => void;
  readonly seen: Map<string, Version>;
  /** While a pass runs, what the watch says waits here: it may be the echo of a write that is not yet answered. */
  heard: Map<string, Version> | undefined;
}

const versionOf = (object: ApiObject | undefined): Version =>
  object && { metadata: { name: "", resourceVersion: object.metadata.resourceVersion } };

function isNews(heard: Version, seen: Version): boolean {
  if (!heard || !seen) return heard !== seen;
  return heard.metadata.resourceVersion !== seen.metadata.resourceVersion && !isOlder(heard, seen);
}

/** Remembers which objects each key's last pass read, and wakes the key when someone else changes one. */
export class Dependencies {
  readonly #client: Objects;
  readonly #readers = new Map<string, Reader>();
  readonly #byObject = new Map<string, Set<Reader>>();

  constructor(client: Objects) {
    this.#client = client;
  }

  changed(resource: Resource, object: ApiObject, deleted: boolean): void {
    const id = describeObject(resource, object.metadata);
    for (const reader of this.#byObject.get(id) ?? []) {
      const version = deleted ? undefined : versionOf(object);
      if (reader.heard) reader.heard.set(id, version);
      else if (isNews(version, reader.seen.get(id))) reader.wake();
    }
  }

  /** Runs one pass of `key`. What it touches replaces what the last pass did. */
  async track<T>(key: string, wake: () => void, pass: (objects: Objects) => Promise<T>): Promise<T> {
    this.#forget(key);
    const heard = new Map<string, Version>();
    const reader: Reader = { wake, seen: new Map(), heard };
    const touch = async <R extends Version>(resource: Resource, ref: ObjectRef, call: () => Promise<R>): Promise<R> => {
      const id = describeObject(resource, ref);
      if (!reader.seen.has(id)) reader.seen.set(id, undefined);
      this.#readers.set(key, reader);
      this.#byObject.set(id, (this.#byObject.get(id) ?? new Set<Reader>()).add(reader));
      const object = await call();
      reader.seen.set(id, versionOf(object));
      return object;
    };
    const client = this.#client;
    try {
      return await pass({
        get: (resource, ref) => touch(resource, ref, () => client.get(resource, ref)),
        create: (resource, object, options) =>
          touch(resource, object.metadata, () => client.create(resource, object, options)),
        replace: (resource, object, options) =>
          touch(resource, object.metadata, () => client.replace(resource, object, options)),
      });
    } finally {
      reader.heard = undefined;
      if ([...heard].some(([id, version]) => isNews(version, reader.seen.get(id)))) wake();
    }
  }

  #forget(key: string): void {
    const reader = this.#readers.get(key);
    if (!reader) return;
    this.#readers.delete(key);
    for (const id of reader.seen.keys()) {
      const readers = this.#byObject.get(id);
      if (readers?.delete(reader) && readers.size === 0) this.#byObject.delete(id);
    }
  }
}
