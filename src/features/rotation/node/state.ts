// A node's stored rotation state. It is kept apart from the backups, so it is never pruned.

import { renameSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { noteChange } from "../../../system/host/run-record.ts";
import {
  makePrivateFolder,
  ROTATION_STATE,
  readState,
  statePath,
  syncFolder,
  writeState,
} from "../../../system/host/state-folder.ts";
import { writeError } from "../../../system/host/write-error.ts";
import { discoverNode, readNode } from "../../../system/layouts/discover.ts";
import { hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { Management } from "../../../system/node/cluster-api/management.ts";
import { hashOf } from "../../../system/transaction/journal.ts";
import { keysLostBy, requireKeysKept } from "../../../system/transaction/key-guard.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { usesEtcd } from "../etcd/part.ts";
import type { AnchorChoices } from "../plan/anchors.ts";
import { type Rotation, STAGE_RULES, type Stage, targetsOf, usesSigner } from "../plan/model.ts";
import { ETCD_CA } from "../plan/targets.ts";
import { decodeRotation, encodeRotation } from "./format.ts";
import { recordLeak } from "./leaked.ts";

export interface RotationState extends AnchorChoices {
  readonly rotation: Rotation;
  /** The last stage that was begun. */
  readonly stage: Stage;
  /** When that stage was first complete; absent until then. */
  readonly completedAt?: string | undefined;
  /** When `trust` was complete. Pods that are older may know only the old cluster CA. */
  readonly trustedAt?: string | undefined;
  /** When the signer last changed. What the earlier one issued may be in use for a while after. */
  readonly switchedAt?: string | undefined;
  /** The consumers that were healthy at some point of the rotation. Each stage must leave them healthy. */
  readonly running: readonly string[];
  /** Why clients that know only the old cluster CA will fail after `switch`, until the user accepts that. */
  readonly notCrossSigned?: string | undefined;
  /** What the user chose to ignore at this stage. A repair must leave it alone too. */
  readonly ignore?: readonly string[] | undefined;
  readonly certDir?: string | undefined;
  readonly alsoUpdate: readonly string[];
  /** The URIs that were given for the CAs that the node had when the rotation began. */
  readonly caKeys?: Readonly<Record<string, string>> | undefined;
  /** A marker file lies beside the CAs for as long as they are in this rotation. kubetrust 0.1.0 wrote none. */
  readonly marked?: boolean | undefined;
  /** The state was rebuilt from the files and the user's input, so its new CA may be older than the rotation. */
  readonly recovered?: boolean | undefined;
  /** The record of pending restarts may be lost, so this stage restarts all that read the rotated files. */
  readonly unknownRestarts?: boolean | undefined;
  /** Under Cluster API, the management cluster whose Secrets follow the rotation. */
  readonly management?: Management | undefined;
  /** By name, the certificates that switch has replaced, where the old CA's key is not here to issue them again. */
  readonly earlier?: Readonly<Record<string, string>> | undefined;
  /** The controller-manager's signing flags, which an abort restores after `switch` has moved the key to a signer. */
  readonly managerFlags?: Readonly<Record<string, string>> | undefined;
}

/** Describes a node's rotation state, for a message. */
export function describeState(state: RotationState | undefined): string {
  if (!state) return "in no rotation";
  return `${state.completedAt ? "paused after" : "in the middle of"} ${state.stage} of rotation ${state.rotation.id}`;
}

type Stored = Omit<RotationState, "rotation"> & { readonly version: 1 | 2 | 3; readonly rotation: unknown };

/**
 * A kubetrust that reads only version 1 knows of neither a management cluster nor an external etcd. It would leave the
 * Secrets behind, skip the members' gates, and install a borrowed key. One that reads up to version 2
 * would take a CA in a signer for one whose key is lost. Other rotations stay open to them.
 */
function versionOf(files: NodeFiles, { rotation, management, certDir, caKeys }: RotationState): Stored["version"] {
  if (caKeys || rotation.authorities.some(usesSigner)) return 3;
  if (management || rotation.authorities.some(({ isBorrowed }) => isBorrowed)) return 2;
  if (!targetsOf(rotation).includes(ETCD_CA)) return 1;
  const node = readNode(files, { certDir });
  return hasExternalEtcd(node) && usesEtcd(node) ? 2 : 1;
}

const pathOf = (files: NodeFiles): string => statePath(files, ROTATION_STATE);
const asideFolder = (files: NodeFiles): string => statePath(files, "set-aside");

export function readRotation(files: NodeFiles): RotationState | undefined {
  const path = pathOf(files);
  const fix = damageFix(files);
  const stored = readState<Stored>(files, path, [1, 2, 3], fix);
  if (!stored) return undefined;
  try {
    if (!Object.hasOwn(STAGE_RULES, stored.stage) || ![stored.running, stored.alsoUpdate].every(Array.isArray))
      throw new InputError("it does not record the node's progress");
    return { ...stored, rotation: decodeRotation(stored.rotation, path) };
  } catch (cause) {
    if (cause instanceof InputError)
      throw new KubetrustError(`${path} is damaged: ${cause.message}`, { cause, fix, failure: "damaged" });
    throw cause;
  }
}

/** The fix sets the damaged state aside, because a recovery searches such states for keys that are still readable. */
function damageFix(files: NodeFiles): string {
  const [path, folder] = [pathOf(files), asideFolder(files)].map((each) => shellQuote(files.hostPath(each)));
  const status = `kubetrust rotate-ca --status${files.root === "/" ? "" : ` --root ${shellQuote(files.root)}`}`;
  const warning = "it holds private keys, perhaps their only copy, so do not delete or share it";
  return `mkdir -p -m 700 ${folder} && mv --backup=numbered ${path} ${folder}/ && ${status} # ${warning}`;
}

/**
 * Saves the state. Undefined ends the rotation, and deletes the last copy of the keys that are no longer used. The
 * keys with the ids in `borrowed` go too, since they belong on another machine. The caller must hold the lock.
 */
export function saveRotation(
  files: NodeFiles,
  state: RotationState | undefined,
  borrowed: readonly string[] = [],
): void {
  const stored: Stored | undefined = state && {
    ...state,
    version: versionOf(files, state),
    rotation: encodeRotation(state.rotation, "all"),
  };
  if (state) requireAllowed(files, state, "rotate");
  requireKeysKept(
    files,
    [{ path: files.realPath(pathOf(files)), content: JSON.stringify(stored) }],
    state?.certDir,
    borrowed,
  );
  try {
    const before = files.read(pathOf(files));
    if (stored) writeState(files, pathOf(files), stored);
    else for (const end of [".new", ""]) rmSync(files.hostPath(pathOf(files)) + end, { force: true });
    if (!isDeepStrictEqual(files.read(pathOf(files)), before)) noteChange();
  } catch (cause) {
    throw writeError(`cannot write ${pathOf(files)}`, cause);
  }
}

/** Moves the state, with its keys, to the `set-aside` folder, and returns its path. The caller must hold the lock. */
export function setRotationAside(files: NodeFiles, rotation: Rotation): string {
  recordLeak(files, rotation);
  const path = join(
    asideFolder(files),
    `rotation-${rotation.id}-${hashOf(files.read(pathOf(files)))?.slice(0, 8)}.json`,
  );
  try {
    const folder = makePrivateFolder(files, asideFolder(files));
    renameSync(files.hostPath(pathOf(files)), files.hostPath(path));
    noteChange();
    for (const each of [folder, dirname(folder)]) syncFolder(each);
    return path;
  } catch (cause) {
    throw writeError(`cannot move ${pathOf(files)} to ${path}`, cause);
  }
}

export function setAsideStates(files: NodeFiles): string[] {
  return files.list(asideFolder(files)).map((name) => join(asideFolder(files), name));
}

/** Deletes the states that were set aside with one of these leaked keys, unless one holds the last copy of another. */
export function purgeSetAside(files: NodeFiles, leaked: readonly string[]): void {
  for (const path of setAsideStates(files).map((each) => files.realPath(each))) {
    const holdsLeaked = privateKeysIn(files.read(path) ?? "").some((key) => leaked.includes(keyId(key)));
    if (holdsLeaked && keysLostBy(files, [{ path }]).length === 0) rmSync(files.hostPath(path));
  }
}

/** Those of these kubeconfigs that hold a copy of this node's `admin.conf`. */
export function adminCopies(files: NodeFiles, certDir: string | undefined, paths: readonly string[]): string[] {
  return paths.filter((path) => {
    if (!files.exists(files.nodePath(path))) return false;
    try {
      discoverNode(files, { certDir, alsoUpdate: [path] });
      return true;
    } catch (error) {
      if (error instanceof InputError) return false;
      throw error;
    }
  });
}

/** Discovers the node for a rotation. A user's kubeconfig that has since been removed is skipped. */
export function rotatingNode(files: NodeFiles, { certDir, caKeys, alsoUpdate }: RotationState): NodeGraph {
  return discoverNode(files, { certDir, caKeys, alsoUpdate: adminCopies(files, certDir, alsoUpdate) });
}
