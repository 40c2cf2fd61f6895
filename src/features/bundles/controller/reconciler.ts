import { MINUTE, parseDuration } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { count, decodeText } from "../../../core/base/text.ts";
import { canonicalBundle, missingFrom } from "../../../core/trust/bundle.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { keysInSecret } from "../../../core/trust/secret-keys.ts";
import { type ApiObject, describeObject } from "../../../system/kube/resources.ts";
import { ConflictBackoff, DOUBLING, lastWriter } from "../../../system/runtime/conflict-backoff.ts";
import {
  lacksOwnLabel,
  MADE_BY_KUBETRUST,
  MANAGED_BY,
  nameIn,
  requireWritable,
} from "../../../system/runtime/controller/consent.ts";
import {
  CustomResourceStore,
  customResource,
  RefusalError,
  throwIfTransient,
} from "../../../system/runtime/controller/declared.ts";
import type { ObjectClient } from "../../../system/runtime/controller/dependencies.ts";
import type { ReconcileHandler, Reconciler, ReconcilerContext } from "../../../system/runtime/controller/reconciler.ts";
import { type BundleEntry, withOverlap } from "../plan/overlap.ts";
import { type KeyContent, storedForm, withKey } from "./formats.ts";
import { describeMember, firstEnd, memberOf, statusTime, untilNextDrop } from "./members.ts";
import { renderedDestination } from "./render.ts";
import { requireNotShared } from "./shared/ownership.ts";
import { describeObjectKey, readInBundleNamespace, readSources, type SourceCertificates } from "./sources.ts";
import { type AuthorityStatus, bytesAt, type TrustBundle } from "./spec.ts";
import { type Destination, destinationOf } from "./targets.ts";

export const trustBundles: Reconciler = { name: "TrustBundle", start };

function start(context: ReconcilerContext): ReconcileHandler {
  const bundles = new CustomResourceStore<TrustBundle>(context, customResource("TrustBundle"), context.namespace);
  const backoffs = new Map<string, { readonly spec: string; readonly history: ConflictBackoff }>();
  bundles.exportExpiry("When the first of a TrustBundle's current CAs expires, in Unix time.");
  return {
    keys: (): string[] => bundles.keys(),
    async reconcile(key, objects): Promise<number | undefined> {
      const bundle = bundles.get(key);
      if (!bundle) return void backoffs.delete(key);
      // A changed spec resets the backoff, because the change may resolve the conflict.
      const spec = `${bundle.metadata.uid} ${bundle.metadata.generation}`;
      const known = backoffs.get(key);
      const history = known?.spec === spec ? known.history : new ConflictBackoff(DOUBLING);
      backoffs.set(key, { spec, history });
      return await new Pass(context, bundles, bundle, objects, history).run();
    },
  };
}

class Pass {
  readonly #context: ReconcilerContext;
  readonly #bundles: CustomResourceStore<TrustBundle>;
  readonly #objects: ObjectClient;
  readonly #backoff: ConflictBackoff;
  readonly #now = statusTime();
  readonly #faults: unknown[] = [];
  readonly #conflicts: string[] = [];
  readonly #written = new Set<string>();
  #bundle: TrustBundle;
  #again = Infinity;

  constructor(
    context: ReconcilerContext,
    bundles: CustomResourceStore<TrustBundle>,
    bundle: TrustBundle,
    objects: ObjectClient,
    backoff: ConflictBackoff,
  ) {
    this.#context = context;
    this.#bundles = bundles;
    this.#bundle = bundle;
    this.#objects = objects;
    this.#backoff = backoff;
  }

