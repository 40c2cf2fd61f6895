// Finds out whether a rotation's signers answer, before a stage depends on them, and follows a key to another URI.
import { randomUUID } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Signer, SignerError } from "../../../core/x509/signer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { signingError } from "../../../system/signers/probe.ts";
import { openSigner } from "../../../system/signers/signer.ts";
import type { Rotation, Stage, Succession } from "../plan/model.ts";
import { positionsOf } from "../plan/position.ts";
import { signJwt } from "./jws.ts";

/** Only a signature shows that this node may use the key. What is signed has no other use. */
function trialError(signer: Signer): Promise<KubetrustError | undefined> {
  return signingError(() => signJwt("kubetrust-trial-v1", { jti: randomUUID() }, signer));
}

/**
 * Throws unless this node can sign with each key that the stage leads to. A node that can't does not complete `trust`,
 * and so no node enters `switch`. It is asked again before `retire`, after which there is no way back to the old key.
 */
export async function requireSignersReached(node: NodeGraph, rotation: Rotation, stage: Stage): Promise<void> {
  const hasSwitched = (): boolean => positionsOf(node, rotation).some(({ position }) => position === "switched");
  if (stage === "withdraw" || (stage === "revert" && !hasSwitched())) return;
  const [side, which] = stage === "revert" ? (["old", "old"] as const) : (["next", "new"] as const);
  for (const { name, [side]: generation } of rotation.authorities) {
    const cause = generation.signer && (await trialError(generation.signer));
    if (!cause) continue;
    throw new KubetrustError(`cannot ${stage}: this node can't sign with the ${which} ${name}: ${cause.message}`, {
      cause,
      fix: `${cause.fix ?? "correct that"}; then run this again`,
    });
  }
}

/**
 * The rotation with these URIs, by the CA's name. A node may reach a key through another module or mount than the one
 * in its state. Each URI must lead to the CA's key on one of `sides`.
 */
export async function withKeysAt(
  rotation: Rotation,
  uris: Readonly<Record<string, string>>,
  sides: readonly ("old" | "next")[],
): Promise<Rotation> {
  const authorities: Succession[] = [];
  for (const each of rotation.authorities) {
    const uri = uris[each.name];
    authorities.push(uri === undefined ? each : await withKeyAt(each, uri, sides));
  }
  return { ...rotation, authorities };
}

async function withKeyAt(succession: Succession, uri: string, sides: readonly ("old" | "next")[]): Promise<Succession> {
  if (sides.some((side) => succession[side].signer?.uri === uri)) return succession;
  let failure: KubetrustError | undefined;
  for (const side of sides) {
    const signer = openSigner(uri, succession[side].certificate.publicKey);
    failure = await trialError(signer);
    if (!failure) return { ...succession, [side]: { ...succession[side], signer } };
    if (!(failure instanceof SignerError && failure.reason === "wrong-key")) break;
  }
  throw new KubetrustError(`a rotation of ${succession.name} is under way, and ${failure?.message}`, {
    cause: failure,
    fix: "give the URI of one of that rotation's keys, or leave it out; see the rotation with: kubetrust rotate-ca --status",
  });
}
