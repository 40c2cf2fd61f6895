// The order in which the nodes of a cluster may go through a rotation.
import type { Stage } from "./model.ts";

/**
 * Whether another node, which has completed `theirs` (undefined: nothing), lets this one enter `stage`.
 * A node may sign with a CA only once all trust it, and stop trusting one only once none presents it.
 */
export function permits(theirs: Stage | undefined, stage: Stage): boolean {
  if (stage === "switch") return theirs === "trust" || theirs === "switch" || theirs === "retire";
  if (stage === "retire") return theirs === "switch" || theirs === "retire";
  if (stage === "revert") return theirs !== "retire";
  if (stage === "withdraw")
    return theirs === undefined || theirs === "prepare" || theirs === "revert" || theirs === "withdraw";
  return true;
}
