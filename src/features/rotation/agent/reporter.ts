// Reports a node's progress in one CARotation. It states only what the node has done, and what its files show.

import { formatTime, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { labelled } from "../../../core/trust/labels.ts";
import type { Metadata } from "../../../system/kube/resources.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { annotate, annotationOf, ownNode, progressOf } from "../cluster/peers.ts";
import { CA_ROTATIONS, type CARotation, type Report, ROTATION_REPORTS } from "../cluster/resources.ts";
import { offeredChanges, offeredSigners, UntrustedMessage, verifyOffer, verifySuccessor } from "../cluster/sealing.ts";
import {
  decodeProgress,
  encodeProgress,
  isProgressVerified,
  type NodeProgress,
  oldClusterCa,
  progressKeys,
} from "../cluster/signed-progress.ts";
import { messageKeyOf } from "../keys/jws.ts";
import { authorityOf } from "../node/start.ts";
import { hasReachedStage, hasRetired, isAbortStage } from "../plan/gate.ts";
import { observe } from "../plan/observation.ts";
import { CLUSTER_CA } from "../plan/targets.ts";
import { installedNewKey } from "./handover.ts";
import type { NodeReading } from "./machine.ts";

/**
 * A node can't read its report, so it writes it again this often while it is waited for. It checks its Node as often.
 */
const HEARTBEAT = 2 * MINUTE;
/** The interval between writes while the controller says that it has no valid report from this node. */
export const REPORT_RETRY_INTERVAL: number = 10 * SECOND;

export type ReportDetails = Pick<Report, "problem" | "waiting" | "offer" | "request" | "sealed" | "sealedFor">;

/** The value is absolute, so that a clock that is set back does not delay a write. */
const since = (time: number): number => Math.abs(Date.now() - time);

/** Whether the controller has no valid report from this node. */
export function isReportMissing({ status }: CARotation, name: string): boolean {
  const reason = status?.conditions?.[0]?.reason;
  return (reason === "NodesAbsent" || reason === "NodesUnverified") && status?.waitingFor?.includes(name) === true;
}

/**
 * Whether the rotation waits for this node. If its report overstates its progress, it is in no batch and not in
 * `waitingFor`. Then it is named only in the message, by the control-plane node that it blocks.
 */
function isAwaited({ status }: CARotation, name: string): boolean {
  if (status?.waitingFor?.includes(name)) return true;
  const [condition] = status?.conditions ?? [];
  return condition?.reason === "NodesHeld" && (condition.message ?? "").split(/[\s,:;()]+/).includes(name);
}

export class ProgressReporter {
  readonly #id: string;
  /** What was last written to the API, so that nothing is written twice. */
  #lastWritten: { readonly content: string; readonly uid: string | undefined; readonly at: number } | undefined;
  #checkedAt = 0;
  /** The node's own Node, as it was when the node was first found without state. */
  #found: { readonly own: Metadata | undefined } | undefined;

  constructor(id: string) {
    this.#id = id;
  }

  get hasReported(): boolean {
    return this.#lastWritten !== undefined;
  }

  /** `node.state` must belong to this rotation. Without a state, the files may show that nothing is left to do. */
  async progress(node: NodeReading, resource: CARotation): Promise<NodeProgress> {
    const [{ graph, state }, { spec, status }] = [node, resource];
    if (state) {
      this.#found = undefined;
      return progressOf(graph, state);
    }
    this.#found ??= { own: await node.api((client) => ownNode(client, graph)) };
    const { own } = this.#found;
    const changes = offeredChanges(status?.offer);
    const seen = observe(graph, changes, spec.ignore);
    const member = { name: nodeNameOf(graph), controlPlane: graph.apiServer !== undefined, status: { seen } };
    const isRotated = hasRetired(member, changes) && hasReachedStage(member, "retire", changes);
    if (node.untracked === this.#id) {
      if (!isRotated) return { seen };
      throw new KubetrustError("it lost its state before it could clean up", {
        fix: "run kubetrust rotate-ca --resume there, which says how to finish",
      });
    }
    if (isRotated) {
      await this.#requireRotated(graph, own, resource);
      return { stage: "retire", complete: true, ended: true, seen };
    }
    const isAborted = (spec.abort && isAbortStage(status?.stage)) || (await this.#wasAborted(graph, own, resource));
    const isWithdrawn = isAborted && hasReachedStage(member, "withdraw", changes);
    return isWithdrawn ? { stage: "withdraw", complete: true, ended: true, seen } : { seen };
  }

  /** Checks that the node was really rotated, since anyone can offer the keys that a node has had all along. */
  async #requireRotated(graph: NodeGraph, own: Metadata | undefined, resource: CARotation): Promise<void> {
    const { metadata, spec, status } = resource;
    const [offer = "", ca] = [status?.offer, authorityOf(graph, CLUSTER_CA).certificate.publicKey];
    await (spec.targets.includes(CLUSTER_CA)
      ? verifySuccessor(this.#id, offer, ca)
      : verifyOffer(this.#id, offer, [ca]));
    const annotation = own && annotationOf(own);
    const isSince = (time = ""): boolean => Date.parse(time) >= Date.parse(metadata.creationTimestamp ?? "");
    // A node that has had to rebuild its state knows the rotation by another id.
    const tookPart = annotation?.stage && (annotation.id === this.#id || isSince(annotation.at));
    if (!own || tookPart || isSince(own.creationTimestamp)) return;
    throw new UntrustedMessage("the offer in the API names keys that this node had before the rotation", {
      fix: "find out who wrote it, and make another CARotation",
    });
  }

  /** Whether a person has aborted the rotation on this node by hand, which the agent must not undo. */
  async #wasAborted(graph: NodeGraph, own: Metadata | undefined, { status }: CARotation): Promise<boolean> {
    const annotation = own && annotationOf(own);
    if (annotation?.id !== this.#id || annotation.stage !== "withdraw") return false;
    if (!own || !graph.apiServer || !status?.signedProgress) return true;
    const { token = "" } = annotation;
    const keys = [
      authorityOf(graph, CLUSTER_CA).certificate.publicKey,
      offeredSigners(status.offer)?.next ?? [],
    ].flat();
    return (
      decodeProgress(this.#id, own, token)?.stage === "withdraw" &&
      (await isProgressVerified(this.#id, own.name, token, keys))
    );
  }

  /** Writes the Node's annotation and then the report, if they have changed or may have been lost. */
  async publish(
    node: NodeReading,
    resource: CARotation,
    progress: NodeProgress,
    details: ReportDetails,
  ): Promise<void> {
    const [{ graph, state }, { status }, id] = [node, resource, this.#id];
    const name = nodeNameOf(graph);
    const content = JSON.stringify([progress, details, status?.signedProgress]);
    const rewriteInterval = isReportMissing(resource, name)
      ? REPORT_RETRY_INTERVAL
      : isAwaited(resource, name)
        ? HEARTBEAT
        : undefined;
    const isDue =
      content !== this.#lastWritten?.content ||
      (rewriteInterval !== undefined && since(this.#lastWritten.at) >= rewriteInterval);
    if (!isDue && since(this.#checkedAt) < HEARTBEAT) return;

    // After a failed write, it is unknown what the API holds.
    const lastWritten = this.#lastWritten;
    this.#lastWritten = lastWritten && { ...lastWritten, content: "" };
    const ownKeys = state ? progressKeys(graph, state.rotation) : [installedNewKey(graph, resource) ?? []].flat();
    const usable = ownKeys.length > 0 ? ownKeys : [messageKeyOf(oldClusterCa(graph)) ?? []].flat();
    const keys = graph.apiServer ? usable : [];
    const { uid, token } = await node.api(async (client) => {
      const own = await ownNode(client, graph);
      const annotation = own && annotationOf(own);
      const isAnnotated = progress.ended && annotation?.id === id && annotation.stage === progress.stage;
      // A worker needs an annotation only while it takes part. A worker that joined late has both CAs, and no stage.
      const hasPart = progress.stage ? !isAnnotated : progress.seen?.stores.some((ids) => ids.length > 1);
      const isWanted = graph.apiServer || hasPart;
      const annotated = own && isWanted ? await annotate(client, own, id, progress, keys) : undefined;
      return { uid: own?.uid, token: annotated?.token ?? (await encodeProgress(id, own ?? { name }, progress, keys)) };
    });
    this.#checkedAt = Date.now();
    if (!isDue && lastWritten && uid === lastWritten.uid) {
      this.#lastWritten = lastWritten;
      return;
    }
    const { stage, complete, ended } = progress;
    // The schema that goes with the controller of kubetrust 0.1.0 refuses these fields.
    const signed = status?.signedProgress ? { progress: token, heartbeatTime: formatTime(new Date()) } : {};
    const report: Report = { rotation: id, stage, complete, ended, ...signed, ...details };
    const { apiVersion, kind } = CA_ROTATIONS;
    const metadata = { name, ownerReferences: [{ apiVersion, kind, name: resource.metadata.name, uid: id }] };
    await node.api(
      (client) => client.apply(ROTATION_REPORTS, { metadata: labelled(metadata, "agent"), report }),
      "kubelet",
    );
    this.#lastWritten = { content, uid, at: Date.now() };
  }
}
