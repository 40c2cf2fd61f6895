// Records the keys that a compromised rotation replaced. The record outlasts the rotation, because restoring a backup
// brings such a key back, and nothing in the restored files says that it has leaked. The record holds only key ids.

import { KubetrustError } from "../../../core/base/errors.ts";
import { listAt } from "../../../core/base/yaml.ts";
import { shortId } from "../../../core/trust/anchors.ts";
import { allOf } from "../../../core/trust/model.ts";
import { keyId } from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { readState, statePath, writeState } from "../../../system/host/state-folder.ts";
import { writeError } from "../../../system/host/write-error.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { keyIdsOf } from "../plan/anchors.ts";
import type { Rotation } from "../plan/model.ts";
import { TOKEN_KEY } from "../plan/targets.ts";

const pathOf = (files: NodeFiles): string => statePath(files, "leaked-keys.json");

/** The recorded ids, with the old keys of `rotation` if those have leaked. */
export function leakedIds(files: NodeFiles, rotation: Rotation | undefined): string[] {
  const recorded = listAt(readState(files, pathOf(files), 1), "keyIds").map(String);
  return [...new Set([...recorded, ...(rotation?.compromised ? keyIdsOf(rotation, "old") : [])])];
}

/** Call this before a rotation's state is removed. The caller must hold the lock. */
export function recordLeak(files: NodeFiles, rotation: Rotation): void {
  if (!rotation.compromised) return;
  const record = { version: 1, keyIds: leakedIds(files, rotation) };
  try {
    writeState(files, pathOf(files), record);
  } catch (cause) {
    throw writeError(`cannot write ${pathOf(files)}`, cause);
  }
}

export interface LeakedSigner {
  /** The authority's name, or `sa`. */
  readonly name: string;
  readonly keyId: string;
  readonly path: string;
}

/**
 * The node's own CAs and service-account key, if they have leaked. `stale` is the rotation of a stale state that has
 * not been set aside yet.
 */
export function leakedSigners(node: NodeGraph, stale?: Rotation): LeakedSigner[] {
  const leaked = leakedIds(node.files, stale);
  const signers = [
    ...allOf(node, "authority").map(({ name, certificate, location: { path } }) => ({
      name,
      keyId: certificate.keyId,
      path,
    })),
    ...allOf(node, "token-keys").flatMap(({ keys, location: { path } }) =>
      keys.filter(({ type }) => type === "private").map((key) => ({ name: TOKEN_KEY, keyId: keyId(key), path })),
    ),
  ];
  const found = signers.filter((each) => leaked.includes(each.keyId));
  return [...new Map(found.map((each) => [each.name, each])).values()];
}

export function leakedKeyError(node: NodeGraph, signers: readonly LeakedSigner[]): KubetrustError {
  const which = signers.map((each) => `${each.name} (key id ${shortId(each.keyId)})`).join(", ");
  const join = "join a rotation that the other nodes are in, with --from FILE";
  return new KubetrustError(
    `this node ${node.apiServer ? "signs with" : "trusts"} a key that has leaked: ${which}. Its files are as they were before a rotation with --compromised, as after a backup was restored`,
    {
      fix: node.apiServer
        ? `replace it again: kubetrust rotate-ca ${signers.map(({ name }) => name).join(" ")} --compromised; or ${join}`
        : `${join}; if their rotation has finished, join this node to the cluster again`,
      failure: "refused",
    },
  );
}
