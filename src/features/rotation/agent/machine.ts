// The operations that a participant in a CARotation needs from the machine that it runs on.

import { InputError } from "../../../core/base/errors.ts";
import { managementOf } from "../../../system/node/cluster-api/management.ts";
import { etcdRestartBlocker } from "../../../system/node/restart/quorum.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { accessOf, type NodeAccess } from "../cluster/api.ts";
import type { Hold } from "../cluster/hold.ts";
import { type CARotation, involvesWorkers, type RotationSpec } from "../cluster/resources.ts";
import { clusterApiPreflight } from "../cluster-api/agent.ts";
import { endRotation } from "../end.ts";
import { leakedKeyError, leakedSigners } from "../node/leaked.ts";
import { readMark } from "../node/mark.ts";
import { parseTargets } from "../node/start.ts";
import { type RotationState, readRotation, rotatingNode } from "../node/state.ts";
import type { Stage } from "../plan/model.ts";
import type { StageOptions } from "../stage.ts";
import { newCasOf } from "./new-cas.ts";
import type { StageRunner } from "./stages.ts";

export interface NodeReading extends NodeAccess {
  /** The node's state, whichever rotation it belongs to. */
  readonly state: RotationState | undefined;
  /** The id of the rotation that the node's files are marked with, if its state is lost. */
  readonly untracked?: string | undefined;
}

/** These options have the same meaning as for `enterStage`. */
export interface StageEntry extends Pick<StageOptions, "admit"> {
  readonly first?: RotationState | undefined;
}

/** The agent implements this for the local machine, and the simulation of whole clusters implements it in memory. */
export interface RotatingMachine {
  /** The places where a CARotation may have its new keys, as in `--allow-signer`. */
  readonly allowedSigners?: readonly string[] | undefined;
  read(): NodeReading;
  /** Why this rotation must not run here, or why the agent could not complete it with its current flags. */
  limitation(resource: CARotation): string | undefined | Promise<string | undefined>;
  /** Why this node's etcd member must not stop now. */
  quorumObstacle(): Promise<string | undefined>;
  /** Returns what to wait for, or undefined once the stage is complete. */
  enter(stage: Stage, spec: RotationSpec, entry: StageEntry): Promise<Hold | undefined>;
  end(spec: RotationSpec): Promise<unknown>;
}

export function localMachine(context: DutyContext, stages: StageRunner): RotatingMachine {
  const { node, settings, log } = context;
  const clusterApiObstacle = clusterApiPreflight(context);
  const { files } = node;
  const optionsOf = (spec: RotationSpec): StageOptions => ({
    ...stages.options(spec.ignore),
    keepCas: spec.keepCAs,
    dropCas: spec.dropCAs,
  });

  function read(): NodeReading {
    const state = readRotation(files);
    const graph = state ? rotatingNode(files, state) : node.graph;
    return { ...accessOf(graph), state, untracked: state ? undefined : readMark(graph)?.id };
  }

  async function limitation(resource: CARotation): Promise<string | undefined> {
    if (!settings.restart) return "its agent runs with --no-restart";
    const reachesKubelet = files.root === "/" || settings.restartCommand !== undefined;
    if (involvesWorkers(resource) && !reachesKubelet && processOf(node.graph, "kubelet"))
      return "its agent can't restart the kubelet under --root; run it on the node itself, or give --restart-command";
    return leakObstacle(resource.spec) ?? keyObstacle(resource.spec) ?? (await clusterApiObstacle(resource));
  }

  /** An ordinary rotation would use the leaked key to cross-sign the new CA, and to authenticate it to other nodes. */
  function leakObstacle({ compromised, targets }: RotationSpec): string | undefined {
    if (compromised || readRotation(files)) return undefined;
    const leaked = leakedSigners(node.graph).filter(({ name }) => parseTargets(targets).includes(name));
    if (leaked.length === 0) return undefined;
    const fix = "set spec.abort, and create a CARotation with spec.compromised";
    return `${leakedKeyError(node.graph, leaked).message} (fix: ${fix})`;
  }

  /** Every control-plane node checks this before the first one makes a key. */
  function keyObstacle(spec: RotationSpec): string | undefined {
    if (!node.graph.apiServer || readRotation(files)) return undefined;
    try {
      newCasOf(node.graph, spec, settings.allowSigner ?? []);
      return undefined;
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      return error.fix ? `${error.message} (fix: ${error.fix})` : error.message;
    }
  }

  return {
    allowedSigners: settings.allowSigner,
    read,
    limitation,
    quorumObstacle: () => etcdRestartBlocker(node.graph),
    async enter(stage, spec, { first, admit }): Promise<Hold | undefined> {
      const management = await managementOf(node.graph, settings, readRotation(files)?.management);
      return await stages.enter(stage, { ...optionsOf(spec), admit, management }, first);
    },
    async end(spec): Promise<void> {
      const { purged = [], keyCopies = [], unchecked = [] } = (await endRotation(files, optionsOf(spec))) ?? {};
      if (purged.length > 0) log.info({ purged, unchecked }, "deleted the copies of the replaced keys");
      for (const { message, fix } of keyCopies) log.warn({ fix }, message);
    },
  };
}
