// Drives CARotations. The controller holds no key: it reads the nodes' reports, and says whose turn it is.
import { keyOf } from "../../cluster/informer.ts";
import type { ApiObject } from "../../cluster/resources.ts";
import { isControlPlane, NODES } from "../../cluster/rotation/peers.ts";
import {
  CA_ROTATIONS,
  type CARotation,
  type CARotationReport,
  isOver,
  ROTATION_REPORTS,
  type RotationStatus,
} from "../../cluster/rotation/resources.ts";
import { assess, conditionsOf, queuedBehind } from "./ca-rotation-status.ts";
import { Declarations, type Declared } from "./declared.ts";
import type { Context, Reconciler, Work } from "./reconciler.ts";

type Stored = CARotation & Declared<CARotation["spec"], RotationStatus>;

/** Every agent hears each change of status, so reports are gathered for this many milliseconds a node. */
const GATHERING = 1;

export const caRotations: Reconciler = { name: "CARotation", start };

function start(context: Context): Work {
  const rotations = new Declarations<Stored>(context, CA_ROTATIONS, undefined);
  const reports = context.inform<CARotationReport>(ROTATION_REPORTS);
  const nodes = context.inform(NODES, {
    metadataOnly: true,
    keep: ({ metadata }): ApiObject => ({ metadata: { ...metadata, annotations: undefined } }),
  });
  const unfinished = (): Stored[] => rotations.informer.values().filter((each) => !isOver(each));
  let [size, isGathering] = [0, false];

  function wake(): void {
    if (isGathering) return;
    isGathering = true;
    const enqueue = (): void => {
      isGathering = false;
      for (const { metadata } of unfinished()) context.enqueue(keyOf(metadata));
    };
    setTimeout(enqueue, size * GATHERING).unref();
  }

  reports.subscribe(wake);
  nodes.subscribe((current, previous) => {
    size += Number(!previous) - Number(!current);
    if (!current || !previous || isControlPlane(current.metadata) !== isControlPlane(previous.metadata)) wake();
  });
  rotations.informer.subscribe((current) => (!current || isOver(current)) && wake());

  async function reconcile(key: string): Promise<undefined> {
    const rotation = rotations.get(key);
    if (!rotation || isOver(rotation)) return;
    const rank = ({ status, metadata }: Stored): string =>
      `${status?.stage ? 0 : 1} ${metadata.creationTimestamp} ${metadata.name}`;
    const first = unfinished().reduce((best, each) => (rank(each) < rank(best) ? each : best), rotation);
    const assessment = first === rotation ? assess(rotation, nodes.values(), reports.values()) : queuedBehind(first);
    const { status, message } = assessment;
    const { generation } = rotation.metadata;
    const conditions = conditionsOf(assessment, generation, rotation.status?.conditions ?? []);
    await rotations.store(rotation, { ...status, observedGeneration: generation, conditions });
    if (status.state === rotation.status?.state && status.stage === rotation.status?.stage) return;
    await context.events.record(rotation, status.state === "Held" ? "Warning" : "Normal", assessment.reason, message);
  }

  return { keys: () => rotations.keys(), reconcile };
}
