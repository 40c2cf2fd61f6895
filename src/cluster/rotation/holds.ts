// What must be true outside this node before it enters a stage.
import { formatTime, HOUR, later, MINUTE } from "../../input/duration.ts";
import type { NodeGraph } from "../../node/discover.ts";
import type { NodeFiles } from "../../node/files.ts";
import { type RotationState, rotatingNode } from "../../node/rotation/state.ts";
import { reloadDelay } from "../../trust/lifetime.ts";
import type { Notice } from "../../trust/plan.ts";
import { permits } from "../../trust/rotation/gate.ts";
import { holds, isLast, STANCES, type Stage } from "../../trust/rotation/model.ts";
import { ApiClient } from "../client.ts";
import { serverOf } from "../node-client.ts";
import { withApi } from "./api.ts";
import { clusterInfoCas, laggingCopy, legacyTokens } from "./copies.ts";
import { type Peer, peersOf } from "./peers.ts";

/** A kubelet refreshes a pod's token at 80% of its lifetime and after 24 hours at the latest; the pod then rereads it. */
const TOKEN_REFRESH = 24 * HOUR + 10 * MINUTE;
/** Enough for tokens of the default lifetime. A leaked key must not be accepted for a day for the sake of others. */
const USUAL_TOKEN_REFRESH = HOUR;

export interface Hold extends Notice {
  /** The nodes that are waited for. */
  readonly nodes?: readonly string[] | undefined;
  /** When it ends by itself, if that is known. */
  readonly until?: Date | undefined;
  /** It should end by itself within a minute or so. */
  readonly brief?: boolean | undefined;
  /** The option with which the user can end it. */
  readonly setting?: keyof HoldOptions | undefined;
}

export interface HoldOptions {
  /** Nodes, credentials and token Secrets that the user gives up. */
  readonly ignore?: readonly string[] | undefined;
  /** Ask nothing of the API. */
  readonly offline?: boolean | undefined;
  /** The user has given the new CA to the clients that are out of reach. */
  readonly clientsReady?: boolean | undefined;
  /** The time between the last node's switch and the old CA's retirement. */
  readonly settle?: number | undefined;
}

export function listed(names: readonly string[]): string {
  return names.length > 10 ? `${names.slice(0, 10).join(", ")} and ${names.length - 10} more` : names.join(", ");
}

export function stageOf({ report }: Peer, { rotation }: RotationState): Stage | undefined {
  return report?.id === rotation.id ? report.stage : undefined;
}

/** Why the node, which has completed `state.stage`, can't enter `stage` yet. `peers` are without the ignored ones. */
export async function holdBefore(
  node: NodeGraph,
  state: RotationState,
  stage: Stage,
  peers: readonly Peer[],
  options: HoldOptions,
): Promise<Hold | undefined> {
  const behind = peers.filter((peer) => !permits(stageOf(peer, state), stage)).map(({ name }) => name);
  if (behind.length > 0) return nodesHold(behind, stage);
  if (!node.apiServer) return isLast(stage) && !options.offline ? await workerHold(node, state, stage) : undefined;
  if (stage === "switch") return await switchHold(node, state, options);
  if (!isLast(stage)) return undefined;
  return (await tokenHold(node, state, stage, options)) ?? timeHold(node, state, peers, options);
}

function nodesHold(nodes: readonly string[], stage: Stage): Hold {
  const names = listed(nodes);
  if (stage === "revert")
    return {
      nodes,
      message: `${names} has retired the old CA, so the only way is forward`,
      fix: "kubetrust rotate-ca",
    };
  const [needed, command] =
    stage === "withdraw"
      ? ["gone back to the old signer", "--abort"]
      : stage === "switch"
        ? ["completed trust", "--from FILE"]
        : ["completed switch", ""];
  const handOver =
    stage === "switch" ? "kubetrust rotate-ca --export FILE here (--export-public for workers); then " : "";
  return {
    nodes,
    setting: "ignore",
    message: `the cluster has other nodes, and these have not ${needed}: ${names}`,
    fix: `${handOver}kubetrust rotate-ca${command && ` ${command}`} on each; then run this again. Give up a node with --ignore NAME`,
  };
}

/** A worker may read no other Node. The old CA leaves cluster-info only once every node has been seen to switch. */
async function workerHold(node: NodeGraph, { rotation }: RotationState, stage: Stage): Promise<Hold | undefined> {
  const [[kubelet], [succession]] = [node.clients, rotation.authorities];
  if (!kubelet || !succession) return undefined;
  // kubeadm lets only the anonymous user read it.
  const client = new ApiClient(serverOf(node, kubelet));
  const published = await clusterInfoCas(client).finally(() => client.close());
  if (published && !holds(published, succession[STANCES[stage].other])) return undefined;
  return {
    message: published
      ? `no control-plane node has completed ${stage} yet`
      : "the cluster has no cluster-info, which tells a worker how far the others are",
    fix: `complete ${stage} on the control plane, then run this again${published ? "" : " with --offline"}`,
  };
}

