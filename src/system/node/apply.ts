// Applies a plan on this machine. It writes in a transaction, restarts in batches, and verifies with handshakes.

import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { failureOf, KubetrustError, messageOf } from "../../core/base/errors.ts";
import type { FailureCode } from "../../core/base/failures.ts";
import { signDrafts } from "../../core/issuance/drafts.ts";
import { reloadDelay } from "../../core/issuance/lifetime.ts";
import type { Write } from "../../core/trust/plan.ts";
import {
  afterSteps,
  describeStep,
  type Plan,
  type Restart,
  requireNoBrokenLinks,
  type Step,
  writtenPaths,
} from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { handshake } from "../host/handshake.ts";
import { listenerOn } from "../host/listeners.ts";
import { discoverNode, layoutOf, rediscover } from "../layouts/discover.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { type DiscoveryOptions, manifestOf } from "../layouts/machine.ts";
import { type Server, serversOf } from "../layouts/servers.ts";
import { ExpectedContents } from "../transaction/assumptions.ts";
import { commit, isInterrupted, recover } from "../transaction/commit.ts";
import type { ChangeInfo, Journal } from "../transaction/journal.ts";
import { withLock } from "../transaction/lock.ts";
import { clearPendingRestart, pendingRestarts } from "../transaction/pending-restarts.ts";
import { planRollback, type RollbackPlan } from "../transaction/rollback.ts";
import { fileWrites } from "../transaction/store.ts";
import { requirePlanAllowed } from "../transaction/write-guard.ts";
import { healthyConsumers, isFromThisNode } from "./health.ts";
import { loadKubeletClient } from "./kubelet-client.ts";
import { inBatches } from "./restart/order.ts";
import { awaitedComponents, clearRecoveredRestarts, clearRemovedPodRestarts } from "./restart/recovery.ts";
import { pollUntilHealthy } from "./restart/request.ts";
import {
  type DueRestart,
  Restarter,
  type RestarterOptions,
  type RestartFailure,
  type Restarts,
} from "./restart/restarter.ts";
import { requireEditableManifests, requireStartable } from "./startup.ts";

export interface ChangeOptions extends RestarterOptions {
  /** The command's name, which the journal records. */
  readonly command: string;
  /** Plans and checks, without the lock and without a write. */
  readonly dryRun?: boolean | undefined;
  /** The consumers to wait for even if they are unhealthy now. It is for callers that track health themselves. */
  readonly expected?: readonly string[] | undefined;
  /** The command that goes on after a restart has failed. By default it is `kubetrust restart`. */
  readonly resumeWith?: string | undefined;
  /** For a rollback: its plan, which says what it undoes. */
  readonly undoes?: RollbackPlan | undefined;
}

export interface Outcome extends Restarts {
  readonly changed: string[];
  /** The id of the last backup that was made. */
  backup?: string | undefined;
  /** The servers that a handshake showed to present their new certificate. */
  readonly served: { readonly component: string; readonly certificate: string }[];
  /** In a dry run, what a real run would finish for earlier runs, beside the plan. */
  readonly leftOver?: readonly string[];
}

const noOutcome = (): Outcome => ({ changed: [], restarted: [], owed: [], served: [] });

/** Runs `use` under the node's lock, after finishing or undoing any interrupted change. */
export function withNode<T>(files: NodeFiles, options: ChangeOptions, use: () => Promise<T>): Promise<T> {
  if (options.dryRun) return use();
  const onWait = (): void => options.progress?.("waiting for another kubetrust run to finish");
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
  // Discovery fails on a mistyped root here, before the lock would create a state folder in it.
  if (!files.exists(layoutOf(files, discovery).configDir)) discoverNode(files, discovery);
  return withNode(files, options, async () => {
    const node = discoverNode(files, discovery);
    const plan = await planner(node);
    return { node, plan, outcome: await applyPlan(node, plan, options) };
  });
}

/** Checks a plan, signs its drafts and applies it, along with any pending restarts. Call it inside `withNode`. */
export async function applyPlan(node: NodeGraph, plan: Plan, options: ChangeOptions): Promise<Outcome> {
  requirePlanAllowed(node, plan);
  requireNoBrokenLinks(node, plan, new Date());
  if (options.restart !== false) requireStartable(node, plan);
  if (options.restart !== false && options.restartCommand === undefined) requireEditableManifests(node, plan);
  if (options.dryRun) return { ...noOutcome(), leftOver: leftOverWork(node.files, plan.steps, options) };
  await signDrafts(plan.steps);
  const run = new Run(node, options, new Set(options.expected));
  await run.perform(plan.steps);
  return run.outcome;
}

