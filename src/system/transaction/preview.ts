// A node as it would read after a step of a plan. Nothing is written.
import type { FileWrite, Step } from "../../core/trust/plan.ts";
import { type NodeGraph, readNode } from "../layouts/discover.ts";
import type { Component } from "../layouts/kubeadm/names.ts";
import { withFlags } from "../layouts/static-pod.ts";
import { fileWrites } from "./store.ts";

/** Unlike `afterSteps`, this also shows the files that hold no material, and the flags that a restart brings. */
export function afterStep(node: NodeGraph, step: Step): NodeGraph {
  const writes: FileWrite[] = step.action === "write" ? fileWrites(node, step.materials, step.files) : [];
  const manifest = step.action === "restart" && step.flags && node.pods.get(step.consumer as Component)?.path;
  if (manifest)
    writes.push({ path: manifest, content: withFlags(node.files.readText(manifest) ?? "", manifest, step.flags) });
  if (writes.length === 0) return node;
  const contents = writes.map(
    ({ path, content }) =>
      [node.files.realPath(path), content === undefined ? undefined : Buffer.from(content)] as const,
  );
  return readNode(node.files.with(new Map(contents)), node.options);
}
