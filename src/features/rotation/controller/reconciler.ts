// Drives CARotations. The controller holds no key: it reads the nodes' reports, and assigns the node that acts next.
import type { KeyObject } from "node:crypto";
import { SECOND } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import { ApiError, isConflict } from "../../../system/kube/client.ts";
import { keyOf } from "../../../system/kube/informer.ts";
import { type ApiObject, CONFIG_MAPS, type ConfigMap, NODES } from "../../../system/kube/resources.ts";
import { AUTHENTICATION } from "../../../system/node/cluster-steps.ts";
import { type CustomResourceObject, CustomResourceStore } from "../../../system/runtime/controller/declared.ts";
import type { ReconcileHandler, Reconciler, ReconcilerContext } from "../../../system/runtime/controller/reconciler.ts";
import { isControlPlane } from "../cluster/peers.ts";
import {
  activeRotation,
  CA_ROTATIONS,
  type CARotation,
  type CARotationReport,
  isOver,
  ROTATION_REPORTS,
  type RotationStatus,
} from "../cluster/resources.ts";
import { readReports } from "./reports.ts";
import { type Assessment, assess, conditionsOf, queuedBehind, unassessed } from "./status.ts";

type Stored = CustomResourceObject<CARotation["spec"], Omit<RotationStatus, "conditions">>;

/** A deadline that passes causes no watch event, so poll for it. */
const DEADLINE_CHECK = 15 * SECOND;
/** Every agent receives each change of status, so reports are debounced for this many milliseconds per node. */
const DEBOUNCE_PER_NODE = 1;

export const caRotations: Reconciler = { name: "CARotation", start };

function start(context: ReconcilerContext): ReconcileHandler {
  const rotations = new CustomResourceStore<Stored>(context, CA_ROTATIONS, undefined);
  const reports = context.inform<CARotationReport>(ROTATION_REPORTS);
  const nodes = context.inform(NODES, {
    metadataOnly: true,
    keep: ({ metadata }): ApiObject => ({ metadata: { ...metadata, annotations: undefined } }),
  });
  const unfinished = (): Stored[] => rotations.informer.values().filter((each) => !isOver(each));
  let [size, isDebouncing] = [0, false];

  function wake(): void {
    if (isDebouncing) return;
    isDebouncing = true;
    const enqueue = (): void => {
      isDebouncing = false;
      for (const { metadata } of unfinished()) context.enqueue(keyOf(metadata));
    };
    setTimeout(enqueue, size * DEBOUNCE_PER_NODE).unref();
  }

  reports.subscribe(wake);
  nodes.subscribe((current, previous) => {
    size += Number(!previous) - Number(!current);
    const [now, before] = [current?.metadata, previous?.metadata];
    if (!now || !before || now.uid !== before.uid || isControlPlane(now) !== isControlPlane(before)) wake();
  });
  rotations.informer.subscribe((current) => (!current || isOver(current)) && wake());

  async function clusterKeys(): Promise<KeyObject[]> {
    const pem = (await context.client.get<ConfigMap>(CONFIG_MAPS, AUTHENTICATION))?.data?.["client-ca-file"];
    return parseCertificates(pem ?? "", `ConfigMap ${keyOf(AUTHENTICATION)}`).map(({ publicKey }) => publicKey);
  }

  async function assessActive(rotation: Stored): Promise<Assessment> {
    const assessWithNodes = async (all: readonly ApiObject[]): Promise<Assessment> =>
      assess(context.client, rotation, await readReports(rotation, all, reports.values(), clusterKeys), new Date());
    const assessment = await assessWithNodes(nodes.values());
    if (assessment.status.state !== "Rotated" && assessment.status.state !== "Aborted") return assessment;
    // The end is final, so it is confirmed with a fresh list of Nodes, in case the watch lags.
    return await assessWithNodes((await context.client.list(NODES, { metadataOnly: true })).items);
  }

  async function reconcileOne(key: string): Promise<number | undefined> {
    const rotation = rotations.get(key);
    if (!rotation || isOver(rotation)) return undefined;
    const active = activeRotation(unfinished()) ?? rotation;
    const { generation } = rotation.metadata;
    let [assessment, observedGeneration] = [queuedBehind(active), generation];
    try {
      if (active === rotation) assessment = await assessActive(rotation);
    } catch (error) {
      if (!(error instanceof InputError || (error instanceof ApiError && error.status === 403))) throw error;
      // Agents act on an assignment only if it is for the current generation, and the last one may not be.
      [assessment, observedGeneration] = [unassessed(error), rotation.status?.observedGeneration];
    }
    const { status, reason, message } = assessment;
    const before = rotation.status?.conditions ?? [];
    const fields = {
      ...status,
      observedGeneration,
      conditions: conditionsOf(assessment, generation, before),
    };
    try {
      // A controller that has lost its leadership must not restore an older assignment.
      await rotations.store(rotation, fields, { ifUnchanged: true });
    } catch (error) {
      if (isConflict(error)) return SECOND;
      throw error;
    }
    if (reason !== before[0]?.reason || status.stage !== rotation.status?.stage)
      await context.events.record(rotation, status.state === "Held" ? "Warning" : "Normal", reason, message);
    return status.state === "Rotated" || status.state === "Aborted" ? undefined : DEADLINE_CHECK;
  }

  /** Passes run one at a time, so that two rotations that are created together don't both start. */
  let passes: Promise<unknown> = Promise.resolve();
  function reconcile(key: string): Promise<number | undefined> {
    const pass = passes.then(() => reconcileOne(key));
    passes = pass.catch(() => undefined);
    return pass;
  }

  return { keys: () => rotations.keys(), reconcile };
}
