// The output of `rotate-ca`: before it asks for confirmation, and when it stops.

import { printable } from "../../../core/base/text.ts";
import { describeExpiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import { type Anchor, anchorsOf, describeAnchor, nameAnchor, shortId } from "../../../core/trust/anchors.ts";
import { allOf } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { keyId } from "../../../core/x509/key.ts";
import { factsOf } from "../../../features/inventory/node.ts";
import { type Hold, holdFailure, listed } from "../../../features/rotation/cluster/hold.ts";
import { externalEtcdCa } from "../../../features/rotation/etcd/part.ts";
import { othersAfterRetire } from "../../../features/rotation/node/outcome.ts";
import { strayKubeletNotice } from "../../../features/rotation/node/stage-plan.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import {
  type AnchorChoices,
  keyIdsOf,
  matchesKeyId,
  mergeChoices,
  otherAnchors,
} from "../../../features/rotation/plan/anchors.ts";
import {
  type Rotation,
  repeatCommand,
  STAGE_RULES,
  type Stage,
  targetsOf,
} from "../../../features/rotation/plan/model.ts";
import { CLUSTER_CA, ofClusterCa, TOKEN_KEY } from "../../../features/rotation/plan/targets.ts";
import type { StagePreview } from "../../../features/rotation/preview.ts";
import type { RunResult } from "../../../features/rotation/run.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { reportOutcome } from "../options/change.ts";
import { changeFields, failWith, printResult } from "../output/result.ts";
import { note, printNotice, warn } from "../output/terminal.ts";
import type { RotateFlags } from "./flags.ts";
import { printPurge } from "./purge.ts";

export const PURPOSES: Readonly<Record<Stage, string>> = {
  prepare: "create the new CA; the old CA still signs",
  trust: "trust both CAs everywhere",
  switch: "sign with the new CA, and reissue every certificate",
  retire: "stop trusting the old CA",
  revert: "sign with the old CA again",
  withdraw: "stop trusting the new CA",
};

/** The CAs that sign once the node has gone as far as it can from `stage`, each with its expiry. */
function endsOf({ authorities }: Rotation, stage: Stage): { name: string; end: Date; fix: string }[] {
  const side = stage === "revert" || stage === "withdraw" ? "old" : "next";
  return authorities.map(({ name, [side]: generation }) => ({
    name: `the ${side === "old" ? "old" : "new"} ${name}`,
    end: authorityExpiry(generation),
    fix: `in a duration, m is minutes and d is days; after the rotation, extend the CA with: kubetrust rotate-ca ${name} --extend`,
  }));
}

function formatEnds(rotation: Rotation, stage: Stage): string {
  const now = new Date();
  return endsOf(rotation, stage)
    .map(({ name, end }) => `${printable(name).replace("the", "The")} expires at ${describeExpiry(end, now)}.\n`)
    .join("");
}

export function formatPreview({ rotation, stage }: RotationState, plan: readonly StagePreview[]): string {
  const lines = plan.flatMap(({ phase, steps }) => [
    `${phase}: ${PURPOSES[phase]}`,
    ...steps.map((step) => `  ${step}`),
  ]);
  return lines.map((line) => `${printable(line)}\n`).join("") + formatEnds(rotation, plan[0]?.phase ?? stage);
}

/** The warning for an abort that leaves leaked keys in use. */
function leakedKeyNotices(rotation: Rotation): Notice[] {
  const names = targetsOf(rotation).join(", ");
  if (!rotation.compromised || !names) return [];
  return [
    {
      message: `the key of the old ${names} has leaked, and going back leaves it in use: whoever has it is still trusted`,
      fix: `once every node is back, start again on a control-plane node: ${repeatCommand(rotation)}`,
    },
  ];
}

