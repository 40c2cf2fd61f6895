// `rotate-ca` through its phases: where it starts, what it asks, and what it says at the end.
import { hasNeverRun } from "../cluster/rotation/api.ts";
import { type RunResult, runRotation, stagesAhead } from "../cluster/rotation/run.ts";
import { InputError, KubetrustError } from "../input/errors.ts";
import { decodeText, printable } from "../input/text.ts";
import { parseYaml, stringAt } from "../input/yaml.ts";
import { withNode } from "../node/apply.ts";
import { discoverNode } from "../node/discover.ts";
import type { NodeFiles } from "../node/files.ts";
import { readBytes } from "../node/read-file.ts";
import { handoverContent } from "../node/rotation/format.ts";
import { joinRotation } from "../node/rotation/join.ts";
import { previewStages, type StagePreview } from "../node/rotation/plan.ts";
import { newRotation, parseTargets } from "../node/rotation/start.ts";
import { type RotationState, readRotation, rotatingNode, saveRotation } from "../node/rotation/state.ts";
import { factsOf } from "../node/status.ts";
import { type Rotation, STANCES, type Stage, targetsOf } from "../trust/rotation/model.ts";
import { parseCertificates } from "../x509/certificate.ts";
import { parsePrivateKey } from "../x509/key.ts";
import { changeOptionsOf, reportOutcome } from "./change-options.ts";
import { confirm } from "./confirm.ts";
import { discoveryOf, type RotateFlags } from "./rotate-ca-flags.ts";
import { note, printNotice, printResult, warn } from "./terminal.ts";

const PURPOSES: Readonly<Record<Stage, string>> = {
  prepare: "make the new, and let the old go on signing",
  trust: "trust both everywhere",
  switch: "sign with the new, and reissue every certificate",
  retire: "stop trusting the old",
  revert: "sign with the old again",
  withdraw: "stop trusting the new",
};

export async function rotate(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<void> {
  discoverNode(files, { certDir: flags.certDir });
  if (flags.resume && !readRotation(files)) return showRotation(files, flags);
  const options = changeOptionsOf("rotate-ca", flags);
  // This ends an interrupted write, so that the plan is made from whole files.
  const state = await withNode(
    files,
    options,
    async () => resumed(files, typed, flags) ?? (await started(files, typed, flags)),
  );
  const node = rotatingNode(files, state);
  const stages = stagesAhead(state, flags);
  const plan = await previewStages(node, state.rotation, stages, { now: new Date(), ignore: flags.ignore });
  const consequences = consequencesOf(state, stages);
  if (flags.dryRun) {
    printResult(
      flags.output,
      { ...describe(state), dryRun: true, plan, consequences },
      () => `Dry run: nothing was changed.\n${formatPreview(plan)}`,
    );
  } else if (!flags.yes) process.stderr.write(formatPreview(plan));
  for (const message of consequences) warn(message);
  if (flags.dryRun) return;
  if (!flags.yes)
    await confirm(`${flags.abort ? "Abort the rotation of" : "Rotate"} ${targetsOf(state.rotation).join(", ")}?`);

  const isIdle = await hasNeverRun(node);
  const onStage = (stage: Stage): void =>
    note(`[${stages.indexOf(stage) + 1}/${stages.length}] ${stage}: ${PURPOSES[stage]}`);
  const progress = (message: string): void => note(`      ${message}`);
  report(await runRotation(files, state, { ...flags, progress, onStage, offline: flags.offline || isIdle }), flags);
}

function readHandover(source: string): unknown {
  return handoverContent(parseYaml(decodeText(readBytes(source)), source).value, source);
}

async function started(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<RotationState> {
  const { from, newCert: source, newKey, compromised = false, validity, keyType } = flags;
  if (flags.abort) throw new KubetrustError("no rotation is under way on this node");
  const node = discoverNode(files, discoveryOf(files, flags));
  if (from !== undefined) return joinRotation(node, readHandover(from), from);
  const brought =
    source === undefined || newKey === undefined
      ? undefined
      : {
          source,
          certificates: parseCertificates(readBytes(source), source),
          key: parsePrivateKey(readBytes(newKey), newKey),
        };
  const now = new Date();
  const id = now
    .toISOString()
    .replace(/[-:.Z]/g, "")
    .replace("T", "-");
  return newRotation(node, { id, targets: parseTargets(typed), compromised, brought, validity, keyType, now });
}

/** The command that started a rotation may be repeated to resume it. One that asks for another rotation is refused. */
function resumed(files: NodeFiles, typed: readonly string[], flags: RotateFlags): RotationState | undefined {
  const state = readRotation(files);
  if (!state) return undefined;
  const { rotation, stage } = state;
  const brought = flags.newCert === undefined ? undefined : parseCertificates(readBytes(flags.newCert), flags.newCert);
  const isOther =
    (typed.length > 0 && parseTargets(typed).join() !== targetsOf(rotation).join()) ||
    (flags.compromised && !rotation.compromised) ||
    (brought && !rotation.authorities.some(({ next }) => brought.some((each) => each.equals(next.certificate)))) ||
    (flags.from !== undefined && stringAt(readHandover(flags.from), "id") !== rotation.id);
  if (isOther) {
    throw new InputError(
      `another rotation is under way: ${rotation.id}, of ${targetsOf(rotation).join(", ")}, at ${stage}`,
      {
        fix: "finish it with kubetrust rotate-ca, or --abort it",
      },
    );
  }
  const added = (discoveryOf(files, flags).alsoUpdate ?? []).filter((path) => !state.alsoUpdate.includes(path));
  const wider = { ...state, alsoUpdate: [...state.alsoUpdate, ...added] };
  if (added.length > 0 && !flags.dryRun) saveRotation(files, wider);
  return wider;
}

function formatPreview(plan: readonly StagePreview[]): string {
  const lines = plan.flatMap(({ phase, steps }) => [
    `${phase}: ${PURPOSES[phase]}`,
    ...steps.map((step) => `  ${step}`),
  ]);
  return lines.map((line) => `${printable(line)}\n`).join("");
}

function consequencesOf({ rotation, notCrossSigned }: RotationState, stages: readonly Stage[]): string[] {
  if (stages.includes("withdraw"))
    return ["client certificates and tokens that were issued since switch will stop working"];
  const has = (name: string): boolean => targetsOf(rotation).includes(name);
  return [
    notCrossSigned &&
      `the old CA can't cross-sign the new one (${notCrossSigned}), so the rotation holds before switch`,
    has("ca") &&
      "from retire on, client certificates that were handed out earlier will stop working, in every copy of admin.conf too",
    has("sa") && "from retire on, service-account tokens that were issued earlier will stop working",
    rotation.compromised &&
      has("ca") &&
      "nothing is cross-signed: from switch on, running pods and kubeconfigs elsewhere fail until they get the new CA",
    rotation.compromised &&
      "the leaked key is accepted until retire, and a rotation can't undo what was done with it: Secrets that were read, accounts, bindings and workloads that were made, or copies of the key in your own backups",
  ].filter((message) => typeof message === "string");
}

function describe({ rotation, stage }: RotationState): object {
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
    })),
  };
}

