// A Kubernetes API in memory, behind the real client: versions, conflicts, the three kinds of patch, and a request log.

import { formatTime } from "../../../src/core/base/duration.ts";
import { ApiClient } from "../../../src/system/kube/client.ts";
import { keyOf } from "../../../src/system/kube/informer.ts";
import { errorFromResponse } from "../../../src/system/kube/transport.ts";

export interface Call {
  /** Who sent it. */
  user: string;
  method: string;
  plural: string;
  name: string | undefined;
}

/** Stands between a client and the API. It may delay a request, lose it, or lose its answer. */
export type Network = (call: Call, send: () => unknown) => Promise<unknown>;

function merged(target, patch) {
  if (typeof patch !== "object" || Array.isArray(patch)) return patch;
  const entries = Object.entries(patch).map(([key, value]) => [
    key,
    value === null ? null : merged(target?.[key], value),
  ]);
  return Object.fromEntries(
    Object.entries({ ...target, ...Object.fromEntries(entries) }).filter(([, value]) => value !== null),
  );
}

function patched(stored, operations) {
  const result = structuredClone(stored);
  for (const { op, path, value } of operations) {
    const parts = path.split("/").slice(1);
    const parent = parts.slice(0, -1).reduce((object, part) => object[part], result);
    if (op !== "test") parent[parts.at(-1)] = value;
    else if (parent[parts.at(-1)] !== value)
      throw errorFromResponse("patch", 422, { kind: "Status", message: "a test failed" });
  }
  return result;
}

/** Stored objects are never changed in place, so a list is a snapshot. */
export class MemoryApi {
  /** Every request that has reached the API. */
  readonly calls: Call[] = [];
  /** The number of changes so far, which is also the newest resourceVersion. */
  version = 0;
  readonly #kinds = new Map();
  readonly #versions = new Map<string, number>();

  #objects(plural: string) {
    if (!this.#kinds.has(plural)) this.#kinds.set(plural, new Map());
    return this.#kinds.get(plural);
  }

  list(plural: string) {
    return [...this.#objects(plural).values()];
  }

  get(plural: string, name: string, namespace?: string) {
    return this.#objects(plural).get(keyOf({ name, namespace }));
  }

  /** The version of the last change to an object of this kind. */
  versionOf(plural: string): number {
    return this.#versions.get(plural) ?? 0;
  }

  put(plural: string, object) {
    const before = this.#objects(plural).get(keyOf(object.metadata));
    const { uid = `uid-${this.version + 1}`, creationTimestamp = formatTime(new Date()) } = before?.metadata ?? {};
    const isNewSpec = !before || JSON.stringify(before.spec) !== JSON.stringify(object.spec);
    const generation = (before?.metadata.generation ?? 0) + Number(isNewSpec);
    const metadata = {
      ...object.metadata,
      uid,
      creationTimestamp,
      generation,
      resourceVersion: String(++this.version),
    };
    const stored = JSON.parse(JSON.stringify({ ...object, metadata }));
    this.#objects(plural).set(keyOf(metadata), stored);
    this.#versions.set(plural, this.version);
    return stored;
  }

  merge(plural: string, name: string, patch: object) {
    return this.put(plural, merged(this.get(plural, name), patch));
  }

  delete(plural: string, name: string): void {
    if (this.#objects(plural).delete(keyOf({ name }))) this.#versions.set(plural, ++this.version);
  }

  client(user: string, network: Network = async (_, send) => send()): ApiClient {
    const client = new ApiClient({ server: "https://api.invalid" });
    client.json = (request) => {
      const [, namespace, plural, name] =
        /^\/(?:api|apis\/[^/]+)\/[^/]+(?:\/namespaces\/([^/]+))?\/([^/?]+)(?:\/([^/?]+))?/.exec(request.path);
      const call = { user, method: request.method, plural, name };
      return network(call, () => this.#answer(call, namespace, request));
    };
    // Only /metrics is read as text, and no client here holds a stale token.
    client.text = async () => "";
    return client;
  }

  #answer(call: Call, namespace: string | undefined, { path, body, contentType, action }) {
    this.calls.push(call);
    const { method, plural, name } = call;
    if (method === "POST") return body;
    if (name === undefined) {
      const [, node] = /spec\.nodeName%3D([^&]+)/.exec(path) ?? [];
      const items = this.list(plural).filter(({ spec }) => !node || spec.nodeName === node);
      return { items, metadata: { resourceVersion: String(this.version) } };
    }
    const patch = body && JSON.parse(JSON.stringify(body));
    if (contentType === "application/apply-patch+yaml") return this.put(plural, patch);
    const stored = this.get(plural, name, namespace);
    if (!stored) throw errorFromResponse(action, 404, { kind: "Status", reason: "NotFound", details: { name } });
    if (method === "GET") return stored;
    const result = Array.isArray(patch) ? patched(stored, patch) : merged(stored, patch);
    if (result.metadata.resourceVersion !== stored.metadata.resourceVersion)
      throw errorFromResponse(action, 409, {
        kind: "Status",
        reason: "Conflict",
        message: "the object has been modified",
      });
    return this.put(plural, result);
  }
}

/** What a watch has delivered. It stays behind the API until `sync` is called. */
export class LaggingInformer {
  readonly resource;
  readonly #api: MemoryApi;
  readonly #listeners = [];
  #objects = new Map();
  #version = -1;

  constructor(api: MemoryApi, resource) {
    this.#api = api;
    this.resource = resource;
    this.sync();
  }

  get isBehind(): boolean {
    return this.#version !== this.#api.versionOf(this.resource.plural);
  }

  sync(): void {
    const before = this.#objects;
    this.#version = this.#api.versionOf(this.resource.plural);
    this.#objects = new Map(this.#api.list(this.resource.plural).map((each) => [keyOf(each.metadata), each]));
    for (const key of new Set([...before.keys(), ...this.#objects.keys()])) {
      const [current, previous] = [this.#objects.get(key), before.get(key)];
      if (current !== previous) for (const listener of this.#listeners) listener(current, previous);
    }
  }

  get(ref) {
    return this.#objects.get(keyOf(ref));
  }

  values() {
    return [...this.#objects.values()];
  }

  subscribe(listener): void {
    this.#listeners.push(listener);
    for (const object of this.#objects.values()) listener(object, undefined);
  }

  remember(object): void {
    const known = this.get(object.metadata);
    if (!known || Number(known.metadata.resourceVersion) >= Number(object.metadata.resourceVersion)) return;
    this.#objects.set(keyOf(object.metadata), object);
    for (const listener of this.#listeners) listener(object, known);
  }
}
