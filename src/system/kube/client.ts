import { SECOND } from "../../core/base/duration.ts";
import { codeOf, InputError } from "../../core/base/errors.ts";
import { isMapping, stringAt, valueAt } from "../../core/base/yaml.ts";
import { requireSecretKeysKept } from "../../core/trust/secret-keys.ts";
import { noteChange, notePossibleChange } from "../host/run-record.ts";
import { type ApiObject, describeObject, type Metadata, type ObjectRef, type Resource, SECRETS } from "./resources.ts";
import {
  ApiError,
  type ApiRequest,
  type Connection,
  errorFromResponse,
  type Outage,
  parseJson,
  Transport,
} from "./transport.ts";

export { ApiError, type Connection };

/** The name under which the API records every field that kubetrust sets. */
export const FIELD_MANAGER = "kubetrust";

export interface ListOptions {
  /** If this is omitted, all namespaces are listed. */
  readonly namespace?: string | undefined;
  readonly labelSelector?: string | undefined;
  readonly fieldSelector?: string | undefined;
  /** The server sends only `metadata`. */
  readonly metadataOnly?: boolean | undefined;
  /** The API server may answer from its cache, which can lag a little, and in one page. */
  readonly fromCache?: boolean | undefined;
  readonly pageSize?: number | undefined;
  readonly signal?: AbortSignal | undefined;
}

export interface ObjectList<T> {
  readonly items: T[];
  readonly resourceVersion: string;
}

export interface WatchOptions extends ListOptions {
  readonly resourceVersion?: string | undefined;
  /** When the server should end the stream; 300 by default. The client times out shortly after that. */
  readonly timeoutSeconds?: number | undefined;
}

export interface WatchEvent<T> {
  readonly type: "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK";
  readonly object: T;
}

export interface WriteOptions {
  /** Such as `status`. */
  readonly subresource?: string | undefined;
  readonly dryRun?: boolean | undefined;
  /** The ids of the private keys that this write may remove from a Secret. Removing any other key is an error. */
  readonly discards?: readonly string[] | undefined;
}

export interface DeleteOptions extends Pick<WriteOptions, "discards" | "dryRun"> {
  /** The objects that this one owns are kept, and lose their reference to it. */
  readonly orphan?: boolean | undefined;
}

export type PatchOperation =
  | { readonly op: "add" | "replace" | "test"; readonly path: string; readonly value: unknown }
  | { readonly op: "remove"; readonly path: string };

