import { formatDuration, later } from "../base/duration.ts";
import { KubetrustError } from "../base/errors.ts";
import type { FailureCode } from "../base/failures.ts";
import type { Certificate } from "../x509/certificate.ts";
import type { San } from "../x509/names.ts";
import { faultsBetween, type LinkFault, linkFaults } from "./links.ts";
import { describeLink, type Link, locationsOf, type Material, type TrustGraph, withMaterials } from "./model.ts";

/** A whole file's new content. */
export interface FileWrite {
  readonly path: string;
  /** Undefined removes the file. */
  readonly content: Buffer | string | undefined;
  /** The mode for a new file; 0600 by default. An existing file keeps its mode. */
  readonly mode?: number | undefined;
  /** The files of one group, such as a key and its certificate, are always kept or rolled back together. */
  readonly group?: string | undefined;
  /** The user who controls the file's path. Root reads and replaces the file with that user's rights alone. */
  readonly user?: number | undefined;
}

/** A file of certificates. Its content is formatted only when it is written, since until then they may be drafts. */
export interface CertificateFile {
  readonly path: string;
  readonly certificates: readonly Certificate[];
  format(certificates: readonly Certificate[]): string;
}

/** A program's flags by name, without the dashes. Null removes one. */
export type FlagChanges = Readonly<Record<string, string | null>>;

export type Step = { readonly reason: string } & (
  | {
      readonly action: "write";
      readonly materials: readonly Material[];
      /** Files that are written as given: those that hold no material, or whose exact bytes matter. */
      readonly files?: readonly (FileWrite | CertificateFile)[];
    }
  | {
      readonly action: "restart";
      readonly consumer: string;
      /**
       * Flag changes for the consumer's manifest. Editing a manifest restarts the pod, so only this step writes them.
       */
      readonly flags?: FlagChanges | undefined;
      /** The step only sets the flags and does not wait, since a later step restarts this consumer anyway. */
      readonly isInterim?: boolean | undefined;
    }
  | { readonly action: "wait"; readonly duration: number }
);

export type Write = Extract<Step, { action: "write" }>;
export type Restart = Extract<Step, { action: "restart" }>;

/** The SANs added to and removed from one certificate. */
export interface SanChange {
  /** The certificate's name in the graph. */
  readonly name: string;
  readonly added: readonly San[];
  readonly removed: readonly San[];
}

/** A change to the configuration from which the distribution regenerates a node's files, such as kubeadm-config. */
export type ConfigEdit = {
  readonly action: "record";
  /** The name of that configuration. */
  readonly config: string;
  readonly reason: string;
} & (
  | { readonly consumer: string; readonly flags: FlagChanges }
  | { readonly sans: readonly SanChange[] }
  | { readonly serverTlsBootstrap: boolean }
);

/** A write through the API: of bundles that the cluster publishes, or of the distribution's configuration. */
export type ClusterStep = Write | ConfigEdit;

export interface Plan {
  readonly steps: readonly Step[];
  /** These run after the node's own steps, because the API server may be unreachable until then. */
  readonly clusterSteps?: readonly ClusterStep[] | undefined;
  /** Whether the plan breaks this link on purpose, as it does when it retires a CA or removes a SAN. */
  readonly intends?: (link: Link, fault: LinkFault) => boolean;
}

/** Something that the user should know about a plan. */
export interface Notice {
  readonly message: string;
  readonly fix?: string | undefined;
  /** The code that scripts see, if this makes the command fail. */
  readonly failure?: FailureCode | undefined;
}

export interface Break {
  readonly step: Step;
  readonly link: Link;
  readonly fault: LinkFault;
}

