// Keeps a control-plane node's progress in an external etcd, for as long as a host of that etcd may need it.

import { SECOND } from "../../../core/base/duration.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { pollUntilHealthy } from "../../../system/node/restart/request.ts";
import type { HoldOptions } from "../cluster/hold.ts";
import type { RotationState } from "../node/state.ts";
import { STAGE_RULES } from "../plan/model.ts";
import { deleteReports, reportToEtcd } from "./api-servers.ts";
import { examineMembers, otherMembers } from "./members.ts";
import { externalEtcdCa } from "./part.ts";

/** A write may fail while a member restarts. */
const RETRY_TIME = 10 * SECOND;

/** A failure does not stop the stage, since a host that lacks the report waits. */
export async function tellEtcdHosts(
  node: NodeGraph,
  state: RotationState,
  options: HoldOptions & { readonly progress?: ((message: string) => void) | undefined },
): Promise<void> {
  if (!node.apiServer || !externalEtcdCa(node, state.rotation) || state.stage === "prepare") return;
  const report = async (): Promise<undefined> => void (await reportToEtcd(node, state, options));
  const failure = await pollUntilHealthy(report, state.running.length > 0 ? RETRY_TIME : 0);
  if (failure) options.progress?.(`the etcd hosts can't see this node's progress: ${failure}`);
}

/** Deletes the reports once no other member accepts the CA that has gone. Any that stay are ignored from then on. */
export async function tidyEtcd(node: NodeGraph, { rotation, stage }: RotationState): Promise<void> {
  const succession = externalEtcdCa(node, rotation);
  if (!succession) return;
  const tidy = async (): Promise<void> => {
    const seen = await examineMembers(node, await otherMembers(node), succession);
    if (seen.every(({ accepts }) => accepts[STAGE_RULES[stage].other] === false)) await deleteReports(node);
  };
  await tidy().catch(() => undefined);
}
