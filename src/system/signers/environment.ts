// The variables that signers read. They come from the process and from one file, so that root's shell and the units
// need no set-up of their own, and a token is in no process's environment. Both are read again for each use.
import { existsSync } from "node:fs";
import { parseDuration, SECOND } from "../../core/base/duration.ts";
import { InputError, messageOf } from "../../core/base/errors.ts";
import { decodeText, requireText } from "../../core/base/text.ts";
import { readBytes } from "../host/read-file.ts";
import { SIGNER_TIMEOUT } from "./backend.ts";

export const ENVIRONMENT_FILE = "/etc/kubetrust/signers.env";

export type Variables = Readonly<Record<string, string | undefined>>;

/** A small text file of secrets. */
export function readSecretFile(path: string): string {
  const text = decodeText(readBytes(path, 1024 * 1024));
  requireText(text, path);
  return text;
}

export function storedVariables(): Variables {
  return existsSync(ENVIRONMENT_FILE) ? parseVariables(readSecretFile(ENVIRONMENT_FILE)) : {};
}

/** Lines of NAME=VALUE, as systemd or a shell has them. Node's `parseEnv` would pass over a mistyped line in silence. */
export function parseVariables(text: string): Variables {
  const entries = text.split(/\r\n?|\n/).flatMap((written, index): [string, string][] => {
    const line = written.trim();
    if (line === "" || /^[#;]/.test(line)) return [];
    const [, name, value = ""] = /^(?:export\s+)?([A-Za-z_]\w*)\s*=(.*)$/.exec(line) ?? [];
    if (!name) throw new InputError(`${ENVIRONMENT_FILE}:${index + 1} is not NAME=VALUE`);
    const quoted = /^\s*(["'])(.*?)\1(?:\s+#.*)?$/.exec(value)?.[2];
    return [[name, quoted ?? value.replace(/\s#.*/, "").trim()]];
  });
  return Object.fromEntries(entries);
}

/** A time limit in milliseconds. As in Vault, a bare number means seconds. */
export function timeLimit(variable: string, text: string | undefined): number {
  if (!text) return SIGNER_TIMEOUT;
  try {
    const limit = /^\d+$/.test(text) ? Number(text) * SECOND : parseDuration(text);
    // A timer takes no more than 31 bits.
    return Math.min(limit || SIGNER_TIMEOUT, 2 ** 31 - 1);
  } catch (error) {
    throw new InputError(`${variable}: ${messageOf(error)}`, { fix: "write it like 30s" });
  }
}