/** A JSON pointer, for the `path` of a patch operation. */
export function pointer(...path: readonly (string | number)[]): string {
  return path.map((part) => `/${String(part).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
}

/** Whether a write lost a race: the object already exists, or changed since it was read. */
export function isConflict(error: unknown): boolean {
  return error instanceof ApiError && error.status === 409;
}

/** Whether someone else has changed, created or deleted the object since it was read. */
export function isLostRace(error: unknown): boolean {
  return isConflict(error) || (error instanceof ApiError && error.isAbsent);
}

/** The 409 error for an object, such as `Secret ns/name`, that has changed since a plan read it. */
export function changedSinceRead(object: string): ApiError {
  return new ApiError(`${object} has changed since it was read`, 409);
}

/** The operation that makes a JSON patch conditional. */
export function unchangedSince(resourceVersion: string | undefined): PatchOperation {
  return { op: "replace", path: "/metadata/resourceVersion", value: resourceVersion };
}

type Query = Readonly<Record<string, string | number | undefined>>;

function pathOf({ apiVersion, plural }: Resource, ref: Partial<ObjectRef>, query: Query, subresource?: string): string {
  const parts = [...(ref.namespace ? ["namespaces", ref.namespace] : []), plural, ref.name, subresource];
  const segments = parts.flatMap((part) => {
    if (part === undefined) return [];
    if (/^\.{0,2}$|[/%]/.test(part)) throw new InputError(`"${part}" cannot be the name of a Kubernetes object`);
    return [encodeURIComponent(part)];
  });
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) if (value !== undefined) search.set(name, String(value));
  return `/${apiVersion.includes("/") ? "apis" : "api"}/${apiVersion}/${segments.join("/")}${search.size > 0 ? `?${search}` : ""}`;
}

const metadataAs = (kind: string): string => `application/json;as=${kind};g=meta.k8s.io;v=v1`;

/**
 * The Kubernetes API. Every failed request is an `ApiError`. Idle connections do not keep the process alive.
 * No method changes or deletes a Secret in a way that loses a private key, unless the caller names that key.
 */
export class ApiClient {
  readonly server: string;
  readonly #transport: Transport;

  constructor(connection: Connection) {
    this.server = connection.server;
    this.#transport = new Transport(connection);
  }

  /** Undefined only when the API server says that the object does not exist. */
  async get<T extends ApiObject = ApiObject>(resource: Resource, ref: ObjectRef): Promise<T | undefined> {
    const action = `read ${describeObject(resource, ref)}`;
    return await unlessAbsent(this.json<T>({ method: "GET", path: pathOf(resource, ref, {}), action }));
  }

  async list<T extends ApiObject = ApiObject>(resource: Resource, options: ListOptions = {}): Promise<ObjectList<T>> {
    const pages: ObjectList<T>[] = [];
    for await (const page of this.pages<T>(resource, options)) pages.push(page);
    return { items: pages.flatMap(({ items }) => items), resourceVersion: pages[0]?.resourceVersion ?? "" };
  }

  /** Yields one consistent list a page at a time, for a caller that keeps only a part of it. */
  async *pages<T extends ApiObject = ApiObject>(
    resource: Resource,
    options: ListOptions = {},
  ): AsyncGenerator<ObjectList<T>> {
    const { namespace, labelSelector, fieldSelector, metadataOnly, pageSize = 500, signal } = options;
    const { apiVersion, kind } = resource;
    let next: string | undefined;
    do {
      const resourceVersion = options.fromCache && next === undefined ? 0 : undefined;
      const query = { labelSelector, fieldSelector, resourceVersion, limit: pageSize, continue: next };
      const page = await this.json<{ items?: T[] | null }>({
        method: "GET",
        path: pathOf(resource, { namespace }, query),
        accept: metadataOnly ? metadataAs("PartialObjectMetadataList") : undefined,
        action: `list ${resource.plural}${namespace ? ` in ${namespace}` : ""}`,
        signal,
      });
      next = stringAt(page, "metadata", "continue");
      const items = (page.items ?? []).map((item) => ({ ...item, apiVersion, kind }));
      yield { items, resourceVersion: stringAt(page, "metadata", "resourceVersion") ?? "" };
    } while (next !== undefined);
  }

  /** One watch request, with bookmarks. It ends when the server ends it; an ERROR event, such as 410, is thrown. */
  async *watch<T extends ApiObject = ApiObject>(
    resource: Resource,
    options: WatchOptions = {},
  ): AsyncGenerator<WatchEvent<T>> {
    const { namespace, labelSelector, fieldSelector, resourceVersion, timeoutSeconds = 300, signal } = options;
    const query = { watch: 1, allowWatchBookmarks: 1, labelSelector, fieldSelector, resourceVersion, timeoutSeconds };
    const { apiVersion, kind } = resource;
    const action = `watch ${resource.plural}`;
    let partial = "";
    for await (const chunk of this.#transport.stream({
      method: "GET",
      path: pathOf(resource, { namespace }, query),
      accept: options.metadataOnly ? metadataAs("PartialObjectMetadata") : undefined,
      timeout: (timeoutSeconds + 15) * SECOND,
      action,
      signal,
    })) {
      const lines = chunk.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop() ?? "";
      for (const line of lines.filter((each) => each !== "")) {
        const event = parseJson(line);
        const object = valueAt(event, "object");
        const type = stringAt(event, "type");
        if (!isMapping(object)) throw new ApiError(`cannot ${action}: an event is not valid JSON`, undefined);
        if (type === "ERROR") throw errorFromResponse(action, Number(object.code), object);
        yield { type, object: { ...object, apiVersion, kind } } as WatchEvent<T>;
      }
    }
  }

  /** Fails with 409 if the object exists. With a `subresource`, such as `token`, posts to the named object. */
  create<T extends ApiObject>(resource: Resource, object: T, options: WriteOptions = {}): Promise<T> {
    return this.#write("create", "POST", resource, object.metadata, withTypeMeta(resource, object), options);
  }

  /** Fails with 409 if the object has changed since its `metadata.resourceVersion`. */
  async replace<T extends ApiObject>(resource: Resource, object: T, options: WriteOptions = {}): Promise<T> {
    const version = await this.#guardKeys(resource, object.metadata, options, async () => object);
    return await this.#write(
      "update",
      "PUT",
      resource,
      object.metadata,
      withResourceVersion(version, withTypeMeta(resource, object)),
      options,
    );
  }

  /** To make the patch conditional, replace `/metadata/resourceVersion` with the version read. A conflict gives 409. */
  jsonPatch<T extends ApiObject = ApiObject>(
    resource: Resource,
    ref: ObjectRef,
    operations: readonly PatchOperation[],
    options: WriteOptions = {},
  ): Promise<T> {
    return this.#patch("patch", resource, ref, options, "application/json-patch+json", (version) =>
      version === undefined ? operations : [...operations, unchangedSince(version)],
    );
  }

  /** Null removes a field, and a list is replaced whole. With `metadata.resourceVersion`, it is conditional. */
  mergePatch<T extends ApiObject = ApiObject>(
    resource: Resource,
    ref: ObjectRef,
    patch: object,
    options: WriteOptions = {},
  ): Promise<T> {
    return this.#patch("patch", resource, ref, options, "application/merge-patch+json", (version) =>
      withResourceVersion(version, patch),
    );
  }

  /** A forced server-side apply: it takes ownership of the given fields from any other field manager. */
  async apply<T extends ApiObject>(resource: Resource, object: T, options: WriteOptions = {}): Promise<T> {
    // An apply can't be made conditional on the object's absence, so a new Secret is created instead.
    if (isSecret(resource) && !(await this.get(resource, object.metadata)))
      return this.create(resource, object, options);
    return await this.#patch("apply", resource, object.metadata, options, "application/apply-patch+yaml", (version) =>
      withResourceVersion(version, withTypeMeta(resource, object)),
    );
  }

  /** Deletes an object, and returns whether it existed. A `uid` or `resourceVersion` in `ref` is a precondition. */
  async delete(resource: Resource, ref: Metadata, options: DeleteOptions = {}): Promise<boolean> {
    const action = `delete ${describeObject(resource, ref)}`;
    const remove = async (): Promise<unknown> => {
      const version = await this.#guardKeys(resource, ref, options, async () => undefined);
      const preconditions = { uid: ref.uid, resourceVersion: version ?? ref.resourceVersion };
      const propagationPolicy = options.orphan ? "Orphan" : "Background";
      const dryRun = options.dryRun ? ["All"] : undefined;
      const body = { apiVersion: "v1", kind: "DeleteOptions", propagationPolicy, preconditions, dryRun };
      const answer = this.json({ method: "DELETE", path: pathOf(resource, ref, {}), body, action });
      return await (dryRun ? answer : noted(resource, answer));
    };
    return (await unlessAbsent(remove())) !== undefined;
  }

  /** The API server's current time, or undefined until it has answered a request. */
  serverTime(): Date | undefined {
    return this.#transport.serverTime();
  }

  /** The current outage, if the latest request got no response or its credentials were rejected. */
  outage(): Outage | undefined {
    return this.#transport.outage();
  }

  /** Any request whose answer is a JSON object, such as `/version`. */
  async json<T = unknown>(request: ApiRequest): Promise<T> {
    const answer = parseJson(await this.text(request));
    if (isMapping(answer)) return answer as T;
    throw new ApiError(`cannot ${request.action ?? `read ${request.path}`}: the answer is not JSON`, undefined);
  }

  /** Any request, such as `/readyz`. */
  text(request: ApiRequest): Promise<string> {
    return this.#transport.text(request);
  }

  /** Cancels every open request and closes the connections. */
  close(): void {
    this.#transport.close();
  }

  /**
   * Keeps a write from destroying a Secret's private keys. It compares the stored Secret with the result of the write,
   * and returns the resourceVersion that it checked, on which the write must be conditional. For other kinds it returns
   * undefined.
   */
  async #guardKeys(
    resource: Resource,
    ref: Metadata,
    { discards }: WriteOptions,
    result: () => Promise<unknown>,
  ): Promise<string | undefined> {
    if (!isSecret(resource)) return undefined;
    const name = describeObject(resource, ref);
    const stored = await this.json<ApiObject>({
      method: "GET",
      path: pathOf(resource, ref, {}),
      action: `read ${name}`,
    });
    const { resourceVersion } = stored.metadata;
    if ((ref.resourceVersion ?? resourceVersion) !== resourceVersion) throw changedSinceRead(name);
    requireSecretKeysKept(stored, await result(), discards);
    return resourceVersion;
  }

  /** `body` makes the patch conditional on the version that it is given, if any. */
  async #patch<T>(
    verb: string,
    resource: Resource,
    ref: ObjectRef,
    options: WriteOptions,
    contentType: string,
    body: (version?: string) => unknown,
  ): Promise<T> {
    const send = (content: unknown, more?: WriteOptions): Promise<T> =>
      this.#write(verb, "PATCH", resource, ref, content, { ...options, ...more }, contentType);
    // Only the API server can compute the result of a patch, so a dry run asks for it.
    const { namespace, name } = ref;
    const version = await this.#guardKeys(resource, { namespace, name }, options, () => send(body(), { dryRun: true }));
    return await send(body(version));
  }

  async #write<T>(
    verb: string,
    method: ApiRequest["method"],
    resource: Resource,
    ref: ObjectRef,
    body: unknown,
    { subresource, dryRun }: WriteOptions,
    contentType?: string,
  ): Promise<T> {
    const query = {
      fieldManager: FIELD_MANAGER,
      dryRun: dryRun ? "All" : undefined,
      force: verb === "apply" ? "true" : undefined,
    };
    const place = method === "POST" && !subresource ? { namespace: ref.namespace } : ref;
    const path = pathOf(resource, place, query, subresource);
    const answer = this.json<T>({
      method,
      path,
      body,
      contentType,
      action: `${verb} ${describeObject(resource, ref)}`,
    });
    return await (dryRun || subresource === "token" ? answer : noted(resource, answer));
  }
}

/** A review only asks a question, and a Lease or an Event only accompanies other work. */
const NO_CHANGE = /reviews$|^leases$|^events$/;

/** Records a write as a change of this run. One that got no answer, or a server's error, may have been made. */
async function noted<T>({ plural }: Resource, write: Promise<T>): Promise<T> {
  if (NO_CHANGE.test(plural)) return await write;
  try {
    const answer = await write;
    noteChange();
    return answer;
  } catch (error) {
    const isRefused =
      error instanceof ApiError && ((error.status ?? 500) < 500 || codeOf(error.cause) === "ECONNREFUSED");
    if (!isRefused) notePossibleChange();
    throw error;
  }
}

const isSecret = ({ apiVersion, plural }: Resource): boolean =>
  apiVersion === SECRETS.apiVersion && plural === SECRETS.plural;

/** The object or merge patch, conditional on `resourceVersion` if there is one. */
function withResourceVersion(resourceVersion: string | undefined, object: object): object {
  const metadata = valueAt(object, "metadata");
  if (resourceVersion === undefined) return object;
  return { ...object, metadata: { ...(isMapping(metadata) && metadata), resourceVersion } };
}

function withTypeMeta({ apiVersion, kind }: Resource, object: ApiObject): ApiObject {
  return { apiVersion, kind, ...object };
}

async function unlessAbsent<T>(request: Promise<T>): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    if (error instanceof ApiError && error.isAbsent) return undefined;
    throw error;
  }
}
