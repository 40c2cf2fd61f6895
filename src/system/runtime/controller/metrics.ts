import { Counter, collectDefaultMetrics, Gauge, Histogram, Registry } from "prom-client";

export interface ControllerMetrics {
  readonly registry: Registry;
  readonly leader: Gauge;
  readonly reconciles: Counter<"reconciler" | "result">;
  readonly duration: Histogram<"reconciler">;
  readonly watchErrors: Counter<"resource">;
}

/** The metrics that last as long as the process. */
export function createMetrics(): ControllerMetrics {
  const registry = new Registry();
  const registers = [registry];
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 1000 });
  // promtool rejects these gauges, because their names end in _total.
  for (const what of ["handles", "requests", "resources"]) registry.removeSingleMetric(`nodejs_active_${what}_total`);
  return {
    registry,
    leader: new Gauge({ name: "kubetrust_leader", help: "1 while this process holds the Lease.", registers }),
    reconciles: new Counter({
      name: "kubetrust_reconciles_total",
      help: "Passes, by result: success or error.",
      labelNames: ["reconciler", "result"],
      registers,
    }),
    duration: new Histogram({
      name: "kubetrust_reconcile_duration_seconds",
      help: "The time that one pass takes.",
      labelNames: ["reconciler"],
      registers,
    }),
    watchErrors: new Counter({
      name: "kubetrust_watch_errors_total",
      help: "Lists and watches that failed.",
      labelNames: ["resource"],
      registers,
    }),
  };
}

/** Adds a gauge that is computed at each scrape, so that a deleted object leaves no series behind. */
export function addGauge(
  registry: Registry,
  { name, help, labelNames }: { name: string; help: string; labelNames: readonly string[] },
  samples: () => Iterable<readonly [labels: Record<string, string>, value: number]>,
): void {
  new Gauge({
    name,
    help,
    labelNames,
    registers: [registry],
    collect(): void {
      this.reset();
      for (const [labels, value] of samples()) this.set(labels, value);
    },
  });
}
