// `rotate-ca --status`: where this node stands in a rotation, what it trusts, and what it waits for.

import { KubetrustError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { anchorsOf, shortId } from "../../../core/trust/anchors.ts";
import { type Hold, holdFailure } from "../../../features/rotation/cluster/hold.ts";
import { resolveSituation } from "../../../features/rotation/node/current.ts";
import { leakedKeyError } from "../../../features/rotation/node/leaked.ts";
import { untrackedRotationError } from "../../../features/rotation/node/recovery.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { targetsOf } from "../../../features/rotation/plan/model.ts";
import { holdAhead } from "../../../features/rotation/run.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { printResult } from "../output/result.ts";
import { formatTable, note, warn } from "../output/terminal.ts";
import type { RotateFlags } from "./flags.ts";
import { anchorFacts, besideSigners, describe, heldFacts } from "./output.ts";

/** What a paused node waits for, or why that could not be told. */
async function waitOf(
  files: NodeFiles,
  state: RotationState | undefined,
  flags: RotateFlags,
): Promise<{ readonly hold?: Hold | undefined; readonly unchecked: readonly string[] }> {
  if (!state?.completedAt) return { unchecked: [] };
  try {
    const hold = await holdAhead(files, state, { ...flags, keepCas: flags.keepCa, dropCas: flags.dropCa });
    return { hold, unchecked: [] };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { unchecked: [`what the rotation waits for: ${error.message}`] };
  }
}

export async function showRotation(files: NodeFiles, flags: RotateFlags): Promise<void> {
  const node = discoverNode(files, { certDir: flags.certDir });
  const situation = resolveSituation(files, { certDir: flags.certDir, dryRun: true, warn });
  const state = situation.kind === "known" ? situation.state : undefined;
  const lost =
    situation.kind === "untracked" ? untrackedRotationError(node, situation.rotation, situation.cause) : undefined;
  const leaked = situation.kind === "known" ? situation.leaked : [];
  const [anchors, others] = [anchorsOf(node), besideSigners(node).map((each) => each.keyId)];
  const { hold, unchecked } = await waitOf(files, state, flags);
  const pause = hold ? holdFailure(hold) : "paused";
  const result = {
    rotation: state ? { ...describe(state), completedAt: state.completedAt ?? null } : null,
    progress: state ? (state.completedAt ? pause : "mid-phase") : lost ? "untracked" : "none",
    untracked: lost ? { message: lost.message, fix: lost.fix } : null,
    leaked,
    trusted: anchors.map((anchor) => ({ ...anchorFacts(anchor), signs: !others.includes(anchor.keyId) })),
    held: heldFacts(hold),
    unchecked,
  };
  const rows = anchors.map(({ keyId: id, certificate, paths: [path = "", ...more] }) => [
    shortId(id),
    certificate?.subject ?? "(service-account key)",
    others.includes(id) ? "no" : "yes",
    more.length > 0 ? `${path} and ${more.length} more` : path,
  ]);
  const where = state && `${state.completedAt ? "paused after" : "in the middle of"} ${state.stage}`;
  const summary = state
    ? `Rotation ${state.rotation.id} of ${printable(targetsOf(state.rotation).join(", "))} is ${where}.`
    : situation.kind === "untracked"
      ? `A rotation is under way, but ${situation.cause}.`
      : "No rotation is under way.";
  printResult(
    flags.output,
    result,
    () => `${printable(summary)}\n\n${formatTable(["KEY ID", "NAME", "SIGNS", "TRUSTED IN"], rows)}`,
  );
  const problem = leaked.length > 0 ? leakedKeyError(node, leaked) : lost;
  if (problem) warn(problem.message, problem.fix);
  if (hold) warn(`the rotation is waiting: ${hold.message}`, hold.fix);
  for (const reason of unchecked) note(`not checked: ${reason}`);
}
