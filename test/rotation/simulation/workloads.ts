// A pod with a readiness probe on each worker, the Services over them, and the oracle's rule for kubelet restarts.
import assert from "node:assert/strict";
import { formatTime, HOUR, later, SECOND } from "../../../src/core/base/duration.ts";
import type { SimulatedCluster } from "./cluster.ts";
import type { SimulatedNode } from "./nodes.ts";

const namespace = "apps";

export class Workloads {
  /** Each Service's nodes. */
  readonly services = new Map<string, string[]>();
  /** The workers whose pod does not become Ready again by itself. */
  readonly broken = new Set<string>();
  /** The most workers whose pods were out of Ready at once. */
  mostDisturbed = 0;
  readonly #cluster: SimulatedCluster;
  /** For each worker whose pod a restart has taken out of Ready, the number of that restart. The API hears of it late. */
  readonly #disturbed = new Map<string, number>();
  #restarts = 0;

  constructor(cluster: SimulatedCluster) {
    this.#cluster = cluster;
    for (const { name } of this.#workers) this.setReady(name, true, later(new Date(), -HOUR));
  }

  get #workers(): SimulatedNode[] {
    return this.#cluster.nodes.filter(({ controlPlane }) => !controlPlane);
  }

  #isReady(node: string): boolean {
    return this.#cluster.api.get("pods", `on-${node}`, namespace)?.status.conditions[0].status === "True";
  }

  addService(name: string, nodes: string[]): void {
    this.services.set(name, nodes);
    this.#publishEndpoints();
  }

  setReady(node: string, isReady: boolean, time = new Date()): void {
    const [{ api }, name] = [this.#cluster, `on-${node}`];
    const startTime = api.get("pods", name, namespace)?.status.startTime ?? formatTime(time);
    const conditions = [{ type: "Ready", status: isReady ? "True" : "False", lastTransitionTime: formatTime(time) }];
    const spec = { nodeName: node, containers: [{ readinessProbe: {} }] };
    api.put("pods", { metadata: { namespace, name }, spec, status: { startTime, conditions } });
    if (isReady) this.#disturbed.delete(node);
    this.#publishEndpoints();
  }

  #publishEndpoints(): void {
    for (const [name, nodes] of this.services) {
      const endpoints = nodes.map((nodeName) => ({ nodeName, conditions: { ready: this.#isReady(nodeName) } }));
      const metadata = { namespace, name, labels: { "kubernetes.io/service-name": name } };
      this.#cluster.api.put("endpointslices", { metadata, endpoints });
    }
  }

  /** A stage has restarted this worker's kubelet. */
  restarted({ name }: SimulatedNode): void {
    const cluster = this.#cluster;
    if (!this.#isReady(name) && !this.#disturbed.has(name)) return;
    const restart = ++this.#restarts;
    this.#disturbed.set(name, restart);
    this.#judge(name);
    const lag = cluster.random() * 20 * SECOND;
    const unless = (action: () => void) => () => this.#disturbed.get(name) === restart && action();
    setTimeout(
      unless(() => this.setReady(name, false)),
      lag,
    );
    if (this.broken.has(name)) return;
    setTimeout(
      unless(() => this.setReady(name, true)),
      lag + cluster.random() * 90 * SECOND,
    );
  }

  #judge(name: string): void {
    const cluster = this.#cluster;
    const { spec, status } = cluster.api.list("carotations").find((each) => each.status?.offer);
    const counts = (each: string): boolean => !cluster.node(each).isGivenUp && !cluster.node(each).isUnprotected;
    const down = [...this.#disturbed.keys()].filter(counts);
    this.mostDisturbed = Math.max(this.mostDisturbed, down.length);
    // kubetrust 0.1.0 has no batches. A pod that stays broken is the subject of single cases.
    if (!status.signedProgress || !counts(name) || this.broken.size > 0) return;
    const { maxUnavailable = "10%" } = spec;
    const share = (this.#workers.length * Number.parseInt(maxUnavailable, 10)) / 100;
    const most = typeof maxUnavailable === "number" ? maxUnavailable : Math.max(1, share);
    assert.ok(down.length <= most, `the pods of ${down.join(", ")} are out of Ready at once`);
    for (const [service, nodes] of this.services) {
      const isDown = nodes.length > 1 && nodes.every((each) => down.includes(each));
      assert.ok(!isDown, `Service ${service} has no ready endpoint`);
    }
  }
}