/** One line for a step. It names materials and never shows their content. */
export function describeStep(step: Step | ConfigEdit): string {
  if (step.action === "record") return `record ${describeEdit(step)} in ${step.config}: ${step.reason}`;
  if (step.action === "write") {
    const held = new Set(step.materials.flatMap((each) => locationsOf(each).map(({ path }) => path)));
    const others = (step.files ?? []).map(({ path }) => path).filter((path) => !held.has(path));
    return `write ${[...step.materials.map(({ name }) => name), ...others].join(", ")}: ${step.reason}`;
  }
  if (step.action === "wait") return `wait ${formatDuration(step.duration)}: ${step.reason}`;
  const action = step.isInterim ? "configure" : "restart";
  return `${action} ${step.consumer}${describeFlags(step.flags ?? {})}: ${step.reason}`;
}

function describeFlags(flags: FlagChanges): string {
  return Object.entries(flags)
    .map(([name, value]) => (value === null ? ` without --${name}` : ` with --${name}=${value}`))
    .join(",");
}

function describeEdit(edit: ConfigEdit): string {
  if ("flags" in edit) return `${edit.consumer}${describeFlags(edit.flags)}`;
  if ("serverTlsBootstrap" in edit)
    return `kubelets ${edit.serverTlsBootstrap ? "with" : "without"} serverTLSBootstrap`;
  const changes = edit.sans.map(({ name, added, removed }) => {
    const names = [...added.map(({ value }) => ` with ${value}`), ...removed.map(({ value }) => ` without ${value}`)];
    return `${name}${names.join(",")}`;
  });
  return changes.join(" and ");
}

/** One line for each step of a plan, in the order in which the steps run. */
export function describePlan({ steps, clusterSteps = [] }: Plan): string[] {
  return [...steps, ...clusterSteps].map(describeStep);
}

/** The files that a step writes. */
export function writtenPaths(step: Step): string[] {
  if (step.action !== "write") return [];
  return [...step.materials.flatMap(locationsOf), ...(step.files ?? [])].map(({ path }) => path);
}

/** The graph once all the writes of `steps` are made. */
export function afterSteps<G extends TrustGraph>(graph: G, steps: readonly Step[]): G {
  return withMaterials(
    graph,
    steps.flatMap((step) => (step.action === "write" ? step.materials : [])),
  );
}

/** A restart for each consumer that can't reload one of `materials`, in the graph's order of consumers. */
export function restartsFor(graph: TrustGraph, materials: readonly string[]): Restart[] {
  const changed = new Set(materials);
  return graph.consumers.flatMap(({ name, reloads }): Restart[] => {
    const needRestart = [...reloads].filter(([material, reload]) => reload === "restart" && changed.has(material));
    if (needRestart.length === 0) return [];
    return [
      {
        action: "restart",
        consumer: name,
        reason: `it does not reload ${needRestart.map(([each]) => each).join(", ")}`,
      },
    ];
  });
}

/** One write of `materials`, then the restarts that it requires. There are no steps if `materials` is empty. */
export function writeAndRestart(graph: TrustGraph, materials: readonly Material[], reason: string): Step[] {
  if (materials.length === 0) return [];
  const names = materials.map(({ name }) => name);
  return [{ action: "write", materials, reason }, ...restartsFor(graph, names)];
}

/** A wait until the consumers that reload `materials` by themselves have all done so, if there are any. */
export function waitForReloads(graph: TrustGraph, materials: readonly string[], restarts: readonly Restart[]): Step[] {
  const restarted = new Set(restarts.map(({ consumer }) => consumer));
  const notRestarted = new Set(graph.consumers.map(({ name }) => name).filter((name) => !restarted.has(name)));
  const linksOf = indexBy(graph.links, (link) => [link.credential]);
  const changed = new Set(
    materials.filter(
      (name) => linksOf.get(name)?.some((link) => !link.rereads || notRestarted.has(link.verifier)) ?? true,
    ),
  );
  let slowest: Step & { action: "wait" } = { action: "wait", duration: 0, reason: "" };
  for (const { name, reloads } of graph.consumers.filter((consumer) => notRestarted.has(consumer.name))) {
    for (const [material, duration] of reloads) {
      if (duration === "restart" || duration <= slowest.duration || !changed.has(material)) continue;
      slowest = { action: "wait", duration, reason: `${name} reloads ${material} by itself` };
    }
  }
  return slowest.duration > 0 ? [slowest] : [];
}

