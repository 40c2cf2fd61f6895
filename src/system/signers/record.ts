// A node's record of which signer holds which CA key. A rotation writes it, so that no setting needs to change.
import { existsSync } from "node:fs";
import { KubetrustError, messageOf } from "../../core/base/errors.ts";
import { isMapping } from "../../core/base/yaml.ts";
import type { FileWrite } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { readState, statePath } from "../host/state-folder.ts";
import { parseKeyUri } from "./uri.ts";

/** URIs by key id. */
export type KeyRecord = ReadonlyMap<string, string>;

interface StoredRecord {
  readonly version: 1;
  readonly keys?: unknown;
}

const FIX = "move it away, and name each key with --ca-key NAME=URI";

export function keyRecordPath(files: NodeFiles): string {
  return statePath(files, "ca-keys.json");
}

/** It is empty if there is no record, and for a user who may not look into the state folder. */
export function readKeyRecord(files: NodeFiles): KeyRecord {
  const path = keyRecordPath(files);
  if (!files.exists(path) || (process.getuid?.() !== 0 && !existsSync(files.hostPath(path)))) return new Map();
  const keys = readState<StoredRecord>(files, path, 1, FIX)?.keys;
  if (!isMapping(keys)) throw new KubetrustError(`${path} is damaged`, { fix: FIX, failure: "damaged" });
  try {
    return new Map(Object.entries(keys).map(([id, uri]) => [id, parseKeyUri(String(uri)).text]));
  } catch (error) {
    throw new KubetrustError(`${path} is damaged: ${messageOf(error)}`, { fix: FIX, failure: "damaged" });
  }
}

/** The write that gives these key ids these URIs, and keeps the other entries. Undefined removes an entry. */
export function keyRecordWrite(
  files: NodeFiles,
  changes: Iterable<readonly [keyId: string, uri: string | undefined]>,
): FileWrite {
  const entries = [...new Map([...readKeyRecord(files), ...changes])].filter(([, uri]) => uri !== undefined);
  const record: StoredRecord = { version: 1, keys: Object.fromEntries(entries.sort()) };
  const content = entries.length > 0 ? `${JSON.stringify(record, null, 2)}\n` : undefined;
  return { path: keyRecordPath(files), content };
}
