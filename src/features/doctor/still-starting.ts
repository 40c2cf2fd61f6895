// Just after a change, a component that does not answer is probably still starting, and a restart would set it back.

import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { lastRestartOf } from "../../system/layouts/static-pod.ts";
import { RESTART_TIMEOUT } from "../../system/node/restart/request.ts";
import { listChanges } from "../../system/transaction/journal.ts";
import type { Diagnosis, Examination } from "./examination.ts";

/** These errors end by themselves once the components have started. */
const PASSING = ["unreachable", "stale-in-memory"];

/** How long ago kubetrust changed a file or restarted a static pod, if a restart may take that long. */
function sinceRecentChange({ files, pods }: NodeGraph, now: Date): number | undefined {
  try {
    const restarts = [...pods.values()].flatMap(({ path }) => lastRestartOf(files.readText(path) ?? "", path) ?? []);
    const ages = [...listChanges(files).map(({ time }) => time), ...restarts]
      .map((time) => now.getTime() - Date.parse(time))
      .filter((age) => age >= 0 && age < RESTART_TIMEOUT);
    return ages.length > 0 ? Math.min(...ages) : undefined;
  } catch (error) {
    // A record that is damaged, or that only root may read, leaves the usual fixes in place.
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}

/** Puts waiting before the fix of each component that does not answer, unless another error may be the reason. */
export function withStartupAdvice({ node, now, lone }: Examination, diagnoses: readonly Diagnosis[]): Diagnosis[] {
  const componentOf = ({ code, subject }: Diagnosis): string | undefined => {
    // A kubelet that is "not-running" has a unit that is stopped or failing, so it starts nothing.
    if (subject === "kubelet") return code === "unreachable" ? subject : undefined;
    if (code !== "unreachable" && code !== "not-running") return undefined;
    return [...node.pods.values()].find(({ path }) => path === subject)?.component;
  };
  const silent = new Set(diagnoses.flatMap((each) => componentOf(each) ?? []));
  const hasOtherCause = diagnoses.some(
    (each) => each.severity === "error" && !PASSING.includes(each.code) && !componentOf(each),
  );
  const age = lone || silent.size === 0 || hasOtherCause ? undefined : sinceRecentChange(node, now);
  if (age === undefined) return [...diagnoses];
  const ago = formatDuration(Math.max(SECOND, Math.round(age / SECOND) * SECOND));
  return diagnoses.map((each) => {
    const dialled = each.code === "unreachable" ? each.links?.[0]?.presenter : undefined;
    const component = componentOf(each) ?? dialled;
    if (!component || !silent.has(component)) return each;
    const why = `${component} is probably still starting, as kubetrust changed this node ${ago} ago`;
    return { ...each, fix: `repeat this command in a minute: ${why}. Only if it stays down: ${each.fix}` };
  });
}
