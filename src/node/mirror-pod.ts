// Follows the restart of another program's static pod. It has no port that we know, so its mirror pod tells.
import { formatDuration } from "../input/duration.ts";
import { KubetrustError } from "../input/errors.ts";
import { listAt, stringAt } from "../input/yaml.ts";
import { type Endpoint, formatServer, parseServer } from "../kubeconfig/read.ts";
import type { NodeGraph } from "./discover.ts";
import { getJson, handshake } from "./handshake.ts";
import { kubeletCredential, nodeNameOf } from "./kubelet-identity.ts";
import type { OtherPod } from "./other-pods.ts";
import { RESTART_TIMEOUT, untilFine } from "./restart.ts";
import { endpointOf } from "./servers.ts";

/** The hash of the manifest that the kubelet runs, if that pod is Ready. */
async function readyManifest(node: NodeGraph, { namespace, name }: OtherPod): Promise<string | undefined> {
  const server = node.clients.find(({ consumer }) => consumer === "kubelet")?.cluster.server;
  // The pod may hold the address that the kubelet dials, so this node's own API server comes first.
  const endpoint = node.apiServer ? endpointOf(node, "kube-apiserver") : server && parseServer(server);
  if (!endpoint) return undefined;
  const path = `/api/v1/namespaces/${namespace}/pods/${encodeURIComponent(`${name}-${nodeNameOf(node)}`)}`;
  const { body } = await getJson({ ...endpoint, credential: kubeletCredential(node) }, path);
  const ready = listAt(body, "status", "conditions").find((each) => stringAt(each, "type") === "Ready");
  const hash = stringAt(body, "metadata", "annotations", "kubernetes.io/config.hash");
  return stringAt(ready, "status") === "True" ? hash : undefined;
}

/** The addresses in the node's kubeconfigs that answer now. */
async function answeringServers(node: NodeGraph): Promise<Endpoint[]> {
  const servers = [...new Set(node.clients.map(({ cluster }) => cluster.server))];
  const answers = await Promise.allSettled(
    servers.map(async (server) => {
      const endpoint = parseServer(server);
      await handshake(endpoint);
      return endpoint;
    }),
  );
  return answers.flatMap((answer) => (answer.status === "fulfilled" ? answer.value : []));
}

/**
 * Call it before the restart. Returns the wait for the next pod, and for the API's addresses, one of which this pod may
 * hold. Undefined if the pod is not seen to be Ready now.
 */
export async function watchMirrorPod(
  node: NodeGraph,
  pod: OtherPod,
): Promise<((timeout?: number) => Promise<void>) | undefined> {
  const old = await readyManifest(node, pod).catch(() => undefined);
  if (old === undefined) return undefined;
  const servers = await answeringServers(node);
  return async (timeout = RESTART_TIMEOUT) => {
    const complaint = await untilFine(async () => {
      const current = await readyManifest(node, pod);
      if (current === undefined || current === old) return "the kubelet reports no new pod that is Ready";
      for (const server of servers) {
        if (!(await handshake(server).catch(() => undefined))) return `${formatServer(server)} no longer answers`;
      }
      return undefined;
    }, timeout);
    if (complaint) throw new KubetrustError(`it was not healthy within ${formatDuration(timeout)}: ${complaint}`);
  };
}
