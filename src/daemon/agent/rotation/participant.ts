// This node's part in one CARotation: the step that is due, and the report of it.
import { withApi } from "../../../cluster/rotation/api.ts";
import { endRotation } from "../../../cluster/rotation/end.ts";
import { type Hold, holdBefore } from "../../../cluster/rotation/holds.ts";
import { ownReport, peersOf, reportStage } from "../../../cluster/rotation/peers.ts";
import {
  CA_ROTATIONS,
  type CARotation,
  involvesWorkers,
  isOver,
  type Report,
  ROTATION_REPORTS,
} from "../../../cluster/rotation/resources.ts";
import { QUORUM } from "../../../cluster/rotation/restarts.ts";
import { OLD_CA, offeredKeyId, verifySuccessor } from "../../../cluster/rotation/sealing.ts";
import { earliest, formatTime, later, MINUTE, parseDuration, SECOND } from "../../../input/duration.ts";
import { KubetrustError, messageOf } from "../../../input/errors.ts";
import type { NodeGraph } from "../../../node/discover.ts";
import { nodeNameOf } from "../../../node/kubelet-identity.ts";
import { quorumObstacle } from "../../../node/quorum.ts";
import { processOf } from "../../../node/restart.ts";
import { authorityOf, trustedWith } from "../../../node/rotation/start.ts";
import { type RotationState, readRotation } from "../../../node/rotation/state.ts";
import { allOf, find } from "../../../trust/model.ts";
import { isLast, type Stage } from "../../../trust/rotation/model.ts";
import { isWayBack, type Orders, type Standing, stageFor } from "../../../trust/rotation/progress.ts";
import { keyId } from "../../../x509/key.ts";
import type { Context, Progress } from "../duty.ts";
import { Handover, proofKey, requireOffered } from "./handover.ts";
import type { Stages } from "./stages.ts";

interface Step extends Progress {
  readonly problem?: string | undefined;
}

const LONGEST_PROBLEM = 1024;

const soon = (problem?: string): Step => ({ problem, next: later(new Date(), problem ? 3 * SECOND : 0) });
const withFix = (message: string, fix: string | undefined): string => (fix ? `${message} (fix: ${fix})` : message);

export class Participant {
  readonly id: string;
  readonly #context: Context;
  readonly #stages: Stages;
  readonly #handover: Handover;
  /** What the API has been told, so that nothing is written twice. */
  readonly #told = { report: "", stage: "" };
  #problem: string | undefined;
  #isHeld = false;
  /** A person has taken this node back by hand, which the agent must not undo. */
  #wasAborted = false;

  constructor(context: Context, stages: Stages, id: string) {
    this.id = id;
    this.#context = context;
    this.#stages = stages;
    this.#handover = new Handover(id);
  }

  /** Takes one step at most. The node reports before it too, so it never changes without the cluster knowing of it. */
  async advance(resource: CARotation, orders: Orders): Promise<Progress> {
    try {
      const unfit = isWayBack(orders.stage) ? undefined : this.#unfitness(resource);
      if (!this.#told.report && !unfit) await this.#report(resource);
      const step = unfit ? { problem: unfit } : await this.#step(resource, orders);
      if (step.problem && step.problem !== this.#problem) this.#context.log.info({ reason: step.problem }, "held");
      this.#problem = step.problem;
      await this.#report(resource);
      return step;
    } catch (error) {
      this.#problem = withFix(messageOf(error), error instanceof KubetrustError ? error.fix : undefined);
      await this.#report(resource).catch(() => undefined);
      throw error;
    }
  }

  /** Why this node could not see the rotation through. Its first report says so, and then no other node begins. */
  #unfitness(resource: CARotation): string | undefined {
    const { node, settings } = this.#context;
    const [{ files, graph }, { spec, status }] = [node, resource];
    const [name, rotation] = [nodeNameOf(graph), readRotation(files)?.rotation];
    if (rotation && rotation.id !== this.id)
      return `it is in rotation ${rotation.id}; finish or abort that with kubetrust rotate-ca`;
    if (graph.apiServer && !status?.controlPlanes?.includes(name) && !spec.ignore?.includes(name))
      return "it runs an API server, but its Node lacks the label node-role.kubernetes.io/control-plane";
    if (graph.apiServer) proofKey(graph, rotation);
    if (!settings.restart) return "its agent runs with --no-restart";
    const reachesKubelet = files.root === "/" || settings.restartCommand !== undefined;
    if (involvesWorkers(resource) && !reachesKubelet && processOf(graph, "kubelet"))
      return "its agent can't restart the kubelet under --root; run it on the node itself, or give --restart-command";
    return undefined;
  }

  async #step(resource: CARotation, orders: Orders): Promise<Step> {
    const { files, graph } = this.#context.node;
    const state = readRotation(files);
    if (state && state.rotation.id !== this.id) return {};
    const member = { name: nodeNameOf(graph), controlPlane: graph.apiServer !== undefined };
    const { spec } = resource;
    if (!state) return await this.#join(resource, orders, member.name);
    if (!isWayBack(orders.stage)) requireOffered(state.rotation, resource);

    const options = this.#stages.options(spec.ignore);
    const complete = state.completedAt !== undefined;
    if (complete && isLast(state.stage)) {
      if (orders.workers !== state.stage) return {};
      // Afterwards nothing on the node would say so.
      await this.#report(resource);
      await endRotation(files, options);
      return {};
    }
    const stage = stageFor(member, { stage: state.stage, complete }, orders, spec);
    if (!stage) return {};
    const hold = stage === state.stage ? undefined : await this.#hold(graph, state, stage, resource);
    if (!hold && this.#isHeld) {
      // A stage takes minutes, in which the rotation should not seem held.
      this.#problem = undefined;
      await this.#report(resource);
    }
    this.#isHeld = hold !== undefined;
    if (!hold) return soon(await this.#stages.enter(stage, options));
    const problem = withFix(hold.message, hold.setting && `see spec.${hold.setting}`);
    const again = later(new Date(), hold.until ? MINUTE : hold.setting && !hold.nodes ? 30 * SECOND : 3 * SECOND);
    return { problem, next: earliest(again, hold.until ?? again) };
  }

  /** Each node judges for itself, by the Nodes' own annotations, so that the controller can't skip a wait. */
  async #hold(node: NodeGraph, state: RotationState, stage: Stage, resource: CARotation): Promise<Hold | undefined> {
    const { ignore, clientsReady, settle } = resource.spec;
    // Workers follow the control plane, and a switch too early only gets them a certificate that they refuse.
    if (!node.apiServer) return undefined;
    const unsafe = ignore?.includes(QUORUM) || isWayBack(stage) ? undefined : await quorumObstacle(node);
    if (unsafe) return { message: unsafe };
    const all = await peersOf(node, { ignore });
    const peers = all.filter(({ controlPlane }) => controlPlane || involvesWorkers(resource));
    const options = { ignore, clientsReady, settle: settle === undefined ? undefined : parseDuration(settle) };
    return await holdBefore(node, state, stage, peers, options);
  }

