// Cluster API's part in each stage of a control-plane node, and in the end of its rotation.
//
// The Secrets change before the node does. The gate has by then shown that every node is ready for the stage, so a
// machine that is made from them fits the nodes on both sides of it.
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import type { ClusterObjects, Served } from "../../../system/kube/cluster-api/objects.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { clearStaleExpiry, type ExpiryResult } from "../../../system/node/cluster-api/expiry.ts";
import { type Management, withManagement } from "../../../system/node/cluster-api/management.ts";
import type { HoldOptions } from "../cluster/hold.ts";
import type { RotationState } from "../node/state.ts";
import { isFinalStage } from "../plan/model.ts";
import { ofClusterCa } from "../plan/targets.ts";
import { followStage } from "./follow.ts";
import {
  mustPauseCluster,
  pauseCluster,
  pauseControlPlane,
  resumeCluster,
  resumeOwnPause,
  thenResume,
} from "./pauses.ts";

/** This entry in `ignore` leaves the management cluster as it is. */
export const CLUSTER_API = "cluster-api";

interface Options extends Pick<HoldOptions, "ignore" | "offline"> {
  readonly progress?: ((message: string) => void) | undefined;
}

/** The management cluster that follows this node's rotation, if any. */
export function followerOf({ management }: RotationState, { ignore }: Options): Management | undefined {
  return ignore?.includes(CLUSTER_API) ? undefined : management;
}

/** Returns undefined after a failure, which is only reported. */
async function attempt<T>(what: string, { progress }: Options, use: () => Promise<T>): Promise<T | undefined> {
  try {
    return await use();
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    progress?.(`${what}: ${error.message}`);
    return undefined;
  }
}

/** Adds the way out to a failure that stops the rotation. */
function withWayOut(error: unknown): never {
  if (!(error instanceof KubetrustError)) throw error;
  const fix = `${error.fix ?? "correct that"}, and resume the rotation; or leave its Secrets unchanged by ignoring ${CLUSTER_API}`;
  throw new KubetrustError(`cannot update Cluster API for the rotation: ${error.message}`, { cause: error, fix });
}

async function follow(objects: ClusterObjects, node: NodeGraph, state: RotationState, options: Options): Promise<void> {
  for (const name of await followStage(objects, node, state)) options.progress?.(`updated ${name}`);
}

/** Runs `apply`, which carries out the node's `plan` for the stage that `state` has begun. Needs the node's lock. */
export async function withClusterApi<T>(
  node: NodeGraph,
  state: RotationState,
  plan: Plan,
  options: Options,
  apply: () => Promise<T>,
): Promise<T> {
  const [{ management, stage, rotation }, { progress }] = [state, options];
  if (!management) return await apply();
  const resume = (objects: ClusterObjects): Promise<void> => resumeCluster(objects, node, progress);
  if (!followerOf(state, options)) {
    // An earlier run may have been killed while the Cluster was paused.
    await attempt("Cluster API was not reached", options, () => withManagement(node, management, resume, 0));
    return await apply();
  }
  const begin = (): Promise<{ readonly paused: Served | undefined }> =>
    withManagement(node, management, async (objects) => {
      let paused: Served | undefined;
      try {
        if (!isFinalStage(stage)) await pauseControlPlane(objects, node, rotation, progress);
        await follow(objects, node, state, options);
        if (mustPauseCluster(node, plan)) paused = await pauseCluster(objects, node, progress);
        return { paused };
      } finally {
        if (!paused) await resume(objects);
      }
    });
  // Neither a repair nor going back to the old signer cuts the management cluster off, so they do not wait for it.
  // An offline abort may, but it is what brings back a cluster that manages itself.
  const mayGoOn = state.completedAt !== undefined || stage === "revert" || (stage === "withdraw" && options.offline);
  const begun = await (mayGoOn ? attempt("Cluster API was not updated", options, begin) : begin().catch(withWayOut));
  const result = await (begun?.paused ? thenResume(node, management, begun.paused, progress, apply) : apply());
  // From switch on the API server has a new certificate. Later stages check again, in case this one could not.
  if (begun && ofClusterCa(rotation.authorities) && stage !== "prepare" && stage !== "trust") {
    const clear = (): Promise<ExpiryResult> => clearStaleExpiry(rediscover(node), management);
    const expiry = await attempt("Cluster API's expiry annotation was not cleared", options, clear);
    for (const { message } of expiry?.warnings ?? []) progress?.(message);
  }
  return result;
}

/**
 * Brings the Secrets to the last stage and ends every pause. The node keeps its state until this has worked, as nothing
 * could do it later. Needs the node's lock. Returns what was left undone.
 */
export async function endInClusterApi(node: NodeGraph, state: RotationState, options: Options): Promise<string[]> {
  const { management } = state;
  const isIgnored = options.ignore?.includes(CLUSTER_API);
  const left = isIgnored && node.apiServer ? ["Cluster API's Secrets were ignored, and may hold other keys"] : [];
  if (!management) return left;
  const end = (): Promise<boolean> =>
    withManagement(node, management, async (objects) => {
      if (!isIgnored) await follow(objects, node, state, options);
      await resumeCluster(objects, node, options.progress);
      await resumeOwnPause(objects, await objects.controlPlane(), options.progress);
      return true;
    });
  const hasEnded = isIgnored
    ? await attempt("Cluster API was not reached", options, end)
    : await end().catch(withWayOut);
  const doctor = `kubetrust doctor secret:${management.namespace}/${management.name}-ca`;
  return hasEnded ? left : [...left, `Cluster API may still be paused; against the management cluster, run: ${doctor}`];
}
