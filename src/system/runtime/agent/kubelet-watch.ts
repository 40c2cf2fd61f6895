// Watches objects of one kind for a duty, with the kubelet's credential.

import { SECOND } from "../../../core/base/duration.ts";
import { messageOf } from "../../../core/base/errors.ts";
import type { ApiClient } from "../../kube/client.ts";
import { Informer, type WatchLoopOptions } from "../../kube/informer.ts";
import type { ApiObject, Resource } from "../../kube/resources.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { nodeClient, nodeConnection } from "../../node/api-client.ts";

interface Session<T extends ApiObject> {
  readonly client: ApiClient;
  readonly informer: Informer<T>;
  readonly stop: AbortController;
  /** The server, the credential and the CAs that the session was opened with. */
  readonly identity: string;
}

export class KubeletWatch<T extends ApiObject> {
  /** Whether anything has changed since `objects` was last called. */
  hasNews = false;
  readonly #resource: Resource;
  readonly #options: WatchLoopOptions;
  #session: Session<T> | undefined;
  #lastError = "";

  /** `options.onError` is not called twice in a row for the same error. */
  constructor(resource: Resource, options: WatchLoopOptions) {
    this.#resource = resource;
    this.#options = options;
  }

  /** The cached objects. There are none until the first list has arrived. */
  objects(graph: NodeGraph): T[] {
    const { server, certificate, ca } = nodeConnection(graph, "kubelet");
    const identity = [server, certificate, ca].join();
    if (this.#session?.identity !== identity) {
      this.close();
      this.#session = this.#open(graph, identity);
    }
    this.hasNews = false;
    return this.#session.informer.values();
  }

  close(): void {
    this.#session?.stop.abort();
    this.#session?.client.close();
    this.#session = undefined;
  }

  #open(graph: NodeGraph, identity: string): Session<T> {
    const [client, stop] = [nodeClient(graph, "kubelet", { timeout: 30 * SECOND }), new AbortController()];
    const onError = (error: unknown): void => {
      if (messageOf(error) !== this.#lastError) this.#options.onError?.(error);
      this.#lastError = messageOf(error);
    };
    const informer = new Informer<T>(client, this.#resource, { ...this.#options, onError });
    informer.subscribe(() => {
      this.hasNews = true;
    });
    void informer.run(stop.signal);
    return { client, informer, stop, identity };
  }
}
