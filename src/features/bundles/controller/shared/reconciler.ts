// A SharedTrustBundle has one key for itself, `/name`, whose pass reads the sources and writes the status. It has one
// more for each scope, `namespace/name`, so that namespaces are served in parallel and each fails and retries alone.

import { SECOND } from "../../../../core/base/duration.ts";
import { InputError } from "../../../../core/base/errors.ts";
import { count } from "../../../../core/base/text.ts";
import { CONFIG_MAPS, type Metadata, SECRETS } from "../../../../system/kube/resources.ts";
import {
  CustomResourceStore,
  type ReconcileResult,
  throwIfTransient,
} from "../../../../system/runtime/controller/declared.ts";
import type { ObjectClient } from "../../../../system/runtime/controller/dependencies.ts";
import { addGauge } from "../../../../system/runtime/controller/metrics.ts";
import type {
  ReconcileHandler,
  Reconciler,
  ReconcilerContext,
} from "../../../../system/runtime/controller/reconciler.ts";
import { type Authorities, readAuthorities } from "./authorities.ts";
import { CLUSTER_TRUST_BUNDLE, desiredState } from "./desired.ts";
import { type Outcome, type Revision, Rollout, type TargetVersion } from "./rollout.ts";
import { Scopes } from "./scopes.ts";
import { SHARED_TRUST_BUNDLES, type SharedBundleOptions, type SharedTrustBundle } from "./spec.ts";
import type { WriterPass } from "./writer.ts";

/** Namespaces that come and go within this time share one write of the status. */
const STATUS_DELAY: number = SECOND;

export function sharedTrustBundles(options: SharedBundleOptions): Reconciler {
  return {
    name: SHARED_TRUST_BUNDLES.kind,
    isOptional: true,
    start: (context): ReconcileHandler => new Handler(context, options),
  };
}

class Handler implements ReconcileHandler {
  readonly #context: ReconcilerContext;
  readonly #options: SharedBundleOptions;
  readonly #bundles: CustomResourceStore<SharedTrustBundle>;
  readonly #scopes: Scopes;
  readonly #rollouts: Map<string, Rollout> = new Map();
  /** For each key whose pass is running, the targets that have changed meanwhile. */
  readonly #changedDuringPass: Map<string, TargetVersion[]> = new Map();

