// What a user would notice: a pod that calls the API, a Deployment with a readiness probe, and a client outside.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { ok } from "../process.ts";
import { type RequestLoop, startRequestLoop } from "../request-loop.ts";
import type { MachineCluster } from "./cluster.ts";
import { caller, web } from "./workloads.ts";

const PODS = "/api/v1/namespaces/default/pods";
const WEB_ENDPOINTS =
  "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name=web";

/**
 * How a request fails while the only API server, or its etcd, is stopping or starting. None of these is about trust:
 * until it has read the role bindings, the server forbids everything to a client that it has recognised.
 * A pod's token that is not recognised gets 401.
 */
const OUTAGE =
  /ECONNREFUSED|ECONNRESET|EPIPE|socket hang up|socket disconnected|no answer|: (429|500|503|504)\b|: 403 .*User \\"kubernetes-admin|GET \/api: 403$/;

interface Calls {
  successes: number;
  failures: string[];
}

interface Tolerance {
  /** The scenario restarts the only API server or etcd, so it can't be reached for a while. */
  apiRestarts?: boolean;
}

export class Witnesses {
  /** The fewest ready endpoints that the Deployment's Service was seen to have. */
  fewestEndpoints = Infinity;
  readonly #cluster: MachineCluster;
  readonly #outside: RequestLoop;
  /** What each calling pod had seen, and how often each container had restarted, when the watch began. */
  readonly #before: { calls: Map<string, Calls>; restarts: Map<string, number> };
  #watching = true;

  constructor(cluster: MachineCluster, outside: RequestLoop, before) {
    this.#cluster = cluster;
    this.#outside = outside;
    this.#before = before;
    void this.#watchEndpoints();
  }

  async #watchEndpoints(): Promise<void> {
    while (this.#watching) {
      this.fewestEndpoints = Math.min(this.fewestEndpoints, await readyEndpoints(this.#cluster).catch(() => Infinity));
      await sleep(1000, undefined, { ref: false });
    }
  }

  /** Ends the watch without a verdict, before a power cut. */
  async abandon(): Promise<void> {
    this.#watching = false;
    await this.#outside.stop();
  }

  /** Ends the watch, fails if any witness was harmed, and gives a sentence with the counts. */
  async assertUnharmed({ apiRestarts = false }: Tolerance = {}): Promise<string> {
    await this.#cluster.ready();
    const calls = await nextCalls(this.#cluster);
    await this.abandon();
    const since = [...calls].map(([pod, { successes, failures }]) => {
      const before = this.#before.calls.get(pod);
      // A pod on a node that has just joined may call before kube-proxy has set up the Service there.
      const counted = before ? failures.slice(before.failures.length) : failures.filter((each) => !OUTAGE.test(each));
      return { successes: successes - (before?.successes ?? 0), failures: counted };
    });
    const inside = since.flatMap(({ failures }) => failures);
    const harmful = (failures: string[]) => failures.filter((each) => !(apiRestarts && OUTAGE.test(each)));
    assert.deepEqual(
      { inside: harmful(inside), outside: harmful(this.#outside.failures) },
      { inside: [], outside: [] },
    );
    assert.deepEqual(await this.#outside.lostWrites(), []);
    for (const [pod, restarts] of await restartCounts(this.#cluster)) {
      assert.equal(restarts, this.#before.restarts.get(pod) ?? 0, `the restarts of ${pod}`);
    }
    const calledInside = since.reduce((sum, { successes }) => sum + successes, inside.length);
    const { failed, requests, longestGap } = this.#outside;
    return (
      `${inside.length} of ${calledInside} requests from pods failed, and ${failed} of ${requests} from outside; ` +
      `the longest gap was ${(longestGap / 1000).toFixed(1)} s, and the Service had at least ${this.fewestEndpoints} ready endpoints`
    );
  }
}

async function restartCounts(cluster: MachineCluster): Promise<Map<string, number>> {
  const { items } = await cluster.get(PODS);
  return new Map(items.map(({ metadata, status }) => [metadata.name, status.containerStatuses[0].restartCount]));
}

async function readCalls(cluster: MachineCluster): Promise<Map<string, Calls>> {
  const { items } = await cluster.get(`${PODS}?labelSelector=app=caller`);
  assert.equal(items.length, cluster.machines.length, "one calling pod on each node");
  const answers = items.map(async ({ metadata, status }) => {
    const answer = await fetch(`http://${status.podIP}:8080`, { signal: AbortSignal.timeout(30_000) });
    return [metadata.name, await answer.json()];
  });
  return new Map(await Promise.all(answers));
}

/** What each calling pod has seen, once each has made two more calls that succeeded. */
export async function nextCalls(cluster: MachineCluster): Promise<Map<string, Calls>> {
  const first = await cluster.until(() => readCalls(cluster), "every calling pod to answer");
  return cluster.until(async () => {
    const now = await readCalls(cluster);
    for (const [pod, { successes, failures }] of now) {
      if (successes < (first.get(pod)?.successes ?? 0) + 2) throw new Error(`${pod}: ${failures.at(-1)}`);
    }
    return now;
  }, "a successful call from every pod");
}

async function readyEndpoints(cluster: MachineCluster): Promise<number> {
  const { items } = await cluster.get(WEB_ENDPOINTS);
  return items.flatMap(({ endpoints }) => endpoints ?? []).filter(({ conditions }) => conditions.ready).length;
}

/** Starts the pods unless they run, and watches from the moment that all are well. */
export async function startWitnesses(cluster: MachineCluster): Promise<Witnesses> {
  const replicas = cluster.machines.length;
  await cluster.apply(caller(), ...web(replicas));
  await cluster.until(async () => (await readyEndpoints(cluster)) === replicas, "the Deployment to be ready");
  await cluster.ready();
  const before = { calls: await nextCalls(cluster), restarts: await restartCounts(cluster) };
  return new Witnesses(cluster, await startRequestLoop(cluster, { interval: 1000, writes: true }), before);
}

/** Fails unless every node's kube-proxy learns of a new Service, which shows that it still reaches the API. */
export async function assertNewServiceWorks(cluster: MachineCluster): Promise<void> {
  const [metadata, spec] = [{ generateName: "web-" }, { selector: { app: "web" }, ports: [{ port: 8080 }] }];
  const stdin = JSON.stringify({ apiVersion: "v1", kind: "Service", metadata, spec });
  const create = ["create", "--validate=false", "-f", "-", "-o", "jsonpath={.spec.clusterIP}"];
  const url = `http://${await ok(cluster.kubectl(create, { stdin }))}:8080/hostname`;
  for (const machine of cluster.machines) {
    await cluster.until(() => machine.sh('busybox wget -q -T 5 -O - "$1"', url), `the new Service on ${machine.name}`);
  }
}

/** Fails unless the API server can fetch a log from each node's kubelet at the first try. */
export async function assertLogsWork(cluster: MachineCluster): Promise<void> {
  const { items } = await cluster.get(`${PODS}?labelSelector=app=caller`);
  assert.notEqual(items.length, 0);
  for (const { metadata } of items) await ok(cluster.kubectl(["logs", metadata.name]));
}
