import type { Plan } from "../../../core/trust/plan.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { statePath } from "../../../system/host/state-folder.ts";
import { readNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { applyPlan, type Outcome, withNode } from "../../../system/node/apply.ts";
import { type ChangeFlags, changeOptionsOf } from "../options/change.ts";
import type { NodeOptions } from "../options/common.ts";

/** Like `changeNode`, but the machine need not be a node. A plan may supply the graph that it is checked against. */
export async function changeFiles<P extends Plan & { readonly graph?: NodeGraph }>(
  command: string,
  flags: NodeOptions & ChangeFlags,
  planner: (node: NodeGraph) => P,
): Promise<{ node: NodeGraph; plan: P; outcome: Outcome }> {
  const files = new NodeFiles(flags.root);
  const read = (): NodeGraph => readNode(files, { certDir: flags.certDir });
  const options = changeOptionsOf(command, flags);
  // Neither a refusal nor a run with nothing to do leaves a state folder behind.
  if (!files.exists(statePath(files))) {
    const node = read();
    const plan = planner(node);
    if (plan.steps.length === 0)
      return { node, plan, outcome: await applyPlan(node, plan, { ...options, dryRun: true }) };
  }
  return withNode(files, options, async () => {
    const node = read();
    const plan = planner(node);
    // Changing a file that no process reads does not trigger the restarts that were already pending.
    const restart = plan.steps.some(({ action }) => action === "restart") && options.restart;
    return { node, plan, outcome: await applyPlan(plan.graph ?? node, plan, { ...options, restart }) };
  });
}
