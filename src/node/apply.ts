// Carries out a plan on this machine: writes through the transaction, restarts in batches, then handshakes.
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { formatDuration, formatTime, SECOND } from "../input/duration.ts";
import { KubetrustError, messageOf } from "../input/errors.ts";
import { heldUntil, reloadDelay } from "../trust/lifetime.ts";
import { afterSteps, type Plan, type Restart, requireSafe, type Step, writtenPaths } from "../trust/plan.ts";
import { Assumptions } from "./assumptions.ts";
import { type DiscoveryOptions, discoverNode, type NodeGraph, rediscover } from "./discover.ts";
import { whileDrained } from "./drain.ts";
import type { NodeFiles } from "./files.ts";
import { handshake } from "./handshake.ts";
import { healthyConsumers, isOwn } from "./health.ts";
import type { ChangeInfo, Journal } from "./journal.ts";
import { loadKubeletClient } from "./kubelet-client.ts";
import { listenerOn } from "./listeners.ts";
import { withLock } from "./lock.ts";
import { type Debt, owe, owedRestarts, settle } from "./owed.ts";
import { handOverLeadership, quorumLoss } from "./quorum.ts";
import { awaitedComponents, settleRecovered } from "./recovery.ts";
import { awaitNewProcess, processOf, type RestartOptions, requestRestart, setFlags, untilFine } from "./restart.ts";
import { inBatches, kubeletFirst } from "./restart-order.ts";
import { planRollback, type RollbackPlan } from "./rollback.ts";
import { endpointOf, type Server, serversOf } from "./servers.ts";
import { requireStartable, restartFault } from "./startup.ts";
import { fileWrites } from "./store.ts";
import { commit, recover } from "./transaction.ts";

type RestartSome = (consumers: readonly string[]) => Promise<void>;

export interface ChangeOptions extends RestartOptions {
  /** For the journal. */
  readonly command: string;
  /** False leaves every restart owed. */
  readonly restart?: boolean | undefined;
  /** Plans and checks, without the lock and without a write. */
  readonly dryRun?: boolean | undefined;
  readonly progress?: ((message: string) => void) | undefined;
  /** Wraps each batch of restarts and its wait, so that nodes can take turns. What it does not restart stays owed. */
  readonly inTurn?: ((batch: readonly string[], restart: RestartSome) => Promise<void>) | undefined;
  /** Told of each restart as it ends well, though another of its batch may yet fail. */
  readonly onRestart?: ((restart: Outcome["restarted"][number]) => void) | undefined;
  /** Restarts etcd though the cluster can't spare its member. With `inTurn`, that is the caller's to judge. */
  readonly riskQuorum?: boolean | undefined;
  /** False keeps the new files when a component fails: a rotation has its own way back. */
  readonly rollBack?: boolean | undefined;
  /** For a caller that keeps its own record of what worked: the consumers to wait for though they are not healthy now. */
  readonly expected?: readonly string[] | undefined;
  /** For a rollback: its plan, which says what it undoes. */
  readonly undoes?: RollbackPlan | undefined;
}

export interface Outcome {
  readonly changed: string[];
  /** The id of the last backup that was made. */
  backup?: string | undefined;
  /** `confirmed`: a new process was seen, and its credential accepted. */
  readonly restarted: { readonly component: string; readonly confirmed: boolean }[];
  readonly owed: { readonly component: string; readonly reason: string; readonly obstacle: string }[];
  /** The servers that a handshake showed to present their new certificate. */
  readonly served: { readonly component: string; readonly certificate: string }[];
}

const noOutcome = (): Outcome => ({ changed: [], restarted: [], owed: [], served: [] });

/** Runs `use` under the lock, once any interrupted change has been brought to an end. */
export function withNode<T>(files: NodeFiles, options: ChangeOptions, use: () => Promise<T>): Promise<T> {
  if (options.dryRun) return use();
  const onWait = (): void => options.progress?.("waiting for another kubetrust run to end");
  return withLock(files, onWait, () => {
    const recovered = recover(files);
    if (recovered) options.progress?.(recovered);
    return use();
  });
}

/** Locks the node, reads it, plans, and carries the plan out. */
export async function changeNode<P extends Plan>(
  files: NodeFiles,
  discovery: DiscoveryOptions,
  planner: (node: NodeGraph) => P | Promise<P>,
  options: ChangeOptions,
): Promise<{ node: NodeGraph; plan: P; outcome: Outcome }> {
  // A mistyped root must not gain a state folder.
  if (!files.exists("/etc/kubernetes")) discoverNode(files, discovery);
  return withNode(files, options, async () => {
    const node = discoverNode(files, discovery);
    const plan = await planner(node);
    return { node, plan, outcome: await applyPlan(node, plan, options) };
  });
}

