// Moves a cluster to kubelets that its API servers verify, or back. It keeps no record: a second run plans from what
// the nodes report, and so goes on where the first one stopped.

import { batchSize } from "../../../core/base/batches.ts";
import { MINUTE } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { count } from "../../../core/base/text.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { type ConfigEdit, describeStep, type Notice } from "../../../core/trust/plan.ts";
import { withoutNotingChanges } from "../../../system/host/run-record.ts";
import { type ApiClient, ApiError } from "../../../system/kube/client.ts";
import { resource } from "../../../system/kube/resources.ts";
import type { ConfigResult } from "../../../system/layouts/installer.ts";
import { VERIFY_FLAG } from "../plan/serving/messages.ts";
import { type Goal, type MovePlan, type MoveRequest, planMove, type Survey } from "../plan/serving/move.ts";
import { listed, type ServingNode } from "../plan/serving/nodes.ts";
import { type BatchContext, changeBatch, describeFailures, nextBatch } from "./batches.ts";
import { Orders, throughOutage } from "./orders.ts";
import { apiServerEdit, caFileConflict, kubeletEdit, store } from "./stored-settings.ts";
import { surveyCluster } from "./survey.ts";

/** An idle agent answers within seconds. One that is restarting something answers afterwards. */
const ROLL_CALL: number = 2 * MINUTE;

export interface MoveOptions extends MoveRequest {
  readonly dryRun: boolean;
  readonly maxUnavailable: string;
  readonly timeout: number;
  readonly waitForPods: boolean;
  progress(message: string): void;
}

export interface MoveResult {
  readonly goal: Goal;
  readonly dryRun: boolean;
  /** Whether the cluster is at the goal, or in a dry run would be. */
  readonly complete: boolean;
  /** What was done, or in a dry run would be. */
  readonly steps: readonly { readonly description: string; readonly nodes: readonly string[] }[];
  readonly obstacles: readonly Notice[];
  readonly held: readonly Notice[];
  readonly warnings: readonly Notice[];
  /** What stopped the move after its checks had passed. */
  readonly failure?: Notice | undefined;
}

const namesOf = (nodes: readonly ServingNode[]): string[] => nodes.map(({ name }) => name);

export function moveCluster(client: ApiClient, options: MoveOptions): Promise<MoveResult> {
  return new Move(client, options).run();
}

class Move {
  readonly #options: MoveOptions;
  readonly #context: BatchContext;
  readonly #steps: MoveResult["steps"][number][] = [];
  readonly #warnings: Notice[] = [];
  readonly #recorded: Set<string> = new Set();
  readonly #changed: Set<string> = new Set();
  #silent: ReadonlySet<string> = new Set();
  #survey: Survey = { nodes: [], verifiable: new Set(), ranges: undefined };

  constructor(client: ApiClient, options: MoveOptions) {
    const { goal, timeout, waitForPods, progress } = options;
    const warn = (message: string): void => void this.#warnings.push({ message });
    const orders: Orders = new Orders(client, options);
    this.#options = options;
    this.#context = { client, orders, isOn: goal === "enable", timeout, waitForPods, progress, warn };
  }

  get #plan(): MovePlan {
    return planMove(this.#survey, this.#options);
  }

