// Checks a CA rotation's state against the node's files, to see whether the rotation can continue.
import { KubetrustError } from "../../../core/base/errors.ts";
import { find } from "../../../core/trust/model.ts";
import { ROTATION_STATE, STATE_DIR, statePath } from "../../../system/host/state-folder.ts";
import { adminCopies } from "../../../system/node/user-copies.ts";
import { situationOf } from "../../rotation/node/current.ts";
import { leakedKeyError, leakedSigners } from "../../rotation/node/leaked.ts";
import { untrackedRotationError } from "../../rotation/node/recovery.ts";
import { readRotation } from "../../rotation/node/state.ts";
import { containsCa } from "../../rotation/plan/model.ts";
import { ofClusterCa } from "../../rotation/plan/targets.ts";
import { type Diagnosis, type Examination, knownRotation } from "../examination.ts";
import { command, syncFix } from "../fixes.ts";

export function checkRotation(exam: Examination): Diagnosis[] {
  const { node, lone } = exam;
  // A user other than root has a state folder of their own, which says nothing about the node's rotation.
  if (lone || statePath(node.files) !== STATE_DIR) return [];
  const finding = (code: string, subject: string, { message, fix }: KubetrustError): Diagnosis[] => [
    { code, severity: "error", subject, message, fix: fix ?? command(exam, "rotate-ca", "--status") },
  ];
  const path = statePath(node.files, ROTATION_STATE);
  try {
    const situation = situationOf(node, readRotation(node.files));
    if (situation.kind === "untracked")
      return finding("rotation-state", path, untrackedRotationError(node, situation.rotation, situation.cause));
    if (situation.kind === "known" && situation.state) return [];
    const leaked = leakedSigners(node, situation.state?.rotation);
    return leaked[0] ? finding("leaked-key", leaked[0].path, leakedKeyError(node, leaked)) : [];
  } catch (error) {
    if (error instanceof KubetrustError) return finding("rotation-state", path, error);
    throw error;
  }
}

/** People's kubeconfigs are not part of a rotation, so those that rely on the old CA must be renewed before `retire`. */
export function checkRetiring(exam: Examination): Diagnosis[] {
  const { node, lone } = exam;
  const state = knownRotation(exam);
  const succession = state?.stage === "switch" ? ofClusterCa(state.rotation.authorities) : undefined;
  if (!succession) return [];
  const { old, next } = succession;
  const finding = (subject: string, cause: string, fix: string): Diagnosis => {
    const message = `${subject} stops working at retire: ${cause}`;
    return { code: "stops-at-retire", severity: "warning", subject, message, fix };
  };
  const fromOld = "its client certificate is from the CA that this rotation replaces";
  if (!lone) {
    return adminCopies(node)
      .filter(({ certificate }) => certificate.isSignedBy(old.certificate))
      .map(({ copyOf = "", location: { path } }) =>
        finding(path, fromOld, command(exam, "renew", copyOf, "--if-due", "--also-update", path)),
      );
  }
  return node.clients.flatMap(({ path, credential, bundle }) => {
    if (find(node, "credential", credential)?.certificate.isSignedBy(old.certificate))
      return finding(path, fromOld, command(exam, "kubeconfig", "renew", path));
    const trusted = find(node, "bundle", bundle)?.certificates ?? [];
    if (!containsCa(trusted, old) || containsCa(trusted, next)) return [];
    return finding(path, "it trusts only the CA that this rotation replaces", syncFix(exam, bundle ?? "") ?? "");
  });
}
