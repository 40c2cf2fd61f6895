// Reads what pkcs11-tool prints about tokens and objects.
import type { TokenAttribute } from "../uri.ts";

export interface Token extends Readonly<Record<TokenAttribute, string>> {
  readonly flags: string;
}

export interface KeyEntry {
  readonly half: "private" | "public";
  /** Such as RSA or EC. */
  readonly algorithm: string;
  readonly label: string;
  /** In lower-case hex. It is empty for a key that has none. */
  readonly id: string;
  /** For a public EC key: the DER of its point and of its curve, in hex. */
  readonly point: string | undefined;
  readonly curve: string | undefined;
}

interface Block {
  readonly heading: string;
  readonly fields: ReadonlyMap<string, string>;
}

/** Each item is a line, followed by indented lines of names and values. */
function blocksOf(output: string): Block[] {
  return output.split(/\n(?=\S)/).map((block) => {
    const [heading = "", ...lines] = block.split("\n");
    const fields = lines.flatMap((line): [string, string][] => {
      const colon = line.indexOf(":");
      return colon < 0 ? [] : [[line.slice(0, colon).trim(), line.slice(colon + 1).trim()]];
    });
    return { heading, fields: new Map(fields) };
  });
}

/** The initialised tokens in the output of `--list-slots`. */
export function parseTokens(output: string): Token[] {
  return blocksOf(output).flatMap(({ heading, fields }) => {
    const [, slot, description = ""] = /^Slot \d+ \((0x[\da-f]+)\):(.*)$/.exec(heading) ?? [];
    const token = fields.get("token label");
    if (!slot || token === undefined) return [];
    return {
      token,
      manufacturer: fields.get("token manufacturer") ?? "",
      model: fields.get("token model") ?? "",
      serial: fields.get("serial num") ?? "",
      "slot-id": BigInt(slot).toString(),
      "slot-description": description.trim(),
      flags: fields.get("token flags") ?? "",
    };
  });
}

/** The keys in the output of `--list-objects`. An id is hex, perhaps with colons or after its decimal value. */
export function parseKeys(output: string): KeyEntry[] {
  return blocksOf(output).flatMap(({ heading, fields }) => {
    const [, half, algorithm = ""] = /^(Private|Public) Key Object;? ?(\w*)/.exec(heading) ?? [];
    if (!half) return [];
    const id = fields.get("ID") ?? "";
    const hex = (name: string): string | undefined => /^[\da-f:]+/.exec(fields.get(name) ?? "")?.[0].replace(/:/g, "");
    return {
      half: half === "Private" ? "private" : "public",
      algorithm,
      label: fields.get("label") ?? "",
      id: /\(0x([\da-f]+)\)/i.exec(id)?.[1]?.toLowerCase() ?? hex("ID") ?? "",
      point: hex("EC_POINT"),
      curve: hex("EC_PARAMS"),
    };
  });
}