  constructor(context: ReconcilerContext, options: SharedBundleOptions) {
    this.#context = context;
    this.#options = options;
    this.#bundles = new CustomResourceStore<SharedTrustBundle>(context, SHARED_TRUST_BUNDLES, undefined);
    this.#scopes = new Scopes(context, options, (scope, only, version) => {
      for (const name of only === undefined ? this.#rollouts.keys() : [only]) this.#wake(scope, name, version);
    });
    for (const namespace of options.sourceNamespaces) {
      for (const kind of [SECRETS, CONFIG_MAPS]) context.follow(kind, namespace);
    }
    this.#bundles.exportExpiry("When the first of a SharedTrustBundle's current CAs expires, in Unix time.");
    const gauge: Parameters<typeof addGauge>[1] = {
      name: "kubetrust_sharedtrustbundle_namespaces",
      help: "A SharedTrustBundle's namespaces, by state: selected, current or failed.",
      labelNames: ["name", "state"],
    };
    addGauge(context.registry, gauge, () =>
      this.#bundles.informer
        .values()
        .flatMap(({ metadata: { name }, status }) =>
          Object.entries(status?.namespaces ?? {}).map(([state, value]) => [{ name, state }, Number(value)] as const),
        ),
    );
  }

  keys(): string[] {
    const scopes: string[] = this.#scopes.names();
    const scoped: string[] = [...this.#rollouts.keys()].flatMap((name) => scopes.map((scope) => `${scope}/${name}`));
    return [...this.#bundles.keys(), ...scoped];
  }

  async reconcile(key: string, objects: ObjectClient): Promise<number | undefined> {
    const [scope = "", name = ""] = key.split("/");
    const changed: TargetVersion[] = [];
    this.#changedDuringPass.set(key, changed);
    try {
      const again: number = await (scope === ""
        ? this.#bundlePass(name, objects)
        : this.#scopePass(scope, name, objects));
      return again === Infinity ? undefined : again;
    } finally {
      this.#changedDuringPass.delete(key);
      for (const version of changed) this.#wake(scope, name, version);
    }
  }

  /** Queues a scope, unless the change is a pass's own write. The watch may show that before the write has returned. */
  #wake(scope: string, name: string, version: TargetVersion | undefined): void {
    const key: string = `${scope}/${name}`;
    const changed: TargetVersion[] | undefined = this.#changedDuringPass.get(key);
    if (version && changed) changed.push(version);
    else if (!version || !this.#rollouts.get(name)?.hasVerified(scope, version)) this.#context.enqueue(key);
  }

  async #bundlePass(name: string, objects: ObjectClient): Promise<number> {
    let bundle: SharedTrustBundle | undefined = this.#bundles.get(`/${name}`);
    // Kubernetes' garbage collector removes the targets of a deleted bundle.
    if (bundle?.metadata.uid !== this.#rollouts.get(name)?.revision.bundle.metadata.uid) this.#rollouts.delete(name);
    if (!bundle) return Infinity;

    const read: Authorities | InputError = await readAuthorities(bundle, objects, this.#options).catch(
      (error: unknown) => {
        if (error instanceof InputError) return error;
        throw error;
      },
    );
    if (read instanceof InputError || read.certificates.length === 0) {
      const faults: readonly unknown[] = read instanceof InputError ? [read] : read.faults;
      await this.#bundles.report(bundle, undefined, { summary: "", faults, conflicts: [] });
      throwIfTransient(faults);
      return Infinity;
    }
    // A new CA is recorded before any client can rely on it, so that it gets its overlap even if this process dies.
    bundle = await this.#bundles.store(bundle, read.status);
    const rollout: Rollout = this.#rollOut(bundle, read);
    if (rollout.pending.size === 0) await this.#report(bundle, rollout, read.certificates.length, read.faults);
    throwIfTransient(read.faults);
    return read.changesIn;
  }

  /** Queues every scope if the spec or the CAs have changed. They wait behind new namespaces and repairs. */
  #rollOut(bundle: SharedTrustBundle, authorities: Authorities): Rollout {
    const { name, generation } = bundle.metadata;
    const fingerprints: string[][] = [authorities.certificates, authorities.formerLeaves].map((certificates) =>
      certificates.map(({ fingerprint }) => fingerprint),
    );
    const id: string = JSON.stringify([generation, ...fingerprints]);
    const known: Rollout | undefined = this.#rollouts.get(name);
    if (known?.revision.id === id) return known;
    const revision: Revision = { id, bundle, desired: desiredState(bundle, authorities, this.#options) };
    const rollout: Rollout = known ?? new Rollout(revision);
    this.#rollouts.set(name, rollout);
    rollout.revision = revision;
    rollout.pending = new Set([...this.#scopes.names(), ...rollout.outcomes.keys()]);
    for (const scope of rollout.postponed) this.#context.enqueue(`${scope}/${name}`);
    rollout.postponed.clear();
    for (const scope of rollout.pending) this.#context.enqueue(`${scope}/${name}`, { inBackground: true });
    return rollout;
  }

  async #report(
    bundle: SharedTrustBundle,
    rollout: Rollout,
    authorities: number,
    sourceFaults: readonly unknown[],
  ): Promise<void> {
    const { desired } = rollout.revision;
    const { status, faults, conflicts } = rollout.summarise();
    const published: number = desired.objects.filter(({ kind }) => kind === CLUSTER_TRUST_BUNDLE).length;
    const places: string[] = [
      count(status.namespaces.current, "namespace"),
      ...(published ? [count(published, CLUSTER_TRUST_BUNDLE)] : []),
    ];
    const summary: string = `${count(authorities, "CA")} in ${places.join(" and ")}`;
    const result: ReconcileResult = { summary, faults: [...sourceFaults, ...desired.faults, ...faults], conflicts };
    await this.#bundles.report(bundle, { ...status, count: authorities }, result);

    const { written, removed } = rollout.changes;
    rollout.changes = { written: 0, removed: 0 };
    if (written + removed === 0) return;
    await this.#context.events.record(
      bundle,
      "Normal",
      "Updated",
      `wrote ${count(written, "object")}, and removed ${removed}`,
    );
  }

  async #scopePass(scope: string, name: string, objects: ObjectClient): Promise<number> {
    const rollout: Rollout | undefined = this.#rollouts.get(name);
    const latest: Metadata | undefined = this.#bundles.get(`/${name}`)?.metadata;
    if (!rollout || !latest) return Infinity;
    const { revision } = rollout;
    const { bundle } = revision;
    // Nothing is written or removed for an outdated spec. The bundle's own pass queues this scope again.
    if (latest.uid !== bundle.metadata.uid || latest.generation !== bundle.metadata.generation) {
      if (!rollout.pending.has(scope)) rollout.postponed.add(scope);
      return Infinity;
    }

    // Where something is likely to be in the way, a read comes first, so that no doomed create is ever repeated.
    const known: Outcome | undefined = rollout.outcomes.get(scope);
    const failedEarlier: boolean = rollout.pending.has(scope) && (bundle.status?.namespaces?.failed ?? 0) > 0;
    const expectsAbsence: boolean = known ? known.faults.length === 0 : !failedEarlier;
    const { client, log } = this.#context;
    const pass: WriterPass = {
      bundle,
      objects,
      client,
      expectsAbsence,
      conflicts: [],
      written: 0,
      removed: 0,
      again: Infinity,
    };
    const outcome: Outcome = await this.#scopes.reconcile(scope, rollout, pass);

    const { written, removed } = pass;
    if (written + removed > 0) log.debug({ bundle: name, scope, written, removed }, "changed targets");
    rollout.changes.written += written;
    rollout.changes.removed += removed;
    const isNews: boolean = rollout.record(scope, outcome) || written + removed > 0;
    const wasPending: boolean = revision === rollout.revision && rollout.pending.delete(scope);
    if (rollout.pending.size === 0) {
      if (wasPending) this.#context.enqueue(`/${name}`);
      else if (isNews) this.#context.enqueue(`/${name}`, { after: STATUS_DELAY });
    }
    throwIfTransient(outcome.faults);
    return pass.again;
  }
}
