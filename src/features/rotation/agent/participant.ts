// Takes this node's next step in a CARotation.

import { earliest, later, MINUTE, parseDuration, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { printableLines } from "../../../core/base/text.ts";
import { ApiError } from "../../../system/kube/client.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { DutyResult } from "../../../system/runtime/agent/duty.ts";
import type { Log } from "../../../system/runtime/log.ts";
import { refusalOf } from "../../../system/transaction/write-guard.ts";
import type { Hold } from "../cluster/hold.ts";
import { activeRotation, CA_ROTATIONS, type CARotation, involvesWorkers, isOver } from "../cluster/resources.ts";
import { UntrustedMessage } from "../cluster/sealing.ts";
import type { NodeProgress } from "../cluster/signed-progress.ts";
import { type GateOptions, holdBefore, holdBeforeEnd } from "../holds.ts";
import type { RotationState } from "../node/state.ts";
import { isAbortStage } from "../plan/gate.ts";
import { isFinalStage, type Stage } from "../plan/model.ts";
import { type Assignment, mayRestart, stageFor } from "../plan/progress.ts";
import { QUORUM } from "../restarts.ts";
import { clusterKey, Handover, requireOffered } from "./handover.ts";
import type { NodeReading, RotatingMachine } from "./machine.ts";
import { isReportMissing, ProgressReporter, REPORT_RETRY_INTERVAL } from "./reporter.ts";

interface Step extends DutyResult {
  readonly problem?: string | undefined;
  /** The problem needs nobody: it ends with time, or as other nodes go on. */
  readonly isWaiting?: boolean | undefined;
}

const MAX_PROBLEM_LENGTH = 1024;
const RETRY = 3 * SECOND;
/** API servers restart during a rotation. An outage that lasts longer than this is a failure. */
const MAX_OUTAGE = 3 * MINUTE;

const ABORTED_BY_HAND = "it was aborted by hand (fix: set spec.abort, or add the node to spec.ignore)";
const UNLABELLED = "it runs an API server, but its Node lacks the label node-role.kubernetes.io/control-plane";

const NOT_IN_BATCH = "it is not in the present batch";

const soon = (hold?: Hold): Step => ({
  problem: hold?.message,
  isWaiting: hold && !hold.needsAction,
  next: later(new Date(), hold ? RETRY : 0),
});
const withFix = (message: string, fix: string | undefined): string => (fix ? `${message} (fix: ${fix})` : message);

function isOutage(error: unknown): boolean {
  if (error instanceof ApiError) return error.status === 429 || (error.status ?? 500) >= 500;
  return error instanceof KubetrustError && isOutage(error.cause);
}

function isUnlabelled({ graph }: NodeReading, resource: CARotation): boolean {
  const known = [...(resource.status?.controlPlanes ?? []), ...(resource.spec.ignore ?? [])];
  return graph.apiServer !== undefined && !known.includes(nodeNameOf(graph)) && !isOver(resource);
}

/** A function that takes one step in whichever of the cluster's CARotations is this node's. */
export function rotationParticipant(
  machine: RotatingMachine,
  log: Log,
): (rotations: readonly CARotation[]) => Promise<DutyResult> {
  let participant: Participant | undefined;
  return async (rotations) => {
    if (rotations.length === 0) return {};
    const node = machine.read();
    // Prefer the rotation that the node is in, even if that has ended without it, to the one that is under way.
    const own = rotations.find(({ metadata, status }) => metadata.uid === node.state?.rotation.id && status?.stage);
    const resource = own ?? activeRotation(rotations);
    if (!resource || !(node.graph.apiServer || involvesWorkers(resource))) return {};
    const { uid, generation } = resource.metadata;
    const { stage, turn, workers, batch, observedGeneration } = resource.status ?? {};
    // An assignment from before the last change of the spec may be what that change was meant to stop.
    if (!uid || !stage || (observedGeneration !== generation && !isOver(resource))) return {};
    if (participant?.id !== uid) participant = new Participant(machine, log, uid);
    return await participant.advance(resource, { stage, turn, workers, batch });
  };
}

class Participant {
  readonly id: string;
  readonly #machine: RotatingMachine;
  readonly #log: Log;
  readonly #handover: Handover;
  readonly #reporter: ProgressReporter;
  #problem: string | undefined;
  #isWaiting = false;
  #refusal: string | undefined;
  #isHeld = false;
  #outageSince: number | undefined;

  constructor(machine: RotatingMachine, log: Log, id: string) {
    this.id = id;
    this.#machine = machine;
    this.#log = log;
    this.#handover = new Handover(id, machine.allowedSigners);
    this.#reporter = new ProgressReporter(id);
  }

  /** Takes one step at most. The node also reports before the step, so the cluster knows of it before it changes. */
  async advance(resource: CARotation, assignment: Assignment): Promise<DutyResult> {
    try {
      const {
        problem,
        isWaiting = false,
        next,
      } = await this.#attempt(resource, assignment).catch((error: unknown): Step => {
        if (!(error instanceof UntrustedMessage)) throw error;
        return { problem: withFix(error.message, error.fix) };
      });
      if (problem && problem !== this.#problem) this.#log.info({ reason: problem }, "held");
      this.#problem = problem;
      this.#isWaiting = isWaiting;
      const name = await this.#report(resource);
      this.#outageSince = undefined;
      return { next: next ?? (isReportMissing(resource, name) ? later(new Date(), REPORT_RETRY_INTERVAL) : undefined) };
    } catch (error) {
      if (isOutage(error)) {
        this.#outageSince ??= Date.now();
        this.#log.warn({ error }, "the API does not answer; trying again");
        if (Math.abs(Date.now() - this.#outageSince) < MAX_OUTAGE) return { next: later(new Date(), RETRY) };
      }
      this.#problem = withFix(messageOf(error), error instanceof KubetrustError ? error.fix : undefined);
      this.#isWaiting = false;
      await this.#report(resource).catch(() => undefined);
      throw error;
    }
  }

  async #attempt(resource: CARotation, assignment: Assignment): Promise<Step> {
    const node = this.#machine.read();
    const { state } = node;
    const isInOtherRotation = state !== undefined && state.rotation.id !== this.id;
    const preflightProblem = isInOtherRotation
      ? `it is in rotation ${state.rotation.id}; finish that with kubetrust rotate-ca --resume, or --abort it`
      : await this.#preflightProblem(node, resource);
    // A node's first report includes this problem, and then no other node begins.
    if (preflightProblem && !isAbortStage(assignment.stage)) return { problem: preflightProblem };
    if (isInOtherRotation) return {};
    if (!this.#reporter.hasReported) await this.#report(resource);
    return state ? await this.#step(node, state, resource, assignment) : await this.#join(node, resource, assignment);
  }

  /** Why this node could not complete the rotation. */
  async #preflightProblem(node: NodeReading, resource: CARotation): Promise<string | undefined> {
    const refusal = refusalOf(node.graph, "rotate");
    if (refusal) return withFix(refusal.message, refusal.fix);
    if (isUnlabelled(node, resource)) return UNLABELLED;
    if (node.graph.apiServer && !node.state) clusterKey(node.graph);
    return await this.#machine.limitation(resource);
  }

  async #step(node: NodeReading, state: RotationState, resource: CARotation, assignment: Assignment): Promise<Step> {
    const [{ graph }, { spec }] = [node, resource];
    if (!isAbortStage(assignment.stage)) requireOffered(state.rotation, resource);
    const status = { stage: state.stage, complete: state.completedAt !== undefined };
    if (isAbortStage(state.stage) && !isAbortStage(assignment.stage) && !graph.apiServer)
      return { problem: ABORTED_BY_HAND };
    if (status.complete && isFinalStage(state.stage))
      return assignment.workers === state.stage ? await this.#end(node, state, resource) : {};

    const member = { name: nodeNameOf(graph), controlPlane: graph.apiServer !== undefined, status };
    const stage = stageFor(member, assignment, spec);
    if (!stage) return {};
    // Workers act after the control plane. One that switches too early only gets a certificate that it refuses.
    const hold = stage === state.stage || !graph.apiServer ? undefined : await this.#hold(node, state, stage, resource);
    if (hold) return this.#waitFor(hold);
    // A stage takes minutes, in which the rotation should not seem held.
    if (this.#isHeld) await this.#announce(resource, undefined);
    const announce = (next?: Stage): Promise<void> => this.#announce(resource, next);
    // The wait for the Lease may have been long.
    const admit = (current: RotationState): Promise<Hold | undefined> =>
      holdBefore(this.#machine.read(), current, stage, { ...this.#gateOptions(resource), announce });
    const wait = await this.#machine.enter(stage, spec, { admit: graph.apiServer ? admit : () => this.#batchHold() });
    return wait?.message === NOT_IN_BATCH ? { next: later(new Date(), RETRY) } : soon(wait);
  }

  /** Checks the batch again, because it may have changed during the wait for a certificate, or the watch may lag. */
  async #batchHold(): Promise<Hold | undefined> {
    const { graph, api } = this.#machine.read();
    const { items } = await api((client) => client.list<CARotation>(CA_ROTATIONS));
    const current = items.find(({ metadata }) => metadata.uid === this.id);
    const isInBatch = current && mayRestart(nodeNameOf(graph), current.status ?? {}, current.spec);
    return isInBatch ? undefined : { message: NOT_IN_BATCH };
  }

  async #end(node: NodeReading, state: RotationState, resource: CARotation): Promise<Step> {
    const options = { ...this.#gateOptions(resource), allReport: true };
    const hold = isOver(resource) ? undefined : await holdBeforeEnd(node, state, options);
    if (hold) return this.#waitFor(hold);
    // Report first, because after the cleanup the node has no state to report from.
    await this.#report(resource);
    await this.#machine.end(resource.spec);
    return {};
  }

  /** Each node checks the Nodes' annotations itself, so that the controller can't make it skip a wait. */
  async #hold(node: NodeReading, state: RotationState, stage: Stage, resource: CARotation): Promise<Hold | undefined> {
    const mayLoseQuorum = resource.spec.ignore?.includes(QUORUM) || isAbortStage(stage);
    const unsafe = mayLoseQuorum ? undefined : await this.#machine.quorumObstacle();
    return unsafe
      ? { message: unsafe, needsAction: true }
      : await holdBefore(node, state, stage, this.#gateOptions(resource));
  }

  #gateOptions(resource: CARotation): GateOptions {
    const { ignore, clientsReady, settle } = resource.spec;
    return {
      ignore,
      clientsReady,
      settle: settle === undefined ? undefined : parseDuration(settle),
      controlPlanes: resource.status?.controlPlanes,
    };
  }

  #waitFor(hold: Hold): Step {
    this.#isHeld = true;
    const problem = withFix(hold.message, hold.setting && `see spec.${hold.setting}`);
    const again = later(new Date(), hold.until ? MINUTE : hold.setting && !hold.nodes ? 30 * SECOND : RETRY);
    return { problem, isWaiting: !hold.needsAction, next: earliest(again, hold.until ?? again) };
  }

  async #join(node: NodeReading, resource: CARotation, assignment: Assignment): Promise<Step> {
    const [{ graph }, { spec }] = [node, resource];
    if (isOver(resource)) return {};
    const { stage: end } = await this.#reporter.progress(node, resource);
    if (end === "withdraw" && !isAbortStage(assignment.stage) && !graph.apiServer) return { problem: ABORTED_BY_HAND };
    if (end) return {};
    // Even in an abort, the controller must know it as a control-plane node to assign it a stage.
    if (isUnlabelled(node, resource)) return { problem: UNLABELLED };
    if (this.#handover.needsManualHandover(graph, resource)) {
      const [flag, from] = graph.apiServer ? ["--export", "keys"] : ["--export-public", "CA"];
      return soon({
        needsAction: true,
        message: `it needs the new ${from} by hand: kubetrust rotate-ca ${flag} FILE on the first control-plane node, then here: kubetrust rotate-ca --from FILE --until prepare`,
      });
    }
    if (graph.apiServer ? assignment.turn !== nodeNameOf(graph) : !assignment.workers) return {};
    // Going forward, a worker starts at the stage that its files show, which restarts nothing.
    if (!graph.apiServer && isAbortStage(assignment.stage) && !mayRestart(nodeNameOf(graph), assignment, spec))
      return {};
    const first = await this.#handover.obtain(node, resource);
    if (!first) return {};
    // A control-plane node starts at the stage that its files show, so that it must pass the gate before revert.
    const stage = isAbortStage(assignment.stage) && !graph.apiServer ? "revert" : first.stage;
    return soon(await this.#machine.enter(stage, spec, { first: { ...first, stage } }));
  }

  async #announce(resource: CARotation, next: Stage | undefined): Promise<void> {
    this.#problem = undefined;
    this.#isHeld = false;
    await this.#report(resource, next && { stage: next, complete: false, completedAt: undefined });
  }

  /** Returns the node's name. */
  async #report(resource: CARotation, intent?: NodeProgress): Promise<string> {
    const read = this.#machine.read();
    const node = read.state?.rotation.id === this.id ? read : { ...read, state: undefined };
    let refusal: string | undefined;
    const refuse = (error: unknown): undefined => {
      if (!(error instanceof KubetrustError) || isOutage(error)) throw error;
      refusal = withFix(error.message, error.fix);
    };
    const progress = (await this.#reporter.progress(node, resource).catch(refuse)) ?? {};
    const messages = await this.#handover.messages(node.graph, node.state?.rotation, resource).catch(refuse);
    if (refusal && refusal !== this.#refusal) this.#log.warn({ reason: refusal }, "refused a message in the API");
    this.#refusal = refusal;
    const problem = this.#problem ?? refusal;
    // The schema that goes with a controller that sets no `Waiting` condition refuses the field `waiting`.
    const knowsWaiting = resource.status?.conditions?.some(({ type }) => type === "Waiting");
    const details = {
      ...(!progress.ended && messages),
      problem: problem && printableLines(problem).slice(0, MAX_PROBLEM_LENGTH),
      waiting: (knowsWaiting && this.#problem !== undefined && this.#isWaiting) || undefined,
    };
    await this.#reporter.publish(node, resource, { ...progress, ...intent }, details);
    return nodeNameOf(node.graph);
  }
}
