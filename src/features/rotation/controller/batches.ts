// Advances a CARotation's workers from one batch to the next. It reads the inputs for the rules in plan/batches.ts.

import { type BatchBlocker, batchSize, type ServiceEndpoints, STATUS_LAG } from "../../../core/base/batches.ts";
import { type ApiClient, ApiError } from "../../../system/kube/client.ts";
import { podsOn, serviceEndpoints } from "../../../system/kube/workloads.ts";
import type { CARotation } from "../cluster/resources.ts";
import { offeredChanges } from "../cluster/sealing.ts";
import {
  awaitPods,
  awaitRestarts,
  type Batch,
  type BatchContext,
  type BatchStep,
  batchCandidates,
  nextBatch,
  withUnreadyPods,
} from "../plan/batches.ts";
import { isAbortStage } from "../plan/gate.ts";
import { planProgress, type RotationProgress } from "../plan/progress.ts";
import { isSilent, type ReportReading } from "./reports.ts";

export interface BatchedProgress extends RotationProgress {
  readonly obstacles: readonly BatchBlocker[];
}

/** `client` is used only while a batch ends or begins. */
export async function planInBatches(
  client: ApiClient,
  rotation: CARotation,
  reading: ReportReading,
  now: Date,
): Promise<BatchedProgress> {
  const { spec, status: before } = rotation;
  const { members, departed, offer, signedProgress } = reading;
  const view = { members, departed, changes: offeredChanges(offer), turn: before?.turn };
  if (!signedProgress) return { ...planProgress(view, spec), obstacles: [] };

  const workers = new Map(members.filter(({ controlPlane }) => !controlPlane).map((each) => [each.name, each]));
  // A worker that has left the cluster, or is ignored, is removed from the batch.
  const nodes = before?.batch?.nodes.filter((name) => workers.has(name)) ?? [];
  const isOpen = (before?.batch?.nodes.length ?? 0) > 0;
  let progress = planProgress({ ...view, hasOpenBatch: isOpen }, spec);
  const due = progress.dueWorkers.map((name) => {
    const worker = workers.get(name);
    return { name, hasReported: worker?.status !== undefined, isHeld: !!worker?.problem && !isSilent(worker, now) };
  });
  const context: BatchContext = { stage: progress.workers, due, isAborted: isAbortStage(progress.stage), now };
  // An abort continues even if the controller lacks an RBAC permission.
  const ignoreForbiddenInAbort = (error: unknown): never[] => {
    if (context.isAborted && error instanceof ApiError && error.status === 403) return [];
    throw error;
  };
  const ignored = new Set(spec.ignore);

  let step: BatchStep = { batch: { ...before?.batch, nodes }, obstacles: [] };
  if (isOpen) {
    const batch = awaitRestarts(step.batch, context);
    if (!batch.restartTime) return { ...progress, batch, obstacles: [] };
    const pods = (await podsOn(client, nodes).catch(ignoreForbiddenInAbort)).filter(
      ({ name }) => !ignored.has(`pod/${name}`),
    );
    step = awaitPods(batch, pods, context);
    if (step.batch.nodes.length > 0) return { ...progress, ...step };
    progress = planProgress(view, spec);
  }

  const isDue = new Set(progress.dueWorkers);
  const passedOver = step.batch.passedOver?.filter((name) => isDue.has(name));
  const last: Batch = { ...step.batch, passedOver: passedOver?.length ? passedOver : undefined };
  if (progress.turn || batchCandidates(last, due).flat().length === 0) {
    // Without a batch, agents that come back after the end may catch up at once.
    const batch = progress.state === "ended" ? undefined : { nodes: [], passedOver: last.passedOver };
    return { ...progress, batch, obstacles: [] };
  }
  const services = reliableEndpoints(
    await serviceEndpoints(client).catch(ignoreForbiddenInAbort),
    reading,
    ignored,
    now,
  );
  const { batch, obstacles } = nextBatch(last, batchSize(workers.size, spec.maxUnavailable), services, context);
  return {
    ...progress,
    batch: withUnreadyPods(batch, await podsOn(client, batch.nodes).catch(ignoreForbiddenInAbort)),
    obstacles,
  };
}

/**
 * Leaves out the ignored Services, and the unready endpoints of ignored nodes. An endpoint does not count as ready if
 * its control-plane node has only just restarted its kubelet.
 */
function reliableEndpoints(
  services: readonly ServiceEndpoints[],
  { members }: ReportReading,
  ignored: ReadonlySet<string>,
  now: Date,
): ServiceEndpoints[] {
  const isRecent = (time = ""): boolean => Math.abs(now.getTime() - Date.parse(time)) < STATUS_LAG;
  const restarted = new Set(
    members.filter(({ controlPlane, status }) => controlPlane && isRecent(status?.completedAt)).map(({ name }) => name),
  );
  return services
    .filter(({ name }) => !ignored.has(`service/${name}`))
    .map(({ name, nodes, ready }) => ({
      name,
      nodes: new Set([...nodes].filter((node) => ready.has(node) || !ignored.has(node))),
      ready: new Set([...ready].filter((node) => !restarted.has(node))),
    }));
}
