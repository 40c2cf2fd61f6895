// The agent's part in `kubetrust kubelet-serving`: it reports on its node, and carries out the orders that name it.

import { later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { CSR_TIMEOUT } from "../../../system/kube/kubelet-csr.ts";
import { type ApiObject, CONFIG_MAPS, type ConfigMap, NODES } from "../../../system/kube/resources.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { KubeletWatch } from "../../../system/runtime/agent/kubelet-watch.ts";
import { RestartLease } from "../../../system/runtime/agent/restart-lease.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import {
  type Answer,
  ORDER_ANNOTATION,
  ORDERS,
  type Order,
  parseOrder,
  REPORT_ANNOTATION,
} from "../plan/serving/messages.ts";
import { type ServingNode, servingNodeOf } from "../plan/serving/nodes.ts";
import { FirstCertificate } from "./first-certificate.ts";
import { setVerifying, turnBootstrapOff, turnBootstrapOn } from "./node-changes.ts";
import { explained, obstacleOf, ownFault, reportOf } from "./report.ts";

export interface ServingSettings {
  /** Whether the agent takes part in `kubetrust kubelet-serving`. */
  readonly kubeletServing?: boolean | undefined;
}

export function servingDuties(context: DutyContext<ServingSettings>): Duty[] {
  return context.settings.kubeletServing ? [new ServingDuty(context)] : [];
}

class ServingDuty implements Duty {
  readonly name: string = "kubelet-serving";
  readonly #context: DutyContext;
  readonly #certificate: FirstCertificate = new FirstCertificate();
  readonly #lease: RestartLease;
  #watch: KubeletWatch<ApiObject> | undefined;
  #answer: Answer | undefined;
  /** The last annotation that turned out to stand for no order. */
  #dismissed: string | undefined;
  #lastWarning: string | undefined;

  constructor(context: DutyContext) {
    this.#context = context;
    this.#lease = new RestartLease(context);
  }

  hasPendingEvent(): boolean {
    return this.#watch?.hasNews === true;
  }

  async close(): Promise<void> {
    this.#watch?.close();
    this.#certificate.discard();
    await this.#lease.release();
  }

  /** Renewal does not depend on the API server, so failing to reach it is a warning, and no failure. */
  async run(): Promise<DutyResult> {
    try {
      const isBusy: boolean = await this.#follow();
      this.#lastWarning = undefined;
      return isBusy ? { next: later(new Date(), SECOND) } : {};
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      if (error.message !== this.#lastWarning) this.#warn(error);
      this.#lastWarning = error.message;
      return { next: later(new Date(), 3 * SECOND) };
    }
  }

  #warn(error: unknown): void {
    this.#context.log.warn({ error }, "cannot take part in kubelet-serving; trying again");
  }

  async #withClient<T>(use: (client: ApiClient) => Promise<T>): Promise<T> {
    const client: ApiClient = nodeClient(this.#context.node.graph, "kubelet");
    return await use(client).finally(() => client.close());
  }

  /** Returns whether an order is still being worked on. */
  async #follow(): Promise<boolean> {
    const { node, settings } = this.#context;
    const name: string = nodeNameOf(node.graph);
    const onError = (error: unknown): void => this.#warn(error);
    this.#watch ??= new KubeletWatch(NODES, { fieldSelector: `metadata.name=${name}`, onError });
    // If the kubelet's credential can't be used, the news must not start a round every second.
    this.#watch.hasNews = false;
    const [object] = this.#watch.objects(node.graph);
    if (!object) return false;
    const own: ServingNode = servingNodeOf(object);
    const { [ORDER_ANNOTATION]: id, [REPORT_ANNOTATION]: published } = object.metadata.annotations ?? {};
    this.#answer ??= own.report?.answer;
    const isAnswered: boolean = this.#answer?.order === id && this.#answer?.state !== "working";
    const isBusy: boolean = id !== undefined && id !== this.#dismissed && !isAnswered && (await this.#work(id, own));
    const report: string = JSON.stringify({ ...(await reportOf(node.graph, settings, own)), answer: this.#answer });
    const patch = { metadata: { annotations: { [REPORT_ANNOTATION]: report } } };
    if (report !== published) await this.#withClient((client) => client.mergePatch(NODES, { name }, patch));
    return isBusy;
  }

  async #work(id: string, own: ServingNode): Promise<boolean> {
    const { log } = this.#context;
    const [order, left] = await this.#withClient(async (client): Promise<[Order | undefined, number]> => {
      const found = parseOrder((await client.get<ConfigMap>(CONFIG_MAPS, ORDERS))?.data?.order);
      return [found, Date.parse(found?.expires ?? "") - (client.serverTime() ?? new Date()).getTime()];
    });
    if (order?.id !== id || !order.nodes.includes(own.name) || !(left > 0)) {
      this.#dismissed = id;
      return false;
    }
    try {
      const wait: string | undefined = await this.#carryOut(order, own, left);
      this.#answer = { order: id, state: wait === undefined ? "done" : "working", message: wait };
      if (wait === undefined) log.info({ action: order.action }, "carried out an order of kubelet-serving");
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      this.#answer = { order: id, state: "failed", message: explained(error) };
      log.error({ action: order.action, error }, "an order of kubelet-serving failed");
    }
    return this.#answer.state === "working";
  }

  /** Returns what it waits for, or undefined when it is done. Each action may be repeated after a crash. */
  async #carryOut({ id, action, ignored }: Order, own: ServingNode, left: number): Promise<string | undefined> {
    const context: DutyContext = this.#context;
    const { graph, files } = context.node;
    const [pending] = context.settings.restart ? pendingRestarts(files) : [];
    if (pending) return `a restart of ${pending.consumer} is pending`;
    if (action === "report") return undefined;
    const obstacle: string | undefined = obstacleOf(graph, context.settings, !action.endsWith("-off"));
    if (obstacle) throw new KubetrustError(obstacle);
    if (action === "bootstrap-off") return await this.#inTurn(() => turnBootstrapOff(context));
    if (action === "verify-on" || action === "verify-off")
      return await this.#inTurn(() => setVerifying(context, action === "verify-on", ignored));
    if (graph.kubelet.rotatesServing && !(await ownFault(graph, own.hosts))) return undefined;
    // The request gives up before the command does, so that the command learns why.
    const pair = this.#certificate.obtain(graph, own, id, Math.min(CSR_TIMEOUT, Math.ceil(left / 2 / SECOND) * SECOND));
    if (typeof pair === "string") return pair;
    if (action === "request") return undefined;
    return await this.#inTurn(() => turnBootstrapOn(context, own, pair).finally(() => this.#certificate.discard()));
  }

  /** Control-plane nodes take turns with the restarts of every other duty. */
  async #inTurn(change: () => Promise<void>): Promise<string | undefined> {
    const wait: string | undefined = await this.#lease.tryAcquire();
    if (wait === undefined) await change().finally(() => this.#lease.release());
    return wait;
  }
}
