// Locates kubetrust's own state files on a node, and writes them durably.
import { closeSync, fsyncSync, openSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { KubetrustError } from "../../core/base/errors.ts";
import { valueAt } from "../../core/base/yaml.ts";
import type { NodeFiles } from "./files.ts";
import { makeFolder } from "./make-folder.ts";

export const STATE_DIR = "/var/lib/kubetrust";

/** In the state folder, the file with a rotation's old and new keys. */
export const ROTATION_STATE = "rotation.json";

/** A node path in the state folder. A non-root user, who can change only their own files, has a separate folder. */
export function statePath(files: NodeFiles, ...names: readonly string[]): string {
  const isOwnFolder = files.root === "/" && process.getuid?.() !== 0;
  const own = (): string => join(process.env.XDG_STATE_HOME || join(homedir(), ".local/state"), "kubetrust");
  return join(isOwnFolder ? own() : STATE_DIR, ...names);
}

/** Makes a folder that only its owner can enter, and returns its host path. Folders above it get the usual mode. */
export function makePrivateFolder(files: NodeFiles, path: string): string {
  const folder = files.hostPath(path);
  makeFolder(dirname(folder));
  makeFolder(folder, 0o700);
  return folder;
}

/** Creates a 0600 file and syncs it to disk. It never writes through a file or link that is already there. */
export function createDurably(
  hostPath: string,
  content: Buffer | string,
  prepare?: (descriptor: number) => void,
): void {
  const descriptor = openSync(hostPath, "wx", 0o600);
  try {
    writeFileSync(descriptor, content);
    prepare?.(descriptor);
    fsyncSync(descriptor);
  } finally {
    closeSync(descriptor);
  }
}

/** Syncs a folder, so that its entries survive a power cut. */
export function syncFolder(hostPath: string): void {
  const descriptor = openSync(hostPath, "r");
  try {
    fsyncSync(descriptor);
  } finally {
    closeSync(descriptor);
  }
}

/** Replaces a JSON state file in one step. Needs the lock. */
export function writeState(files: NodeFiles, path: string, state: { readonly version: number }): void {
  const target = files.hostPath(path);
  const staged = `${target}.new`;
  rmSync(staged, { force: true });
  createDurably(staged, `${JSON.stringify(state, null, 2)}\n`);
  renameSync(staged, target);
  syncFolder(dirname(target));
}

/** A JSON state file of the given format version, or undefined if there is none. `fix` is for a damaged one. */
export function readState<T extends { readonly version: number }>(
  files: NodeFiles,
  path: string,
  version: T["version"] | readonly T["version"][],
  fix = "move it away, then check the node with: kubetrust doctor",
): T | undefined {
  const text = files.readText(path);
  if (text === undefined) return undefined;
  let state: unknown;
  try {
    state = JSON.parse(text);
  } catch {
    // The parser's message would quote the file.
  }
  const found = valueAt(state, "version");
  const known: readonly unknown[] = [version].flat();
  if (known.includes(found)) return state as T;
  throw typeof found === "number"
    ? new KubetrustError(
        `${path} has format version ${found}, and this kubetrust reads version ${known.join(" or ")}`,
        {
          fix: "use the kubetrust that wrote it, or a newer one",
          failure: "newer-format",
        },
      )
    : new KubetrustError(`${path} is damaged`, { fix, failure: "damaged" });
}
