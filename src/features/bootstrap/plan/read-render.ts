// Reads a rendered document of any format back into the files and units that it carries.
import querystring from "node:querystring";
import { gunzipSync } from "node:zlib";
import { InputError } from "../../../core/base/errors.ts";
import { decodeBase64 } from "../../../core/base/text.ts";
import { isMapping, listAt, parseYamlDocuments, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { CONFIG } from "./config/fields.ts";
import { Masks } from "./config/jinja.ts";
import { SNAP_CONFIG_PATH } from "./snap.ts";

const MAX_BYTES = 16 * 1024 * 1024;

/** A file, a unit or a Secret's key. */
export interface Part {
  readonly mode?: number | undefined;
  readonly bytes: Buffer;
}

/** The parts of a document, keyed by path, by `unit NAME` or by `Secret NAME, key KEY`. */
export type Parts = ReadonlyMap<string, Part>;

type Add = (name: string, part: Part) => void;

export function readRender(text: string, source: string): Parts {
  const parts = new Map<string, Part>();
  let size = 0;
  const add: Add = (name, part) => {
    size += part.bytes.length;
    if (size > MAX_BYTES) throw new InputError(`the files in ${source} are larger than the limit of 16 MiB`);
    if (parts.has(name)) throw new InputError(`${source} holds ${name} twice`);
    parts.set(name, part);
  };
  const masks = new Masks();
  // Only the snap's config can have Jinja outside a YAML string.
  const masked = parseYamlDocuments(masks.maskJinja(text), source).map(({ value }) => value);
  if (masked.some((value) => isMapping(value) && Object.keys(value).some((key) => Object.hasOwn(CONFIG, key)))) {
    return new Map([[SNAP_CONFIG_PATH, { mode: 0o400, bytes: Buffer.from(text) }]]);
  }
  for (const document of documentsOf(text, source)) take(document, source, add);
  if (parts.size === 0) {
    throw new InputError(`${source} holds no file of a node`, {
      fix: "give a document in a format of kubetrust bootstrap render",
    });
  }
  return parts;
}

function documentsOf(text: string, source: string): unknown[] {
  return parseYamlDocuments(text, source).flatMap(({ value }) =>
    stringAt(value, "kind") === "List" ? listAt(value, "items") : (value ?? []),
  );
}

function take(document: unknown, source: string, add: Add, isInner = false): void {
  const kind = stringAt(document, "kind");
  const name = stringAt(document, "metadata", "name");
  if (kind === "Secret") {
    for (const [key, data] of Object.entries(valueAt(document, "data") ?? {})) {
      add(`Secret ${name}, key ${key}`, { bytes: decodeBase64(String(data ?? ""), `${source}: key ${key}`) });
    }
  }
  if (kind === "ConfigMap" && !isInner) {
    const inner = documentsOf(stringAt(document, "data", "config") ?? "", `the config in ${source}`);
    for (const each of inner) take(each, source, add, true);
  }
  for (const file of listAt(document, "write_files")) {
    const [content = "", encoding = ""] = ["content", "encoding"].map((key) => stringAt(file, key));
    const path = stringAt(file, "path") ?? "";
    const bytes = /b(ase)?64/.test(encoding) ? decodeBase64(content, `${source}: ${path}`) : Buffer.from(content);
    const permissions = valueAt(file, "permissions") ?? 0o644;
    const mode = typeof permissions === "string" ? Number.parseInt(permissions, 8) : Number(permissions);
    add(path, { mode, bytes: encoding.startsWith("gz") ? unzip(bytes, `${source}: ${path}`) : bytes });
  }
  const ignition = kind === "MachineConfig" ? valueAt(document, "spec", "config") : document;
  for (const file of listAt(ignition, "storage", "files")) {
    const path = stringAt(file, "path") ?? "";
    const bytes = decodeDataUrl(stringAt(file, "contents", "source") ?? "data:,", `${source}: ${path}`);
    const zipped = valueAt(file, "contents", "compression") === "gzip";
    add(path, {
      mode: Number(valueAt(file, "mode") ?? 0o644),
      bytes: zipped ? unzip(bytes, `${source}: ${path}`) : bytes,
    });
  }
  for (const unit of listAt(ignition, "systemd", "units")) {
    add(`unit ${stringAt(unit, "name")}`, { bytes: Buffer.from(stringAt(unit, "contents") ?? "") });
  }
}

/** Decodes a data URL. Any other URL is never fetched, and the URL itself is used as the content. */
function decodeDataUrl(url: string, source: string): Buffer {
  const [, type, data = ""] = /^data:([^,]*),(.*)$/s.exec(url) ?? [];
  if (type === undefined) return Buffer.from(url);
  return type.endsWith(";base64")
    ? decodeBase64(querystring.unescape(data), source)
    : Buffer.from(querystring.unescape(data));
}

function unzip(bytes: Buffer, source: string): Buffer {
  try {
    return gunzipSync(bytes, { maxOutputLength: MAX_BYTES });
  } catch (cause) {
    throw new InputError(`${source} is not gzip data within the limit of 16 MiB`, { cause });
  }
}
