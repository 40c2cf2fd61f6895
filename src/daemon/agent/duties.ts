import { fillReserve } from "../../node/reserve.ts";
import { isInterrupted } from "../../node/transaction.ts";
import type { Context, Duty, Progress } from "./duty.ts";
import { loopbackDuty } from "./loopback.ts";
import { renewalDuty } from "./renewal.ts";
import { restartDuty } from "./restarts.ts";
import { crossSignedDuty } from "./rotation/cross-signed.ts";
import { rotationDuty } from "./rotation/duty.ts";
import { signingDuty } from "./signing.ts";
import { trustDuty } from "./trust.ts";

/** In the order of a round: whatever writes comes before the restarts, so that one restart serves all of them. */
export function dutiesOf(context: Context): Duty[] {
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

function recoveryDuty({ node }: Context): Duty {
  // Taking the lock is what brings an interrupted change to an end.
  const run = async (): Promise<Progress> => (isInterrupted(node.files) ? await node.locked(async () => ({})) : {});
  return { name: "recovery", run };
}

function reserveDuty({ node }: Context): Duty {
  async function run(): Promise<Progress> {
    fillReserve(node.files);
    return {};
  }
  return { name: "reserve", run };
}