/** Checks a plan and carries it out, with any restart that is owed from before. Call it inside `withNode`. */
export async function applyPlan(node: NodeGraph, plan: Plan, options: ChangeOptions): Promise<Outcome> {
  requireSafe(node, plan, new Date());
  if (options.restart !== false) requireStartable(node, plan);
  if (options.dryRun) return noOutcome();
  const run = new Run(node, options, new Set(options.expected));
  await run.perform(plan.steps);
  return run.outcome;
}

type Due = Debt & Pick<Restart, "isInterim">;
type Result = { readonly confirmed: boolean } | { readonly obstacle: string } | { readonly error: string };

interface Failure {
  readonly consumer: string;
  readonly message: string;
}

class Run {
  readonly outcome: Outcome = noOutcome();
  readonly #options: ChangeOptions;
  /** The consumers that worked before this run. Only those are waited for. */
  readonly #healthy: Set<string>;
  /**
   * The consumers that worked before an earlier change and do not now, each with the process that must go. This run did
   * not break them, so they hold up no other restart and cause no rollback. But it can't succeed while they are down.
   */
  readonly #unrecovered = new Map<string, string | undefined>();
  /** The consumers whose restart this run has dealt with, and those of them that it has tried to make. */
  readonly #considered = new Set<string>();
  readonly #attempted = new Set<string>();
  #node: NodeGraph;
  #last: Journal | undefined;
  /** Set once the API server's kubelet client certificate has changed. It goes on beside the restarts. */
  #loading: Promise<void> | undefined;

  constructor(node: NodeGraph, options: ChangeOptions, healthy: Set<string>) {
    this.#node = node;
    this.#options = options;
    this.#healthy = healthy;
  }

