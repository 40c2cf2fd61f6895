// A new CA that another CA is to sign: its certificate request, and the key file that waits for the answer.
import type { KeyObject } from "node:crypto";
import { join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import type { Authority } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import {
  formatPrivateKey,
  generateKey,
  type KeyType,
  keyId,
  parsePrivateKey,
  privateKeysIn,
  successorType,
} from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { makePrivateFolder, statePath } from "../../../system/host/state-folder.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { commit } from "../../../system/transaction/commit.ts";
import { reuseFault, typeFault } from "./new-keys.ts";

const CHANGE = { command: "rotate-ca", keep: false, restarts: [] } as const;

/** The folder of the keys that wait for a rotation. Each is a plain PEM file, and an administrator may add one. */
export function waitingKeysFolder(files: NodeFiles): string {
  return statePath(files, "new-keys");
}

export function waitingKeyPath(files: NodeFiles, name: string): string {
  return join(waitingKeysFolder(files), `${name}.key`);
}

function waitingKeys(files: NodeFiles): { path: string; key: KeyObject }[] {
  const paths = files.list(waitingKeysFolder(files)).map((name) => join(waitingKeysFolder(files), name));
  return paths.flatMap((path) => privateKeysIn(files.read(path) ?? "").map((key) => ({ path, key })));
}

/** The waiting key for which one of these certificates was issued. */
export function waitingKeyFor(files: NodeFiles, certificates: readonly Certificate[]): KeyObject | undefined {
  return waitingKeys(files).find(({ key }) => certificates.some((each) => each.matchesKey(key)))?.key;
}

/** The key for a request. An earlier request's is used again, since its answer may be on the way. Needs the lock. */
export async function keyForRequest(node: NodeGraph, old: Authority, keyType: KeyType | undefined): Promise<KeyObject> {
  const { files } = node;
  const path = waitingKeyPath(files, old.name);
  const stored = files.read(path);
  if (stored) {
    const key = parsePrivateKey(stored, path);
    const fault = reuseFault(node, key) ?? typeFault(key, keyType);
    if (!fault) return key;
    throw new InputError(`${path} holds the key of an earlier request, and ${fault}`, {
      fix: "if you are not waiting for a certificate for that key, remove that file",
    });
  }
  const key = await generateKey(keyType ?? successorType(old.certificate.publicKey));
  makePrivateFolder(files, waitingKeysFolder(files));
  commit(files, [{ path, content: formatPrivateKey(key) }], { ...CHANGE, reason: "the key of a requested CA" });
  return key;
}

/** Removes the waiting keys that a rotation has installed. Needs the lock. */
export function forgetWaitingKeys(files: NodeFiles, installed: readonly string[]): void {
  const used = waitingKeys(files).filter(({ key }) => installed.includes(keyId(key)));
  const removals = used.map(({ path }) => ({ path, content: undefined }));
  commit(files, removals, { ...CHANGE, reason: "the requested CA is installed" });
}
