// Which keys a CARotation may name. A URI names a library that root loads and a file that it reads, and whoever can use
// the key owns the cluster. So the node's own settings decide, and never an object in the API.
import { isDeepStrictEqual } from "node:util";
import { InputError } from "../../../core/base/errors.ts";
import { type KeyUri, parseKeyUri } from "../../../system/signers/uri.ts";
import { IN_FILE } from "./new-keys.ts";

/** Stands for the `*` while a pattern is parsed as a URI. */
const WILDCARD = "__any__";

interface Pattern {
  readonly signer: object;
  readonly name: string;
  readonly isPrefix: boolean;
}

/** A key's name, and all else that its URI says. */
function split(uri: KeyUri): { signer: object; name: string } {
  if (uri.kind === "vault") return { signer: { mount: uri.mount }, name: uri.key };
  const { token, id, modulePath, pinFile, label = "" } = uri;
  return { signer: { token, id, modulePath, pinFile }, name: label };
}

function parsePattern(text: string): Pattern {
  const { signer, name } = split(parseKeyUri(text.replace("*", WILDCARD)));
  const isPrefix = name.endsWith(WILDCARD);
  if (text.split("*").length - 1 > Number(isPrefix)) {
    throw new InputError("a * is allowed only at the end of the key's name", {
      fix: "write it like vault://transit/kubernetes-*",
    });
  }
  return { signer, isPrefix, name: isPrefix ? name.slice(0, -WILDCARD.length) : name };
}

/** Checks one value of `--allow-signer`, and returns it. */
export function parseAllowedSigner(written: string): string {
  const text = written.trim();
  if (text !== IN_FILE) parsePattern(text);
  return text;
}

/** One URI for each signer that these patterns allow. */
export function sampleUris(allowed: readonly string[]): string[] {
  return allowed.filter((each) => each !== IN_FILE).map((each) => each.replace("*", WILDCARD));
}

/** `uri` may also be `file`. */
export function isAllowedKey(uri: string, allowed: readonly string[]): boolean {
  if (uri === IN_FILE) return allowed.includes(IN_FILE);
  const { signer, name } = split(parseKeyUri(uri));
  return allowed
    .filter((each) => each !== IN_FILE)
    .map(parsePattern)
    .some(
      (pattern) =>
        isDeepStrictEqual(pattern.signer, signer) &&
        (pattern.isPrefix ? name.startsWith(pattern.name) : name === pattern.name),
    );
}
