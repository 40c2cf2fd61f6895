// Makes sure that nothing removes the last copy of a CA or service-account key that is in use. The guard reads the node
// itself, so it works even if a plan or a state file is wrong.

import type { KeyObject } from "node:crypto";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { allOf } from "../../core/trust/model.ts";
import { keyId, privateKeysIn } from "../../core/x509/key.ts";
import type { NodeFiles } from "../host/files.ts";
import { ROTATION_STATE, statePath } from "../host/state-folder.ts";
import { readNode } from "../layouts/discover.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { keyRecordPath, readKeyRecord } from "../signers/record.ts";

/** A file that is about to be replaced, or to be removed if it has no `content`. */
export interface Replacement {
  /** The path, with every symbolic link resolved. */
  readonly path: string;
  readonly content?: Buffer | string | undefined;
}

/** Where the node's processes find their signing keys. */
function signingKeyPaths(node: NodeGraph): string[] {
  return [
    ...allOf(node, "authority").map(({ keyLocation }) => keyLocation.path),
    ...allOf(node, "token-keys").map(({ location }) => location.path),
    ...node.signingFlags.flatMap(({ keyPath }) => keyPath ?? []),
    // A CA whose certificate can't be read is not in the graph, but its key must still be protected.
    ...node.layout.names.authorities.map((name) => node.layout.usualAuthorityFiles(node.certDir, name).key),
  ]
    .filter((path) => isReadable(node.files, path))
    .map((path) => node.files.realPath(path));
}

/** A key that this user can't read, such as one of root's, can't be replaced by this run or count as a copy. */
function isReadable(files: NodeFiles, path: string): boolean {
  try {
    return files.read(path) !== undefined;
  } catch (error) {
    if (error instanceof InputError) return false;
    throw error;
  }
}

function keysAt(files: NodeFiles, path: string): KeyObject[] {
  return privateKeysIn(files.read(path) ?? "");
}

/** Describes each key in use, by key id. A key is in use if it signs here, or something here trusts its signatures. */
function keysInUse(node: NodeGraph): Map<string, string> {
  // A trust store may pin a self-signed serving certificate, whose key is not a CA key.
  const leaves = new Set(allOf(node, "credential").map(({ certificate }) => certificate.keyId));
  return new Map([
    ...signingKeyPaths(node).flatMap((path) =>
      keysAt(node.files, path).map((key) => [keyId(key), `the signing key in ${path}`] as const),
    ),
    ...allOf(node, "token-keys").flatMap(({ keys, location }) =>
      keys.map((key) => [keyId(key), `a service-account key that ${location.path} holds`] as const),
    ),
    ...allOf(node, "bundle").flatMap(({ certificates, location }) =>
      certificates
        .filter((ca) => !leaves.has(ca.keyId))
        .map((ca) => [ca.keyId, `the key of "${ca.subject}", which ${location.path} trusts`] as const),
    ),
  ]);
}

/** The record counts only while these replacements leave it alone, and a damaged one shows nothing. */
function keysInSigners(files: NodeFiles, replacements: readonly Replacement[]): string[] {
  if (replacements.some(({ path }) => path === files.realPath(keyRecordPath(files)))) return [];
  try {
    return [...readKeyRecord(files).keys()];
  } catch (error) {
    if (error instanceof KubetrustError) return [];
    throw error;
  }
}

export interface LostKey {
  readonly id: string;
  /** The file that holds its last copy. */
  readonly path: string;
  readonly use: string;
}

/**
 * The keys in use of which these replacements would remove the last copy.
 * Only the node's signing files, a rotation's state and the recorded signers count as copies, since backups are pruned.
 */
export function keysLostBy(files: NodeFiles, replacements: readonly Replacement[], certDir?: string): LostKey[] {
  const written = new Set(replacements.flatMap(({ content = "" }) => privateKeysIn(content).map(keyId)));
  const removed = replacements
    .flatMap(({ path }) => keysAt(files, path).map((key) => ({ id: keyId(key), path })))
    .filter(({ id }) => !written.has(id));
  if (removed.length === 0) return [];
  // A change may target a certificate folder other than the node's own.
  const isApart = certDir !== undefined && files.list(certDir).length > 0;
  const nodes = [readNode(files), ...(isApart ? [readNode(files, { certDir })] : [])];
  const uses = new Map(nodes.flatMap((node) => [...keysInUse(node)]));
  const remaining = [...nodes.flatMap(signingKeyPaths), files.realPath(statePath(files, ROTATION_STATE))].filter(
    (path) => !replacements.some((each) => each.path === path),
  );
  const inFiles = remaining.flatMap((path) => keysAt(files, path).map(keyId));
  // A CA's key may also sign service-account tokens, which a signer can't do for the API server.
  const forTokens = nodes.flatMap((node) => allOf(node, "token-keys").flatMap(({ keys }) => keys.map(keyId)));
  const inSigners = keysInSigners(files, replacements).filter((id) => !forTokens.includes(id));
  const copies = new Set([...inFiles, ...inSigners]);
  return removed.flatMap(({ id, path }) => {
    const use = copies.has(id) ? undefined : uses.get(id);
    return use ? [{ id, path, use }] : [];
  });
}

/** `borrowed` are the ids of keys that another machine keeps. */
export function requireKeysKept(
  files: NodeFiles,
  replacements: readonly Replacement[],
  certDir?: string,
  borrowed: readonly string[] = [],
): void {
  const lost = keysLostBy(files, replacements, certDir).find(({ id }) => !borrowed.includes(id));
  if (!lost) return;
  throw new KubetrustError(`refusing to replace ${lost.path}: it holds the last copy of ${lost.use}`, {
    fix: "nothing was changed; see what the node holds now with: kubetrust doctor",
    failure: "would-break-trust",
  });
}
