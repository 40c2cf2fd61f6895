// Checks what the node's files and servers really trust, before a rotation is reported as "Rotated" or "Aborted".
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Anchor, describeAnchor, mergeAnchors } from "../../../core/trust/anchors.ts";
import { withMaterials } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { clientTrustOf } from "../../../system/layouts/client-trust.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { mayBeRunning, processOf } from "../../../system/node/restart/request.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import {
  type AnchorChoices,
  matchesKeyId,
  otherAnchors,
  retiredAnchors,
  undecidedAnchorNotice,
} from "../plan/anchors.ts";
import type { Rotation } from "../plan/model.ts";
import { fitsStage, positionsOf } from "../plan/position.ts";
import { trustChanges } from "../plan/stage.ts";
import { probeStage } from "./probe.ts";
import type { RotationState } from "./state.ts";

export interface RotationOutcome {
  /** The other CAs and keys that the rotated trust stores still hold. */
  readonly kept: readonly Anchor[];
  /** What could not be checked, and why. */
  readonly unchecked: readonly string[];
  /** The copies that were deleted of each key that a key in a signer has replaced. */
  readonly purged?: readonly string[] | undefined;
  /** The files that still hold such a key. */
  readonly keyCopies?: readonly Notice[] | undefined;
}

/**
 * The other CAs and keys that would still be trusted after `retire`. `elsewhere` are those outside the node's files.
 */
export function othersAfterRetire(
  node: NodeGraph,
  rotation: Rotation,
  { dropCas }: AnchorChoices,
  elsewhere: readonly Anchor[] = [],
): Anchor[] {
  const after = withMaterials(node, trustChanges(node, rotation, "retire", dropCas));
  return mergeAnchors([
    ...otherAnchors(after, rotation),
    ...elsewhere.filter(({ keyId }) => !matchesKeyId(keyId, dropCas)),
  ]);
}

/** Why the user must decide about one of `others` before the old keys count as retired, if so. */
export function undecidedAnchors(
  node: NodeGraph,
  others: readonly Anchor[],
  rotation: Rotation,
  choices: AnchorChoices,
): Notice | undefined {
  const clientStores = clientTrustOf(node).map(({ bundle }) => bundle.location.path);
  return undecidedAnchorNotice(others, clientStores, rotation, choices);
}

/** Throws unless the node trusts nothing that its last stage retires, on its disk or in its running servers. */
export async function requireRetired(
  node: NodeGraph,
  state: RotationState,
  elsewhere: readonly Anchor[],
): Promise<RotationOutcome> {
  const { rotation, stage, running, dropCas } = state;
  const unfinished = (cause: string): KubetrustError =>
    new KubetrustError(`${stage} is not complete: ${cause}`, {
      fix: "kubetrust rotate-ca --resume",
      failure: "incomplete",
    });
  const kept = mergeAnchors([...otherAnchors(node, rotation), ...elsewhere]);
  const dropped = stage === "retire" ? kept.filter(({ keyId }) => matchesKeyId(keyId, dropCas)) : [];
  const [retired] = [...retiredAnchors(node, rotation, stage), ...dropped];
  if (retired) throw unfinished(`${describeAnchor(retired)} is still trusted`);
  const mismatch = positionsOf(node, rotation).find((each) => !fitsStage(each, stage, true));
  if (mismatch) throw unfinished(`another key signs for ${mismatch.name}`);
  const notice = stage === "retire" ? undecidedAnchors(node, kept, rotation, state) : undefined;
  if (notice) throw new KubetrustError(notice.message, { fix: notice.fix, failure: "incomplete" });
  const pending = pendingRestarts(node.files).find(({ consumer }) => mayBeRunning(node, consumer));
  if (pending) throw unfinished(`${pending.consumer} needs a restart`);

  const isNodeRunning = running.some((name) => processOf(node, name));
  const unprobed = await probeStage(node, rotation, stage, isNodeRunning ? running : []);
  return { kept, unchecked: [...node.damage.map(({ message }) => message), ...unprobed] };
}
