// How nodes that are rotated by hand learn of each other: each notes its stage on its own Node object.

import { hostname } from "node:os";
import { KubetrustError, messageOf } from "../../input/errors.ts";
import type { NodeGraph } from "../../node/discover.ts";
import { kubeletCredential, nodeNameOf } from "../../node/kubelet-identity.ts";
import type { RotationState } from "../../node/rotation/state.ts";
import { flagOf } from "../../node/static-pod.ts";
import { isLast, STANCES, type Stage } from "../../trust/rotation/model.ts";
import type { ApiClient } from "../client.ts";
import { type Metadata, type Resource, resource } from "../resources.ts";
import { withApi } from "./api.ts";
import type { HoldOptions } from "./holds.ts";

export const NODES: Resource = resource("v1", "Node");
const ANNOTATION = "kubetrust.dev/rotation";
const ROLES = ["control-plane", "master"].map((role) => `node-role.kubernetes.io/${role}`);

/** Another node of the cluster. */
export interface Peer {
  readonly name: string;
  readonly controlPlane: boolean;
  /** The last stage that it has completed, of which rotation, and when. */
  readonly report?: { readonly id: string; readonly stage: Stage; readonly at: Date } | undefined;
}

/** A kubelet may not set these labels on its own Node. */
export function isControlPlane({ labels = {} }: Metadata): boolean {
  return ROLES.some((role) => role in labels);
}

function ownName(node: NodeGraph): string {
  return kubeletCredential(node) ? nodeNameOf(node) : hostname().toLowerCase();
}

function reportIn({ annotations }: Metadata): Peer["report"] {
  const [id = "", stage = "", at = ""] = annotations?.[ANNOTATION]?.split(" ") ?? [];
  return Object.hasOwn(STANCES, stage) && Date.parse(at) ? { id, stage: stage as Stage, at: new Date(at) } : undefined;
}

/** What this node last noted, which outlasts its own state. */
export async function ownReport(client: ApiClient, node: NodeGraph): Promise<Peer["report"]> {
  const own = await client.get(NODES, { name: ownName(node) });
  return own && reportIn(own.metadata);
}

/** The other etcd members in the node's manifest, and with a `client` the other Nodes. */
export async function listPeers(node: NodeGraph, client: ApiClient | undefined): Promise<Peer[]> {
  const etcd = node.pods.get("etcd");
  const own = [ownName(node), flagOf(etcd, "name")];
  const members = (flagOf(etcd, "initial-cluster") ?? "").split(",").map((member) => member.replace(/=.*/, ""));
  const peers = new Map<string, Peer>(members.filter(Boolean).map((name) => [name, { name, controlPlane: true }]));
  const registered = new Map<string, Peer>();
  for await (const { items } of client?.pages(NODES, { metadataOnly: true }) ?? []) {
    for (const { metadata } of items) {
      const [name, report] = [metadata.name, reportIn(metadata)];
      registered.set(name, { name, controlPlane: peers.has(name) || isControlPlane(metadata), report });
    }
  }
  // A manifest goes on naming a member that has left, so where there are Nodes, they say who is there.
  return [...(registered.size > 0 ? registered : peers).values()].filter(({ name }) => !own.includes(name));
}

export async function reportStage(
  client: ApiClient,
  node: NodeGraph,
  { rotation, stage, completedAt }: Pick<RotationState, "stage" | "completedAt"> & { rotation: { id: string } },
): Promise<void> {
  const name = ownName(node);
  const value = `${rotation.id} ${stage} ${completedAt}`;
  const own = await client.get(NODES, { name });
  if (!own || own.metadata.annotations?.[ANNOTATION] === value) return;
  await client.mergePatch(NODES, own.metadata, { metadata: { annotations: { [ANNOTATION]: value } } });
}

/** The other nodes, but for those that the user gives up. A worker can't see any. */
export async function peersOf(node: NodeGraph, { offline, ignore }: HoldOptions): Promise<Peer[]> {
  if (!node.apiServer) return [];
  try {
    const peers = offline ? await listPeers(node, undefined) : await withApi(node, (client) => listPeers(node, client));
    return peers.filter(({ name }) => !ignore?.includes(name));
  } catch (cause) {
    throw new KubetrustError(`cannot tell whether the cluster has other nodes: ${messageOf(cause)}`, {
      cause,
      fix: "bring the API server up (for an expired CA: kubetrust rotate-ca --extend), or vouch for the other nodes with --offline",
    });
  }
}

export function requireOnlyOne(peers: readonly Peer[], { rotation }: RotationState): void {
  const other = peers.find(({ report }) => report && report.id !== rotation.id && !isLast(report.stage));
  if (!other) return;
  throw new KubetrustError(
    `${other.name} is already in rotation ${other.report?.id}, and all nodes need the same new CA`,
    {
      fix: "run kubetrust rotate-ca --export FILE there, and kubetrust rotate-ca --from FILE here",
    },
  );
}