/** Describes what earlier runs have left undone, and a run of `steps` would also do. */
export function leftOverWork(files: NodeFiles, steps: readonly Step[], { restart }: RestarterOptions): string[] {
  const isPlanned = (consumer: string): boolean =>
    steps.some((step) => step.action === "restart" && step.consumer === consumer);
  try {
    const restarts = restart === false ? [] : pendingRestarts(files).filter(({ consumer }) => !isPlanned(consumer));
    return [
      ...(isInterrupted(files) ? ["finish or undo an interrupted change"] : []),
      ...restarts.map(({ consumer, reason }) => describeStep({ action: "restart", consumer, reason })),
    ];
  } catch (error) {
    // Any user may make a dry run, but only root can read the state folder.
    if (failureOf(error) === "permission-denied") return [];
    throw error;
  }
}

class Run {
  readonly outcome: Outcome = noOutcome();
  readonly #options: ChangeOptions;
  readonly #restarter: Restarter;
  #node: NodeGraph;
  #last: Journal | undefined;
  /** Set once the API server's kubelet client certificate has changed. The reload runs alongside the restarts. */
  #loading: Promise<void> | undefined;

  constructor(node: NodeGraph, options: ChangeOptions, healthy: Set<string>) {
    this.#node = node;
    this.#options = options;
    this.#restarter = new Restarter(options, healthy, this.outcome);
  }

