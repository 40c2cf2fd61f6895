// Watches the cluster's CARotations, with the kubelet's credential.

import { SECOND } from "../../../core/base/duration.ts";
import { messageOf } from "../../../core/base/errors.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { Informer } from "../../../system/kube/informer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient, nodeConnection } from "../../../system/node/api-client.ts";
import type { Log } from "../../../system/runtime/log.ts";
import { CA_ROTATIONS, type CARotation } from "../cluster/resources.ts";

interface Session {
  readonly client: ApiClient;
  readonly informer: Informer<CARotation>;
  readonly stop: AbortController;
  /** The server, the credential and the CAs that the session was opened with. */
  readonly identity: string;
}

export class RotationWatch {
  /** Whether anything has changed since `rotations` was last called. */
  hasNews = false;
  readonly #log: Log;
  #session: Session | undefined;
  #lastError = "";

  constructor(log: Log) {
    this.#log = log;
  }

  /** The cached CARotations. There are none until the first list has arrived. */
  rotations(graph: NodeGraph): CARotation[] {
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

  #open(graph: NodeGraph, identity: string): Session {
    const [client, stop] = [nodeClient(graph, "kubelet", { timeout: 30 * SECOND }), new AbortController()];
    const onError = (error: unknown): void => {
      if (messageOf(error) !== this.#lastError) this.#log.warn({ error }, "cannot follow CARotations; trying again");
      this.#lastError = messageOf(error);
    };
    const informer = new Informer<CARotation>(client, CA_ROTATIONS, { onError });
    informer.subscribe(() => {
      this.hasNews = true;
    });
    void informer.run(stop.signal);
    return { client, informer, stop, identity };
  }
}
