// What must be true outside this node before it enters a stage.

import { formatTime, HOUR, later, MINUTE } from "../../core/base/duration.ts";
import { reloadDelay } from "../../core/issuance/lifetime.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import { ApiClient } from "../../system/kube/client.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { serverOf } from "../../system/node/api-client.ts";
import { accessOf, type NodeAccess } from "./cluster/api.ts";
import { clusterInfoCas, laggingCopy, legacyTokens } from "./cluster/copies.ts";
import type { Hold, HoldOptions } from "./cluster/hold.ts";
import { listed } from "./cluster/hold.ts";
import { type CheckedPeer, checkPeer, isPlausible, peersOf, progressOf, reportStage } from "./cluster/peers.ts";
import { progressVerifiers } from "./cluster/signed-progress.ts";
import { STALE_TOKENS, staleTokenHold } from "./cluster/stale-tokens.ts";
import { joiningHold, managementDelay } from "./cluster-api/holds.ts";
import { etcdHold } from "./etcd/holds.ts";
import { signingAgentHold } from "./keys/request-signing.ts";
import { type RotationState, rotatingNode } from "./node/state.ts";
import { blockers, hasReachedStage, hasRetired, isAbortStage, unfinishedControlPlanes } from "./plan/gate.ts";
import { containsCa, isFinalStage, type Rotation, STAGE_RULES, type Stage, targetsOf } from "./plan/model.ts";
import { keyChangesOf } from "./plan/observation.ts";
import { CLUSTER_CA, ETCD_CA, ofClusterCa } from "./plan/targets.ts";

/**
 * A kubelet refreshes a pod's token at 80% of its lifetime and after 24 hours at the latest; the pod then rereads it.
 */
const TOKEN_REFRESH = 24 * HOUR + 10 * MINUTE;
/** This suffices for tokens of the default lifetime. A leaked key must not stay trusted a day for longer-lived ones. */
const USUAL_TOKEN_REFRESH = HOUR;

const RESUME = "kubetrust rotate-ca --resume";

/** The options that an agent has in addition to those of a manual rotation. */
export interface GateOptions extends HoldOptions {
  /** Control-plane nodes that may lack their label. */
  readonly controlPlanes?: readonly string[] | undefined;
  /** Every node is expected to report. */
  readonly allReport?: boolean | undefined;
  /** This is passed just before a stage. It announces `next` to the other nodes or, without it, retracts that. */
  readonly announce?: ((next?: Stage) => Promise<unknown>) | undefined;
}

/**
 * Why a node that is rotated by hand can't enter `stage` yet. With `isImminent`, no hold means that it enters it now.
 */
export function holdAt(
  files: NodeFiles,
  state: RotationState,
  stage: Stage,
  options: HoldOptions,
  isImminent = false,
): Promise<Hold | undefined> {
  const node = accessOf(rotatingNode(files, state));
  const announce = (next?: Stage): Promise<unknown> => node.api((api) => reportStage(api, node.graph, state, next));
  return holdBefore(node, state, stage, isImminent ? { ...options, announce } : options).catch((error: unknown) => {
    // An abort must be possible when the rotation itself has taken the API down.
    if (stage === "revert" && !hasCompletedSwitch(state)) return undefined;
    throw error;
  });
}

/** Why a node that is rotated by hand can't clean up yet. */
export function holdAtEnd(files: NodeFiles, state: RotationState, options: HoldOptions): Promise<Hold | undefined> {
  return holdBeforeEnd(accessOf(rotatingNode(files, state)), state, options);
}

/** The workers that have not reported dropping the old cluster CA. Their kubelets may still accept its clients. */
export async function workersBehind(files: NodeFiles, state: RotationState, options: HoldOptions): Promise<string[]> {
  const { rotation, stage } = state;
  if (options.offline || stage !== "retire" || !rotation.authorities.some(({ name }) => name === CLUSTER_CA)) return [];
  const peers = await checkedPeers(accessOf(rotatingNode(files, state)), rotation, options);
  const changes = keyChangesOf(rotation);
  return peers.filter((peer) => !peer.controlPlane && !hasReachedStage(peer, stage, changes)).map(({ name }) => name);
}

/** Why the node, which is at `state.stage`, can't enter `stage` yet. */
export async function holdBefore(
  node: NodeAccess,
  state: RotationState,
  stage: Stage,
  options: GateOptions,
): Promise<Hold | undefined> {
  const [{ graph }, { offline, announce }] = [node, options];
  if (stage === "trust") return undefined;
  const inEtcd = await etcdHold(graph, state, stage, options);
  if (inEtcd) return inEtcd;
  if (!graph.apiServer && isFinalStage(stage) && targetsOf(state.rotation).join() === ETCD_CA)
    return await timeHold(node, state, [], { ...options, offline: true });
  if (!graph.apiServer) return isFinalStage(stage) && !offline ? await workerHold(graph, state, stage) : undefined;
  const context = { changes: keyChangesOf(state.rotation), own: progressOf(graph, state) };
  const peers = await checkedPeers(node, state.rotation, options);
  // With `--offline`, an abort does not check the other nodes.
  const behind = offline && isAbortStage(stage) ? [] : blockers(stage, peers, context);
  const hold =
    nodesHold(behind, stage) ??
    (await clusterHold(node, state, stage, peers, options)) ??
    (await joiningHold(graph, state, stage, options));
  if (hold || offline || !announce || !hasCompletedSwitch(state)) return hold;

  // Retire and revert exclude each other. If two nodes both announce before they check, at least one sees the other.
  await announce(stage);
  const conflict = nodesHold(blockers(stage, await checkedPeers(node, state.rotation, options), context), stage);
  if (conflict) await announce();
  return conflict;
}