  async perform(steps: readonly Step[]): Promise<void> {
    clearRemovedPodRestarts(this.#node);
    const earlier = pendingRestarts(this.#node.files);
    const awaited = this.#options.expected ? [] : awaitedComponents(this.#node);
    if (steps.length === 0 && earlier.length === 0 && awaited.length === 0) return;
    const assumptions = new ExpectedContents(this.#node, steps.flatMap(writtenPaths));
    for (const name of await healthyConsumers(this.#node)) this.#restarter.healthy.add(name);
    clearRecoveredRestarts(this.#node, this.#restarter.healthy);
    for (const { consumer, process } of awaited) {
      if (!this.#restarter.healthy.has(consumer)) this.#restarter.unrecovered.set(consumer, process);
    }
    const running = await this.#runningServers();

    let due: Restart[] = [];
    // A wait is measured from the preceding write, so the time spent on restarts in between counts towards it.
    let since = performance.now();
    const restartDue = async (): Promise<void> => {
      for (const batch of inBatches(due)) await this.#restart(batch);
      // A restart writes to manifests.
      if (due.length > 0)
        assumptions.accept(
          [...this.#node.services.keys()].flatMap((consumer) => manifestOf(this.#node, consumer) ?? []),
        );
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
      const left = pendingRestarts(this.#node.files).filter(
        ({ consumer }) => !this.#restarter.considered.has(consumer),
      );
      await this.#restart(batch.flatMap(({ consumer }) => left.filter((pending) => pending.consumer === consumer)));
    }
    await this.#loading;
    // The kubelet may have been restarting during the first attempt.
    if (this.#loading && this.#restarter.attempted.has("kubelet")) await loadKubeletClient(this.#node);
    for (const before of running) await this.#confirm(before);
    // With `inTurn`, the caller watches the recovery and does other work meanwhile.
    if (this.#options.restart === false || this.#options.inTurn) return;
    const kept = this.outcome.backup ? "; the files that this run wrote are kept" : "";
    await this.#restarter.awaitRecoveries(this.#node, kept);
  }

  async #wait(duration: number, reason: string): Promise<void> {
    if (duration <= 0 || this.#restarter.healthy.size === 0) return;
    this.#options.progress?.(`waiting ${formatDuration(Math.ceil(duration / SECOND) * SECOND)}: ${reason}`);
    await sleep(duration);
  }

  #write(step: Write, following: readonly Step[], assumptions: ExpectedContents): void {
    const node = this.#node;
    const { command, undoes } = this.#options;
    const info: ChangeInfo = {
      command,
      reason: step.reason,
      keep: true,
      undoes: undoes?.change.id,
      certDir: node.options.certDir && node.certDir,
      alsoUpdate: node.options.alsoUpdate?.map((path) => node.files.nodePath(path)),
      restarts: following.flatMap((each) =>
        each.action === "restart" ? [this.#restarter.pendingRestart(node, each)] : [],
      ),
    };
    const journal = commit(node.files, fileWrites(node, step), info, assumptions);
    for (const consumer of undoes?.untouched ?? [])
      if (!this.#restarter.unrecovered.has(consumer)) clearPendingRestart(node.files, consumer);
    this.#node = afterSteps(node, [step]);
    if (!journal) return;
    this.#last = journal;
    this.outcome.backup = journal.id;
    this.outcome.changed.push(...journal.files.map(({ path }) => path));
    const isForKubelets = step.materials.some(({ name }) => name === node.apiServer?.kubeletClient);
    if (isForKubelets && this.#restarter.healthy.has("kube-apiserver")) this.#loading = loadKubeletClient(this.#node);
  }

  async #restart(batch: readonly DueRestart[]): Promise<void> {
    const failure = await this.#restarter.restart(this.#node, batch);
    if (failure) await this.#fail(failure);
  }

  async #runningServers(): Promise<Server[]> {
    const listening = serversOf(this.#node).filter(({ dial }) => listenerOn(dial.port));
    const presented = await Promise.all(listening.map(({ dial }) => handshake(dial).catch(() => undefined)));
    return listening.filter((_, index) => presented[index] && isFromThisNode(this.#node, presented[index]));
  }

  /** Checks that a server presents its new certificate, and restarts it if it does not. */
  async #confirm(before: Server): Promise<void> {
    const { consumer, credential, dial } =
      serversOf(this.#node).find((each) => each.credential.name === before.credential.name) ?? before;
    const { name, certificate } = credential;
    const isPending = (): boolean => this.outcome.owed.some(({ component }) => component === consumer);
    const isUnwatched = this.#restarter.attempted.has(consumer) && !this.#restarter.healthy.has(consumer);
    if (certificate.equals(before.credential.certificate) || isPending() || isUnwatched) return;
    const check = (): Promise<string | undefined> =>
      pollUntilHealthy(
        async () => ((await handshake(dial))[0].equals(certificate) ? undefined : `it still presents the old ${name}`),
        reloadDelay(this.#node, name) + 8 * SECOND,
      );
    let servingError = await check();
    if (servingError && !this.#restarter.attempted.has(consumer)) {
      await this.#restart([{ consumer, reason: servingError }]);
      if (isPending() || !this.#restarter.healthy.has(consumer)) return;
      servingError = await check();
    }
    const message = `${consumer} does not serve its new certificate: ${servingError}`;
    if (servingError) await this.#fail({ consumer, message, wasHealthy: this.#restarter.healthy.has(consumer) });
    // etcd may serve one certificate on both of its ports.
    if (this.outcome.served.some((each) => each.component === consumer && each.certificate === name)) return;
    this.outcome.served.push({ component: consumer, certificate: name });
  }

  /** Rolls back where that can help, and ends the run. */
  async #fail({ consumer, message, wasHealthy }: RestartFailure): Promise<never> {
    const change = this.#last;
    if (!change || !wasHealthy || this.#options.rollBack === false) {
      throw new KubetrustError(message, {
        fix: `look at the log of ${consumer}, then run: ${this.#options.resumeWith ?? "kubetrust restart"}`,
        failure: "restart-failed",
      });
    }
    this.#options.progress?.(`${message}; rolling back`);
    let result: string;
    let failure: FailureCode = "rolled-back";
    try {
      const node = rediscover(this.#node);
      const plan = planRollback(node, change, new Date(), [...this.#restarter.attempted]);
      requireNoBrokenLinks(node, plan, new Date());
      // The rollback is part of a restart that was already allowed, so it skips `inTurn` and the quorum check.
      const uncoordinated = { inTurn: undefined, riskQuorum: true };
      const options = { ...this.#options, ...uncoordinated, command: "rollback", undoes: plan, rollBack: false };
      const kept = plan.kept.map(({ path, reason }) => `, but kept ${path} (${reason})`).join("");
      result = `rolled back${kept}`;
      const run = new Run(node, options, this.#restarter.healthy);
      await run.perform(plan.steps).catch((error: unknown) => {
        if (!run.outcome.backup) throw error;
        failure = "restart-failed";
        result += `; even so, ${messageOf(error)}`;
      });
    } catch (error) {
      failure = "restart-failed";
      result = `the rollback failed too: ${messageOf(error)}`;
    }
    throw new KubetrustError(`${message}; ${result}`, { fix: `look at the log of ${consumer}`, failure });
  }
}