  async perform(steps: readonly Step[]): Promise<void> {
    const earlier = owedRestarts(this.#node.files);
    const awaited = this.#options.expected ? [] : awaitedComponents(this.#node);
    if (steps.length === 0 && earlier.length === 0 && awaited.length === 0) return;
    const assumptions = new Assumptions(this.#node, steps.flatMap(writtenPaths));
    for (const name of await healthyConsumers(this.#node)) this.#healthy.add(name);
    settleRecovered(this.#node, this.#healthy);
    for (const { consumer, process } of awaited) {
      if (!this.#healthy.has(consumer)) this.#unrecovered.set(consumer, process);
    }
    const running = await this.#runningServers();

    let due: Restart[] = [];
    // A wait counts from the write before it, so the time of the restarts in between is a part of it.
    let since = performance.now();
    const restartDue = async (): Promise<void> => {
      for (const batch of inBatches(due)) await this.#restart(batch);
      // A restart writes to manifests.
      if (due.length > 0) assumptions.accept([...this.#node.pods.values()].map(({ path }) => path));
      due = [];
    };
    for (const [index, step] of steps.entries()) {
      if (step.action === "restart") {
        due.push(step);
        continue;
      }
      await restartDue();
      if (step.action === "write") this.#write(step, steps.slice(index + 1), assumptions);
      else await this.#wait(step.duration - (performance.now() - since), step.reason);
      since = performance.now();
    }
    await restartDue();
    for (const batch of inBatches(this.#node.consumers.map(({ name }) => ({ consumer: name })))) {
      const left = owedRestarts(this.#node.files).filter(({ consumer }) => !this.#considered.has(consumer));
      await this.#restart(batch.flatMap(({ consumer }) => left.filter((debt) => debt.consumer === consumer)));
    }
    await this.#loading;
    // The first try may have found the kubelet away.
    if (this.#loading && this.#attempted.has("kubelet")) await loadKubeletClient(this.#node);
    for (const before of running) await this.#confirm(before);
    // With turns, the caller watches the recovery and does other work meanwhile.
    if (this.#options.restart !== false && !this.#options.inTurn) await this.#awaitRecoveries();
  }

  async #wait(duration: number, reason: string): Promise<void> {
    if (duration <= 0 || this.#healthy.size === 0) return;
    this.#options.progress?.(`waiting ${formatDuration(Math.ceil(duration / SECOND) * SECOND)}: ${reason}`);
    await sleep(duration);
  }

  #write(step: Extract<Step, { action: "write" }>, following: readonly Step[], assumptions: Assumptions): void {
    const node = this.#node;
    const { command, undoes } = this.#options;
    const info: ChangeInfo = {
      command,
      reason: step.reason,
      keep: true,
      undoes: undoes?.change.id,
      certDir: node.options.certDir && node.certDir,
      alsoUpdate: node.options.alsoUpdate?.map((path) => node.files.nodePath(path)),
      restarts: following.flatMap((each) => (each.action === "restart" ? [this.#debt(each)] : [])),
    };
    const journal = commit(node.files, fileWrites(node, step.materials, step.files), info, assumptions);
    for (const consumer of undoes?.untouched ?? []) if (!this.#unrecovered.has(consumer)) settle(node.files, consumer);
    this.#node = afterSteps(node, [step]);
    if (!journal) return;
    this.#last = journal;
    this.outcome.backup = journal.id;
    this.outcome.changed.push(...journal.files.map(({ path }) => path));
    const isForKubelets = step.materials.some(({ name }) => name === node.apiServer?.kubeletClient);
    if (isForKubelets && this.#healthy.has("kube-apiserver")) this.#loading = loadKubeletClient(this.#node);
  }

  #debt({ consumer, reason, flags }: Debt): Debt {
    const end = heldUntil(this.#node, consumer, new Date());
    const [port, wasHealthy] = [endpointOf(this.#node, consumer)?.port, this.#healthy.has(consumer)];
    return { consumer, reason, flags, port, until: end && formatTime(end), wasHealthy };
  }

  /** Restarts one batch, and waits for all of it. */
  async #restart(batch: readonly Due[]): Promise<void> {
    if (batch.length === 0) return;
    const { restart = true, inTurn } = this.#options;
    for (const debt of batch) this.#record(debt);
    const results = new Map<string, Result>();
    const run: RestartSome = (consumers) =>
      this.#replaceAll(
        batch.filter(({ consumer }) => consumers.includes(consumer)),
        results,
      );
    const consumers = batch.map(({ consumer }) => consumer);
    if (restart) await (inTurn ? inTurn(consumers, run) : run(consumers));

    const failures: Failure[] = [];
    for (const { consumer, reason, isInterim } of batch) {
      const result = results.get(consumer) ?? { obstacle: restart ? "it is held back" : "restarts are turned off" };
      if ("error" in result) failures.push({ consumer, message: `${consumer} did not restart: ${result.error}` });
      else if (isInterim) continue;
      else if ("obstacle" in result) this.outcome.owed.push({ component: consumer, reason, ...result });
      else this.outcome.restarted.push({ component: consumer, ...result });
    }
    // Without its kubelet, no static pod restarts.
    const [first, ...others] = kubeletFirst(failures);
    if (!first) return;
    const culprits = first.consumer === "kubelet" ? [first] : [first, ...others];
    await this.#fail(first.consumer, culprits.map(({ message }) => message).join("; "));
  }

  #record({ consumer, reason, flags }: Debt): void {
    const [node, { restart = true }] = [this.#node, this.#options];
    const debt = owedRestarts(node.files).find((each) => each.consumer === consumer);
    const hasRecovered = debt?.wasHealthy === false && restart && this.#healthy.has(consumer);
    if (!debt || hasRecovered || (flags && !isDeepStrictEqual(flags, debt.flags))) {
      owe(node.files, [this.#debt({ consumer, reason, flags })]);
    }
    // Where nothing runs, new flags restart nothing.
    if (flags && !restart && processOf(node, consumer) === undefined) setFlags(node, consumer, flags);
    this.#considered.add(consumer);
  }

  /** Asks for one restart after the other, since two restart commands may not bear each other, and waits for all. */
  async #replaceAll(batch: readonly Due[], results: Map<string, Result>): Promise<void> {
    const waits: Promise<unknown>[] = [];
    for (const due of kubeletFirst(batch)) {
      const { consumer } = due;
      await new Promise<void>((onAsked) => {
        const ended = this.#replace(due, onAsked).catch((error: unknown): Result => ({ error: messageOf(error) }));
        waits.push(ended.then((result) => results.set(consumer, result)).then(() => onAsked()));
      });
      // The change is about to be rolled back, or a pod would be stopped that no kubelet starts again.
      const isDecisive = consumer === "kubelet" || this.#options.rollBack !== false;
      if (isDecisive && "error" in (results.get(consumer) ?? {})) break;
    }
    await Promise.all(waits);
  }

  async #replace({ consumer, reason, flags, isInterim }: Due, onAsked: () => void): Promise<Result> {
    const node = this.#node;
    const { progress, restartTimeout, onRestart } = this.#options;
    let obstacle = restartFault(node, consumer)?.message ?? (await this.#needed(consumer));
    if (obstacle) return { obstacle };
    this.#attempted.add(consumer);
    const confirmed = this.#healthy.has(consumer);
    if (isInterim && flags) {
      setFlags(node, consumer, flags);
      return { confirmed: false };
    }
    // An API server that is not healthy has left its load balancer already.
    const drain = this.#healthy.has("kube-apiserver") && this.#options.drain;
    await whileDrained(node, consumer, { ...this.#options, drain }, async () => {
      const old = processOf(node, consumer);
      if (consumer === "etcd" && old && confirmed) await handOverLeadership(node, progress);
      obstacle = await requestRestart(node, consumer, this.#options);
      if (obstacle) return;
      progress?.(`restarting ${consumer}: ${reason}`);
      onAsked();
      if (confirmed) await awaitNewProcess(node, consumer, old, restartTimeout);
      else if (this.#unrecovered.has(consumer)) this.#unrecovered.set(consumer, old);
    });
    if (obstacle) return { obstacle };
    if (!this.#unrecovered.has(consumer)) settle(node.files, consumer);
    onRestart?.({ component: consumer, confirmed });
    return { confirmed };
  }

  async #awaitRecoveries(): Promise<void> {
    const { restarted, owed } = this.outcome;
    for (const [consumer, old] of this.#unrecovered) {
      if (owed.some(({ component }) => component === consumer)) continue;
      this.#options.progress?.(`waiting for ${consumer}, which was healthy before an earlier change`);
      await awaitNewProcess(this.#node, consumer, old, this.#options.restartTimeout).catch((cause: unknown) => {
        const kept = this.outcome.backup ? "; the files that this run wrote are kept" : "";
        throw new KubetrustError(`${consumer} has not recovered from its restart: ${messageOf(cause)}${kept}`, {
          cause,
          fix: `look at the log of ${consumer}, then run: kubetrust restart ${consumer}`,
        });
      });
      settle(this.#node.files, consumer);
      const index = restarted.findIndex(({ component }) => component === consumer);
      if (index >= 0) restarted[index] = { component: consumer, confirmed: true };
    }
  }

  /** Why a working etcd member must go on running. One whose peers can't be asked is restarted. */
  async #needed(consumer: string): Promise<string | undefined> {
    const { inTurn, riskQuorum } = this.#options;
    if (consumer !== "etcd" || inTurn || riskQuorum || !this.#healthy.has(consumer)) return undefined;
    const loss = await quorumLoss(this.#node).catch(() => undefined);
    return loss && `${loss}; "kubetrust restart etcd" accepts that outage`;
  }

  async #runningServers(): Promise<Server[]> {
    const listening = serversOf(this.#node).filter(({ dial }) => listenerOn(dial.port));
    const shown = await Promise.all(listening.map(({ dial }) => handshake(dial).catch(() => undefined)));
    return listening.filter((_, index) => shown[index] && isOwn(this.#node, shown[index]));
  }

  /** A server whose certificate changed must be seen to present it, if need be after a restart. */
  async #confirm(before: Server): Promise<void> {
    const { consumer, credential, dial } =
      serversOf(this.#node).find((each) => each.credential.name === before.credential.name) ?? before;
    const { name, certificate } = credential;
    const isOwed = (): boolean => this.outcome.owed.some(({ component }) => component === consumer);
    const isUnwatched = this.#attempted.has(consumer) && !this.#healthy.has(consumer);
    if (certificate.equals(before.credential.certificate) || isOwed() || isUnwatched) return;
    const check = (): Promise<string | undefined> =>
      untilFine(
        async () => ((await handshake(dial))[0].equals(certificate) ? undefined : `it still presents the old ${name}`),
        reloadDelay(this.#node, name) + 8 * SECOND,
      );
    let complaint = await check();
    if (complaint && !this.#attempted.has(consumer)) {
      await this.#restart([{ consumer, reason: complaint }]);
      if (isOwed() || !this.#healthy.has(consumer)) return;
      complaint = await check();
    }
    if (complaint) await this.#fail(consumer, `${consumer} does not serve its new certificate: ${complaint}`);
    this.outcome.served.push({ component: consumer, certificate: name });
  }

  /** Rolls back where that can help, and ends the run. */
  async #fail(consumer: string, message: string): Promise<never> {
    const change = this.#last;
    if (!change || !this.#healthy.has(consumer) || this.#options.rollBack === false) {
      throw new KubetrustError(message, { fix: `look at the log of ${consumer}, then run: kubetrust restart` });
    }
    this.#options.progress?.(`${message}; rolling back`);
    let result: string;
    try {
      const node = rediscover(this.#node);
      const plan = planRollback(node, change, new Date(), [...this.#attempted]);
      requireSafe(node, plan, new Date());
      // This run has its turn already.
      const turn = { inTurn: undefined, riskQuorum: true };
      const options = { ...this.#options, ...turn, command: "rollback", undoes: plan, rollBack: false };
      const kept = plan.kept.map(({ path, reason }) => `, but kept ${path} (${reason})`).join("");
      result = `rolled back${kept}`;
      const run = new Run(node, options, this.#healthy);
      await run.perform(plan.steps).catch((error: unknown) => {
        if (!run.outcome.backup) throw error;
        result += `; even so, ${messageOf(error)}`;
      });
    } catch (error) {
      result = `the rollback failed too: ${messageOf(error)}`;
    }
    throw new KubetrustError(`${message}; ${result}`, { fix: `look at the log of ${consumer}` });
  }
}
