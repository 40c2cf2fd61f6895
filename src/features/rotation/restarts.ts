// A rotation restarts etcd and the API server only while the other etcd members can keep quorum.
import { KubetrustError } from "../../core/base/errors.ts";
import { rediscover } from "../../system/layouts/discover.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import type { ChangeOptions } from "../../system/node/apply.ts";
import { etcdRestartBlocker } from "../../system/node/restart/quorum.ts";
import { pollUntilHealthy, processOf, RESTART_TIMEOUT } from "../../system/node/restart/request.ts";
import type { HoldOptions } from "./cluster/hold.ts";

/** This entry in `ignore` skips the quorum check. */
export const QUORUM = "etcd-quorum";

export function quorumGuardedRestart(
  before: NodeGraph,
  options: Omit<ChangeOptions, "command"> & HoldOptions,
): NonNullable<ChangeOptions["inTurn"]> {
  const { inTurn, ignore, progress, restartTimeout = RESTART_TIMEOUT } = options;

  async function waitForQuorum(consumer: string): Promise<void> {
    // The node is read again, to use the client certificate that the stage has just written.
    const node = rediscover(before);
    if (processOf(node, consumer) === undefined) return;
    const first = await etcdRestartBlocker(node);
    if (first) progress?.(`waiting: ${first}`);
    const obstacle = first && (await pollUntilHealthy(() => etcdRestartBlocker(node), restartTimeout));
    if (obstacle) {
      throw new KubetrustError(`${consumer} was not restarted: ${obstacle}`, {
        fix: `bring etcd back to health and run kubetrust rotate-ca --resume, or accept an outage by adding --ignore ${QUORUM}`,
        failure: "restart-pending",
      });
    }
  }

  return (batch, restart) => {
    const guarded = async (consumers: readonly string[]): Promise<void> => {
      const servers = consumers.filter((consumer) => consumer === "etcd" || consumer === "kube-apiserver");
      if (!ignore?.includes(QUORUM)) for (const server of servers) await waitForQuorum(server);
      await restart(consumers);
    };
    return inTurn ? inTurn(batch, guarded) : guarded(batch);
  };
}
