// What must be true of an external etcd's other members, and of its API servers, before this machine enters a stage.

import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { hasEtcdMember } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { type Hold, type HoldOptions, listed } from "../cluster/hold.ts";
import type { RotationState } from "../node/state.ts";
import { isAbortStage } from "../plan/gate.ts";
import type { Rotation, Stage, Succession } from "../plan/model.ts";
import { ofClusterCa } from "../plan/targets.ts";
import { type ApiServerProgress, apiServersOf } from "./api-servers.ts";
import { configuredMembers, examineMembers, otherMembers, type Sighting } from "./members.ts";
import { externalEtcdCa, usesEtcd } from "./part.ts";

const RESUME = "kubetrust rotate-ca --resume";

const RESTART_TIME = 30 * SECOND;

interface Gate {
  /** Why a member that answers keeps this machine from the stage, if it does. */
  readonly member: (seen: Sighting) => string | false;
  readonly apiServer: (progress: ApiServerProgress) => string | false;
  /** What to run on the machines that are waited for. */
  readonly there: string;
}

const GATES: Readonly<Partial<Record<Stage, Gate>>> = {
  switch: {
    member: ({ accepts }) => !accepts.next && "does not accept the new CA",
    apiServer: ({ stage, complete }) =>
      !(stage === "switch" || stage === "retire" || (stage === "trust" && complete)) && "has not completed trust",
    there: "kubetrust rotate-ca --export FILE here; then kubetrust rotate-ca --from FILE --until trust",
  },
  retire: {
    member: ({ presents }) => (presents.old || !presents.next) && "presents a certificate that is not from the new CA",
    apiServer: ({ stage, complete }) =>
      !(stage === "retire" || (stage === "switch" && complete)) && "has not completed switch",
    there: `${RESUME} --until switch`,
  },
  revert: {
    member: ({ accepts }) => accepts.old === false && "has retired the old CA",
    apiServer: ({ stage }) => stage === "retire" && "has retired the old CA",
    there: RESUME,
  },
  withdraw: {
    member: ({ presents }) => presents.next && "presents a certificate from the new CA",
    apiServer: ({ stage, complete }) =>
      (stage === "switch" || stage === "retire" || (stage === "revert" && !complete)) &&
      "has not gone back to the old CA",
    there: "kubetrust rotate-ca --abort",
  },
};

interface Laggard {
  readonly name: string;
  readonly reason: string;
  /** It did not answer, and may be restarting. */
  readonly isSilent?: boolean;
}

function holdFor(stage: Stage, gate: Gate, laggards: readonly Laggard[]): Hold | undefined {
  if (laggards.length === 0) return undefined;
  const here = stage === "revert" ? "kubetrust rotate-ca --abort" : RESUME;
  const isRefusal = stage === "revert" && laggards.some(({ isSilent }) => !isSilent);
  const there = laggards.every(({ isSilent }) => isSilent) ? "start etcd" : gate.there;
  return {
    nodes: laggards.map(({ name }) => name),
    setting: "ignore",
    needsAction: isRefusal || laggards.some(({ isSilent }) => isSilent),
    message: `${isRefusal ? "the rotation can't be aborted" : `cannot ${stage} yet`}: ${listed(laggards.map(({ reason }) => reason))}`,
    fix: isRefusal ? RESUME : `${there} on each; then here: ${here}. Skip one with --ignore NAME`,
  };
}

/** Returns the error's message, for a failure that becomes a hold. */
function reasonOf(error: unknown): string {
  if (error instanceof KubetrustError) return error.message;
  throw error;
}

/** Asks again for a while, since another host may be restarting its member at this moment. */
async function retrying<T>(ask: () => Promise<T>, isAnswered: (answer: T) => boolean): Promise<T> {
  for (const start = performance.now(); ; await sleep(SECOND)) {
    const answer = await ask();
    if (isAnswered(answer) || performance.now() - start > RESTART_TIME) return answer;
  }
}

