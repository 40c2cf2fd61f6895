import type { ApiClient } from "../../kube/client.ts";
import { isOlder } from "../../kube/informer.ts";
import { type ApiObject, describeObject, type ObjectRef, type Resource } from "../../kube/resources.ts";

/** Live reads and writes of Secrets and ConfigMaps. Nothing is cached, so other people's Secrets cost no memory. */
export type ObjectClient = Pick<ApiClient, "get" | "create" | "replace">;

/** An object's identity and version, or undefined while it does not exist. */
type Version = ApiObject | undefined;

interface Reader {
  readonly wake: () => void;
  readonly seen: Map<string, Version>;
  /** Buffers watch events while a pass runs, since one may come from the pass's own write before that has returned. */
  watched: Map<string, Version> | undefined;
}

const versionOf = (object: ApiObject | undefined): Version =>
  object && { metadata: { name: "", resourceVersion: object.metadata.resourceVersion } };

function isChanged(watched: Version, seen: Version): boolean {
  if (!watched || !seen) return watched !== seen;
  return watched.metadata.resourceVersion !== seen.metadata.resourceVersion && !isOlder(watched, seen);
}

/** Remembers which objects each key's last pass read, and wakes the key when someone else changes one. */
export class Dependencies {
  readonly #client: ObjectClient;
  readonly #readers = new Map<string, Reader>();
  readonly #byObject = new Map<string, Set<Reader>>();

  constructor(client: ObjectClient) {
    this.#client = client;
  }

  changed(resource: Resource, object: ApiObject, deleted: boolean): void {
    const id = describeObject(resource, object.metadata);
    for (const reader of this.#byObject.get(id) ?? []) {
      const version = deleted ? undefined : versionOf(object);
      if (reader.watched) reader.watched.set(id, version);
      else if (isChanged(version, reader.seen.get(id))) reader.wake();
    }
  }

  /** Runs one pass of `key`. The objects that it reads or writes replace those recorded for the previous pass. */
  async track<T>(key: string, wake: () => void, pass: (objects: ObjectClient) => Promise<T>): Promise<T> {
    this.#forget(key);
    const watched = new Map<string, Version>();
    const reader: Reader = { wake, seen: new Map(), watched };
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
      reader.watched = undefined;
      if ([...watched].some(([id, version]) => isChanged(version, reader.seen.get(id)))) wake();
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
