// Makes the API server load its new kubelet client certificate on a request of ours.
//
// client-go reads that file in each TLS handshake. When it finds a new certificate it closes every connection that it
// has dialled, that very one included, so the request fails. Left alone, that would be the user's next `kubectl logs`.
import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../core/base/duration.ts";
import { listAt, stringAt } from "../../core/base/yaml.ts";
import { find } from "../../core/trust/model.ts";
import { type Dial, getJson, statusOf } from "../host/handshake.ts";
import { nodeNameOf } from "../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { endpointOf } from "../layouts/servers.ts";

/** client-go reads the files at most once a second. */
const CACHE_TIME = 1.1 * SECOND;
/** Short, so that someone else's request is seldom the first after that second. */
const PAUSE = 10;

/** The API server dials anew for a request that asks for an upgrade. Any other may go over an open connection. */
const UPGRADE = { connection: "Upgrade", upgrade: "SPDY/3.1" };

/** This node's kubelet is the nearest. Any other serves as well, since one client dials them all. */
async function someNode(node: NodeGraph, dial: Dial): Promise<string | undefined> {
  try {
    return nodeNameOf(node);
  } catch {
    return stringAt(listAt((await getJson(dial, "/api/v1/nodes?limit=1")).body, "items")[0], "metadata", "name");
  }
}

/** Asks until a request fails, as the one that loads the certificate does, or until the files must have been read. */
async function askUntilLoaded(dial: Dial, target: string): Promise<number> {
  const end = performance.now() + CACHE_TIME;
  for (;;) {
    const isLast = performance.now() >= end;
    const status = await statusOf(dial, `/api/v1/nodes/${encodeURIComponent(target)}/proxy/healthz`, UPGRADE);
    if (status !== 200 || isLast) return status;
    await sleep(PAUSE);
  }
}

/** Call it after the files have changed. It never rejects: without a kubelet to dial, no request can fail either. */
export async function loadKubeletClient(node: NodeGraph): Promise<void> {
  const endpoint = endpointOf(node, "kube-apiserver");
  if (!endpoint) return;
  try {
    // The first has the right to `nodes/proxy`, or no kubelet would serve it. But the API server need not trust its CA.
    for (const name of [node.apiServer?.kubeletClient, node.roles.admin]) {
      const dial = { ...endpoint, credential: find(node, "credential", name) };
      const target = await someNode(node, dial);
      if (target === undefined) continue;
      const status = await askUntilLoaded(dial, target);
      if (status !== 401 && status !== 403) return;
    }
  } catch {
    // The request is expected to fail, and may do so by losing its connection.
  }
}