/** All nodes share kubeadm-config, so its signing flag is restored only when no node needs it. */
export async function holdBeforeEnd(
  node: NodeAccess,
  { rotation, stage }: RotationState,
  options: GateOptions,
): Promise<Hold | undefined> {
  // A node that has withdrawn the new keys has only the old one to sign with, and cleaning up changes no trust.
  const compromised = rotation.compromised && stage === "retire";
  const peers = await checkedPeers(node, { ...rotation, compromised }, options);
  const context = { changes: keyChangesOf(rotation), allReport: options.allReport };
  const behind = unfinishedControlPlanes(stage, options.offline ? [] : peers, context);
  if (behind.length === 0) return undefined;
  const nodes = behind.map(({ name }) => name);
  return {
    nodes,
    setting: "ignore",
    message: `${stage} is complete here, but not on ${listed(nodes)}${unprovenAmong(behind)}`,
    fix: `complete it there, then clean up here with: ${RESUME}`,
  };
}

function hasCompletedSwitch({ stage, completedAt }: RotationState): boolean {
  return stage === "switch" && completedAt !== undefined;
}

async function checkedPeers(node: NodeAccess, rotation: Rotation, options: GateOptions): Promise<CheckedPeer[]> {
  const keys = progressVerifiers(node.graph, rotation);
  const checked: CheckedPeer[] = [];
  for (const peer of await peersOf(node.graph, options, node.api)) {
    const controlPlane = peer.controlPlane || options.controlPlanes?.includes(peer.name) === true;
    checked.push(await checkPeer({ ...peer, controlPlane }, rotation, keys));
  }
  return checked;
}

function unprovenAmong(peers: readonly CheckedPeer[]): string {
  const names = peers.filter(({ isUnproven }) => isUnproven).map(({ name }) => name);
  if (names.length === 0) return "";
  return ` (the progress of ${listed(names)} is not signed for this rotation: an older kubetrust wrote it, or someone else did)`;
}

function nodesHold(peers: readonly CheckedPeer[], stage: Stage): Hold | undefined {
  if (peers.length === 0) return undefined;
  const nodes = peers.map(({ name }) => name);
  const retired = stage === "revert" ? peers.filter(({ status }) => status).map(({ name }) => name) : [];
  if (retired.length > 0) {
    const message = `${listed(retired)} has retired the old CA, or has begun to, so the rotation can't be aborted`;
    return { nodes: retired, message, fix: RESUME, needsAction: true };
  }
  const join = "kubetrust rotate-ca --from FILE";
  const steps: Partial<Record<Stage, readonly [needed: string, command: string]>> = {
    switch: ["completed trust", `kubetrust rotate-ca --export FILE here (--export-public for workers); then ${join}`],
    revert: ["reported whether they still trust the old CA", `${RESUME} --until switch`],
    withdraw: ["gone back to the old signer", "kubetrust rotate-ca --abort"],
  };
  const [needed, there] = steps[stage] ?? ["completed switch", RESUME];
  const isAnySilent = stage !== "switch" && peers.some(({ status }) => !status);
  const first = isAnySilent ? ` (on one that joined the cluster meanwhile, first ${join} --until prepare)` : "";
  return {
    nodes,
    setting: "ignore",
    message: `the cluster has other nodes, and these have not ${needed}: ${listed(nodes)}${unprovenAmong(peers)}`,
    fix: `${there} on each${first}; then here: ${stage === "revert" ? "kubetrust rotate-ca --abort" : RESUME}. Skip a node with --ignore NAME`,
  };
}

async function clusterHold(
  node: NodeAccess,
  state: RotationState,
  stage: Stage,
  peers: readonly CheckedPeer[],
  options: HoldOptions,
): Promise<Hold | undefined> {
  if (stage === "switch") return await switchHold(node, state, options);
  if (!isFinalStage(stage)) return undefined;
  const hold = (await tokenHold(node, state, stage, options)) ?? (await timeHold(node, state, peers, options));
  if (hold || stage !== "retire" || options.offline || !state.rotation.tokens) return hold;
  // Whoever has a leaked key could forge stale tokens, and so keep that key trusted.
  if (state.rotation.compromised) return undefined;
  // Once one API server refuses the old key, waiting saves no client.
  const changes = keyChangesOf(state.rotation);
  if (peers.some((peer) => peer.controlPlane && peer.status?.complete && hasRetired(peer, changes))) return undefined;
  return options.ignore?.includes(STALE_TOKENS) ? undefined : await staleTokenHold(node, state.rotation.id);
}

