// Decides what a machine's layout lets kubetrust change. `commit` asks before every write, and reads the machine for
// itself, so no planner can get round it. Commands also ask first, to refuse before they have done anything.

import { KubetrustError } from "../../core/base/errors.ts";
import { allOf } from "../../core/trust/model.ts";
import { type Notice, type Plan, writtenPaths } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { type Custody, credentialIn, isKept, isTrustAnchor } from "../layouts/custody.ts";
import { LAYOUTS, layoutOf, readNode } from "../layouts/discover.ts";
import type { NodeGraph } from "../layouts/layout.ts";

export type Task = "renew" | "repair" | "restart" | "rotate" | "init";

const TASKS: Readonly<Record<Task, string>> = {
  renew: "replace this node's certificates",
  repair: "change this node's files",
  restart: "restart this node's components",
  rotate: "change this cluster's CAs or service-account key",
  init: "write a new PKI here",
};

/** Why the layout rules a task out, with its own way of doing it. `names` are the certificates that the user named. */
export function refusalOf(node: NodeGraph, task: Task, names: readonly string[] = []): Notice | undefined {
  const { custody } = node;
  if (!custody) return undefined;
  const { isReadOnly, procedures, reason } = custody;
  if (!isReadOnly && task !== "rotate" && task !== "init") return undefined;
  const named = allOf(node, "credential").flatMap(({ name, procedure = [] }) =>
    names.includes(name) ? procedure : [],
  );
  const fixes: Readonly<Record<Task, string>> = {
    renew: named[0] ?? procedures.renew,
    init: procedures.renew,
    repair: `kubetrust doctor prints a fix for each fault; for new certificates: ${procedures.renew}`,
    restart: procedures.restart,
    rotate: procedures.replaceCa,
  };
  return { message: `refusing to ${TASKS[task]}: ${reason}`, fix: fixes[task] };
}

function raise(refusal: Notice | undefined): void {
  if (refusal) throw new KubetrustError(refusal.message, { fix: refusal.fix, failure: "unsupported-layout" });
}

export function requireAllowed(
  files: NodeFiles,
  { certDir }: { readonly certDir?: string | undefined },
  task: Task,
  names?: readonly string[],
): void {
  const layout = layoutOf(files, { certDir });
  if (layout.keepsFolder) raise(refusalOf(readNode(files, { certDir }, layout), task, names));
}

function procedureFor(node: NodeGraph, { procedures }: Custody, path: string): string {
  if (isTrustAnchor(node, path)) return procedures.replaceCa;
  return credentialIn(node, path)?.procedure ?? procedures.renew;
}

/** Throws if any distribution on the machine, or the one whose folder `certDir` is, keeps one of these files. */
export function requireWritable(files: NodeFiles, paths: readonly string[], certDir?: string): void {
  if (paths.length === 0) return;
  const named = certDir === undefined ? undefined : layoutOf(files, { certDir });
  const nodes = [
    ...LAYOUTS.filter((each) => each.keepsFolder && each.detect(files)).map((each) => readNode(files, {}, each)),
    ...(named?.keepsFolder ? [readNode(files, { certDir }, named)] : []),
  ];
  for (const node of nodes) {
    const { custody } = node;
    const path = custody && paths.find((each) => isKept(files, custody, each));
    if (custody && path)
      raise({ message: `refusing to write ${path}: ${custody.reason}`, fix: procedureFor(node, custody, path) });
  }
}

/** The same for a whole plan, with its restarts, so that a dry run shows the refusal too. */
export function requirePlanAllowed(node: NodeGraph, { steps }: Plan): void {
  requireWritable(node.files, steps.flatMap(writtenPaths), node.options.certDir && node.certDir);
  for (const step of steps) {
    if (step.action !== "restart" || !node.custody) continue;
    raise(refusalOf(node, "restart"));
    if (!step.flags) continue;
    raise({
      message: `refusing to change the flags of ${step.consumer}: ${node.custody.reason}`,
      fix: `change ${Object.keys(step.flags)
        .map((flag) => `--${flag}`)
        .join(", ")} in its file of arguments, then run: ${node.custody.procedures.restart}`,
    });
  }
}
