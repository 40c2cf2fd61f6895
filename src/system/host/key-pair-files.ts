import { readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { makeFolder } from "./make-folder.ts";
import { noteChange } from "./run-record.ts";
import { writeError } from "./write-error.ts";

interface KeyPairText {
  readonly cert: string;
  readonly key: string;
}

/** Whether `writeKeyPair` would leave the folder's content as it is. */
export function holdsKeyPair(folder: string, { cert, key }: KeyPairText): boolean {
  try {
    return (
      readFileSync(join(folder, "tls.crt"), "utf8") === cert && readFileSync(join(folder, "tls.key"), "utf8") === key
    );
  } catch {
    // A file that is missing or unreadable is replaced, and `writeKeyPair` says so if that fails.
    return false;
  }
}

/**
 * Writes `tls.crt` and `tls.key` for a server in the same pod, each atomically. They are copies of a Secret, so unlike
 * a node's files they need no backup and no journal.
 */
export function writeKeyPair(folder: string, { cert, key }: KeyPairText): void {
  const isNew = !holdsKeyPair(folder, { cert, key });
  const files = [
    { name: "tls.key", text: key, mode: 0o600 },
    { name: "tls.crt", text: cert, mode: 0o644 },
  ].map((file) => ({ ...file, staged: join(folder, `.${file.name}.new`) }));
  try {
    makeFolder(folder);
    for (const { staged, text, mode } of files) {
      rmSync(staged, { force: true });
      writeFileSync(staged, text, { mode, flag: "wx" });
    }
    for (const { staged, name } of files) renameSync(staged, join(folder, name));
    if (isNew) noteChange();
  } catch (cause) {
    const fix = "give a writable folder, such as an emptyDir volume";
    throw writeError(`cannot write the certificate to ${folder}`, cause, fix);
  }
}
