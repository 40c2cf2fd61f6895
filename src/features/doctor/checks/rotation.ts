// Checks a CA rotation's state against the node's files, to see whether the rotation can continue.
import { KubetrustError } from "../../../core/base/errors.ts";
import { ROTATION_STATE, STATE_DIR, statePath } from "../../../system/transaction/state.ts";
import { situationOf } from "../../rotation/node/current.ts";
import { leakedKeyError, leakedSigners } from "../../rotation/node/leaked.ts";
import { untrackedRotationError } from "../../rotation/node/recovery.ts";
import { readRotation } from "../../rotation/node/state.ts";
import type { Diagnosis, Examination } from "../examination.ts";
import { command } from "../fixes.ts";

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
