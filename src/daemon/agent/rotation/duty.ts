import { type CARotation, involvesWorkers, isOver } from "../../../cluster/rotation/resources.ts";
import { later, SECOND } from "../../../input/duration.ts";
import { readRotation } from "../../../node/rotation/state.ts";
import type { Context, Duty, Progress } from "../duty.ts";
import { Participant } from "./participant.ts";
import { Stages } from "./stages.ts";
import { RotationWatch } from "./watch.ts";

/** Keeps any paused rotation whole, and with `--ca-rotation` carries out this node's part of a CARotation. */
export function rotationDuty(context: Context): Duty {
  const { node, settings, log } = context;
  const stages = new Stages(context);
  const watch = settings.caRotation ? new RotationWatch(log) : undefined;
  let participant: Participant | undefined;

  /** The one that the node is in, even if that has ended without it; or else the one that is under way. */
  function current(watch: RotationWatch): CARotation | undefined {
    const { graph, files } = node;
    const all = watch.rotations(graph).filter((each) => graph.apiServer || involvesWorkers(each));
    const id = all.length > 0 ? readRotation(files)?.rotation.id : undefined;
    return all.find(({ metadata }) => metadata.uid === id) ?? all.find((each) => each.status?.stage && !isOver(each));
  }

  async function follow(resource: CARotation | undefined): Promise<Progress> {
    const { uid, generation } = resource?.metadata ?? {};
    const { stage, turn, workers, observedGeneration } = resource?.status ?? {};
    // Orders from before the last change of the spec may be what that change was meant to stop.
    if (!resource || !uid || !stage || observedGeneration !== generation) return {};
    if (participant?.id !== uid) participant = new Participant(context, stages, uid);
    return await participant.advance(resource, { stage, turn, workers });
  }

  async function run(): Promise<Progress> {
    // A stage that can't be repaired must not stand in the way of an abort.
    const repair = await stages.keepWhole(readRotation(node.files)).then(
      (wait) => ({ wait }),
      (error: unknown) => ({ error }),
    );
    const progress = watch ? await follow(current(watch)) : {};
    if ("error" in repair) throw repair.error;
    return repair.wait ? { next: later(new Date(), 2 * SECOND) } : progress;
  }

  async function close(): Promise<void> {
    watch?.close();
    await stages.close();
  }

  return { name: "rotation", run, close, hasNews: () => watch?.hasNews === true };
}
