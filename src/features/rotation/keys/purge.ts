// After a rotation, finds the copies of the CA keys that it has replaced. kubetrust deletes those that it made, and
// only names the others.
import { lstatSync } from "node:fs";
import { dirname, join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { find } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { SECRETS } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { purgeBackups } from "../../../system/transaction/pruning.ts";
import { statePath } from "../../../system/transaction/state.ts";
import { purgeSetAside } from "../node/state.ts";
import { isInSigner, type Rotation, STAGE_RULES, type Stage, type Succession } from "../plan/model.ts";

/** A larger file, such as a backup of etcd's database, is not searched. */
const MAX_BYTES = 1024 * 1024;
const UPLOADED = { namespace: "kube-system", name: "kubeadm-certs" } as const;

/** The CAs that the last stage leaves in a signer. No key of theirs belongs on a disk. */
function inSigners({ authorities }: Rotation, stage: Stage): Succession[] {
  return authorities.filter((each) => isInSigner(each[STAGE_RULES[stage].signer]));
}

function droppedIds(rotation: Rotation, stage: Stage): string[] {
  return inSigners(rotation, stage).map((each) => each[STAGE_RULES[stage].other].certificate.keyId);
}

/** Deletes kubetrust's copies of the replaced keys, and of their predecessors. The caller must hold the lock. */
export function purgeReplacedKeys(node: NodeGraph, rotation: Rotation, stage: Stage): void {
  const paths = inSigners(rotation, stage).flatMap(({ name }) => find(node, "authority", name)?.keyLocation.path ?? []);
  if (paths.length === 0) return;
  purgeBackups(node.files, droppedIds(rotation, stage), paths);
  purgeSetAside(node.files, droppedIds(rotation, stage));
}

function smallFilesUnder(files: NodeFiles, folder: string): string[] {
  return files.list(folder).flatMap((name) => {
    const stats = lstatSync(join(files.hostPath(folder), name), { throwIfNoEntry: false });
    if (stats?.isDirectory()) return ifReadable(() => smallFilesUnder(files, join(folder, name)));
    return stats?.isFile() && stats.size <= MAX_BYTES ? [join(folder, name)] : [];
  });
}

function ifReadable<T>(read: () => T[]): T[] {
  try {
    return read();
  } catch (error) {
    if (error instanceof InputError) return [];
    throw error;
  }
}

/** The files beside the node's own that still hold a replaced key, such as those that kubeadm leaves in its `tmp`. */
export function keyCopiesOnNode(node: NodeGraph, rotation: Rotation, stage: Stage): Notice[] {
  const [{ files }, ids] = [node, droppedIds(rotation, stage)];
  if (ids.length === 0) return [];
  const beside = rotation.authorities.flatMap(({ name }) => find(node, "authority", name)?.keyLocation.path ?? []);
  const folders = [node.layout.configDir, node.certDir, statePath(files), ...beside.map(dirname)];
  const paths = [...new Set(folders.map((each) => files.realPath(each)))]
    .filter((folder) => folder !== "/")
    .flatMap((folder) => ifReadable(() => smallFilesUnder(files, folder)));
  return [...new Set(paths)]
    .filter((path) => ifReadable(() => privateKeysIn(files.read(path) ?? "")).some((key) => ids.includes(keyId(key))))
    .map((path) => ({
      message: `${path} still holds a CA key that this rotation has replaced`,
      fix: `unless you need it: rm ${shellQuote(files.hostPath(path))}`,
    }));
}

/** `kubeadm init --upload-certs` stores the CAs and their keys, encrypted, so whose they are can't be told. */
export async function keyCopiesInCluster(client: ApiClient, rotation: Rotation, stage: Stage): Promise<Notice[]> {
  if (droppedIds(rotation, stage).length === 0 || !(await client.get(SECRETS, UPLOADED))) return [];
  return [
    {
      message: `the Secret ${UPLOADED.namespace}/${UPLOADED.name} may hold the replaced CA keys, encrypted, and a control-plane node that joins from it would get those CAs`,
      fix: `kubectl -n ${UPLOADED.namespace} delete secret ${UPLOADED.name}`,
    },
  ];
}
