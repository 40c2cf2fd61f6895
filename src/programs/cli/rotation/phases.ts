// Runs `rotate-ca` through its phases: it chooses where to start, shows the plan and asks for confirmation.

import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { decodeText, printable } from "../../../core/base/text.ts";
import { parseYaml, stringAt } from "../../../core/base/yaml.ts";
import { readCertificates } from "../../../core/x509/formats/input.ts";
import { hasNeverRun } from "../../../features/rotation/cluster/api.ts";
import { isPlannedKey } from "../../../features/rotation/keys/new-keys.ts";
import { requireSameState, resolveSituation } from "../../../features/rotation/node/current.ts";
import { handoverContent } from "../../../features/rotation/node/format.ts";
import { joinRotation } from "../../../features/rotation/node/join.ts";
import { leakedKeyError } from "../../../features/rotation/node/leaked.ts";
import { namesNewCas, planRetirement, untrackedRotationError } from "../../../features/rotation/node/recovery.ts";
import { newRotation, parseTargets } from "../../../features/rotation/node/start.ts";
import { type RotationState, readRotation, rotatingNode, saveRotation } from "../../../features/rotation/node/state.ts";
import { mergeChoices } from "../../../features/rotation/plan/anchors.ts";
import { abortLeakWarning, isFinalStage, type Stage, targetsOf } from "../../../features/rotation/plan/model.ts";
import { requireUsableDates, signSuccessors } from "../../../features/rotation/plan/succession.ts";
import { previewStages, type StagePreview } from "../../../features/rotation/preview.ts";
import { type ConfirmedStart, runRotation, stagesAhead } from "../../../features/rotation/run.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { statePath } from "../../../system/host/state-folder.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { leftOverWork, withNode } from "../../../system/node/apply.ts";
import { AUTHENTICATION, CLUSTER_INFO } from "../../../system/node/cluster-steps.ts";
import { changeOptionsOf } from "../options/change.ts";
import { confirm } from "../output/confirm.ts";
import { changeFields, printResult } from "../output/result.ts";
import { note, warn } from "../output/terminal.ts";
import { planWithManagement } from "./cluster-api.ts";
import { readForPlan } from "./cluster-info.ts";
import { formatSurvey, surveyDependents } from "./dependents.ts";
import { discoveryOf, type RotateFlags } from "./flags.ts";
import { requireIgnorable, requireValidAnchorChoices } from "./names.ts";
import { asksForOtherKeys, keyNotices, newCasOf, requireAskedForFiles, withGivenKeys } from "./new-keys.ts";
import {
  consequencesOf,
  describe,
  formatPreview,
  PURPOSES,
  report,
  reportNothingToResume,
  reportUndropped,
} from "./output.ts";

/** Where a run begins, and which way it goes. */
interface Start {
  readonly state: RotationState;
  readonly isNew: boolean;
  readonly abort: boolean;
  /** Makes the keys in signers that `state` only stands in for, and returns the state that has them. */
  readonly makeKeys?: (() => Promise<RotationState>) | undefined;
}