/** Old content that a consumer may still hold, until the given time since the plan's start. */
interface LoadedMaterial {
  readonly material: Material;
  readonly until: number;
  /** The index of the step that replaced it. */
  readonly replacedAt: number;
}

/**
 * Applies a plan to a copy of the graph, and returns each link that worked before and can fail during the plan. A link
 * must work with every mix of old and new content that its two ends may have in memory.
 */
export function brokenLinks(graph: TrustGraph, plan: Plan, now: Date): Break[] {
  const linksOf = indexBy(graph.links, (link) => [link.credential, link.bundle]);
  const readersOf = indexBy(graph.consumers, (consumer) => consumer.reloads.keys());
  const stored = new Map(graph.materials);
  const held = new Map<string, LoadedMaterial[]>();
  const breaks = new Map<Link, Break>();
  const restartedAt = new Map<string, number>();
  let elapsed = 0;

  const versions = (consumer: string, name: string, since = -1): (Material | undefined)[] => [
    stored.get(name),
    ...(held.get(consumer) ?? [])
      .filter((old) => old.material.name === name && old.until > elapsed && old.replacedAt > since)
      .map((old) => old.material),
  ];
  const firstFault = (link: Link): LinkFault | undefined =>
    versions(link.presenter, link.credential, link.rereads ? restartedAt.get(link.verifier) : undefined)
      .flatMap((presented) =>
        versions(link.verifier, link.bundle).flatMap((trusted) =>
          faultsBetween(link, presented, trusted, later(now, elapsed)),
        ),
      )
      .find((fault) => !plan.intends?.(link, fault));

  const published = (plan.clusterSteps ?? []).filter((step) => step.action === "write");
  for (const [index, step] of [...plan.steps, ...published].entries()) {
    if (step.action === "wait") elapsed += step.duration;
    if (step.action === "restart" && !step.isInterim) {
      held.delete(step.consumer);
      restartedAt.set(step.consumer, index);
    }
    if (step.action !== "write") continue;
    for (const material of step.materials) {
      const old = stored.get(material.name);
      stored.set(material.name, material);
      for (const { name, reloads } of old ? (readersOf.get(material.name) ?? []) : []) {
        const reload = reloads.get(material.name) ?? 0;
        const until = reload === "restart" ? Infinity : elapsed + reload;
        if (old) held.set(name, [...(held.get(name) ?? []), { material: old, until, replacedAt: index }]);
      }
    }
    for (const link of new Set(step.materials.flatMap(({ name }) => linksOf.get(name) ?? []))) {
      const fault = breaks.has(link) ? undefined : firstFault(link);
      if (fault && linkFaults(graph, link, now).length === 0) breaks.set(link, { step, link, fault });
    }
  }
  return [...breaks.values()];
}

/** Refuses a plan that would break a working link. */
export function requireNoBrokenLinks(graph: TrustGraph, plan: Plan, now: Date): void {
  const [first, ...others] = brokenLinks(graph, plan, now);
  if (!first) return;
  const more = others.length > 0 ? ` (and ${others.length} more)` : "";
  throw new KubetrustError(
    `refusing a change that would break a working connection${more}: ${describeLink(first.link)}, but ${first.fault.message}`,
    { fix: `nothing was changed; the step at fault is "${describeStep(first.step)}"`, failure: "would-break-trust" },
  );
}

function indexBy<T>(items: readonly T[], keysOf: (item: T) => Iterable<string>): Map<string, T[]> {
  const index = new Map<string, T[]>();
  for (const item of items) {
    for (const key of keysOf(item)) {
      const list = index.get(key) ?? [];
      list.push(item);
      index.set(key, list);
    }
  }
  return index;
}
