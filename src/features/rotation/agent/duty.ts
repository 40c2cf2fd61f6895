import { later, SECOND } from "../../../core/base/duration.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { KubeletWatch } from "../../../system/runtime/agent/kubelet-watch.ts";
import { CA_ROTATIONS, type CARotation } from "../cluster/resources.ts";
import { readRotation } from "../node/state.ts";
import { localMachine } from "./machine.ts";
import { rotationParticipant } from "./participant.ts";
import { StageRunner } from "./stages.ts";

/** Repairs any paused rotation, and with `--ca-rotation` carries out this node's part of a CARotation. */
export function rotationDuty(context: DutyContext): Duty {
  const { node, settings, log } = context;
  const stages = new StageRunner(context);
  const onError = (error: unknown): void => log.warn({ error }, "cannot follow CARotations; trying again");
  const watch = settings.caRotation ? new KubeletWatch<CARotation>(CA_ROTATIONS, { onError }) : undefined;
  const follow = rotationParticipant(localMachine(context, stages), log);

  async function run(): Promise<DutyResult> {
    // A stage that can't be repaired must not block an abort.
    const repair = await stages.repairPausedStage(readRotation(node.files)).then(
      (wait) => ({ wait }),
      (error: unknown) => ({ error }),
    );
    const progress = watch ? await follow(watch.objects(node.graph)) : {};
    if ("error" in repair) throw repair.error;
    return repair.wait ? { next: later(new Date(), 2 * SECOND) } : progress;
  }

  async function close(): Promise<void> {
    watch?.close();
    await stages.close();
  }

  return { name: "rotation", run, close, hasPendingEvent: () => watch?.hasNews === true };
}
