import { closeSync, openSync, readSync } from "node:fs";
import { codeOf, InputError, messageOf } from "../../core/base/errors.ts";
import { isPemContent } from "../../core/base/text.ts";

const MIB = 1024 * 1024;
export const MAX_BYTES: number = 16 * MIB;
const CAUSES: Readonly<Record<string, string>> = {
  ENOENT: "no such file",
  ENOTDIR: "no such file",
  EISDIR: "it is a folder",
  EACCES: "permission denied",
  EPERM: "permission denied",
  ELOOP: "its symbolic links form a loop",
  EEXIST: "it exists already",
  ENOSPC: "the disk is full",
  EROFS: "the file system is read-only",
};

/** A system error in plain words. */
export function causeOf(error: unknown): string {
  return CAUSES[codeOf(error) ?? ""] ?? messageOf(error);
}

const scratch = Buffer.allocUnsafe(64 * 1024);

/** Reads a file, a pipe or (for `-`) standard input, up to a limit. Errors refer to the file as `shownAs`. */
export function readBytes(path: string, maxBytes: number = MAX_BYTES, shownAs: string = path): Buffer {
  if (isPemContent(path)) {
    throw new InputError("a certificate or key is given where the name of its file is expected", {
      fix: "save it in a file, and give that file's name",
    });
  }
  const name = path === "-" ? "standard input" : shownAs;
  const chunks: Buffer[] = [];
  let size = 0;
  let descriptor: number | undefined;
  try {
    descriptor = path === "-" ? 0 : openSync(path, "r");
    for (let length = readChunk(descriptor); length > 0 && size <= maxBytes; length = readChunk(descriptor)) {
      chunks.push(Buffer.from(scratch.subarray(0, length)));
      size += length;
    }
  } catch (cause) {
    const fix = codeOf(cause) === "EACCES" ? "run it as root, or as the file's owner" : undefined;
    throw new InputError(`cannot read ${name}: ${causeOf(cause)}`, { cause, fix });
  } finally {
    if (descriptor) closeSync(descriptor);
  }
  if (size > maxBytes) throw new InputError(`${name} is larger than the limit of ${maxBytes / MIB} MiB`);
  return Buffer.concat(chunks);
}

function readChunk(descriptor: number): number {
  for (;;) {
    try {
      return readSync(descriptor, scratch);
    } catch (error) {
      // Standard input may be a non-blocking pipe whose writer is slow.
      if (codeOf(error) !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10);
    }
  }
}
