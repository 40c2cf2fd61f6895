import { trustDuty } from "../../features/bundles/duty.ts";
import { renewalDuty } from "../../features/renewal/duty.ts";
import { signingDuty } from "../../features/renewal/signing-duty.ts";
import { crossSignedDuty } from "../../features/rotation/agent/cross-signed.ts";
import { rotationDuty } from "../../features/rotation/agent/duty.ts";
import type { Duty, DutyContext, DutyResult } from "../../system/runtime/agent/duty.ts";
import { loopbackDuty } from "../../system/runtime/agent/loopback-duty.ts";
import { restartDuty } from "../../system/runtime/agent/restart-duty.ts";
import { isInterrupted } from "../../system/transaction/commit.ts";
import { fillReserve } from "../../system/transaction/reserve.ts";

/** In the order of a round: whatever writes comes before the restarts, so that one restart serves all of them. */
export function dutiesOf(context: DutyContext): Duty[] {
  return [
    recoveryDuty(context),
    renewalDuty(context),
    rotationDuty(context),
    trustDuty(context),
    signingDuty(context),
    loopbackDuty(context),
    restartDuty(context),
    // It may wait for an API server that the restarts have yet to bring back.
    crossSignedDuty(context),
    reserveDuty(context),
  ];
}

function recoveryDuty({ node }: DutyContext): Duty {
  // Taking the lock is what brings an interrupted change to an end.
  const run = async (): Promise<DutyResult> => (isInterrupted(node.files) ? await node.locked(async () => ({})) : {});
  return { name: "recovery", run };
}

function reserveDuty({ node }: DutyContext): Duty {
  async function run(): Promise<DutyResult> {
    fillReserve(node.files);
    return {};
  }
  return { name: "reserve", run };
}