/** What `kubeadm join --discovery-token-ca-cert-hash` takes: that of the CA which signs now. */
function joinPin({ authorities }: Rotation, stage: Stage): string | undefined {
  const cluster = authorities.find(({ name }) => name === "ca");
  return cluster && `sha256:${cluster[STANCES[stage].signer].certificate.keyId}`;
}

function report({ state, finished, hold, outcomes }: RunResult, flags: RotateFlags): void {
  const { rotation, stage } = state;
  const [names, pin] = [targetsOf(rotation).join(", "), joinPin(rotation, stage)];
  const restarted = outcomes.flatMap((outcome) => outcome.restarted);
  const owed = outcomes.at(-1)?.owed ?? [];
  const result = { ...describe(state), finished, held: hold ?? null, joinPin: pin ?? null, restarted, owed };
  const summary = finished
    ? stage === "retire"
      ? `Rotated ${names}.`
      : `Aborted: back on the old ${names}.`
    : `The rotation of ${names} is paused after ${stage}.`;
  printResult(
    flags.output,
    result,
    () => `${summary}\n${pin ? `Join pin: --discovery-token-ca-cert-hash ${pin}\n` : ""}`,
  );
  reportOutcome({ changed: [], restarted: [], served: [], owed });
  if (hold) {
    printNotice(hold);
    process.exitCode = 1;
  } else if (!finished) note("go on with: kubetrust rotate-ca");
  const isBridged = rotation.authorities.some(({ next }) => next.crossSigned && next.key);
  if (finished && stage === "retire" && isBridged) {
    note(
      "clients that know only the old CA still verify the API server; once none is left: kubetrust rotate-ca --drop-cross-signed",
    );
  }
}

export function showRotation(files: NodeFiles, flags: RotateFlags): void {
  discoverNode(files, { certDir: flags.certDir });
  const state = readRotation(files);
  const where = state && `${state.completedAt ? "paused after" : "in the middle of"} ${state.stage}`;
  const rotation = state && { ...describe(state), completedAt: state.completedAt ?? null };
  printResult(flags.output, { rotation: rotation ?? null }, () =>
    state
      ? `Rotation ${state.rotation.id} of ${printable(targetsOf(state.rotation).join(", "))} is ${where}.\n`
      : "No rotation is under way.\n",
  );
}
