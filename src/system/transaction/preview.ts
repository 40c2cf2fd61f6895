// Computes a node's graph as it would be after one step of a plan. Nothing is written.

import { draftsOf, previewOfWrite } from "../../core/issuance/drafts.ts";
import type { FileWrite, Step } from "../../core/trust/plan.ts";
import { readNode } from "../layouts/discover.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { manifestOf } from "../layouts/machine.ts";
import { withFlags } from "../layouts/static-pod.ts";
import { fileWrites } from "./store.ts";

/** Unlike `afterSteps`, this also covers the files that hold no material, and the flags that a restart sets. */
export function afterStep(node: NodeGraph, step: Step): NodeGraph {
  const write = step.action === "write" ? previewOfWrite(step) : undefined;
  const writes: FileWrite[] = write ? fileWrites(node, write) : [];
  const manifest = step.action === "restart" && step.flags && manifestOf(node, step.consumer);
  if (manifest)
    writes.push({ path: manifest, content: withFlags(node.files.readText(manifest) ?? "", manifest, step.flags) });
  if (writes.length === 0) return node;
  const contents = writes.map(
    ({ path, content }) =>
      [node.files.realPath(path), content === undefined ? undefined : Buffer.from(content)] as const,
  );
  const previews = [...(node.options.previews ?? []), ...draftsOf(write ? [write] : [])];
  return readNode(node.files.with(new Map(contents)), { ...node.options, previews }, node.layout);
}