export function consequencesOf(
  node: NodeGraph,
  state: RotationState,
  stages: readonly Stage[],
  given: AnchorChoices,
): Notice[] {
  const { rotation, notCrossSigned } = state;
  const ends = endsOf(rotation, stages[0] ?? state.stage).flatMap((each) => expiryNotice(each, new Date()) ?? []);
  if (stages.includes("withdraw")) {
    // Where the state was lost, the new keys may have signed before an abort that was interrupted.
    const mayHaveSigned = state.stage === "switch" || state.switchedAt !== undefined || state.recovered;
    const message = "client certificates and tokens that were issued since switch will stop working";
    return [...leakedKeyNotices(rotation), ...(mayHaveSigned ? [{ message }] : []), ...ends];
  }
  const has = (name: string): boolean => targetsOf(rotation).includes(name);
  const choices = mergeChoices(state, given);
  const unnamed = othersAfterRetire(node, rotation, choices).filter(
    (each) => !matchesKeyId(each.keyId, choices.keepCas),
  );
  const stray = strayKubeletNotice(node, rotation);
  const messages = [
    notCrossSigned &&
      `the old CA can't cross-sign the new one (${notCrossSigned}), so the rotation stops before switch`,
    has(CLUSTER_CA) &&
      "from retire on, client certificates that were handed out earlier will stop working, as will each copy of admin.conf that this rotation does not update",
    externalEtcdCa(node, rotation) &&
      "etcd's other clients, such as a network plugin or a backup job, are not checked: each needs the new CA before switch, and a certificate from it before retire",
    has(TOKEN_KEY) && "from retire on, service-account tokens that were issued earlier will stop working",
    rotation.compromised &&
      has(CLUSTER_CA) &&
      "nothing is cross-signed: from switch on, running pods and kubeconfigs elsewhere fail until they get the new CA",
    rotation.compromised &&
      "the leaked key is accepted until retire, and a rotation can't undo what was done with it: Secrets that were read, accounts, bindings and workloads that were made, or copies of the key in your own backups",
    rotation.compromised &&
      unnamed.length > 0 &&
      `the rotation stops before retire until each of these is given to --keep-ca or --drop-ca: ${unnamed.map(describeAnchor).join("; ")}`,
    ...otherAnchors(node, rotation)
      .filter((anchor) => matchesKeyId(anchor.keyId, choices.dropCas))
      .map((anchor) => `from retire on, everything that ${nameAnchor(anchor)} has signed will stop working`),
  ];
  return [
    ...messages.flatMap((message) => (typeof message === "string" ? [{ message }] : [])),
    ...(stray ? [stray] : []),
    ...ends,
  ];
}

export function describe({ rotation, stage }: RotationState): object {
  const now = new Date();
  return {
    id: rotation.id,
    targets: targetsOf(rotation),
    compromised: rotation.compromised,
    phase: stage,
    authorities: rotation.authorities.map(({ name, old, next }) => ({
      name,
      old: factsOf(old.certificate, now),
      new: factsOf(next.certificate, now),
      crossSigned: next.crossSigned !== undefined,
      oldKeyUri: old.signer?.uri ?? null,
      newKeyUri: next.signer?.uri ?? null,
    })),
  };
}

/** The field `progress` already says whether the hold needs action. */
export function heldFacts(hold: Hold | undefined): object | null {
  return hold ? { ...hold, needsAction: undefined } : null;
}

export function anchorFacts({ keyId: id, certificate, paths }: Anchor): object {
  return { keyId: id, subject: certificate?.subject ?? null, paths };
}

/** What `kubeadm join --discovery-token-ca-cert-hash` takes: that of the CA which signs now. */
function joinPin({ authorities }: Rotation, stage: Stage): string | undefined {
  const cluster = ofClusterCa(authorities);
  return cluster && `sha256:${cluster[STAGE_RULES[stage].signer].certificate.keyId}`;
}

function summaryOf({
  state: { rotation, stage, recovered, completedAt },
  finished,
  workersBehind = [],
}: RunResult): string {
  const names = printable(targetsOf(rotation).join(", "));
  if (!names) return "The rotation replaces nothing that this node holds.";
  if (!finished) return `The rotation of ${names} is ${completedAt ? "paused after" : "waiting at"} ${stage}.`;
  if (stage !== "retire") return `Aborted: back on the old ${names}.`;
  if (workersBehind.length > 0)
    return `This node has retired the old ${names}; ${printable(listed(workersBehind))} must still retire it.`;
  // The CA that remains may be the one that has signed all along.
  return recovered
    ? `Retired ${keyIdsOf(rotation, "old").map(shortId).join(", ")} from ${names}.`
    : `Rotated ${names}.`;
}