async function memberHold(
  node: NodeGraph,
  succession: Succession,
  [stage, gate]: readonly [Stage, Gate],
  { ignore, offline }: HoldOptions,
): Promise<Hold | undefined> {
  const listing = await otherMembers(node).catch(reasonOf);
  // An abort must be possible when the rotation itself has taken this member down.
  if (typeof listing === "string" && !offline && !isAbortStage(stage)) {
    return {
      setting: "offline",
      needsAction: true,
      message: `cannot ${stage} yet: etcd's members can't be listed: ${listing}`,
      fix: `bring etcd up; or, to check only the members that this machine's settings name: ${RESUME} --offline`,
    };
  }
  const members = typeof listing === "string" ? configuredMembers(node) : listing;
  const wanted = members.filter(({ name }) => !ignore?.includes(name));
  const sightings = await retrying(
    () => examineMembers(node, wanted, succession),
    (all) => typeof listing === "string" || all.every(({ error }) => error === undefined),
  );
  const laggards = sightings.flatMap((seen): Laggard[] => {
    const { name, error } = seen;
    const fault = error === undefined ? gate.member(seen) : `does not answer (${error})`;
    return fault ? [{ name, reason: `the etcd member ${name} ${fault}`, isSilent: error !== undefined }] : [];
  });
  return holdFor(stage, gate, laggards);
}

async function apiServerHold(
  node: NodeGraph,
  rotation: Rotation,
  [stage, gate]: readonly [Stage, Gate],
  { ignore, clientsReady }: HoldOptions,
): Promise<Hold | undefined> {
  const servers = await retrying(
    () => apiServersOf(node, rotation).catch(reasonOf),
    (answer) => typeof answer !== "string",
  );
  if (typeof servers === "string" || servers.length === 0) {
    if (clientsReady || isAbortStage(stage)) return undefined;
    const cause = typeof servers === "string" ? servers : "no API server has registered in it";
    const need = stage === "switch" ? "trusts the new CA" : "has a certificate from the new CA";
    // The flag answers for retire too, before which the clients need more than trust.
    const until = stage === "switch" ? " --until switch" : "";
    return {
      setting: "clientsReady",
      needsAction: true,
      message: `cannot ${stage} yet: etcd's clients are not known, since ${cause}`,
      fix: `once each of them ${need}: ${RESUME}${until} --clients-ready`,
    };
  }
  const laggards = servers.flatMap((server): Laggard[] => {
    const { name } = server;
    const fault = !ignore?.includes(name) && gate.apiServer(server);
    return fault ? [{ name, reason: `the API server ${name} ${fault}` }] : [];
  });
  return holdFor(stage, gate, laggards);
}

/** Why this machine can't enter `stage` yet, if the rotation replaces the CA of an external etcd. */
export async function etcdHold(
  node: NodeGraph,
  state: RotationState,
  stage: Stage,
  options: HoldOptions,
): Promise<Hold | undefined> {
  const [succession, gate] = [externalEtcdCa(node, state.rotation), GATES[stage]];
  // No other machine retires the old CA before this one has switched.
  if (!succession || !gate || (stage === "revert" && state.stage !== "switch")) return undefined;
  // A worker that only has a copy of the CA knows no member, and follows the control plane as it does for the cluster CA.
  if (!usesEtcd(node) && ofClusterCa(state.rotation.authorities)) return undefined;
  const hold = await memberHold(node, succession, [stage, gate], options);
  // A control-plane node sees the other API servers through their Nodes.
  if (hold || node.apiServer || !hasEtcdMember(node)) return hold;
  return await apiServerHold(node, state.rotation, [stage, gate], options);
}

/** The names that `--ignore` may have for etcd's members and API servers, as far as they can be looked up. */
export async function ignorableInEtcd(node: NodeGraph, rotation: Rotation): Promise<string[]> {
  if (!externalEtcdCa(node, rotation)) return [];
  const found = await Promise.all([otherMembers(node).catch(() => []), apiServersOf(node, rotation).catch(() => [])]);
  return [...found.flat(), ...configuredMembers(node)].map(({ name }) => name);
}
