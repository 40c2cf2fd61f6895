// Finds the private keys in a Secret, and keeps a write from destroying one by accident.
import { createHash } from "node:crypto";
import { InputError } from "../base/errors.ts";
import { isMapping, stringAt, valueAt } from "../base/yaml.ts";
import { keyId, privateKeysIn } from "../x509/key.ts";

export interface StoredKey {
  /** The key's id; for a key that can't be read, such as an encrypted one, the hash of its text. */
  readonly id: string;
  /** Its key in the Secret's data, such as `tls.key`. */
  readonly field: string;
}

const KEY_BLOCK = /-----BEGIN ([A-Z0-9 ]{0,20}PRIVATE KEY)-----(?:(?!-----).)*-----END \1-----/gs;
const KUBECONFIG_KEY = /client-key-data["']?\s*:\s*["']?([A-Za-z0-9+/=]+)/g;

const decode = (base64: string): string => Buffer.from(base64, "base64").toString();

function keyIdsIn(text: string): string[] {
  const embedded = [...text.matchAll(KUBECONFIG_KEY)].map(([, data = ""]) => decode(data));
  return [...[text, ...embedded].join("\n").matchAll(KEY_BLOCK)].map(([block]) => {
    const [key] = privateKeysIn(block);
    return key ? keyId(key) : createHash("sha256").update(block).digest("hex");
  });
}

/** A Secret's data in base64, as the API server stores it: `stringData` wins over `data`. */
export function dataOf(secret: unknown): Record<string, string> {
  const entries = (section: string): [string, string][] => {
    const fields = valueAt(secret, section);
    return Object.entries(isMapping(fields) ? fields : {}).flatMap(([field, value]): [string, string][] =>
      typeof value === "string" ? [[field, value]] : [],
    );
  };
  const plain = entries("stringData").map(([field, text]) => [field, Buffer.from(text).toString("base64")]);
  return Object.fromEntries([...entries("data"), ...plain]);
}

/** Every PEM private key in a Secret, including encrypted keys and those embedded in a kubeconfig. */
export function keysInSecret(secret: unknown): StoredKey[] {
  return Object.entries(dataOf(secret)).flatMap(([field, value]) =>
    keyIdsIn(decode(value)).map((id) => ({ id, field })),
  );
}

/**
 * Refuses a change to a Secret that removes a private key, unless `discards` has that key's id. There is no way to tell
 * whether a key has another copy or is still in use, so each is treated as the last copy of a key in use. `after` is
 * undefined for a deletion.
 */
export function requireSecretKeysKept(before: unknown, after: unknown, discards: readonly string[] = []): void {
  const allowed = new Set([...discards, ...keysInSecret(after).map(({ id }) => id)]);
  const lost = keysInSecret(before).find(({ id }) => !allowed.has(id));
  if (!lost) return;
  const [namespace, name] = ["namespace", "name"].map((key) => stringAt(before, "metadata", key));
  throw new InputError(
    `Secret ${namespace ? `${namespace}/` : ""}${name} holds a private key in ${lost.field}, which this change would destroy`,
    { fix: "name another Secret or key; or, if nothing needs that private key, save a copy and remove it yourself" },
  );
}
