// Logs in to a token without ever repeating a wrong PIN, since a few wrong ones lock a token.
//
// A refusal is noted in the state folder, so that it also holds for a timer's next run and for an agent that was
// restarted. The note has the inode and time of the PIN's file, and nothing of its content. Processes take turns by a
// lock on that file.

import { hash } from "node:crypto";
import { closeSync, openSync, realpathSync, rmSync, statSync } from "node:fs";
import { dirname } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import { NodeFiles } from "../../host/files.ts";
import { flock } from "../../host/flock.ts";
import { causeOf } from "../../host/read-file.ts";
import { makePrivateFolder, readState, statePath, writeState } from "../../host/state-folder.ts";
import { readSecretFile } from "../environment.ts";
import type { Pkcs11Uri } from "../uri.ts";
import type { Token } from "./listing.ts";
import { findToken } from "./token.ts";
import { runTool } from "./tool.ts";

interface Refusal {
  readonly version: 1;
  readonly token: string;
  readonly pinFile: string;
  readonly stamp: string;
  /** The login had no clear end, so it counts as refused only while the token says that a wrong PIN was tried. */
  readonly isUnsure?: boolean | undefined;
}

const LOCK_SECONDS = 60;

/** The notes that could not be written, by their paths. */
const unwritten = new Map<string, Refusal>();
/** The latest login for each token. Logins take turns, so that each knows how the one before it ended. */
const logins = new Map<string, Promise<unknown>>();

/** Runs pkcs11-tool, logged in to `token`. */
export function runLoggedIn(uri: Pkcs11Uri, token: Token, args: readonly string[], stdin?: Buffer): Promise<Buffer> {
  const name = JSON.stringify([token.manufacturer, token.serial, token.token]);
  const run = (): Promise<Buffer> => inTurn(uri, () => logIn(uri, token, name, args, stdin));
  const result = (logins.get(name) ?? Promise.resolve()).then(run, run);
  logins.set(name, result);
  return result;
}

async function inTurn(uri: Pkcs11Uri, use: () => Promise<Buffer>): Promise<Buffer> {
  const descriptor = onPinFile(uri.pinFile, () => openSync(identify(uri.pinFile).pinFile, "r"));
  try {
    if (await flock(descriptor, "-w", String(LOCK_SECONDS))) return await use();
    throw new SignerError(uri.text, "timeout", `another process has held a lock on ${uri.pinFile} for a minute`, {
      fix: "try again when that process has finished",
    });
  } finally {
    closeSync(descriptor);
  }
}

async function logIn(
  uri: Pkcs11Uri,
  token: Token,
  name: string,
  args: readonly string[],
  stdin: Buffer | undefined,
): Promise<Buffer> {
  const { pinFile, stamp } = identify(uri.pinFile);
  const host = new NodeFiles("/");
  const note = statePath(host, "refused-pins", `${hash("sha256", name + pinFile).slice(0, 16)}.json`);
  const fix = `write the right PIN to ${uri.pinFile}; if it is right already, run: touch ${shellQuote(uri.pinFile)}`;
  const earlier = unwritten.get(note) ?? readState<Refusal>(host, note, 1, "check the PIN, and remove that file");
  // The token was listed before this login's turn came, and may have counted a wrong PIN since.
  const { flags } = earlier?.isUnsure ? await findToken(uri) : token;
  requireTriesLeft(uri, flags);
  const hasCountedOne = /user PIN count low/i.test(flags);
  const notAgain = "it is not tried again until that file changes";
  if (earlier?.stamp === stamp && (!earlier.isUnsure || hasCountedOne)) {
    const message = `the token has refused the PIN in ${uri.pinFile} before, and ${notAgain}`;
    throw new SignerError(uri.text, "pin", message, { fix });
  }
  const pin = readPin(uri.pinFile);
  const refusal: Refusal = { version: 1, token: token.token, pinFile, stamp };
  // That wrong PIN may have been this one, in a run that was killed or could not note it. So this try is noted first.
  if (hasCountedOne && !isWritten(host, note, { ...refusal, isUnsure: true })) {
    const message = `the token has counted a wrong PIN, and kubetrust does not try another while ${note} can't be written`;
    throw new SignerError(uri.text, "pin", message, { fix: `make that folder writable; or ${resetFix(uri)}` });
  }
  try {
    const output = await runTool(uri, ["--slot", token["slot-id"], ...args], { pin, stdin });
    unwritten.delete(note);
    if (earlier || hasCountedOne) succeeds(() => rmSync(host.hostPath(note), { force: true }));
    return output;
  } catch (error) {
    if (!(error instanceof SignerError)) throw error;
    // Some modules answer a wrong PIN with a general error, or crash.
    const isUnsure = error.reason !== "pin";
    const isNoted = keep(host, note, { ...refusal, isUnsure });
    if (isUnsure) throw error;
    const code = /CKR_PIN_\w+/.exec(error.detail)?.[0] ?? "CKR_PIN_INCORRECT";
    const next = isNoted ? notAgain : `${note} can't be written, so another run may try it again`;
    const spaces = /^\s|\s$/.test(pin) ? ", which begins or ends with a space" : "";
    throw new SignerError(uri.text, "pin", `the token refused the PIN in ${uri.pinFile}${spaces} (${code}); ${next}`, {
      fix,
    });
  }
}

/** Returns whether the note is on the disk. Otherwise it holds only for this process. */
function keep(host: NodeFiles, note: string, refusal: Refusal): boolean {
  const isKept = isWritten(host, note, refusal);
  if (isKept) unwritten.delete(note);
  else unwritten.set(note, refusal);
  return isKept;
}

function isWritten(host: NodeFiles, note: string, refusal: Refusal): boolean {
  return succeeds(() => {
    makePrivateFolder(host, statePath(host));
    makePrivateFolder(host, dirname(note));
    writeState(host, note, refusal);
  });
}

function succeeds(action: () => void): boolean {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

/** Notes are for one machine, and a token may serve several. So its last try is left to a person. */
function requireTriesLeft(uri: Pkcs11Uri, flags: string): void {
  if (/user PIN locked/i.test(flags))
    throw new SignerError(uri.text, "pin", "the token's PIN is locked", { fix: "have its security officer unlock it" });
  if (/final user PIN try/i.test(flags)) {
    throw new SignerError(uri.text, "pin", "one more wrong PIN would lock the token, so none is tried", {
      fix: resetFix(uri),
    });
  }
}

function resetFix({ pinFile, modulePath }: Pkcs11Uri): string {
  return `check ${pinFile}, and reset the count with one good login: pkcs11-tool --module ${shellQuote(modulePath)} --login --list-objects`;
}

function identify(path: string): Pick<Refusal, "pinFile" | "stamp"> {
  return onPinFile(path, () => {
    const stats = statSync(path, { bigint: true });
    if (!stats.isFile()) throw new Error("it is not a regular file");
    return { pinFile: realpathSync(path), stamp: `${stats.ino}/${stats.mtimeNs}` };
  });
}

function onPinFile<T>(path: string, use: () => T): T {
  try {
    return use();
  } catch (cause) {
    if (cause instanceof InputError) throw cause;
    throw new InputError(`cannot read the PIN in ${path}: ${causeOf(cause)}`, { fix: "check the URI's pin-source" });
  }
}

/** Spaces may be part of a PIN, so only the line's end is removed. */
function readPin(path: string): string {
  const [pin, ...others] = readSecretFile(path).split(/\r\n?|\n/);
  if (pin && pin.length <= 1024 && others.every((line) => line.trim() === "")) return pin;
  throw new InputError(`${path} must hold the PIN on its first line, and nothing else`);
}