  async #join(resource: CARotation, orders: Orders, name: string): Promise<Step> {
    const { graph } = this.#context.node;
    const { spec, status } = resource;
    if (endOf(graph, resource) || isOver(resource)) return {};
    if (spec.compromised && status?.offer) {
      const [flag, from] = graph.apiServer ? ["--export", "keys"] : ["--export-public", "CA"];
      return {
        problem: `it needs the new ${from} by hand: kubetrust rotate-ca ${flag} FILE on the first control-plane node, then here: kubetrust rotate-ca --from FILE --until prepare`,
        next: later(new Date(), 3 * SECOND),
      };
    }
    if (graph.apiServer ? orders.turn !== name || spec.abort : !orders.workers) return {};
    const last = await withApi(graph, (client) => ownReport(client, graph));
    this.#wasAborted = last?.id === this.id && last.stage === "withdraw";
    if (this.#wasAborted) return {};
    const first = await this.#handover.obtain(graph, resource);
    if (!first) return {};
    const stage = isWayBack(orders.stage) ? "revert" : first.stage;
    return soon(await this.#stages.enter(stage, this.#stages.options(spec.ignore), { ...first, stage }));
  }

  async #report(resource: CARotation): Promise<void> {
    const { files, graph } = this.#context.node;
    const stored = readRotation(files);
    const state = stored?.rotation.id === this.id ? stored : undefined;
    const end = state ? undefined : this.#wasAborted ? "withdraw" : endOf(graph, resource);
    const standing: Standing = state
      ? { stage: state.stage, complete: state.completedAt !== undefined }
      : { stage: end, complete: end && true, ended: end && true };
    const { stage, complete } = standing;
    if (stage && complete && this.#told.stage !== stage) {
      const completedAt = state?.completedAt ?? formatTime(new Date());
      const reached = { rotation: { id: this.id }, stage, completedAt };
      // The control plane takes a Node's annotation for a fact, so that can't rest on an offer that anyone may have made.
      if (end === "retire" && !graph.apiServer)
        await verifySuccessor(this.id, resource.status?.offer ?? "", authorityOf(graph, "ca").certificate.publicKey);
      if (end !== "retire" || !graph.apiServer) await withApi(graph, (client) => reportStage(client, graph, reached));
      this.#told.stage = stage;
    }
    let refusal: string | undefined;
    const messages = await this.#handover.messages(graph, state?.rotation, resource).catch((error: unknown) => {
      refusal = messageOf(error);
    });
    const problem = (this.#problem ?? refusal)?.slice(0, LONGEST_PROBLEM);
    const report: Report = { rotation: this.id, ...standing, ...(!end && messages), problem };
    if (JSON.stringify(report) === this.#told.report) return;
    if (refusal) this.#context.log.warn({ reason: refusal }, "refused a request for the new keys");
    const { apiVersion, kind } = CA_ROTATIONS;
    const ownerReferences = [{ apiVersion, kind, name: resource.metadata.name, uid: this.id }];
    const metadata = { name: nodeNameOf(graph), ownerReferences };
    await withApi(graph, (client) => client.apply(ROTATION_REPORTS, { metadata, report }), "kubelet");
    this.#told.report = JSON.stringify(report);
  }
}

/** For a node that has no state of the rotation: the last stage, if its files are already as that would leave them. */
function endOf(node: NodeGraph, { spec, status }: CARotation): Stage | undefined {
  const offered = (name: string): string | undefined => offeredKeyId(status?.offer, name);
  const trusted = node.apiServer ? [] : trustedWith(node, authorityOf(node, "ca")).map((each) => each.keyId);
  // A worker that joined the cluster meanwhile was given both CAs.
  if (["ca", OLD_CA].every((name) => trusted.includes(offered(name) ?? ""))) return undefined;
  if (spec.abort && isWayBack(status?.stage)) return "withdraw";
  const signerOf = (name: string): string | undefined => {
    if (name !== "sa") return find(node, "authority", name)?.certificate.keyId;
    const key = allOf(node, "token-keys").find(({ keys }) => keys[0]?.type === "private")?.keys[0];
    return key && keyId(key);
  };
  const names = node.apiServer ? spec.targets : ["ca"];
  const isNew = status?.offer !== undefined && names.every((name) => signerOf(name) === offered(name));
  return isNew ? "retire" : undefined;
}
