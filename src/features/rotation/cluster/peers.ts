// Nodes learn of each other's progress from an annotation that each node writes on its own Node.
//
// The annotation has four fields, separated by spaces: the rotation's id, the last stage that the node has completed,
// when that was, and the token of signed-progress.ts. kubetrust 0.1.0 writes and reads only the first three.

import type { KeyObject } from "node:crypto";
import { hostname } from "node:os";
import { isDeepStrictEqual } from "node:util";
import { formatTime } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { BACKDATING } from "../../../core/issuance/lifetime.ts";
import { CONTROL_PLANE_LABELS } from "../../../core/trust/labels.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { type Metadata, NODES } from "../../../system/kube/resources.ts";
import { kubeletCredential, nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { type MessageKey, publicKeyOf } from "../keys/jws.ts";
import type { RotationState } from "../node/state.ts";
import type { RotationMember } from "../plan/gate.ts";
import { isFinalStage, type Rotation, type Stage } from "../plan/model.ts";
import { keyChangesOf, observe } from "../plan/observation.ts";
import { type NodeAccess, withApi } from "./api.ts";
import type { HoldOptions } from "./hold.ts";
import {
  decodeProgress,
  encodeProgress,
  isProgressVerified,
  type NodeProgress,
  newKeyIdOf,
  progressKeys,
  stageNamed,
} from "./signed-progress.ts";

const ANNOTATION = "kubetrust.dev/rotation";

/** A Node's annotation. Anyone who may patch the Node may have written it. */
export interface Annotation {
  readonly id: string;
  /** The last stage that the node has completed, if any. */
  readonly stage: Stage | undefined;
  readonly at: string;
  readonly token: string | undefined;
}

/** Another node of the cluster. */
export interface Peer {
  readonly name: string;
  readonly uid?: string | undefined;
  readonly controlPlane: boolean;
  readonly annotation?: Annotation | undefined;
}

/** A peer, with the part of its annotation that can be trusted. */
export interface CheckedPeer extends RotationMember {
  readonly status?: NodeProgress | undefined;
  /** The peer is a control-plane node whose annotation lacks a valid signature. */
  readonly isUnproven?: boolean | undefined;
}

/** A kubelet may not set these labels on its own Node. */
export function isControlPlane({ labels = {} }: Metadata): boolean {
  return CONTROL_PLANE_LABELS.some((label) => label in labels);
}

export function ownName(node: NodeGraph): string {
  return kubeletCredential(node) ? nodeNameOf(node) : hostname().toLowerCase();
}

export function annotationOf({ annotations }: Metadata): Annotation | undefined {
  const [id, stage, at = "", token] = annotations?.[ANNOTATION]?.split(" ") ?? [];
  return id && Date.parse(at) ? { id, stage: stageNamed(stage), at, token } : undefined;
}

export async function ownNode(client: ApiClient, node: NodeGraph): Promise<Metadata | undefined> {
  return (await client.get(NODES, { name: ownName(node) }))?.metadata;
}

/** The other etcd members in the node's manifest, and with a `client` the other Nodes. */
async function listPeers(node: NodeGraph, client: ApiClient | undefined): Promise<Peer[]> {
  const etcd = node.pods.get("etcd");
  const own = [ownName(node), flagOf(etcd, "name")];
  const members = (flagOf(etcd, "initial-cluster") ?? "").split(",").map((member) => member.replace(/=.*/, ""));
  const peers = new Map<string, Peer>(members.filter(Boolean).map((name) => [name, { name, controlPlane: true }]));
  const registered = new Map<string, Peer>();
  for await (const { items } of client?.pages(NODES, { metadataOnly: true }) ?? []) {
    for (const { metadata } of items) {
      const { name, uid } = metadata;
      const controlPlane = peers.has(name) || isControlPlane(metadata);
      registered.set(name, { name, uid, controlPlane, annotation: annotationOf(metadata) });
    }
  }
  // A manifest still names a member that has left, so the Nodes take precedence if there are any.
  return [...(registered.size > 0 ? registered : peers).values()].filter(({ name }) => !own.includes(name));
}

/** The other nodes, except those that the user ignores. A worker can't see any. */
export async function peersOf(
  node: NodeGraph,
  { offline, ignore }: HoldOptions,
  api: NodeAccess["api"] = (use) => withApi(node, use),
): Promise<Peer[]> {
  if (!node.apiServer) return [];
  try {
    const peers = offline ? await listPeers(node, undefined) : await api((client) => listPeers(node, client));
    return peers.filter(({ name }) => !ignore?.includes(name));
  } catch (cause) {
    throw new KubetrustError(`cannot tell whether the cluster has other nodes: ${messageOf(cause)}`, {
      cause,
      fix: "bring the API server up (for an expired CA: kubetrust rotate-ca --extend), or skip the check of the other nodes with --offline",
    });
  }
}

export function requireNoOtherRotation(peers: readonly Peer[], { rotation }: RotationState): void {
  const other = peers.find(
    ({ controlPlane, annotation }) =>
      controlPlane && annotation?.stage && annotation.id !== rotation.id && !isFinalStage(annotation.stage),
  );
  if (!other) return;
  throw new KubetrustError(
    `${other.name} is already in rotation ${other.annotation?.id}, and all nodes need the same new CA`,
    {
      fix: "run kubetrust rotate-ca --export FILE there, and kubetrust rotate-ca --from FILE here",
      failure: "rotation-in-progress",
    },
  );
}

/** A signature by one of `keys` proves that the peer is a control-plane node, whether or not it has the label. */
export async function checkPeer(peer: Peer, rotation: Rotation, keys: readonly KeyObject[]): Promise<CheckedPeer> {
  const { name, controlPlane, annotation } = peer;
  if (!annotation) return { name, controlPlane };
  const { id, stage, at, token } = annotation;
  const claimed = decodeProgress(id, peer, token);
  if (id !== rotation.id && claimed?.newKey !== newKeyIdOf(rotation)) return { name, controlPlane };
  if (claimed && token && (await isProgressVerified(id, name, token, keys)))
    return { name, controlPlane: true, status: claimed };
  if (controlPlane && rotation.signedProgress) return { name, controlPlane, isUnproven: true };
  const named = stage && { stage, complete: true, completedAt: at, hasSwitched: stage === "switch" };
  return { name, controlPlane, status: token === undefined ? named : claimed };
}

/** Whether a time can have come from a clock that was right. */
export function isPlausible(time: string | undefined, now: Date): time is string {
  return time !== undefined && Date.parse(time) <= now.getTime() + BACKDATING;
}

/** What a node with this state has done, and what its files show. */
export function progressOf(node: NodeGraph, state: RotationState): NodeProgress {
  const { rotation, stage, completedAt, switchedAt, ignore } = state;
  return {
    stage,
    complete: completedAt !== undefined,
    hasSwitched: switchedAt !== undefined || stage === "switch",
    completedAt,
    newKey: newKeyIdOf(rotation),
    seen: observe(node, keyChangesOf(rotation), ignore),
  };
}

/**
 * Writes the progress to the node's own Node, unless it is there already, and returns what the Node then holds. A time
 * in the future is replaced, once, by the current time, so that a wait which counts from it ends.
 */
export async function annotate(
  client: ApiClient,
  own: Metadata,
  id: string,
  progress: NodeProgress,
  keys: readonly MessageKey[],
): Promise<{ readonly progress: NodeProgress; readonly token: string }> {
  const [now, stored] = [new Date(), annotationOf(own)];
  const before = stored?.id === id ? stored : undefined;
  const isVerified =
    keys.length === 0 || (await isProgressVerified(id, own.name, before?.token ?? "", keys.map(publicKeyOf)));
  const earlier = isVerified ? decodeProgress(id, own, before?.token) : undefined;
  const times = [progress.completedAt, earlier?.stage === progress.stage ? earlier?.completedAt : undefined];
  const completedAt = progress.complete ? (times.find((at) => isPlausible(at, now)) ?? formatTime(now)) : undefined;
  const stated = { ...progress, completedAt };
  // Progress that has not changed needs no signature, so a node can still report while its signer is away.
  const unsigned = await encodeProgress(id, own, stated, undefined);
  if (before?.token && isDeepStrictEqual(earlier, decodeProgress(id, own, unsigned)))
    return { progress: stated, token: before.token };
  const token = await encodeProgress(id, own, stated, keys);
  // In the middle of a stage, the plain fields still name the last stage that was completed.
  const last = progress.stage && (earlier || !before?.token) ? before : undefined;
  const [stage = "none", at = formatTime(now)] = completedAt ? [stated.stage, completedAt] : [last?.stage, last?.at];
  await client.mergePatch(NODES, own, { metadata: { annotations: { [ANNOTATION]: `${id} ${stage} ${at} ${token}` } } });
  return { progress: stated, token };
}

/** Annotates the node's own Node, if it has one, with the state. `next` is a stage that it is about to enter. */
export async function reportStage(
  client: ApiClient,
  node: NodeGraph,
  state: RotationState,
  next?: Stage,
): Promise<NodeProgress | undefined> {
  const { rotation } = state;
  const own = await ownNode(client, node);
  const progress = { ...progressOf(node, state), ...(next && { stage: next, complete: false }) };
  const keys = node.apiServer ? progressKeys(node, rotation) : [];
  return own && (await annotate(client, own, rotation.id, progress, keys)).progress;
}
