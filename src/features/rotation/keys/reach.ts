// Finds out whether a rotation's signers answer, before a stage depends on them.
import { randomUUID } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Generation, type Rotation, type Stage } from "../plan/model.ts";
import { signJwt } from "./jws.ts";

/** Why `sign` failed, if it did. */
export async function signingError(sign: () => Promise<unknown>): Promise<KubetrustError | undefined> {
  try {
    await sign();
    return undefined;
  } catch (error) {
    if (error instanceof KubetrustError) return error;
    throw error;
  }
}

/** Only a signature shows that this node may use the key. What is signed has no other use. */
async function requireSigns({ signer }: Generation, failure: string, then: string): Promise<void> {
  const cause = signer && (await signingError(() => signJwt("kubetrust-trial-v1", { jti: randomUUID() }, signer)));
  if (!cause) return;
  throw new KubetrustError(`${failure}: ${cause.message}`, { cause, fix: `${cause.fix ?? "correct that"}; ${then}` });
}

/**
 * Throws unless this node can sign with each key that the stage leads to. A node that can't does not complete `trust`,
 * and so no node enters `switch`.
 */
export async function requireSignersReached({ authorities }: Rotation, stage: Stage, hasSwitched: boolean): Promise<void> {
  if (stage === "retire" || stage === "withdraw" || (stage === "revert" && !hasSwitched)) return;
  const [side, which] = stage === "revert" ? (["old", "old"] as const) : (["next", "new"] as const);
  for (const { name, [side]: generation } of authorities) {
    await requireSigns(generation, `cannot ${stage}: this node can't sign with the ${which} ${name}`, "then run this again");
  }
}
