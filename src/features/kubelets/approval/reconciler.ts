// The controller's approver of kubelets' serving requests. docs/reference/kubelet-approver.md has its rules.

import { Counter } from "prom-client";
import { formatTime, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { groupBy } from "../../../core/base/group.ts";
import { printable } from "../../../core/base/text.ts";
import { SIGNER_NAMES } from "../../../core/trust/signer-names.ts";
import { type Connection, isLostRace } from "../../../system/kube/client.ts";
import type { Informer } from "../../../system/kube/informer.ts";
import { REQUESTS } from "../../../system/kube/kubelet-csr.ts";
import { addGauge } from "../../../system/runtime/controller/metrics.ts";
import type { ReconcileHandler, Reconciler, ReconcilerContext } from "../../../system/runtime/controller/reconciler.ts";
import type { ApiHosts } from "../plan/approval/api-hosts.ts";
import { type ApprovalPolicy, decide } from "../plan/approval/decision.ts";
import { Grants } from "../plan/approval/grants.ts";
import {
  type Decision,
  type NodeRequest,
  pending,
  REASONS,
  readNodeRequest,
  requestingNode,
} from "../plan/approval/request.ts";
import { type CertificateSigningRequest, type RequestCondition, stateOf } from "../plan/requests.ts";
import { ApiHostsReader } from "./api-sources.ts";
import { type Arrival, WatchedCluster } from "./cluster.ts";

/** A kubelet may ask a moment before its Node or its addresses are stored, which is worth no warning. */
const REGISTRATION_GRACE: number = 2 * SECOND;
/** Requests that are judged again share a reading of the API's hosts that is at most this old. */
const MAX_READING_AGE: number = 2 * SECOND;
const SHORTEST_PAUSE: number = SECOND / 10;
const LONGEST_PAUSE: number = 30 * SECOND;
const LONGEST_MESSAGE: number = 1000;

/** What is known of one request beyond its object. */
interface Progress {
  /** On the clock of `performance.now`. */
  readonly seenAt: number;
  /** A request's spec can't change, so it is read once. */
  reading?: NodeRequest | Decision;
  /** The latest decision that an Event has told. */
  reported?: Decision;
}

export function kubeletApprover(policy: ApprovalPolicy, connection: Connection): Reconciler {
  return {
    name: "kubelet-approver",
    start: (context: ReconcilerContext): ReconcileHandler => new Approver(context, policy, connection),
  };
}

class Approver implements ReconcileHandler {
  readonly #context: ReconcilerContext;
  readonly #policy: ApprovalPolicy;
  readonly #requests: Informer<CertificateSigningRequest>;
  readonly #cluster: WatchedCluster;
  readonly #api: ApiHostsReader;
  readonly #grants: Grants = new Grants();
  /** By the request's UID. */
  readonly #progress: Map<string, Progress> = new Map();
  /** The UIDs of the pending requests that have never been judged. */
  readonly #backlog: Set<string> = new Set();
  readonly #decisions: Counter<"decision" | "reason">;

  constructor(context: ReconcilerContext, policy: ApprovalPolicy, connection: Connection) {
    this.#context = context;
    this.#policy = policy;
    this.#api = new ApiHostsReader(context.client, connection);
    this.#requests = context.inform<CertificateSigningRequest>(REQUESTS, {
      fieldSelector: `spec.signerName=${SIGNER_NAMES.kubeletServing}`,
    });
    const pendingOf = this.#requests.index((each) => (isPending(each) ? [requestingNode(each) ?? ""] : []));
    this.#requests.subscribe((current, previous) => this.#onRequest(current, previous));
    this.#cluster = new WatchedCluster(context, (node: string): void => {
      for (const { metadata } of pendingOf(node)) context.enqueue(metadata.name);
    });
    this.#decisions = this.#addMetrics();
  }

  keys(): string[] {
    return this.#requests.values().flatMap((each) => (isPending(each) ? each.metadata.name : []));
  }

  async reconcile(name: string): Promise<number | undefined> {
    const request: CertificateSigningRequest | undefined = this.#requests.get({ name });
    if (!request || !isPending(request)) return undefined;
    const progress: Progress = this.#progressOf(request);
    const backlog: number = this.#backlog.size;
    const isFirst: boolean = this.#backlog.delete(uidOf(request));
    const arrival: Arrival | undefined = isFirst ? { seenAt: progress.seenAt, backlog } : undefined;
    const reading: NodeRequest | Decision = this.#read(request);
    const decision: Decision | undefined =
      "verdict" in reading ? reading : await this.#decide(request, reading, progress, arrival);
    if (decision && decision.verdict !== "pending") {
      if (await this.#write(request, decision)) await this.#report(request, decision, progress);
      return undefined;
    }
    if (decision) await this.#report(request, decision, progress);
    if (decision === reading) return undefined;
    // Only a change to its own Node wakes a request, so poll for the rest.
    return Math.min(SHORTEST_PAUSE + (performance.now() - progress.seenAt) / 4, LONGEST_PAUSE);
  }

  /** Undefined while the cluster, or the watch of it, is still catching up with the request. */
  async #decide(
    request: CertificateSigningRequest,
    reading: NodeRequest,
    { seenAt }: Progress,
    arrival: Arrival | undefined,
  ): Promise<Decision | undefined> {
    const { nodeName } = reading;
    const isNew: boolean = performance.now() - seenAt < REGISTRATION_GRACE;
    try {
      const since: number = arrival ? seenAt : Math.max(seenAt, performance.now() - MAX_READING_AGE);
      const api: ApiHosts = await this.#api.after(since);
      const judge = (): Decision => decide(reading, this.#cluster.view(nodeName, api, this.#grants), this.#policy);
      const first: Decision = judge();
      if (isNew && (first.reason === "NodeNotFound" || first.reason === "AddressNotListed")) return undefined;
      const isBehind: boolean =
        first.verdict === "approved" && !(await this.#cluster.hasCaughtUpWith(nodeName, arrival));
      const stale: string | undefined = this.#cluster.interrupted ?? (isBehind ? "nodes" : undefined);
      if (stale) return isNew ? undefined : pending("Unchecked", `the controller's list of ${stale} is out of date`);
      if (first.verdict !== "approved") return first;
      const decision: Decision = judge();
      // This is recorded before anything is awaited, so that a node's other requests count these addresses.
      if (decision.verdict === "approved") this.#grant(request, reading);
      return decision;
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      return pending("Unchecked", `the request could not be checked: ${error.message}`);
    }
  }

  /** False if someone else has changed or deleted the request. The watch then brings its new state. */
  async #write(request: CertificateSigningRequest, { verdict, reason, message }: Decision): Promise<boolean> {
    const condition: RequestCondition = {
      type: verdict === "approved" ? "Approved" : "Denied",
      status: "True",
      reason: `Kubetrust${reason}`,
      message: shown(message),
      lastUpdateTime: formatTime(new Date()),
    };
    const status = { ...request.status, conditions: [...(request.status?.conditions ?? []), condition] };
    try {
      const { client } = this.#context;
      this.#requests.remember(await client.replace(REQUESTS, { ...request, status }, { subresource: "approval" }));
      return true;
    } catch (error) {
      if (isLostRace(error)) return false;
      throw error;
    }
  }

  async #report(request: CertificateSigningRequest, decision: Decision, progress: Progress): Promise<void> {
    const { verdict, reason, message } = decision;
    if (progress.reported?.message === message) return;
    progress.reported = decision;
    this.#decisions.inc({ decision: verdict, reason });
    const text: string = `${verdict === "pending" ? "left pending" : verdict}: ${shown(message)}`;
    await this.#context.events.record(request, reason === "Approved" ? "Normal" : "Warning", reason, text);
  }

  #onRequest(current: CertificateSigningRequest | undefined, previous: CertificateSigningRequest | undefined): void {
    if (previous && uidOf(previous) !== (current && uidOf(current))) {
      this.#progress.delete(uidOf(previous));
      this.#grants.set(uidOf(previous), undefined);
    }
    if (previous && !(current && isPending(current) && uidOf(current) === uidOf(previous))) {
      this.#backlog.delete(uidOf(previous));
    }
    if (!current) return;
    if (isPending(current)) {
      if (!this.#progress.has(uidOf(current))) this.#backlog.add(uidOf(current));
      this.#progressOf(current);
      this.#context.enqueue(current.metadata.name);
    } else if (["approved", "issued"].includes(stateOf(current))) this.#grant(current, this.#read(current));
    else this.#grants.set(uidOf(current), undefined);
  }

  #grant(request: CertificateSigningRequest, reading: NodeRequest | Decision): void {
    // A request that was deleted meanwhile would never be forgotten.
    if ("verdict" in reading || !this.#progress.has(uidOf(request))) return;
    this.#grants.set(uidOf(request), { node: reading.nodeName, addresses: reading.addresses });
  }

  #progressOf(request: CertificateSigningRequest): Progress {
    const progress: Progress = this.#progress.get(uidOf(request)) ?? { seenAt: performance.now() };
    this.#progress.set(uidOf(request), progress);
    return progress;
  }

  #read(request: CertificateSigningRequest): NodeRequest | Decision {
    const progress: Progress = this.#progressOf(request);
    progress.reading ??= readNodeRequest(request);
    return progress.reading;
  }

  #addMetrics(): Counter<"decision" | "reason"> {
    const { registry } = this.#context;
    const help: string = "Kubelet serving requests that were left pending, by reason.";
    addGauge(registry, { name: "kubetrust_kubelet_requests_pending", help, labelNames: ["reason"] }, () => {
      const waiting: CertificateSigningRequest[] = this.#requests.values().filter(isPending);
      const byReason = groupBy(waiting, (each) => this.#progress.get(uidOf(each))?.reported?.reason ?? "");
      return REASONS.pending.map((reason) => [{ reason }, byReason.get(reason)?.length ?? 0] as const);
    });
    const decisions: Counter<"decision" | "reason"> = new Counter({
      name: "kubetrust_kubelet_decisions_total",
      help: "Decisions on kubelet serving requests: approved, denied or pending.",
      labelNames: ["decision", "reason"],
      registers: [registry],
    });
    for (const [decision, reasons] of Object.entries(REASONS)) {
      for (const reason of reasons) decisions.inc({ decision, reason }, 0);
    }
    return decisions;
  }
}

const isPending = (request: CertificateSigningRequest): boolean => stateOf(request) === "pending";
const uidOf = ({ metadata }: CertificateSigningRequest): string => metadata.uid ?? metadata.name;
/** A message quotes the request, and kubectl prints it as it is. */
const shown = (message: string): string => printable(message.slice(0, LONGEST_MESSAGE));
