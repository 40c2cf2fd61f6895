// Tracks the restart of another program's static pod. Its port is unknown, so its mirror pod is checked instead.

import { listAt, stringAt } from "../../../core/base/yaml.ts";
import { type Endpoint, formatServer, parseServer } from "../../../core/kubeconfig/read.ts";
import { getJson, handshake } from "../../host/handshake.ts";
import { kubeletCredential, nodeNameOf } from "../../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import type { OtherPod } from "../../layouts/other-pods.ts";
import { endpointOf } from "../../layouts/servers.ts";
import { parseManifest, RESTART_ANNOTATION } from "../../layouts/static-pod.ts";

const NO_NEW_POD = "the kubelet reports no new pod that is Ready";

const annotationOf = (pod: unknown, name: string): string | undefined => stringAt(pod, "metadata", "annotations", name);

/** The mirror pod, if it is Ready. */
async function readyMirror(node: NodeGraph, { namespace, name }: OtherPod): Promise<unknown> {
  const server = node.clients.find(({ consumer }) => consumer === "kubelet")?.cluster.server;
  // The pod may hold the virtual IP that the kubelet dials, so this node's own API server is preferred.
  const endpoint = node.apiServer ? endpointOf(node, "kube-apiserver") : server && parseServer(server);
  if (!endpoint) return undefined;
  const path = `/api/v1/namespaces/${namespace}/pods/${encodeURIComponent(`${name}-${nodeNameOf(node)}`)}`;
  const { body } = await getJson({ ...endpoint, credential: kubeletCredential(node) }, path);
  const ready = listAt(body, "status", "conditions").find((each) => stringAt(each, "type") === "Ready");
  return stringAt(ready, "status") === "True" ? body : undefined;
}

/** The hash of the manifest that the kubelet runs, if that pod is Ready. */
async function readyManifest(node: NodeGraph, pod: OtherPod): Promise<string | undefined> {
  return annotationOf(await readyMirror(node, pod), "kubernetes.io/config.hash");
}

/** Why the pod can't be confirmed Ready since its last restart. A mirror pod has its manifest's annotations. */
export async function podHealthError(node: NodeGraph, pod: OtherPod): Promise<string | undefined> {
  const mirror = await readyMirror(node, pod);
  const mark = annotationOf(parseManifest(node.files.readText(pod.path) ?? "", pod.path), RESTART_ANNOTATION);
  return mirror !== undefined && annotationOf(mirror, RESTART_ANNOTATION) === mark ? undefined : NO_NEW_POD;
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
 * Call this before the restart. It returns a health check for the replacement pod and for the API server's addresses,
 * since this pod may hold one of them. It returns undefined if the pod is not seen to be Ready now.
 */
export async function watchMirrorPod(
  node: NodeGraph,
  pod: OtherPod,
): Promise<(() => Promise<string | undefined>) | undefined> {
  const old = await readyManifest(node, pod).catch(() => undefined);
  if (old === undefined) return undefined;
  const servers = await answeringServers(node);
  return async () => {
    const current = await readyManifest(node, pod);
    if (current === undefined || current === old) return NO_NEW_POD;
    for (const server of servers) {
      if (!(await handshake(server).catch(() => undefined))) return `${formatServer(server)} no longer answers`;
    }
    return undefined;
  };
}