async function switchHold(node: NodeGraph, state: RotationState, options: HoldOptions): Promise<Hold | undefined> {
  const { rotation, notCrossSigned, running } = state;
  const cluster = rotation.authorities.find(({ name }) => name === "ca");
  const isUnbridged = cluster !== undefined && !cluster.next.crossSigned;
  if (isUnbridged && !rotation.compromised && !options.clientsReady) {
    return {
      setting: "clientsReady",
      message: `the old CA can't cross-sign the new one${notCrossSigned ? ` (${notCrossSigned})` : ""}, so clients that know only the old will fail from switch on`,
      fix: "restart the pods that use the API, and update kubeconfigs elsewhere; then run this again with --clients-ready",
    };
  }
  if (options.offline) return undefined;
  const withPods = isUnbridged && running.includes("kube-controller-manager");
  const lagging = await withApi(node, (client) => laggingCopy(client, rotation, "trust", withPods));
  return lagging ? { brief: true, message: `${lagging} does not hold the new CA yet` } : undefined;
}

async function tokenHold(
  node: NodeGraph,
  { rotation }: RotationState,
  stage: Stage,
  options: HoldOptions,
): Promise<Hold | undefined> {
  if (options.offline || !rotation.tokens) return undefined;
  const all = await withApi(node, (client) => legacyTokens(client, rotation, stage));
  const names = all.filter((name) => !options.ignore?.includes(name) && !options.ignore?.includes("legacy-tokens"));
  if (names.length === 0) return undefined;
  return {
    setting: "ignore",
    message: `these token Secrets are signed by the key that would go, and nothing refreshes them: ${listed(names)}`,
    fix: "delete and recreate each, and hand out its new token; or give them up with --ignore NAMESPACE/NAME, or --ignore legacy-tokens",
  };
}

function timeHold(
  node: NodeGraph,
  state: RotationState,
  peers: readonly Peer[],
  { settle }: HoldOptions,
): Hold | undefined {
  const { rotation, running, switchedAt } = state;
  if (switchedAt === undefined || (running.length === 0 && settle === undefined)) return undefined;
  // This node's own kubelet has restarted, which ended the connection to it. Those to other kubelets may be open still.
  const reachesOthers = peers.length > 0 && rotation.authorities.some(({ name }) => name === "ca");
  const [usual, why] = rotation.tokens
    ? [rotation.compromised ? USUAL_TOKEN_REFRESH : TOKEN_REFRESH, "pods may still hold tokens from the earlier key"]
    : [
        reachesOthers ? reloadDelay(node, node.apiServer?.kubeletClient ?? "") : 0,
        "connections may still use the earlier certificates",
      ];
  const others = peers.filter((peer) => peer.controlPlane && stageOf(peer, state) === state.stage);
  const last = Math.max(Date.parse(switchedAt), ...others.map(({ report }) => Number(report?.at)));
  const until = later(new Date(last), settle ?? usual);
  if (until <= new Date()) return undefined;
  return {
    until,
    setting: "settle",
    message: `${why} until ${formatTime(until)}`,
    fix: "run this again then, or shorten the wait with --settle DURATION",
  };
}

export async function holdAt(
  files: NodeFiles,
  state: RotationState,
  stage: Stage,
  options: HoldOptions,
): Promise<Hold | undefined> {
  if (stage === "trust") return undefined;
  const node = rotatingNode(files, state);
  // The way back must be open when the rotation itself has taken the API down.
  const peers = await peersOf(node, options).catch((error: unknown) => {
    if (stage === "revert" && !(state.stage === "switch" && state.completedAt)) return [];
    throw error;
  });
  return holdBefore(node, state, stage, peers, options);
}

/** kubeadm-config is the whole cluster's, so its signing flag goes back only when no node needs it. */
export async function holdAtEnd(
  files: NodeFiles,
  state: RotationState,
  options: HoldOptions,
): Promise<Hold | undefined> {
  const nodes = (await peersOf(rotatingNode(files, state), options))
    .filter((peer) => peer.controlPlane && !isLast(stageOf(peer, state) ?? state.stage))
    .map(({ name }) => name);
  if (nodes.length === 0) return undefined;
  return {
    nodes,
    message: `${state.stage} is complete here, but not on ${listed(nodes)}`,
    fix: "complete it there, then run this once more to tidy up",
  };
}
