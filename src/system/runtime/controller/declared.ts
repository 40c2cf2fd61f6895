import { isDeepStrictEqual } from "node:util";
import { formatTime, SECOND } from "../../../core/base/duration.ts";
import { InputError, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { printableLines } from "../../../core/base/text.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { ApiError, isConflict, type PatchOperation, unchangedSince } from "../../kube/client.ts";
import { type Informer, keyOf } from "../../kube/informer.ts";
import { type ApiObject, type Resource, resource } from "../../kube/resources.ts";
import { addGauge } from "./metrics.ts";
import type { ReconcilerContext } from "./reconciler.ts";

export const customResource = (kind: string): Resource => resource("kubetrust.dev/v1alpha1", kind);

/** One of kubetrust's custom resources. The API server has validated `spec` and filled in its defaults. */
export interface CustomResourceObject<Spec = unknown, Status = object> extends ApiObject {
  readonly spec: Spec;
  readonly status?: Partial<Status> & { readonly conditions?: readonly Condition[] };
}

export interface Condition {
  readonly type: string;
  readonly status: "True" | "False";
  readonly reason: string;
  readonly message: string;
  readonly observedGeneration: number | undefined;
  readonly lastTransitionTime: string;
}

/** An error that only a person can fix. `reason` becomes the reason of the status condition. */
export class RefusalError extends InputError {
  readonly reason: string;

  constructor(reason: string, message: string, fix?: string) {
    super(message, { fix });
    this.reason = reason;
  }
}

/** What a pass found. */
export interface ReconcileResult {
  /** The message of `Ready` when there is no fault. */
  readonly summary: string;
  /** Errors that keep the resource from being ready. The first gives the reason. */
  readonly faults: readonly unknown[];
  /** Messages about other writers of the same objects. */
  readonly conflicts: readonly string[];
}

export function reasonOf(fault: unknown): string {
  if (fault instanceof RefusalError) return fault.reason;
  if (fault instanceof ApiError) return "RequestFailed";
  return fault instanceof InputError ? "InvalidInput" : "Failed";
}

export function describeFault(fault: unknown): string {
  return messageOf(fault) + (fault instanceof KubetrustError && fault.fix ? ` (fix: ${fault.fix})` : "");
}

/** Throws any fault but bad input, so that the pass is retried. Bad input waits for a change, which a watch reports. */
export function throwIfTransient(faults: readonly unknown[]): void {
  for (const fault of faults) if (!(fault instanceof InputError)) throw fault;
}

const LONGEST_MESSAGE = 4096;

/** The custom resources of one kind: their watch, their status, and their gauge of readiness. */
export class CustomResourceStore<T extends CustomResourceObject> {
  readonly informer: Informer<T>;
  readonly #context: ReconcilerContext;

  constructor(context: ReconcilerContext, kind: Resource, namespace: string | undefined) {
    this.#context = context;
    this.informer = context.inform<T>(kind, { namespace });
    this.informer.subscribe((current, previous) => {
      const [now, before] = [current?.metadata, previous?.metadata];
      const changed = now?.generation !== before?.generation || now?.uid !== before?.uid;
      const metadata = now ?? before;
      if (metadata && changed) context.enqueue(keyOf(metadata));
    });
    const name = `kubetrust_${kind.kind.toLowerCase()}_condition`;
    const help = `1 while this condition of a ${kind.kind} is true.`;
    addGauge(context.registry, { name, help, labelNames: ["namespace", "name", "condition"] }, () =>
      this.informer
        .values()
        .flatMap(({ metadata: { namespace = "", name }, status }) =>
          (status?.conditions ?? []).map(
            (each) => [{ namespace, name, condition: each.type }, Number(each.status === "True")] as const,
          ),
        ),
    );
  }

  /** Adds a gauge of each `status.notAfter`. */
  exportExpiry(help: string): void {
    const name = `kubetrust_${this.informer.resource.kind.toLowerCase()}_not_after_seconds`;
    addGauge(this.#context.registry, { name, help, labelNames: ["namespace", "name"] }, () =>
      this.informer.values().flatMap(({ metadata: { namespace = "", name }, status }) => {
        const end = stringAt(status, "notAfter");
        return end ? [[{ namespace, name }, Date.parse(end) / SECOND] as const] : [];
      }),
    );
  }

  keys(): string[] {
    return this.informer.values().map(({ metadata }) => keyOf(metadata));
  }

  /** Returns undefined once the resource is deleted or terminating. */
  get(key: string): T | undefined {
    const [namespace, name = ""] = key.split("/");
    const object = this.informer.get({ namespace, name });
    return object?.metadata.deletionTimestamp ? undefined : object;
  }

  /** Stores `fields` and the result's conditions if they differ, and records an Event on failure and on recovery. */
  async report(object: T, fields: T["status"], { summary, faults, conflicts }: ReconcileResult): Promise<T> {
    // A write that hit a resourceVersion conflict is retried at once, so it is not reported.
    if (faults.some(isConflict)) return object;
    const observedGeneration = object.metadata.generation;
    const before = (type: string): Condition | undefined => object.status?.conditions?.find((is) => is.type === type);
    const condition = (type: string, holds: boolean, reason: string, message: string): Condition => {
      const status = holds ? "True" : "False";
      const last = before(type);
      const lastTransitionTime = last?.status === status ? last.lastTransitionTime : formatTime(new Date());
      const text = printableLines(message).slice(0, LONGEST_MESSAGE);
      return { type, status, reason, message: text, observedGeneration, lastTransitionTime };
    };
    const ready =
      faults.length === 0
        ? condition("Ready", true, "Current", summary)
        : condition("Ready", false, reasonOf(faults[0]), faults.map(describeFault).join("; "));
    const contested = conflicts.length > 0;
    const conflict = condition("Conflict", contested, contested ? "OtherWriter" : "SoleWriter", conflicts.join("; "));
    const stored = await this.store(object, { ...fields, observedGeneration, conditions: [ready, conflict] });

    const { events } = this.#context;
    if (contested && before("Conflict")?.status !== "True") {
      await events.record(object, "Warning", "Conflict", conflict.message);
    } else if (ready.status === "False" && ready.message !== before("Ready")?.message && !contested) {
      await events.record(object, "Warning", ready.reason, ready.message);
    } else if (ready.status === "True" && before("Ready")?.status === "False" && !contested) {
      await events.record(object, "Normal", "Recovered", summary);
    }
    return stored;
  }

  /**
   * Sets these fields of the status, unless they already have those values. An undefined field is removed. With
   * `ifUnchanged`, the write fails with a conflict if the object has changed since it was read.
   */
  async store(object: T, fields: object, { ifUnchanged = false }: { ifUnchanged?: boolean } = {}): Promise<T> {
    const status: unknown = JSON.parse(JSON.stringify({ ...object.status, ...fields }), (_, value: unknown) =>
      typeof value === "string" ? printableLines(value) : value,
    );
    if (isDeepStrictEqual(status, object.status)) return object;
    const { uid, resourceVersion } = object.metadata;
    const operations: PatchOperation[] = [
      // The test keeps the status off another resource that has since been created with this name.
      { op: "test", path: "/metadata/uid", value: uid },
      { op: "add", path: "/status", value: status },
    ];
    if (ifUnchanged) operations.push(unchangedSince(resourceVersion));
    const { client } = this.#context;
    const kind = this.informer.resource;
    try {
      const stored = await client.jsonPatch<T>(kind, object.metadata, operations, { subresource: "status" });
      this.informer.remember(stored);
      return { ...object, status: stored.status };
    } catch (error) {
      if (error instanceof ApiError && error.isAbsent) return object;
      throw error;
    }
  }
}
