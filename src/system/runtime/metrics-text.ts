import type { Registry } from "prom-client";
import { printable } from "../../core/base/text.ts";

/**
 * The metrics in Prometheus' text format. A label's value may come from a certificate, so its control characters are
 * spelled out. That format has no escape for them, so the backslash is doubled and becomes part of the value.
 */
export async function formatMetrics(registry: Pick<Registry, "metrics">): Promise<string> {
  return (await registry.metrics()).replace(/[^\n -~]/g, (character) => printable(character).replace("\\", "\\\\"));
}
