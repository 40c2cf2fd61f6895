// Removes the copies of CA keys that are no longer kept in files: at the end of a rotation, when no abort can need them,
// and after `repair key-file`. Copies that kubetrust or kubeadm has made are deleted, and any others are only named.
import { lstatSync, rmSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { find } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { causeOf } from "../../../system/host/read-file.ts";
import { noteChange } from "../../../system/host/run-record.ts";
import { ROTATION_STATE, statePath } from "../../../system/host/state-folder.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { SECRETS, type Secret } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { pathOnNode } from "../../../system/layouts/static-pod.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import { keysLostBy } from "../../../system/transaction/key-guard.ts";
import { purgeBackups } from "../../../system/transaction/pruning.ts";
import { withApi } from "../cluster/api.ts";
import { type RotationState, setAsideStates } from "../node/state.ts";
import { isInSigner, STAGE_RULES } from "../plan/model.ts";

export interface Purge {
  /** The files and the Secret that held a removed key, and are gone. */
  readonly purged: readonly string[];
  /** The files that still hold one. */
  readonly keyCopies: readonly Notice[];
  readonly unchecked: readonly string[];
}

/** A larger file is not searched. */
const MAX_BYTES = 1024 * 1024;
const UPLOADED = { namespace: "kube-system", name: "kubeadm-certs" } as const;
const UPLOADED_NAME = `the Secret ${UPLOADED.namespace}/${UPLOADED.name}`;
const KEY_BLOCK = /-----BEGIN ((?:RSA |EC )?PRIVATE KEY)-----[^-]*-----END \1-----/g;

/** A key whose file is gone, and the name of the CA that had it. */
interface FormerKey {
  readonly name: string;
  readonly keyId: string;
}

/** Purges the keys that keys in signers have replaced in this rotation. The caller must hold the lock. */
export function purgeReplacedKeys(node: NodeGraph, state: RotationState, isOnline: boolean): Promise<Purge> {
  const { signer, other } = STAGE_RULES[state.stage];
  const replaced = state.rotation.authorities
    .filter((each) => isInSigner(each[signer]) && !each.isBorrowed && !isInSigner(each[other]))
    .map((each) => ({ name: each.name, keyId: each[other].certificate.keyId }));
  const manager = node.pods.get(CONTROLLER_MANAGER);
  const managerKeys = Object.entries(state.managerFlags ?? {}).flatMap(([flag, value]) =>
    manager && flag.endsWith("key-file") ? (pathOnNode(manager, value) ?? []) : [],
  );
  return purgeKeys(node, replaced, managerKeys, isOnline);
}

/**
 * `managerKeys` are the files that the controller-manager's signers used before they were turned off. The caller must
 * hold the lock. It is safe to repeat.
 */
export async function purgeKeys(
  node: NodeGraph,
  keys: readonly FormerKey[],
  managerKeys: readonly string[],
  isOnline: boolean,
): Promise<Purge> {
  if (keys.length === 0) return { purged: [], keyCopies: [], unchecked: [] };
  const { files } = node;
  const [ids, names] = [keys.map((key) => key.keyId), keys.map((key) => key.name)];
  const keyPaths = names.flatMap((name) => find(node, "authority", name)?.keyLocation.path ?? []);
  const inBackups = purgeBackups(files, ids, keyPaths);

  const temporary = files.realPath(join(node.layout.configDir, "tmp"));
  const folders = [node.layout.configDir, temporary, node.certDir, statePath(files), ...keyPaths.map(dirname)];
  const search = new KeySearch(files, ids);
  const realPaths = (paths: readonly string[]): string[] => paths.map((path) => files.realPath(path));
  for (const path of realPaths([...folders, ...managerKeys])) search.visit(path);
  const copies = search.found.filter((path) => path !== files.realPath(statePath(files, ROTATION_STATE)));

  const [setAside, former] = [realPaths(setAsideStates(files)), realPaths(managerKeys)];
  const inUse = realPaths(node.signingFlags.flatMap(({ keyPath }) => keyPath ?? []));
  const isDisposable = (path: string): boolean =>
    setAside.includes(path) ||
    ((path.startsWith(join(temporary, "kubeadm-")) || former.includes(path)) && holdsOnly(files, path, ids));
  const deleted = copies.filter((path) => isDisposable(path) && !inUse.includes(path) && removed(node, path));
  const uploaded = node.apiServer ? await purgeUploaded(node, names, isOnline) : {};
  return {
    purged: [...inBackups, ...deleted, ...(uploaded.purged ?? [])],
    keyCopies: copies
      .filter((path) => !deleted.includes(path))
      .map((path) => ({
        message: `${path} still holds a CA key whose own file has been removed`,
        fix: `unless you need it: rm ${shellQuote(files.hostPath(path))}`,
      })),
    unchecked: [
      ...search.unchecked,
      ...(uploaded.unchecked ?? []),
      `the removed keys of ${names.join(", ")} were not looked for in archives, in etcd's history and snapshots, in other folders and machines, or in the disk's free blocks`,
    ],
  };
}

/** An archive, or kubeadm's backup of etcd's database, may hold a key among much else that is still needed. */
function holdsOnly(files: NodeFiles, path: string, ids: readonly string[]): boolean {
  const text = files.read(path)?.toString() ?? "";
  return text.replace(KEY_BLOCK, "").trim() === "" && privateKeysIn(text).every((key) => ids.includes(keyId(key)));
}

/** A file stays if it also holds the last copy of a key in use, or if it can't be removed. */
function removed({ files, options, certDir }: NodeGraph, path: string): boolean {
  if (keysLostBy(files, [{ path }], options.certDir && certDir).length > 0) return false;
  try {
    rmSync(files.hostPath(path));
    noteChange();
    return true;
  } catch {
    return false;
  }
}

/** Walks through folders, and follows no symbolic link. */
class KeySearch {
  readonly found: string[] = [];
  readonly unchecked: string[] = [];
  readonly #files: NodeFiles;
  readonly #ids: readonly string[];
  readonly #seen = new Set(["/"]);

  constructor(files: NodeFiles, ids: readonly string[]) {
    this.#files = files;
    this.#ids = ids;
  }

  visit(path: string): void {
    if (this.#seen.has(path)) return;
    this.#seen.add(path);
    const files = this.#files;
    try {
      const stats = lstatSync(join(files.hostPath(dirname(path)), basename(path)), { throwIfNoEntry: false });
      if (stats?.isDirectory()) for (const name of files.list(path)) this.visit(join(path, name));
      if (!stats?.isFile() || stats.size > MAX_BYTES) return;
      if (privateKeysIn(files.read(path) ?? "").some((key) => this.#ids.includes(keyId(key)))) this.found.push(path);
    } catch (error) {
      this.unchecked.push(`${path} was not searched for the removed keys: ${causeOf(error)}`);
    }
  }
}

async function purgeUploaded(node: NodeGraph, names: readonly string[], isOnline: boolean): Promise<Partial<Purge>> {
  const doubt = `${UPLOADED_NAME} may hold the removed keys`;
  if (!isOnline) return { unchecked: [doubt] };
  try {
    return { purged: (await withApi(node, (client) => deleteUploaded(client, names))) ? [UPLOADED_NAME] : [] };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { unchecked: [`${doubt}: ${error.message}`] };
  }
}

/**
 * `kubeadm init --upload-certs` stores the CAs' keys, encrypted, and can store none that has no file. So a
 * value for a CA that is now in a signer is from the time of its key file.
 */
async function deleteUploaded(client: ApiClient, names: readonly string[]): Promise<boolean> {
  const secret = await client.get<Secret>(SECRETS, UPLOADED);
  if (!secret || !names.some((name) => secret.data?.[`${name}.key`])) return false;
  return await client.delete(SECRETS, secret.metadata);
}