/** A worker may read no other Node. The old CA leaves cluster-info only once every node has been seen to switch. */
async function workerHold(node: NodeGraph, { rotation }: RotationState, stage: Stage): Promise<Hold | undefined> {
  const [[kubelet], [succession]] = [node.clients, rotation.authorities];
  if (!kubelet || !succession) return undefined;
  // kubeadm lets only the anonymous user read it.
  const client = new ApiClient(serverOf(node, kubelet));
  const published = await clusterInfoCas(client).finally(() => client.close());
  if (published && !containsCa(published, succession[STAGE_RULES[stage].other])) return undefined;
  return {
    needsAction: !published,
    message: published
      ? `no control-plane node has completed ${stage} yet`
      : "the cluster has no cluster-info, which tells a worker how far the others are",
    fix: `complete ${stage} on the control plane, then here: ${RESUME}${published ? "" : " --offline"}`,
  };
}

async function switchHold(node: NodeAccess, state: RotationState, options: HoldOptions): Promise<Hold | undefined> {
  const { rotation, notCrossSigned, running } = state;
  const cluster = ofClusterCa(rotation.authorities);
  const lacksCrossSigned = cluster !== undefined && !cluster.next.crossSigned;
  if (lacksCrossSigned && !rotation.compromised && !options.clientsReady) {
    const included = state.management ? ", such as Cluster API's controllers until they restart," : "";
    return {
      setting: "clientsReady",
      needsAction: true,
      message: `the old CA can't cross-sign the new one${notCrossSigned ? ` (${notCrossSigned})` : ""}, so clients that trust only the old CA${included} will fail from switch on`,
      fix: `restart the pods that use the API, and update kubeconfigs elsewhere; then: ${RESUME} --clients-ready`,
    };
  }
  if (options.offline) return undefined;
  const unsigned = await signingAgentHold(node.graph, rotation, options);
  if (unsigned) return unsigned;
  const withPods = lacksCrossSigned && running.includes("kube-controller-manager");
  const lagging = await node.api((client) => laggingCopy(client, rotation, "trust", withPods));
  return lagging ? { brief: true, message: `${lagging} does not hold the new CA yet` } : undefined;
}

async function tokenHold(
  node: NodeAccess,
  { rotation }: RotationState,
  stage: Stage,
  options: HoldOptions,
): Promise<Hold | undefined> {
  if (options.offline || !rotation.tokens) return undefined;
  const all = await node.api((client) => legacyTokens(client, rotation, stage));
  const names = all.filter((name) => !options.ignore?.includes(name) && !options.ignore?.includes("legacy-tokens"));
  if (names.length === 0) return undefined;
  return {
    setting: "ignore",
    needsAction: true,
    message: `these token Secrets are signed by the key to be removed, and nothing refreshes them: ${listed(names)}`,
    fix: "delete and recreate each, and hand out its new token; or skip them with --ignore NAMESPACE/NAME, or --ignore legacy-tokens",
  };
}

async function timeHold(
  node: NodeAccess,
  state: RotationState,
  peers: readonly CheckedPeer[],
  { settle, offline, ignore }: HoldOptions,
): Promise<Hold | undefined> {
  const [{ rotation, running, switchedAt }, { graph }] = [state, node];
  if (switchedAt === undefined || (running.length === 0 && settle === undefined)) return undefined;
  // This node's own kubelet has restarted, which closed the connection to it. Those to other kubelets may still be
  // open.
  const reachesOthers = peers.length > 0 && rotation.authorities.some(({ name }) => name === CLUSTER_CA);
  const [usual, why] =
    managementDelay(state, { ignore }) ??
    (rotation.tokens
      ? [rotation.compromised ? USUAL_TOKEN_REFRESH : TOKEN_REFRESH, "pods may still hold tokens from the earlier key"]
      : [
          reachesOthers ? reloadDelay(graph, graph.apiServer?.kubeletClient ?? "") : 0,
          "connections may still use the earlier certificates",
        ]);
  // A time from a clock that was ahead would stall the wait. The annotation has the time at which that was noticed.
  const own =
    isPlausible(switchedAt, new Date()) || offline
      ? switchedAt
      : (await node.api((client) => reportStage(client, graph, state)))?.completedAt;
  const others = peers.flatMap(({ controlPlane, status }) =>
    controlPlane && status?.stage === state.stage ? [status.completedAt] : [],
  );
  const now = new Date();
  const times = [own, ...others].filter((time) => isPlausible(time, now)).map((time) => Date.parse(time));
  const until = later(new Date(Math.max(0, ...times)), settle ?? usual);
  if (until <= now) return undefined;
  return {
    until,
    setting: "settle",
    message: `${why} until ${formatTime(until)}`,
    fix: `run ${RESUME} then, or shorten the wait with --settle DURATION`,
  };
}
