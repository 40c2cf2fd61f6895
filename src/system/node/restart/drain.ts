// Takes this node's API server out of its load balancer for a restart.
//
// On SIGTERM an API server answers 503 on the connections that it has just accepted. `--shutdown-delay-duration` would
// avoid that, but kubeadm does not set it, and a running process can't be given a flag. So the port is closed first.

import { lookup } from "node:dns/promises";
import { networkInterfaces } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { MINUTE, SECOND } from "../../../core/base/duration.ts";
import { messageOf } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { type Endpoint, parseServer } from "../../../core/kubeconfig/read.ts";
import { find } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { type ClosedPort, refuseNewConnections } from "../../host/firewall.ts";
import { type Dial, getJson, statusOf } from "../../host/handshake.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { endpointOf } from "../../layouts/servers.ts";
import { flagOf } from "../../layouts/static-pod.ts";
import { healthError, readinessPath } from "../health.ts";
import { pollUntilHealthy, processOf, type RestartOptions } from "./request.ts";

const API = "kube-apiserver";

/** By default, HAProxy marks a server as down after three failed checks that are two seconds apart. */
const DRAIN_TIME = 6 * SECOND;

/** A drain also blocks the liveness probe, which kubeadm's manifest lets fail eight times, ten seconds apart. */
const LONGEST_DRAIN = MINUTE;

/** An API server whose etcd has just restarted needs a moment to connect again. */
const RECONNECT_TIME = 15 * SECOND;

/** Whether a restart of `consumer` would fail requests that a load balancer sends to this node. */
function interruptsApi(node: NodeGraph, consumer: string): boolean {
  const pod = node.pods.get(API);
  if (processOf(node, API) === undefined || processOf(node, consumer) === undefined) return false;
  // With a delay that is not zero, it fails /readyz and goes on serving, which is better than a closed port.
  if (consumer === API) return !/[1-9]/.test(flagOf(pod, "shutdown-delay-duration") ?? "");
  // kubeadm gives an API server only the member on its own node.
  return consumer === "etcd" && !flagOf(pod, "etcd-servers")?.includes(",");
}

function isOwnAddress(node: NodeGraph, address: string): boolean {
  const held = Object.values(networkInterfaces()).flatMap((each) => each ?? []);
  return address === flagOf(node.pods.get(API), "advertise-address") || held.some((each) => each.address === address);
}

/** Whether the cluster's endpoint is this API server itself, as when the node holds a virtual IP with no proxy. */
async function isDialledDirectly(node: NodeGraph, { port }: Endpoint): Promise<boolean> {
  const server = node.clients.find(({ name }) => hasRole(node, name, "admin"))?.cluster.server;
  const endpoint = server === undefined ? undefined : parseServer(server);
  if (endpoint?.port !== port) return false;
  return (await lookup(endpoint.host, { all: true })).some(({ address }) => isOwnAddress(node, address));
}

/** Each API server lists its address in the `kubernetes` Endpoints. A dead server's address stays there for a while. */
async function otherApiServers(node: NodeGraph, endpoint: Endpoint): Promise<Dial[]> {
  const credentials = node.clients.flatMap(({ credential }) => find(node, "credential", credential) ?? []);
  let servers: Dial[] = [];
  await pollUntilHealthy(async () => {
    for (const credential of credentials) {
      const path = "/api/v1/namespaces/default/endpoints/kubernetes";
      const { status, body } = await getJson({ ...endpoint, credential }, path);
      if (status === 401 || status === 403) continue;
      servers = listAt(body, "subsets").flatMap((subset) => {
        const hosts = listAt(subset, "addresses").flatMap((each) => stringAt(each, "ip") ?? []);
        return hosts.map((host) => ({ host, port: Number(valueAt(subset, "ports", 0, "port")), credential }));
      });
      return status < 500 ? undefined : `it answers ${status}`;
    }
    return undefined;
  }, RECONNECT_TIME);
  return servers.filter(({ host }) => !isOwnAddress(node, host));
}

/** Without a load balancer and another server that is ready, a closed port would only make the outage longer. */
async function canOthersServe(node: NodeGraph, endpoint: Endpoint): Promise<boolean> {
  if (await isDialledDirectly(node, endpoint)) return false;
  const others = await otherApiServers(node, endpoint);
  const statuses = await Promise.all(others.map((dial) => statusOf(dial, readinessPath(node)).catch(() => undefined)));
  return statuses.includes(200);
}

/** Returns undefined if a drain is unnecessary or impossible. It never rejects: a drain must not stop a restart. */
async function closeApiPort(
  node: NodeGraph,
  consumer: string,
  progress?: (message: string) => void,
): Promise<ClosedPort | undefined> {
  const endpoint = endpointOf(node, API);
  if (!endpoint || !interruptsApi(node, consumer)) return undefined;
  if (!(await canOthersServe(node, endpoint).catch(() => false))) return undefined;
  let cause = "the firewall can't be changed with --root";
  try {
    if (node.files.root === "/") return await refuseNewConnections(endpoint, LONGEST_DRAIN);
  } catch (error) {
    cause = messageOf(error);
  }
  progress?.(`${API} can't be drained from its load balancer, so a few requests may fail: ${cause}`);
  return undefined;
}

/** Runs `restart`, which also waits for the new process, while the other API servers take all new connections. */
export async function whileDrained(
  node: NodeGraph,
  consumer: string,
  { drain, progress }: Pick<RestartOptions, "drain"> & { readonly progress?: ((message: string) => void) | undefined },
  restart: () => Promise<void>,
): Promise<void> {
  const port = drain === false ? undefined : await closeApiPort(node, consumer, progress);
  if (!port) return await restart();
  try {
    progress?.(`taking ${API} out of its load balancer before ${consumer === API ? "it" : consumer} restarts`);
    await sleep(DRAIN_TIME);
    await restart();
    if (consumer !== API) await pollUntilHealthy(() => healthError(node, API), RECONNECT_TIME);
  } finally {
    await port.reopen();
  }
}