  async run(): Promise<MoveResult> {
    const { goal, dryRun, ignored } = this.#options;
    const { client, orders, isOn } = this.#context;
    this.#survey = await surveyCluster(client);
    const known: string[] = namesOf(this.#survey.nodes);
    const unknown: string | undefined = ignored.find((name: string) => !known.includes(name));
    if (unknown !== undefined)
      throw new InputError(`there is no Node "${unknown}"`, { fix: suggestion(unknown, known) });
    // A setting in the ConfigMaps that is in the way must show before anything has changed.
    for (const edit of [kubeletEdit(isOn), await apiServerEdit(client, isOn)]) await store(client, edit, true);
    let failure: Notice | undefined;
    try {
      if (!dryRun) await withoutNotingChanges(() => this.#callRoll());
      if (this.#plan.obstacles.length === 0) await (isOn ? this.#enable() : this.#disable());
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      failure = { message: error.message, fix: error.fix, failure: error.failure };
    } finally {
      await withoutNotingChanges(() => orders.close());
    }
    const { obstacles, held, warnings } = this.#plan;
    const complete: boolean = !failure && obstacles.length + held.length === 0;
    return {
      goal,
      dryRun,
      complete,
      steps: this.#steps,
      obstacles,
      held,
      warnings: [...warnings, ...this.#warnings],
      failure,
    };
  }

  async #refresh(): Promise<void> {
    const { client, timeout } = this.#context;
    this.#survey = await throughOutage(timeout, () => surveyCluster(client, this.#silent));
  }

  /** A report outlives its agent, so each agent is asked for a new one. */
  async #callRoll(): Promise<void> {
    const { orders, timeout, progress } = this.#context;
    const { ignored } = this.#options;
    const asked = this.#survey.nodes.filter(
      ({ name, isReady, report }) => isReady && report && !ignored.includes(name),
    );
    if (asked.length === 0) return;
    await orders.open();
    progress(`asking the agents of ${count(asked.length, "node")}`);
    const failures: Map<string, string> = await orders.give("report", namesOf(asked), Math.min(timeout, ROLL_CALL));
    if (failures.size > 0) this.#context.warn(describeFailures(failures));
    this.#silent = new Set(failures.keys());
    await this.#refresh();
  }

  async #enable(): Promise<void> {
    await this.#requestCertificates(this.#plan.kubelets);
    await this.#changeKubelets();
    if (this.#plan.obstacles.length > 0) return;
    await this.#record(kubeletEdit(this.#context.isOn));
    if (this.#plan.held.length > 0) return;
    await this.#changeApiServers();
    await this.#recordFlag();
    await this.#requireNoneLeft(({ kubelets, apiServers }) => [...kubelets, ...apiServers]);
  }

  async #disable(): Promise<void> {
    await this.#recordFlag();
    await this.#changeApiServers();
    await this.#requireNoneLeft(({ apiServers }) => apiServers);
    if (this.#plan.obstacles.length > 0) return;
    await this.#record(kubeletEdit(this.#context.isOn));
    await this.#changeKubelets();
  }

  /** A node may have joined, with the old settings, while the API servers restarted. */
  async #requireNoneLeft(select: (plan: MovePlan) => readonly ServingNode[]): Promise<void> {
    if (this.#options.dryRun) return;
    await this.#refresh();
    const left: string[] = [...new Set(namesOf(select(this.#plan)))];
    if (left.length > 0)
      throw new KubetrustError(`these nodes joined or changed during this run: ${listed(left)}`, {
        fix: "run this again",
        failure: "changed-meanwhile",
      });
  }

  async #step(description: string, nodes: readonly ServingNode[], work: () => Promise<unknown>): Promise<void> {
    const names: string[] = namesOf(nodes);
    if (!this.#options.dryRun) {
      this.#context.progress(names.length > 0 ? `${description}: ${listed(names)}` : description);
      await work();
    }
    this.#steps.push({ description, nodes: names });
  }

  /** Only a certificate proves that someone approves and signs a node's requests, so all get one before any restarts. */
  async #requestCertificates(nodes: readonly ServingNode[]): Promise<void> {
    if (nodes.length === 0) return;
    await this.#step("request a serving certificate", nodes, async () => {
      const failures: Map<string, string> = await this.#context.orders.give("request", namesOf(nodes));
      if (failures.size === 0) return;
      const reasons: string[] = await approversReasons(this.#context.client, [...failures.values()].join());
      throw new KubetrustError(
        `no kubelet was changed, since not all got a certificate: ${describeFailures(failures)}`,
        {
          fix: reasons.length > 0 ? `the approver says: ${listed(reasons, "; ")}` : "see: kubectl get csr",
        },
      );
    });
  }

  /** The nodes are read again until none is left, so one that joins or returns meanwhile is changed too. */
  async #changeKubelets(): Promise<void> {
    const { isOn } = this.#context;
    const { dryRun, maxUnavailable } = this.#options;
    const size: number = batchSize(this.#survey.nodes.filter((each) => !each.isControlPlane).length, maxUnavailable);
    const left = (nodes: readonly ServingNode[]): ServingNode[] => nodes.filter(({ name }) => !this.#changed.has(name));
    // A dry run does not wait for Services to recover.
    const choosing: BatchContext = dryRun ? { ...this.#context, timeout: 0 } : this.#context;
    for (let queue = left(this.#plan.kubelets); queue.length > 0; ) {
      // A fault that every node has should show on one.
      const batch: ServingNode[] = await nextBatch(choosing, queue, this.#changed.size === 0 ? 1 : size);
      const description: string = `restart the kubelet ${isOn ? "with" : "without"} serverTLSBootstrap`;
      await this.#step(description, batch, () => changeBatch(this.#context, batch));
      for (const { name } of batch) this.#changed.add(name);
      await this.#record(kubeletEdit(this.#context.isOn));
      queue = left(queue);
      if (queue.length > 0 || dryRun) continue;
      await this.#refresh();
      queue = left(this.#plan.kubelets);
    }
  }

  async #changeApiServers(): Promise<void> {
    const { orders, isOn } = this.#context;
    for (const node of this.#plan.apiServers) {
      await this.#step(`restart the API server ${isOn ? "with" : "without"} --${VERIFY_FLAG}`, [node], async () => {
        const failures: Map<string, string> = await orders.give(isOn ? "verify-on" : "verify-off", [node.name]);
        if (failures.size === 0) return;
        throw new KubetrustError(describeFailures(failures), {
          fix: "correct that and run this again, or leave a node out with --ignore NODE",
        });
      });
    }
  }

  async #recordFlag(): Promise<void> {
    const { client, isOn, timeout } = this.#context;
    const edit: ConfigEdit = await throughOutage(timeout, () => apiServerEdit(client, isOn));
    const conflict: Notice | undefined = caFileConflict(edit, this.#survey.nodes);
    if (conflict) this.#warnings.push(conflict);
    else await this.#record(edit);
  }

  async #record(edit: ConfigEdit): Promise<void> {
    const { client, orders, timeout, warn } = this.#context;
    if (this.#recorded.has(edit.config)) return;
    this.#recorded.add(edit.config);
    const result: ConfigResult = await throughOutage(timeout, () => store(client, edit, true));
    if (result === "absent")
      warn(`the cluster has no ${edit.config}, so also add this setting wherever the nodes' configuration comes from`);
    if (result !== "changed") return;
    await this.#step(describeStep(edit), [], () =>
      throughOutage(timeout, () => orders.requireOwn().then(() => store(client, edit, false))),
    );
  }
}

/** What the approver has said, in Events, of the requests that `text` names. */
async function approversReasons(client: ApiClient, text: string): Promise<string[]> {
  try {
    const fieldSelector: string = "involvedObject.kind=CertificateSigningRequest";
    const { items } = await client.list(resource("v1", "Event"), { fieldSelector });
    const named: ReadonlySet<string | undefined> = new Set(text.match(/kubetrust-server-\w+/g));
    const own = items.filter((event) => named.has(stringAt(event, "involvedObject", "name")));
    return [...new Set(own.flatMap((event) => stringAt(event, "message") ?? []))];
  } catch (error) {
    if (error instanceof ApiError) return [];
    throw error;
  }
}
