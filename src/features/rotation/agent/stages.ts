// Enters stages for the agent, and repairs the files of a paused stage.

import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { processOf } from "../../../system/node/restart/request.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { RepairBudget } from "../../../system/runtime/agent/repairs.ts";
import { RestartLease } from "../../../system/runtime/agent/restart-lease.ts";
import type { Hold } from "../cluster/hold.ts";
import { currentRotation, requireSameState, situationOf } from "../node/current.ts";
import { planNodeStage } from "../node/stage-plan.ts";
import { type RotationState, readRotation, rotatingNode } from "../node/state.ts";
import type { Stage } from "../plan/model.ts";
import { anchorHold, enterStage, type StageOptions } from "../stage.ts";

export class StageRunner {
  readonly #context: DutyContext;
  readonly #lease: RestartLease;
  readonly #repairs = new RepairBudget();
  /** The node as it was when it last needed no repair. */
  #lastIntact: NodeGraph | undefined;

  constructor(context: DutyContext) {
    this.#context = context;
    this.#lease = new RestartLease(context);
  }

  options(ignore: readonly string[] | undefined): StageOptions {
    const { settings, log } = this.#context;
    const { restartCommand, restartTimeout, drain } = settings;
    const inTurn = settings.restart ? undefined : async (): Promise<void> => undefined;
    return { ignore, restartCommand, restartTimeout, drain, inTurn, progress: (text): void => log.info(text) };
  }

  /** Returns what to wait for, or undefined once the stage is complete. `first` is as for `enterStage`. */
  async enter(stage: Stage, options: StageOptions, first?: RotationState): Promise<Hold | undefined> {
    const { node, log, metrics } = this.#context;
    const upgrade = node.graph.layout.upgradeEvidence?.(node.files, new Date());
    if (upgrade) return { message: `kubeadm is upgrading: ${upgrade}` };
    const known = readRotation(node.files);
    // Only a person can end this hold, so it is checked before the restart Lease is taken.
    const isRetiring = known && stage === "retire" && known.stage !== stage;
    const undecided = isRetiring && (await anchorHold(rotatingNode(node.files, known), known, options));
    if (undecided) return { ...undecided, message: `${undecided.message} (fix: see spec.keepCAs and spec.dropCAs)` };
    // A node whose API server is not running can cause no outage, so it does not need the restart Lease.
    const leaseWait =
      processOf(node.graph, "kube-apiserver") === undefined ? undefined : await this.#lease.tryAcquire();
    if (leaseWait) return { message: leaseWait };
    try {
      const requireAsPlanned = (stored: RotationState | undefined): void => requireSameState(known, stored);
      const entered = await enterStage(node.files, stage, { ...options, requireAsPlanned }, first);
      if (entered.hold) return entered.hold;
      const { state, outcome } = entered;
      for (const { component } of outcome.restarted) metrics.restarts.inc({ component });
      log.info({ rotation: state.rotation.id, stage }, "completed a stage");
      return undefined;
    } finally {
      await this.#lease.release();
    }
  }

  /** Repairs what kubeadm has undone of a completed stage. Returns what that has to wait for, if anything. */
  async repairPausedStage(stored: RotationState | undefined): Promise<string | undefined> {
    const { node, log } = this.#context;
    const { graph } = node;
    const state = await this.#current(stored);
    if (!state?.completedAt || graph === this.#lastIntact) return undefined;
    const { rotation, stage, ignore, dropCas } = state;
    const request = { now: new Date(), ignore, dropCas, keepKey: (): boolean => true };
    const { steps, pending } = await planNodeStage(rotatingNode(node.files, state), rotation, stage, request);
    if (steps.length + pending.length === 0) {
      this.#lastIntact = graph;
      return undefined;
    }
    if (!this.#repairs.allowed) throw this.#repairs.conflict(`the files of the rotation's ${stage} stage`);
    const offline = graph.apiServer !== undefined && processOf(graph, "kube-apiserver") === undefined;
    const wait = await this.enter(stage, { ...this.options(ignore), offline }).catch((error: unknown) => {
      // A run by hand leaves some steps to its next stage, and may have gone on while this waited for the lock.
      if (readRotation(node.files)?.stage === stage) throw error;
      return { message: "another kubetrust run has advanced the rotation" };
    });
    if (wait) return wait.message;
    this.#repairs.record();
    log.info({ rotation: rotation.id, stage }, "repaired a paused rotation");
    return undefined;
  }

  /** The state, if the files agree with it. A mismatch is resolved under the lock, since another run may be writing. */
  async #current(stored: RotationState | undefined): Promise<RotationState | undefined> {
    const { node, log } = this.#context;
    const { graph, files } = node;
    if (situationOf(graph, stored).kind === "known") return stored;
    const lookup = { certDir: graph.options.certDir, warn: (message: string): void => log.warn(message) };
    return await node.locked(async () => currentRotation(files, lookup));
  }

  close(): Promise<void> {
    return this.#lease.release();
  }
}
