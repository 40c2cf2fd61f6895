// This node's part in a CARotation: the step that is due.

import { earliest, later, MINUTE, parseDuration, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { ApiError } from "../../../system/kube/client.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { DutyResult } from "../../../system/runtime/agent/duty.ts";
import type { Log } from "../../../system/runtime/log.ts";
import type { Hold } from "../cluster/hold.ts";
import { activeRotation, CA_ROTATIONS, type CARotation, involvesWorkers, isOver } from "../cluster/resources.ts";
import { UntrustedMessage } from "../cluster/sealing.ts";
import type { NodeProgress } from "../cluster/signed-progress.ts";
import { type GateOptions, holdBefore, holdBeforeEnd } from "../holds.ts";
import type { RotationState } from "../node/state.ts";
import { isWayBack } from "../plan/gate.ts";
import { isLast, type Stage } from "../plan/model.ts";
import { type Assignment, mayRestart, stageFor } from "../plan/progress.ts";
import { QUORUM } from "../restarts.ts";
import { clusterKey, Handover, requireOffered } from "./handover.ts";
import type { NodeReading, RotatingMachine } from "./machine.ts";
import { isMissed, ProgressReporter, REWRITE } from "./reporter.ts";

interface Step extends DutyResult {
  readonly problem?: string | undefined;
}

const LONGEST_PROBLEM = 1024;
const RETRY = 3 * SECOND;
/** API servers restart in a rotation. One that stays away for longer than this is a failure. */
const LONGEST_OUTAGE = 3 * MINUTE;

const TAKEN_BACK = "it was taken back by hand (fix: set spec.abort, or give the node up in spec.ignore)";
const UNLABELLED = "it runs an API server, but its Node lacks the label node-role.kubernetes.io/control-plane";

const NOT_CALLED = "it is not in the present batch";

const soon = (problem?: string): Step => ({ problem, next: later(new Date(), problem ? RETRY : 0) });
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
export function follower(
  machine: RotatingMachine,
  log: Log,
): (rotations: readonly CARotation[]) => Promise<DutyResult> {
  let participant: Participant | undefined;
  return async (rotations) => {
    if (rotations.length === 0) return {};
    const node = machine.read();
    // The one that the node is in, even if that has ended without it; or else the one that is under way.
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
  #refusal: string | undefined;
  #isHeld = false;
  #outageSince: number | undefined;

  constructor(machine: RotatingMachine, log: Log, id: string) {
    this.id = id;
    this.#machine = machine;
    this.#log = log;
    this.#handover = new Handover(id);
    this.#reporter = new ProgressReporter(id);
  }

  /** Takes one step at most. The node reports before it too, so it never changes without the cluster knowing of it. */
  async advance(resource: CARotation, assignment: Assignment): Promise<DutyResult> {
    try {
      const { problem, next } = await this.#attempt(resource, assignment).catch((error: unknown): Step => {
        if (!(error instanceof UntrustedMessage)) throw error;
        return { problem: withFix(error.message, error.fix) };
      });
      if (problem && problem !== this.#problem) this.#log.info({ reason: problem }, "held");
      this.#problem = problem;
      const name = await this.#report(resource);
      this.#outageSince = undefined;
      return { next: next ?? (isMissed(resource, name) ? later(new Date(), REWRITE) : undefined) };
    } catch (error) {
      if (isOutage(error)) {
        this.#outageSince ??= Date.now();
        this.#log.warn({ error }, "the API does not answer; trying again");
        if (Math.abs(Date.now() - this.#outageSince) < LONGEST_OUTAGE) return { next: later(new Date(), RETRY) };
      }
      this.#problem = withFix(messageOf(error), error instanceof KubetrustError ? error.fix : undefined);
      await this.#report(resource).catch(() => undefined);
      throw error;
    }
  }

  async #attempt(resource: CARotation, assignment: Assignment): Promise<Step> {
    const node = this.#machine.read();
    const { state } = node;
    const isElsewhere = state !== undefined && state.rotation.id !== this.id;
    const unfit = isElsewhere
      ? `it is in rotation ${state.rotation.id}; finish that with kubetrust rotate-ca --resume, or --abort it`
      : this.#unfitness(node, resource);
    // A node's first report says so, and then no other node begins.
    if (unfit && !isWayBack(assignment.stage)) return { problem: unfit };
    if (isElsewhere) return {};
    if (!this.#reporter.hasReported) await this.#report(resource);
    return state ? await this.#step(node, state, resource, assignment) : await this.#join(node, resource, assignment);
  }

  /** Why this node could not see the rotation through. */
  #unfitness(node: NodeReading, resource: CARotation): string | undefined {
    if (isUnlabelled(node, resource)) return UNLABELLED;
    if (node.graph.apiServer && !node.state) clusterKey(node.graph);
    return this.#machine.limitation(resource);
  }

  async #step(node: NodeReading, state: RotationState, resource: CARotation, assignment: Assignment): Promise<Step> {
    const [{ graph }, { spec }] = [node, resource];
    if (!isWayBack(assignment.stage)) requireOffered(state.rotation, resource);
    const status = { stage: state.stage, complete: state.completedAt !== undefined };
    if (isWayBack(state.stage) && !isWayBack(assignment.stage) && !graph.apiServer) return { problem: TAKEN_BACK };
    if (status.complete && isLast(state.stage))
      return assignment.workers === state.stage ? await this.#end(node, state, resource) : {};

    const member = { name: nodeNameOf(graph), controlPlane: graph.apiServer !== undefined, status };
    const stage = stageFor(member, assignment, spec);
    if (!stage) return {};
    // Workers follow the control plane, and a switch too early only gets them a certificate that they refuse.
    const hold = stage === state.stage || !graph.apiServer ? undefined : await this.#hold(node, state, stage, resource);
    if (hold) return this.#waitFor(hold);
    // A stage takes minutes, in which the rotation should not seem held.
    if (this.#isHeld) await this.#announce(resource, undefined);
    const announce = (next?: Stage): Promise<void> => this.#announce(resource, next);
    // The wait for the Lease may have been long.
    const admit = (current: RotationState): Promise<Hold | undefined> =>
      holdBefore(this.#machine.read(), current, stage, { ...this.#gateOptions(resource), announce });
    const wait = await this.#machine.enter(stage, spec, { admit: graph.apiServer ? admit : () => this.#batchHold() });
    return wait === NOT_CALLED ? { next: later(new Date(), RETRY) } : soon(wait);
  }

  /** The wait for a certificate may have been long, or the watch behind, and the batch may have gone on meanwhile. */
  async #batchHold(): Promise<Hold | undefined> {
    const { graph, api } = this.#machine.read();
    const { items } = await api((client) => client.list<CARotation>(CA_ROTATIONS));
    const current = items.find(({ metadata }) => metadata.uid === this.id);
    const isCalled = current && mayRestart(nodeNameOf(graph), current.status ?? {}, current.spec);
    return isCalled ? undefined : { message: NOT_CALLED };
  }

  async #end(node: NodeReading, state: RotationState, resource: CARotation): Promise<Step> {
    const options = { ...this.#gateOptions(resource), allReport: true };
    const hold = isOver(resource) ? undefined : await holdBeforeEnd(node, state, options);
    if (hold) return this.#waitFor(hold);
    // Afterwards nothing on the node would say so.
    await this.#report(resource);
    await this.#machine.end(resource.spec);
    return {};
  }

  /** Each node judges for itself, by the Nodes' own annotations, so that the controller can't skip a wait. */
  async #hold(node: NodeReading, state: RotationState, stage: Stage, resource: CARotation): Promise<Hold | undefined> {
    const mayLoseQuorum = resource.spec.ignore?.includes(QUORUM) || isWayBack(stage);
    const unsafe = mayLoseQuorum ? undefined : await this.#machine.quorumObstacle();
    return unsafe ? { message: unsafe } : await holdBefore(node, state, stage, this.#gateOptions(resource));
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
    return { problem, next: earliest(again, hold.until ?? again) };
  }

  async #join(node: NodeReading, resource: CARotation, assignment: Assignment): Promise<Step> {
    const [{ graph }, { spec }] = [node, resource];
    if (isOver(resource)) return {};
    const { stage: end } = await this.#reporter.progress(node, resource);
    if (end === "withdraw" && !isWayBack(assignment.stage) && !graph.apiServer) return { problem: TAKEN_BACK };
    if (end) return {};
    // On the way back too, it needs a turn.
    if (isUnlabelled(node, resource)) return { problem: UNLABELLED };
    if (this.#handover.isByHand(graph, resource)) {
      const [flag, from] = graph.apiServer ? ["--export", "keys"] : ["--export-public", "CA"];
      return soon(
        `it needs the new ${from} by hand: kubetrust rotate-ca ${flag} FILE on the first control-plane node, then here: kubetrust rotate-ca --from FILE --until prepare`,
      );
    }
    if (graph.apiServer ? assignment.turn !== nodeNameOf(graph) : !assignment.workers) return {};
    // On the way forward, a worker starts where its files are, which restarts nothing.
    if (!graph.apiServer && isWayBack(assignment.stage) && !mayRestart(nodeNameOf(graph), assignment, spec)) return {};
    const first = await this.#handover.obtain(node, resource);
    if (!first) return {};
    // A control-plane node starts where its files are, and so passes the gate on its way back.
    const stage = isWayBack(assignment.stage) && !graph.apiServer ? "revert" : first.stage;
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
    const details = {
      ...(!progress.ended && messages),
      problem: (this.#problem ?? refusal)?.slice(0, LONGEST_PROBLEM),
    };
    await this.#reporter.publish(node, resource, { ...progress, ...intent }, details);
    return nodeNameOf(node.graph);
  }
}
