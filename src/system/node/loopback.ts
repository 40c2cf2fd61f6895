// The API server calls itself with the loopback certificate. It exists only in memory, and only a restart renews it.
import { later, SECOND } from "../../core/base/duration.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import { listenerOn } from "../host/listeners.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { endpointOf } from "../layouts/servers.ts";

export const LOOPBACK = "apiserver-loopback-client";

/** Returns undefined unless this node's API server runs here and answers. */
export async function readLoopback(node: NodeGraph, timeout: number = 2 * SECOND): Promise<Certificate | undefined> {
  const endpoint = node.apiServer && !node.isDetached ? endpointOf(node, "kube-apiserver") : undefined;
  if (!endpoint || !listenerOn(endpoint.port)) return undefined;
  // These are imported lazily, so that `status` on a node that is down does not load the TLS modules.
  const [{ handshake }, { isFromThisNode }] = await Promise.all([
    import("../host/handshake.ts"),
    import("./health.ts"),
  ]);
  const [usual, loopback] = await Promise.all(
    [undefined, LOOPBACK].map((serverName) => handshake({ ...endpoint, serverName, timeout }).catch(() => undefined)),
  );
  const leaf = usual && isFromThisNode(node, usual) ? loopback?.[0] : undefined;
  return leaf?.sans.some(({ value }) => value === LOOPBACK) ? leaf : undefined;
}

/** It is due when a tenth of its lifetime is left. That is later than for a file, because renewal needs a restart. */
export function loopbackDueAt({ notBefore, notAfter }: Certificate): Date {
  return later(notAfter, (notBefore.getTime() - notAfter.getTime()) / 10);
}
