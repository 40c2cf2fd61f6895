// Reads the URIs of keys: RFC 7512 for PKCS#11, and vault://MOUNT/KEY. A mistyped URI may hold a PIN or a token, so no
// error here quotes a value.
import { isAbsolute } from "node:path";
import { InputError } from "../../core/base/errors.ts";
import { nearest } from "../../core/base/suggest.ts";

const TOKEN_ATTRIBUTES = ["token", "manufacturer", "model", "serial", "slot-id", "slot-description"] as const;
export type TokenAttribute = (typeof TOKEN_ATTRIBUTES)[number];

export interface Pkcs11Uri {
  readonly kind: "pkcs11";
  /** The URI as it was written. It holds no secret. */
  readonly text: string;
  /** What the token must have. `slot-id` is in decimal. */
  readonly token: ReadonlyMap<TokenAttribute, string>;
  readonly label: string | undefined;
  /** In lower-case hex. */
  readonly id: string | undefined;
  readonly modulePath: string;
  readonly pinFile: string;
}

export interface VaultUri {
  readonly kind: "vault";
  readonly text: string;
  /** The parts of the transit engine's path. */
  readonly mount: readonly string[];
  readonly key: string;
}

export type KeyUri = Pkcs11Uri | VaultUri;

const MAX_LENGTH = 4096;
const PATH_ATTRIBUTES: readonly string[] = [...TOKEN_ATTRIBUTES, "object", "id", "type"];
const QUERY_ATTRIBUTES: readonly string[] = ["module-path", "pin-source"];
const PKCS11_FORM = "'pkcs11:token=TOKEN;object=KEY?module-path=/PATH/MODULE.so&pin-source=file:/PATH/PIN'";
const QUOTE_IT = `write it like ${PKCS11_FORM}, with the quotes in a shell`;

/** Refuses text that has a PIN in the place that RFC 7512 allows for one. */
export function requireNoPinValue(text: string): void {
  if (!/pin-value/i.test(text)) return;
  throw new InputError("pin-value is refused, since a URI is shown in process lists, logs and units", {
    fix: "put the PIN in a file that only root can read, and name it: pin-source=file:/etc/kubetrust/pin",
  });
}

export function parseKeyUri(written: string): KeyUri {
  requireNoPinValue(written);
  const text = written.trim();
  if (text.length > MAX_LENGTH) throw new InputError(`the URI is longer than the limit of ${MAX_LENGTH} characters`);
  if (/\p{Cc}/u.test(text)) throw new InputError("the URI holds a line break or another control character");
  if (/^pkcs11:/i.test(text)) return parsePkcs11(text);
  if (/^vault:/i.test(text)) return parseVault(text);
  throw new InputError("the key's URI begins with neither pkcs11: nor vault://", {
    fix: `write it like vault://MOUNT/KEY, also for OpenBao, or like ${PKCS11_FORM}`,
  });
}

function parseVault(text: string): VaultUri {
  const parts = /^vault:\/\/(.*)$/i.exec(text)?.[1]?.split("/") ?? [];
  const key = parts.pop();
  if (!key || parts.length === 0 || ![...parts, key].every((part) => /^\w[\w.-]*$/.test(part))) {
    throw new InputError("the URI is not vault://MOUNT/KEY, in letters, digits, dots, dashes and underscores", {
      fix: "write it like vault://transit/kubernetes-ca; the server's address goes in VAULT_ADDR",
    });
  }
  return { kind: "vault", text, mount: parts, key };
}

function parsePkcs11(text: string): Pkcs11Uri {
  const [, pathText = "", queryText = ""] = /^pkcs11:([^?]*)\??(.*)$/i.exec(text) ?? [];
  const path = attributesOf(pathText.split(";"), PATH_ATTRIBUTES, "before");
  const query = attributesOf(queryText.split("&"), QUERY_ATTRIBUTES, "after");
  const [label, id, type] = [path.get("object")?.toString(), path.get("id")?.toString("hex"), path.get("type")];
  if (!label && !id) throw new InputError("the URI names no key: it has neither object nor id", { fix: QUOTE_IT });
  if (type && type.toString() !== "private")
    throw new InputError("the URI's type must be private, or be left out", { fix: "write type=private in its place" });
  const modulePath = query.get("module-path")?.toString();
  if (!modulePath || !isAbsolute(modulePath))
    throw new InputError("the URI needs a module-path, which is the absolute path of a library", { fix: QUOTE_IT });
  const pinFile = /^(?:file:(?:\/\/(?:localhost)?)?)?(\/.+)$/.exec(query.get("pin-source")?.toString() ?? "")?.[1];
  if (!pinFile)
    throw new InputError("the URI needs a pin-source, which is file: and an absolute path", { fix: QUOTE_IT });
  const token = new Map<TokenAttribute, string>();
  for (const name of TOKEN_ATTRIBUTES) {
    const value = path.get(name)?.toString();
    if (value !== undefined) token.set(name, name === "slot-id" ? slotId(value) : value);
  }
  return { kind: "pkcs11", text, token, label, id, modulePath, pinFile };
}

/** RFC 7512 has it in decimal, and pkcs11-tool shows it in hex. */
function slotId(text: string): string {
  if (/^(\d{1,20}|0x[\da-f]{1,16})$/i.test(text)) return BigInt(text).toString();
  throw new InputError("the URI's slot-id is not a number");
}

function attributesOf(pairs: readonly string[], known: readonly string[], side: string): Map<string, Buffer> {
  const attributes = new Map<string, Buffer>();
  for (const pair of pairs.filter(Boolean)) {
    const [, written = "", value] = /^([^=]*)=(.*)$/.exec(pair) ?? [];
    const name = written.toLowerCase();
    if (value === undefined || !known.includes(name)) throw unknownAttribute(name, known, side);
    if (attributes.has(name)) throw new InputError(`the URI has ${name} twice`);
    const bytes = percentDecoded(name, value);
    if (name !== "id" && /\p{Cc}/u.test(bytes.toString()))
      throw new InputError(`the URI's ${name} holds a control character`);
    attributes.set(name, bytes);
  }
  return attributes;
}

function unknownAttribute(name: string, known: readonly string[], side: string): InputError {
  if ([...PATH_ATTRIBUTES, ...QUERY_ATTRIBUTES].includes(name))
    return new InputError(`the URI's ${name} does not belong ${side} the question mark`, { fix: QUOTE_IT });
  const meant = nearest(name, known);
  return new InputError(`the URI has an attribute ${side} the question mark that kubetrust does not read`, {
    fix: meant ? `did you mean ${meant}?` : `use only these there, each as NAME=VALUE: ${known.join(", ")}`,
  });
}

function percentDecoded(name: string, value: string): Buffer {
  if (/%(?![\da-f]{2})/i.test(value))
    throw new InputError(`the URI's ${name} has a % without two hex digits`, { fix: "write a percent sign as %25" });
  const parts = value.split(/%([\da-f]{2})/i);
  return Buffer.concat(parts.map((part, index) => Buffer.from(part, index % 2 === 1 ? "hex" : "utf8")));
}
