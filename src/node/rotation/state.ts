// Where a node stands in a rotation. It is apart from the backups, so it is never pruned.
import { rmSync } from "node:fs";
import { InputError, KubetrustError } from "../../input/errors.ts";
import type { Rotation, Stage } from "../../trust/rotation/model.ts";
import { discoverNode, type NodeGraph } from "../discover.ts";
import type { NodeFiles } from "../files.ts";
import { causeOf } from "../read-file.ts";
import { readState, statePath, writeState } from "../state.ts";
import { decodeRotation, encodeRotation } from "./format.ts";

export interface RotationState {
  readonly rotation: Rotation;
  /** The last stage that was begun. */
  readonly stage: Stage;
  /** When that stage was first complete; absent until then. */
  readonly completedAt?: string | undefined;
  /** When the signer last changed. What the earlier one issued may be in use for a while after. */
  readonly switchedAt?: string | undefined;
  /** The consumers that were healthy at some point of the rotation. Each stage must leave them so. */
  readonly running: readonly string[];
  /** Why clients that know only the old cluster CA will fail after `switch`, until the user accepts that. */
  readonly notCrossSigned?: string | undefined;
  /** What the user gave up at this stage, and a repair must leave alone. */
  readonly ignore?: readonly string[] | undefined;
  readonly certDir?: string | undefined;
  readonly alsoUpdate: readonly string[];
}

type Stored = Omit<RotationState, "rotation"> & { readonly version: 1; readonly rotation: unknown };

const pathOf = (files: NodeFiles): string => statePath(files, "rotation.json");

export function readRotation(files: NodeFiles): RotationState | undefined {
  const stored = readState<Stored>(files, pathOf(files), 1);
  return stored && { ...stored, rotation: decodeRotation(stored.rotation, pathOf(files)) };
}

/** Undefined ends the rotation, and with it the last copy of the keys that went out of use. Needs the lock. */
export function saveRotation(files: NodeFiles, state: RotationState | undefined): void {
  try {
    const stored: Stored | undefined = state && {
      version: 1,
      ...state,
      rotation: encodeRotation(state.rotation, "all"),
    };
    if (stored) writeState(files, pathOf(files), stored);
    else for (const end of [".new", ""]) rmSync(files.hostPath(pathOf(files)) + end, { force: true });
  } catch (cause) {
    throw new KubetrustError(`cannot write ${pathOf(files)}: ${causeOf(cause)}`, { cause });
  }
}

/** Those of these kubeconfigs that hold a copy of this node's `admin.conf`. */
export function adminCopies(files: NodeFiles, certDir: string | undefined, paths: readonly string[]): string[] {
  return paths.filter((path) => {
    try {
      discoverNode(files, { certDir, alsoUpdate: [path] });
      return true;
    } catch (error) {
      if (error instanceof InputError) return false;
      throw error;
    }
  });
}

/** The node as the rotation reads it. A user's copy that has since been removed does not hold it up. */
export function rotatingNode(files: NodeFiles, { certDir, alsoUpdate }: RotationState): NodeGraph {
  return discoverNode(files, { certDir, alsoUpdate: adminCopies(files, certDir, alsoUpdate) });
}