  async run(): Promise<number | undefined> {
    const status = await this.#publish().catch((error: unknown) => void this.#faults.push(error));
    const summary = `${count(status?.count ?? 0, "CA")} in ${count(this.#bundle.spec.targets.length, "target")}`;
    await this.#bundles.report(this.#bundle, status, { summary, faults: this.#faults, conflicts: this.#conflicts });
    throwIfTransient(this.#faults);
    return this.#again === Infinity ? undefined : this.#again;
  }

  async #publish(): Promise<TrustBundle["status"]> {
    const overlap = parseDuration(this.#bundle.spec.overlap);
    const supplied = await readSources(this.#bundle.spec, (resource, { name }) =>
      readInBundleNamespace(this.#bundle, this.#objects, resource, name),
    );
    const previous = (this.#bundle.status?.authorities ?? []).map(memberOf);
    const now: Date = this.#now;
    const members = withOverlap(previous, supplied.certificates, overlap, now);
    const certificates = canonicalBundle(members.map(({ certificate }) => certificate));
    const overdue = previous
      .filter(({ certificate }) => !certificates.some((each) => each.equals(certificate)))
      .map(({ certificate, leftAt = now }) => ({ certificate, leftAt }));
    const statusOf = (list: readonly BundleEntry[]): AuthorityStatus[] =>
      list.map((each) => describeMember(each, overlap));

    // A new CA is recorded before any client can rely on it, so that it gets its overlap even if this process dies.
    const known = previous.map(({ certificate }) => certificate);
    if (missingFrom(known, certificates).length > 0) {
      this.#bundle = await this.#bundles.store(this.#bundle, { authorities: statusOf([...members, ...overdue]) });
    }
    const content = { certificates, dropped: overdue.map(({ certificate }) => certificate) };
    for (const target of this.#bundle.spec.targets) {
      try {
        const destination = target.render
          ? await renderedDestination(this.#bundle, target, target.render, certificates, this.#objects)
          : destinationOf(target, content);
        await this.#write(destination, supplied);
      } catch (error) {
        this.#faults.push(error);
      }
    }

    this.#wakeIn(untilNextDrop(members, overlap));
    return {
      // A kubeconfig loses only the CAs that are listed here, so they stay listed until every target is written.
      authorities: statusOf(this.#faults.length > 0 ? [...members, ...overdue] : members),
      count: certificates.length,
      notAfter: firstEnd(supplied.certificates),
    };
  }

  async #write(destination: Destination, supplied: SourceCertificates): Promise<void> {
    const { resource, name, wanted } = destination;
    const ref = { namespace: this.#bundle.metadata.namespace, name };
    let existing = await this.#objects.get(resource, ref);
    if (existing) requireNotShared(resource, existing);
    requireWritable(resource, ref, existing, this.#bundle);
    const key = destination.keyIn(existing);
    const place = describeObjectKey(resource, ref, key);
    if (supplied.keys.has(place)) throw new InputError(`${place} is both a source and a target`);
    if (this.#written.has(place)) throw new InputError(`two targets write to ${place}`);
    this.#written.add(place);

    const bytes = existing && bytesAt(existing, key);
    const present = bytes && decodeText(bytes);
    const content: KeyContent = destination.content(bytes, place);
    if (existing && lacksOwnLabel(existing))
      existing = await this.#objects.replace(resource, {
        ...existing,
        metadata: labelled(existing.metadata, "bundle"),
      });
    const isCurrent: boolean = typeof content === "string" ? content === present : bytes?.equals(content) === true;
    const now = performance.now();
    const pause = isCurrent ? 0 : this.#backoff.pause(place, now, wanted);
    if (isCurrent) this.#backoff.recordIntact(place, now, wanted);
    else if (pause === 0) {
      const object = this.#withContent(destination, existing, key, content);
      const copies = existing && destination.ownsKeys?.(existing, present ?? "") ? keysInSecret(existing) : [];
      const discards = copies.filter(({ field }) => field === key).map(({ id }) => id);
      await (existing ? this.#objects.replace(resource, object, { discards }) : this.#objects.create(resource, object));
      this.#backoff.recordWrite(place, now, wanted, lastWriter(existing));
      await this.#context.events.record(this.#bundle, "Normal", existing ? "Updated" : "Created", `wrote ${place}`);
      for (const warning of destination.warnings ?? []) {
        await this.#context.events.record(this.#bundle, "Warning", "RenderWarning", warning);
      }
    }

    const otherWriter = this.#backoff.otherWriter(place);
    if (otherWriter === undefined) return;
    this.#conflicts.push(`${otherWriter} keeps rewriting ${place}, so it is repaired less and less often`);
    this.#wakeIn(pause || MINUTE);
    if (pause === 0) return;
    throw new RefusalError(
      "Conflict",
      `${describeObject(resource, ref)} does not hold the bundle: ${otherWriter} keeps rewriting it`,
      "give the CAs to that writer instead; on HyperShift, render a nodepool ConfigMap",
    );
  }

  #withContent(destination: Destination, existing: ApiObject | undefined, key: string, content: KeyContent): ApiObject {
    const { resource, name, annotations } = destination;
    const ref = { namespace: this.#bundle.metadata.namespace, name };
    const metadata = existing?.metadata ?? {
      ...ref,
      labels: MADE_BY_KUBETRUST,
      annotations: { [MANAGED_BY]: nameIn(ref, this.#bundle) },
    };
    const object: ApiObject = {
      ...existing,
      metadata: { ...metadata, annotations: { ...metadata.annotations, ...annotations } },
    };
    return withKey(object, key, storedForm(resource, content));
  }

  #wakeIn(delay: number): void {
    this.#again = Math.min(this.#again, delay);
  }
}
