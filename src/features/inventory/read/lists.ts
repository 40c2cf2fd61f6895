// Lists as much of a kind as the caller may see, and records the rest as unchecked.

import { setImmediate as nextTurn } from "node:timers/promises";
import { forEachLimited } from "../../../core/base/concurrency.ts";
import { count } from "../../../core/base/text.ts";
import { type ApiClient, ApiError, type ListOptions } from "../../../system/kube/client.ts";
import { type ApiObject, NAMESPACES, type Resource } from "../../../system/kube/resources.ts";
import type { GraphDraft } from "../graph/model.ts";

/** A Secret may hold 1 MiB, and the client takes answers of up to 256 MiB. */
const PAGE_SIZE = 180;

export const isForbidden = (error: unknown): error is ApiError => error instanceof ApiError && error.status === 403;

/** The API server's own sentence names the kind three times, and a restricted user gets one for each kind. */
function refusal({ message }: ApiError): string {
  const user = /User ("[^"]*") cannot list/.exec(message)?.[1];
  return user ? `listing is forbidden for the user ${user}` : message;
}

/** "a, b, c and 7 more". */
export function someOf(names: readonly string[], shown = 5): string {
  const rest = names.length - shown;
  return `${names.slice(0, shown).join(", ")}${rest > 0 ? ` and ${rest} more` : ""}`;
}

type Visit = (object: ApiObject) => void;

export class Lister {
  readonly #client: ApiClient;
  readonly #graph: Pick<GraphDraft, "skip" | "refused">;
  readonly #ownNamespace: string | undefined;
  #namespaces: Promise<string[] | undefined> | undefined;

  /** `ownNamespace` is the one that is tried if the caller may not even list the namespaces. */
  constructor(client: ApiClient, graph: Pick<GraphDraft, "skip" | "refused">, ownNamespace?: string) {
    this.#client = client;
    this.#graph = graph;
    this.#ownNamespace = ownNamespace;
  }

  /** Visits each object, and returns the refusal if there is one. Only two pages are in memory at a time. */
  async attempt(kind: Resource, options: ListOptions, visit: Visit): Promise<ApiError | undefined> {
    const pages = this.#client.pages(kind, { pageSize: PAGE_SIZE, ...options });
    try {
      for (let page = await pages.next(); !page.done; ) {
        // The API server prepares the next page while this one is read.
        const { items } = page.value;
        [page] = await Promise.all([pages.next(), nextTurn().then(() => items.forEach(visit))]);
      }
      return undefined;
    } catch (error) {
      if (isForbidden(error)) return error;
      throw error;
    }
  }

  /** Lists a kind that has no namespaces, or one namespace of a kind. It returns whether that was allowed. */
  async list(kind: Resource, options: ListOptions, visit: Visit): Promise<boolean> {
    const error = await this.attempt(kind, options, visit);
    if (!error) return true;
    this.#graph.refused.push({ resource: kind, error });
    this.#graph.skip(`${kind.plural}${options.namespace ? ` in ${options.namespace}` : ""}`, refusal(error));
    return false;
  }

  /** Lists one of kubetrust's own kinds, which the cluster may lack. It returns whether that was allowed. */
  async listIfInstalled(kind: Resource, options: ListOptions, visit: Visit): Promise<boolean> {
    try {
      return await this.list(kind, options, visit);
    } catch (error) {
      if (error instanceof ApiError && error.status === 404) return true;
      throw error;
    }
  }

  /** Lists a kind in all namespaces or, if that is refused, in each one that the caller may see. */
  async listEverywhere(kind: Resource, options: ListOptions, visit: Visit): Promise<boolean> {
    if (options.namespace !== undefined) return await this.list(kind, options, visit);
    const error = await this.attempt(kind, options, visit);
    if (!error) return true;
    this.#graph.refused.push({ resource: kind, error });
    this.#namespaces ??= this.#listNamespaces();
    const all = await this.#namespaces;
    const tried = all ?? (this.#ownNamespace === undefined ? [] : [this.#ownNamespace]);
    const closed: string[] = [];
    await forEachLimited(tried, 4, async (namespace) => {
      if (await this.attempt(kind, { ...options, namespace }, visit)) closed.push(namespace);
    });
    if (closed.length === tried.length)
      this.#graph.skip(kind.plural, `${refusal(error)}${all ? "" : "; -n tries one namespace"}`);
    else if (!all) this.#graph.skip(`${kind.plural} outside ${tried.join()}`, refusal(error));
    else if (closed.length > 0)
      this.#graph.skip(
        `${kind.plural} in ${count(closed.length, "namespace")}`,
        `listing is forbidden in ${closed.sort().join(", ")}`,
      );
    return false;
  }

  async #listNamespaces(): Promise<string[] | undefined> {
    const names: string[] = [];
    const error = await this.attempt(NAMESPACES, { metadataOnly: true }, ({ metadata }) => names.push(metadata.name));
    return error ? undefined : names;
  }
}
