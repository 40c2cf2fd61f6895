// Sends a request that makes the API server load its new kubelet client certificate.
//
// client-go reads that file in each TLS handshake. When it finds a new certificate it closes every connection that it
// has dialled, that very one included, so the request fails. Left alone, that would be the user's next `kubectl logs`.

import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../core/base/duration.ts";
import { listAt, stringAt } from "../../core/base/yaml.ts";
import { find } from "../../core/trust/model.ts";
import { type Dial, getJson, getText } from "../host/handshake.ts";
import { nodeNameOf } from "../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { endpointOf } from "../layouts/servers.ts";

/** client-go reads the files at most once a second. */
const CACHE_TIME = 1.1 * SECOND;
/** The pause is short, so that another client's request is seldom the first after the cache expires. */
const PAUSE = 10;

/** The API server opens a new connection for an upgrade request. Any other request may reuse an open one. */
const UPGRADE = { connection: "Upgrade", upgrade: "SPDY/3.1" };

const isRefusal = (status: number): boolean => status === 401 || status === 403;

/** Prefers this node's kubelet, which is the nearest. Any other works too, since one client dials them all. */
async function someNode(node: NodeGraph, dial: Dial): Promise<string | undefined> {
  try {
    return nodeNameOf(node);
  } catch {
    return stringAt(listAt((await getJson(dial, "/api/v1/nodes?limit=1")).body, "items")[0], "metadata", "name");
  }
}

/**
 * Repeats the request until one loads the certificate, or until the cache has expired. The status does not tell which
 * request that was: the API server answers 500 to the others too, since the kubelet does not upgrade the connection.
 */
async function requestUntilLoaded(dial: Dial, target: string): Promise<number> {
  const end = performance.now() + CACHE_TIME;
  for (;;) {
    const isLast = performance.now() >= end;
    const { status, body } = await getText(dial, `/api/v1/nodes/${encodeURIComponent(target)}/proxy/healthz`, UPGRADE);
    if (isLast || isRefusal(status) || body.includes("use of closed network connection")) return status;
    await sleep(PAUSE);
  }
}

/** Call it after the files have changed. It never rejects: without a kubelet to dial, no request can fail either. */
export async function loadKubeletClient(node: NodeGraph): Promise<void> {
  const endpoint = endpointOf(node, "kube-apiserver");
  if (!endpoint) return;
  try {
    // The kubelet client must have access to `nodes/proxy`, or no kubelet would serve it. But the API server may not
    // trust its CA, so the administrator is the fallback.
    for (const name of [node.apiServer?.kubeletClient, node.roles.admin]) {
      const dial = { ...endpoint, credential: find(node, "credential", name) };
      const target = await someNode(node, dial);
      if (target === undefined) continue;
      const status = await requestUntilLoaded(dial, target);
      if (!isRefusal(status)) return;
    }
  } catch {
    // The request is expected to fail, and may do so by losing its connection.
  }
}