export function report(run: RunResult, flags: RotateFlags): void {
  const { state, finished, hold, outcomes, ending, workersBehind = [] } = run;
  const { rotation, stage } = state;
  const pin = joinPin(rotation, stage);
  const restarted = outcomes.flatMap((outcome) => outcome.restarted);
  const owed = outcomes.at(-1)?.owed ?? [];
  const { kept = [], unchecked = [], purged = [], keyCopies = [] } = ending ?? {};
  const result = {
    ...describe(state),
    ...changeFields(false, finished || restarted.length > 0),
    progress: hold ? holdFailure(hold) : finished ? "finished" : "paused",
    finished,
    held: heldFacts(hold),
    joinPin: pin ?? null,
    restarted,
    owed,
  };
  printResult(
    flags.output,
    { ...result, kept: kept.map(anchorFacts), unchecked, purged, keyCopies, workersBehind },
    () => `${summaryOf(run)}\n${pin ? `Join pin: --discovery-token-ca-cert-hash ${pin}\n` : ""}`,
  );
  process.stderr.write(formatEnds(rotation, stage));
  for (const anchor of kept) note(`still trusted, and not part of the rotation: ${describeAnchor(anchor)}`);
  printPurge({ purged, keyCopies, unchecked });
  if (workersBehind.length > 0)
    warn(
      `the kubelets of ${listed(workersBehind)} may still accept the old CA`,
      "on each, run: kubetrust rotate-ca --resume",
    );
  if (finished && stage === "withdraw") for (const { message, fix } of leakedKeyNotices(rotation)) warn(message, fix);
  reportOutcome({ changed: [], restarted: [], served: [], owed });
  if (hold) {
    printNotice(hold);
    failWith(holdFailure(hold), hold);
  } else if (!finished) note("continue with: kubetrust rotate-ca --resume");
  const isCrossSigned = rotation.authorities.some(({ next }) => next.crossSigned && canSign(next));
  if (finished && stage === "retire" && isCrossSigned) {
    note(
      "clients that trust only the old CA still verify the API server; once they all trust the new CA, run: kubetrust rotate-ca --drop-cross-signed",
    );
    note(
      "kubeadm's renewal and upgrade break those clients' API access, kube-proxy among them. Before either, restart the pods that use the API, or install the agent",
    );
  }
}

/** What the node trusts beside its own signers. */
export function besideSigners(node: NodeGraph): Anchor[] {
  const signers = [
    ...allOf(node, "authority").map(({ certificate }) => certificate.keyId),
    ...allOf(node, "token-keys").flatMap(({ keys }) => keys.filter(({ type }) => type === "private").map(keyId)),
  ];
  return anchorsOf(node).filter((anchor) => !signers.includes(anchor.keyId));
}

/** Prints the result of `--resume` on a node that is in no rotation. */
export function reportNothingToResume(node: NodeGraph, flags: RotateFlags): void {
  const kept = besideSigners(node);
  const result = {
    rotation: null,
    progress: "none",
    kept: kept.map(anchorFacts),
    ...changeFields(flags.dryRun, false),
  };
  printResult(flags.output, result, () => "No rotation is under way.\n");
  for (const anchor of kept) note(`trusted in addition to the node's own CAs and keys: ${describeAnchor(anchor)}`);
  // The command that ended a rotation may be repeated, so an id that names nothing is no error here.
  for (const id of [...(flags.keepCa ?? []), ...(flags.dropCa ?? [])]) {
    if (!anchorsOf(node).some((anchor) => matchesKeyId(anchor.keyId, [id])))
      warn(`no CA or key that this node trusts has the key id ${id}`);
  }
  reportUndropped(node, flags.dropCa);
}

/** Fails if a CA or key that was to be dropped is in a trust store that no rotation has touched. */
export function reportUndropped(node: NodeGraph, dropCas: readonly string[] | undefined): void {
  for (const anchor of besideSigners(node).filter(({ keyId: id }) => matchesKeyId(id, dropCas))) {
    const notice = {
      message: `${describeAnchor(anchor)} is still trusted: --drop-ca applies only to the trust stores that a rotation changes`,
      fix: `kubetrust rotate-ca --retire ${shortId(anchor.keyId)}`,
    };
    printNotice(notice);
    failWith("incomplete", notice);
  }
}
