import { KubetrustError } from "../../../core/base/errors.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { applyConfigEdit } from "../../../system/node/cluster-steps.ts";
import {
  mendingRestart,
  movedKeyFlags,
  requireMovedKeyWorks,
  signersEdit,
} from "../../../system/node/request-signing.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import type { Duty, DutyContext } from "../../../system/runtime/agent/duty.ts";
import { managerFlagsDuty } from "../../../system/runtime/agent/manager-flags-duty.ts";

/**
 * Turns the controller-manager's signers off when their key has moved to a signer, and keeps that in kubeadm-config.
 * A rotation sets these flags itself, and remembers them for an abort, so this duty waits for its end.
 */
export function signerFlagsDuty(context: DutyContext, isRotating: () => boolean): Duty {
  async function record(graph: NodeGraph): Promise<boolean> {
    const edit = signersEdit(graph, movedKeyFlags(graph));
    if (!edit || isRotating()) return false;
    try {
      const client = nodeClient(graph, "administrator");
      const result = await applyConfigEdit(client, graph, edit).finally(() => client.close());
      if (result === "changed") context.log.info(`recorded the signing flags in ${edit.config}`);
      return true;
    } catch (cause) {
      if (!(cause instanceof KubetrustError)) throw cause;
      throw new KubetrustError(`the signing flags are not in ${edit.config} yet: ${cause.message}`, { cause });
    }
  }

  return managerFlagsDuty(context, {
    name: "signer-flags",
    subject: "the signing flags",
    restart(graph) {
      const restart = mendingRestart(graph);
      return restart && !isRotating() ? restart : undefined;
    },
    check: requireMovedKeyWorks,
    onPlanned: () => context.log.info(`turning off the signers of ${CONTROLLER_MANAGER}, whose key file is gone`),
    record,
  });
}