export async function rotate(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<void> {
  const read = (): NodeGraph => discoverNode(files, { certDir: flags.certDir });
  // A mistyped `--root` must fail before a state folder is created in it.
  if (!files.exists(statePath(files))) read();
  // Taking the lock also recovers an interrupted write, so that the plan is made from consistent files.
  const start = await withNode(files, changeOptionsOf("rotate-ca", flags), async () => {
    const chosen = await chooseStart(files, typed, flags);
    return chosen && { ...chosen, node: rotatingNode(files, chosen.state), stored: readRotation(files) };
  });
  if (!start) return reportNothingToResume(read(), flags);
  const { state, node, abort } = start;
  const choices = { keepCas: flags.keepCa, dropCas: flags.dropCa };
  const stages = stagesAhead(state, { ...flags, abort });
  await requireValidAnchorChoices(node, state, flags);
  await requireIgnorable(node, state, flags);
  const now = new Date();
  requireUsableDates(node, state.rotation, stages.at(-1) ?? state.stage, now);
  const { dropCas } = mergeChoices(state, choices);
  const published = await readForPlan(node, flags, [CLUSTER_INFO, AUTHENTICATION]);
  const own = await previewStages(
    node,
    state.rotation,
    stages,
    { now, ignore: flags.ignore, dropCas },
    published?.bundles,
  );
  const { management, plan, ...managed } = await planWithManagement(node, state, own, flags);
  const notices = [
    ...keyNotices(node, state.rotation, stages, start.isNew),
    ...consequencesOf(node, state, stages, choices),
    ...managed.notices,
  ];
  const dependents =
    stages.includes("revert") || stages.includes("withdraw") ? undefined : await surveyDependents(node, state, flags);
  if (flags.dryRun) {
    const leftOver = leftOverWork(files, [], flags);
    const hasChanges = start.isNew || wouldAdvance(state, plan) || leftOver.length > 0;
    const verdict = hasChanges ? "" : "A real run would change nothing either.\n";
    printResult(
      flags.output,
      {
        ...describe(state),
        ...changeFields(true, hasChanges),
        plan,
        leftOver,
        consequences: notices.map(({ message }) => message),
        ...dependents,
      },
      () =>
        `Dry run: nothing was changed.\n${verdict}${formatPreview(state, plan)}${formatLeftOver(leftOver)}${formatSurvey(dependents, state)}`,
    );
  } else process.stderr.write((flags.yes ? "" : formatPreview(state, plan)) + formatSurvey(dependents, state));
  for (const { message, fix } of notices) warn(message, fix);
  if (flags.dryRun) return;
  const verb = stages.includes("withdraw") ? "Abort the rotation of" : "Rotate";
  if (!flags.yes) await confirm(`${verb} ${targetsOf(state.rotation).join(", ")}?`);

  const confirmed = (await start.makeKeys?.()) ?? state;
  await signSuccessors(confirmed.rotation);
  await storeSettings(files, start, confirmed, flags);
  const offline = flags.offline || (await hasNeverRun(node));
  const onStage = async (stage: Stage): Promise<void> => {
    const current = stage === "retire" ? readRotation(files) : undefined;
    if (current)
      process.stderr.write(formatSurvey(await surveyDependents(rotatingNode(files, current), current, flags), current));
    note(`[${stages.indexOf(stage) + 1}/${stages.length}] ${stage}: ${PURPOSES[stage]}`);
  };
  const progress = (message: string): void => note(`      ${message}`);
  const shown: ConfirmedStart = start;
  const run = await runRotation(files, confirmed, {
    ...flags,
    ...choices,
    management,
    abort,
    shown,
    progress,
    onStage,
    offline,
  });
  report(run, flags);
  if (run.finished) reportUndropped(rotatingNode(files, state), run.state.stage === "retire" ? dropCas : flags.dropCa);
}

function formatLeftOver(lines: readonly string[]): string {
  if (lines.length === 0) return "";
  return `Left over from earlier runs:\n${lines.map((line) => `  ${printable(line)}\n`).join("")}`;
}

/** Only a run that repeats a completed phase, finds nothing to do in it and does not end the rotation changes nothing. */
function wouldAdvance({ stage, completedAt }: RotationState, plan: readonly StagePreview[]): boolean {
  return !completedAt || plan.some(({ phase, steps }) => phase !== stage || isFinalStage(phase) || steps.length > 0);
}

/** Returns undefined if there is nothing to resume. */
async function chooseStart(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<Start | undefined> {
  const { certDir, dryRun, retire, from, compromised = false } = flags;
  const situation = resolveSituation(files, { certDir, dryRun, warn });
  if (situation.kind === "known" && situation.state) return await resumed(files, situation.state, typed, flags);
  const untracked = situation.kind === "untracked" ? situation : undefined;
  const node = discoverNode(files, discoveryOf(files, flags));
  if (retire) return { ...planRetirement(node, untracked?.rotation, retire, compromised), isNew: true };
  if (untracked && (from === undefined || stringAt(readHandover(from), "id") !== untracked.rotation.id))
    throw untrackedRotationError(node, untracked.rotation, untracked.cause);
  const leaked = situation.kind === "known" ? situation.leaked : [];
  if (leaked.length > 0 && from === undefined) {
    const replaces = (name: string): boolean => parseTargets(typed).includes(name);
    // An ordinary rotation would have the leaked key cross-sign, and would keep it in the backups.
    if (flags.resume || flags.abort || (!compromised && leaked.some(({ name }) => replaces(name))))
      throw leakedKeyError(node, leaked);
    const left = leaked.filter(({ name }) => !replaces(name));
    const { message, fix } = leakedKeyError(node, left);
    if (left.length > 0) warn(message, fix);
  }
  if (flags.resume) return undefined;
  if (flags.abort) throw new KubetrustError("no rotation is under way on this node", { failure: "no-rotation" });
  if (from !== undefined) {
    const joined = joinRotation(node, readHandover(from), from);
    if (asksForOtherKeys(joined.rotation, flags))
      throw new InputError(
        `--new-ca-key does not match the rotation in ${from}, which says whether each new key is a file`,
      );
    requireAskedForFiles(joined.rotation, flags);
    const state = await withGivenKeys(joined, flags);
    return { state: untracked ? { ...state, recovered: true } : state, isNew: true, abort: false };
  }

  const { validity, keyType, allowClientCa } = flags;
  const now = new Date();
  const id = now
    .toISOString()
    .replace(/[-:.Z]/g, "")
    .replace("T", "-");
  const request = {
    id,
    targets: parseTargets(typed),
    compromised,
    ...newCasOf(flags),
    allowClientCa,
    validity,
    keyType,
    now,
  };
  const state = await newRotation(node, { ...request, isPreview: true });
  const lacksKeys = state.rotation.authorities.some(({ next }) => isPlannedKey(next.signer));
  const makeKeys = (): Promise<RotationState> =>
    withNode(files, changeOptionsOf("rotate-ca", flags), () => newRotation(node, request));
  return { state, isNew: true, abort: false, makeKeys: lacksKeys ? makeKeys : undefined };
}

function readHandover(source: string): unknown {
  return handoverContent(parseYaml(decodeText(readBytes(source)), source).value, source);
}

/** The command that started a rotation may be repeated to resume it. One that asks for another rotation is refused. */
async function resumed(
  files: NodeFiles,
  state: RotationState,
  typed: readonly string[],
  flags: RotateFlags,
): Promise<Start> {
  const { rotation, stage } = state;
  const names = targetsOf(rotation).join(", ");
  const abort = flags.retire ? namesNewCas(rotation, flags.retire) : flags.abort === true;
  const isAborting = !abort && (stage === "revert" || stage === "withdraw");
  // The bare command resumes whatever is under way. Any of these flags asks for new keys, which an abort does not make.
  const asksForNew =
    flags.until ?? flags.retire ?? flags.from ?? flags.newCert ?? flags.newCaKey ?? flags.compromised ?? flags.keyType;
  if (isAborting && (asksForNew || (typed.length > 0 && !flags.resume))) {
    throw new KubetrustError(`rotation ${rotation.id} of ${names} is being aborted, so nothing can be rotated yet`, {
      fix: "finish the abort with: kubetrust rotate-ca --resume; then run this again",
      failure: "rotation-in-progress",
    });
  }
  if (isAborting && !flags.resume) warn(`this continues the abort of rotation ${rotation.id}, and rotates nothing`);
  const brought = flags.newCert === undefined ? undefined : readCertificates(readBytes(flags.newCert), flags.newCert);
  const isOther =
    (typed.length > 0 && parseTargets(typed).join(", ") !== names) ||
    asksForOtherKeys(rotation, flags) ||
    (flags.compromised && !rotation.compromised && !abort) ||
    (brought && !rotation.authorities.some(({ next }) => brought.some((each) => each.equals(next.certificate)))) ||
    (flags.from !== undefined && stringAt(readHandover(flags.from), "id") !== rotation.id);
  if (isOther) {
    throw new InputError(`another rotation is under way: ${rotation.id}, of ${names}, at ${stage}`, {
      fix: `finish it with kubetrust rotate-ca --resume, or go back with kubetrust rotate-ca --abort${abortLeakWarning(rotation)}`,
      failure: "rotation-in-progress",
    });
  }
  const added = (discoveryOf(files, flags).alsoUpdate ?? []).filter((path) => !state.alsoUpdate.includes(path));
  return {
    state: await withGivenKeys({ ...state, alsoUpdate: [...state.alsoUpdate, ...added] }, flags),
    isNew: false,
    abort,
  };
}

/** Stores the kubeconfigs and URIs that a resumed rotation gains, once nothing has refused the run. */
async function storeSettings(
  files: NodeFiles,
  shown: ConfirmedStart,
  { alsoUpdate, rotation, caKeys }: RotationState,
  flags: RotateFlags,
): Promise<void> {
  const hasUris = (flags.caKeys ?? flags.newCaKey) !== undefined;
  if (shown.isNew || (!hasUris && alsoUpdate.length === shown.stored?.alsoUpdate.length)) return;
  await withNode(files, changeOptionsOf("rotate-ca", flags), async () => {
    const stored = readRotation(files);
    requireSameState(shown.stored, stored);
    if (stored)
      saveRotation(files, {
        ...stored,
        ...(hasUris && { rotation, caKeys }),
        alsoUpdate: [...new Set([...stored.alsoUpdate, ...alsoUpdate])],
      });
  });
}
