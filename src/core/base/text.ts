import { InputError } from "./errors.ts";

/** UTF-8 text, without its byte order mark. */
export function decodeText(bytes: Uint8Array): string {
  return new TextDecoder().decode(bytes);
}

/** Rejects text with NUL bytes, so that the error names the wrong encoding instead of a later parse failure. */
export function requireText(text: string, source: string): void {
  if (text.includes("\0")) {
    throw new InputError(`${source} is not UTF-8 text: it holds NUL bytes, as UTF-16 and binary files do`, {
      fix: "save it as UTF-8, for example with: iconv -f UTF-16 -t UTF-8",
    });
  }
}

/** A character as the escape that JSON and a double-quoted YAML string read back. */
export function unicodeEscape(character: string): string {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

/** Escapes control and text-direction characters, so that a terminal shows the text literally and on one line. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, unicodeEscape);
}

/** Like `printable`, for a text of several lines: it keeps line ends and tabs. A JSON text keeps its meaning. */
export function printableLines(text: string): string {
  return text.replace(/(?![\t\n]|\r\n)[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, unicodeEscape);
}

/** Escapes only what can reorder or break a line, for text whose other controls are meant, such as a prompt's colours. */
export function escapeDirection(text: string): string {
  return text.replace(/[\p{Bidi_Control}\u2028\u2029]/gu, unicodeEscape);
}

/** JSON that is safe to print, and that parses back to `value`. */
export function formatJson(value: unknown, indent?: number): string {
  return printableLines(JSON.stringify(value, null, indent));
}

/** Quotes `word`, if necessary, as one argument of a POSIX shell command. */
export function shellQuote(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** Whether a value that should be a file name is PEM, plain or in base64. It may be a key, so never print it. */
export function isPemContent(name: string): boolean {
  return /-----BEGIN |LS0tLS1CRUdJTi/.test(name);
}

/** Whether a name begins like `secret:ns/name`, in any of kubectl's spellings of a Secret or ConfigMap. */
export function looksLikeReference(name: string): boolean {
  return /^(secrets?|configmaps?|cm):/i.test(name);
}

/** The bytes of a base64 field. Line breaks are allowed, as in Go; any other stray character is an error. */
export function decodeBase64(text: string, source: string): Buffer {
  if (text.includes("-----BEGIN")) {
    throw new InputError(`${source} holds PEM text where base64 is expected`, { fix: "encode it with: base64 -w0" });
  }
  const compact = text.replace(/\s+/g, "");
  if (!/^[A-Za-z0-9+/]*={0,2}$/.test(compact) || compact.length % 4 !== 0) {
    throw new InputError(`${source} is not valid base64: it is cut short or holds a stray character`);
  }
  return Buffer.from(compact, "base64");
}

/** "1 file", "2 files". */
export function count(number: number, noun: string): string {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}
