import { messageOf } from "../../core/base/errors.ts";
import { type Endpoint, parseServer } from "../../core/kubeconfig/read.ts";
import { issuersOf } from "../../core/trust/bundle.ts";
import { allOf, find } from "../../core/trust/model.ts";
import type { Certificates } from "../../core/x509/certificate.ts";
import { memberHealthError } from "../host/etcd-client.ts";
import { handshake, statusOf } from "../host/handshake.ts";
import { listenerOn } from "../host/listeners.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { isAtLeast } from "../layouts/reload.ts";
import { endpointOf, etcdDial } from "../layouts/servers.ts";
import { podHealthError } from "./restart/mirror-pod.ts";

/** Whether a presented chain comes from this node's files. Under `--root`, another cluster may serve the port. */
export function isFromThisNode(node: NodeGraph, [leaf, ...chain]: Certificates): boolean {
  const known = allOf(node, "bundle").flatMap(({ certificates }) => certificates);
  return (
    allOf(node, "credential").some(({ certificate }) => certificate.equals(leaf)) ||
    [leaf, ...issuersOf(leaf, chain)].some((each) => known.some((authority) => each.isSignedBy(authority)))
  );
}

/** Why a consumer is not working, or undefined if it runs here and its credential is accepted. */
export async function healthError(node: NodeGraph, consumer: string): Promise<string | undefined> {
  const pod = node.otherPods.get(consumer);
  if (pod) return await podHealthError(node, pod).catch(messageOf);
  const endpoint = endpointOf(node, consumer);
  if (!endpoint) return "it has no known port for a health check";
  if (!listenerOn(endpoint.port)) return `nothing listens on port ${endpoint.port}`;
  try {
    if (consumer === "etcd") return await memberHealthError(etcdDial(node));
    return await (consumer === "kube-apiserver"
      ? apiServerHealthError(node, endpoint)
      : clientHealthError(node, consumer, endpoint));
  } catch (error) {
    return messageOf(error);
  }
}

export async function healthyConsumers(node: NodeGraph): Promise<string[]> {
  const errors = await Promise.all(node.consumers.map(({ name }) => healthError(node, name)));
  return node.consumers.map(({ name }) => name).filter((_, index) => errors[index] === undefined);
}

function statusError(status: number): string | undefined {
  return status === 200 ? undefined : `its health check answers ${status}`;
}

export function readinessPath(node: NodeGraph): string {
  return isAtLeast(node.pods.get("kube-apiserver")?.version, 1, 16) ? "/readyz" : "/healthz";
}

/** The API server is ready only if etcd accepts its client certificate, so this checks that too. */
async function apiServerHealthError(node: NodeGraph, endpoint: Endpoint): Promise<string | undefined> {
  if (!isFromThisNode(node, await handshake(endpoint))) return `port ${endpoint.port} is served by another cluster`;
  const path = readinessPath(node);
  const anonymous = await statusOf(endpoint, path);
  if (anonymous !== 401 && anonymous !== 403) return statusError(anonymous);
  const credential = find(node, "credential", node.apiServer?.kubeletClient);
  return statusError(await statusOf({ ...endpoint, credential }, path));
}

/** Checks a client of the API server. Its own `/healthz` answers 200 even while the API server rejects it. */
async function clientHealthError(node: NodeGraph, consumer: string, endpoint: Endpoint): Promise<string | undefined> {
  const client = node.clients.find((each) => each.consumer === consumer);
  const credential = find(node, "credential", client?.credential);
  if (!client || !credential) return "it has no client certificate to check";
  const { server, tlsServerName } = client.cluster;
  const status = await statusOf({ ...parseServer(server), serverName: tlsServerName, credential }, "/api");
  if (status !== 200) return `the API server answers ${status} to ${credential.name}`;
  if (consumer === "kubelet" || consumer === "kube-proxy") return undefined;
  // To answer this, the process asks the API server for permission, with the credential that it has in memory.
  const own = await statusOf({ ...endpoint, credential }, "/metrics");
  return own < 500 ? undefined : `it can't use the API server: its /metrics answers ${own}`;
}
