import {
  Composer,
  type CST,
  Document,
  isMap,
  isNode,
  isScalar,
  isSeq,
  Lexer,
  LineCounter,
  type Pair,
  Parser,
  type Tags,
  visit,
  type YAMLMap,
} from "yaml";
import { InputError } from "./errors.ts";
import { requireText, unicodeEscape } from "./text.ts";
import { MAX_DEPTH, plainData, TOO_DEEP } from "./yaml-data.ts";

const MIB = 1024 * 1024;
// Memory use depends on the number of tokens and documents, not on bytes, so these are limited in proportion to size.
const TOKENS_PER_MIB = 250_000;
const DOCUMENTS_PER_MIB = 2500;

export interface YamlOptions {
  /** The size limit, which also applies after aliases are expanded; 4 MiB by default. */
  readonly maxBytes?: number;
  /** Returns numbers and booleans as `Literal`s, and keys as written, for a caller that decodes by field type. */
  readonly literals?: boolean;
  /** Lets the last of two equal keys win, as the kubelet does in a manifest. Otherwise that is an error. */
  readonly repeatedKeys?: boolean;
}

export interface YamlDocument {
  /** The content as plain data; null for an empty document. */
  readonly value: unknown;
  /** The syntax tree, whose ranges index the text that was parsed. */
  readonly tree: Document.Parsed;
  /** The line of the key or item at `path`, or of its nearest parent that exists. */
  lineOf(path: readonly PropertyKey[]): number;
}

export type Mapping = Record<string, unknown>;

export function isMapping(value: unknown): value is Mapping {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** The value at `path` in plain data, or undefined if the path does not exist. */
export function valueAt(value: unknown, ...path: readonly (string | number)[]): unknown {
  return path.reduce<unknown>(
    (parent, key) =>
      typeof parent === "object" && parent !== null && Object.hasOwn(parent, key)
        ? Reflect.get(parent, key)
        : undefined,
    value,
  );
}

/** The string at `path`, unless it is empty or something else. */
export function stringAt(value: unknown, ...path: readonly (string | number)[]): string | undefined {
  const found = valueAt(value, ...path);
  return typeof found === "string" && found !== "" ? found : undefined;
}

/** The list at `path`, or an empty one. */
export function listAt(value: unknown, ...path: readonly (string | number)[]): unknown[] {
  const found = valueAt(value, ...path);
  return Array.isArray(found) ? found : [];
}

/** Kubernetes reads YAML 1.1 without its dates and base-60 numbers, and requires a digit in every number. */
function kubernetesTags(tags: Tags): Tags {
  return tags.flatMap((tag): Tags => {
    if (typeof tag === "string" || !tag.test) return [tag];
    if (tag.format === "TIME" || tag.tag.endsWith(":timestamp")) return [];
    if (!tag.tag.endsWith(":float") || tag.test.test(".inf")) return [tag];
    return [{ ...tag, test: new RegExp(`(?=[-+]?\\.?\\d)${tag.test.source}`) }];
  });
}

/**
 * Names a defect that pasting from a web page leaves in a line. The library reports only the resulting syntax error.
 */
function pastingFault(line: string): string | undefined {
  if (line.startsWith("```")) return "a Markdown code fence";
  return /^[ -]*\u00a0|:\u00a0/.test(line) ? "a no-break space (U+00A0) in place of a space" : undefined;
}

/**
 * Replaces each lone carriage return with a line feed, since Go's YAML reader treats it as one. Offsets do not change.
 */
export function withLineFeeds(text: string): string {
  return text.replace(/\r(?!\n)/g, "\n");
}

/**
 * Parses every document of a YAML or JSON text as Kubernetes does. Errors never quote the text, which may hold keys.
 */
export function parseYamlDocuments(text: string, source: string, options: YamlOptions = {}): YamlDocument[] {
  const maxBytes = options.maxBytes ?? 4 * MIB;
  if (Buffer.byteLength(text) > maxBytes)
    throw new InputError(`${source} is larger than the limit of ${maxBytes / MIB} MiB`);
  requireText(text, source);
  const lines = new LineCounter();
  lines.addNewLine(0);
  const refuse = (offset: number, cause: string): never => {
    throw new InputError(`${source}, line ${lines.linePos(offset).line}: ${cause}`);
  };

  const maxTokens = Math.ceil((maxBytes / MIB) * TOKENS_PER_MIB);
  const maxDocuments = Math.ceil((maxBytes / MIB) * DOCUMENTS_PER_MIB);
  const invalid = (offset: number, message: string): never => {
    const line = text.slice(lines.lineStarts[lines.linePos(offset).line - 1]).split(/[\r\n]/, 1)[0] ?? "";
    return refuse(offset, `not valid YAML: ${pastingFault(line) ?? message.replace(/: .*/s, "").slice(0, 100)}`);
  };

  const parser = new Parser(lines.addNewLine);
  function* tokens(): Generator<CST.Token> {
    let count = 0;
    for (const lexeme of new Lexer().lex(withLineFeeds(text))) {
      for (const token of parser.next(lexeme))
        yield token.type === "error" ? invalid(token.offset, token.message) : token;
      if (parser.stack.length > MAX_DEPTH + 2) refuse(parser.offset, TOO_DEEP);
      if (++count > maxTokens) refuse(parser.offset, `more than the limit of ${maxTokens} YAML tokens`);
    }
    yield* parser.end();
  }
  // The library's own check for repeated keys is quadratic.
  const composer = new Composer({ version: "1.1", customTags: kubernetesTags, uniqueKeys: false, logLevel: "error" });
  // By default, the composer builds an Error for every fault in a document, without limit.
  let first: [offset: number, message: string] | undefined;
  Reflect.set(composer, "onError", (at: number | number[] | CST.Token, _: string, message: string, warning = false) => {
    if (warning) return;
    first ??= [typeof at === "number" ? at : Array.isArray(at) ? (at[0] ?? 0) : at.offset, message];
    invalid(...first);
  });

  const budget = { maxBytes, left: maxBytes };
  return Array.from(composer.compose(tokens()), (tree, index): YamlDocument => {
    const [error] = tree.errors;
    if (error) invalid(error.pos[0], error.message);
    if (index >= maxDocuments) refuse(tree.range[0], `more than the limit of ${maxDocuments} documents`);
    return {
      value: plainData(tree.contents, { ...options, budget, refuse }),
      tree,
      lineOf: (path) => lines.linePos(offsetOf(tree.contents, path)).line,
    };
  });
}

const pairsByKey = new WeakMap<YAMLMap, Map<string, Pair>>();

function pairAt(map: YAMLMap, key: string): Pair | undefined {
  const pairs =
    pairsByKey.get(map) ?? new Map(map.items.map((pair) => [isScalar(pair.key) ? (pair.key.source ?? "") : "", pair]));
  pairsByKey.set(map, pairs);
  return pairs.get(key);
}

function offsetOf(root: unknown, path: readonly PropertyKey[]): number {
  let node = root;
  let found = root;
  for (const key of path) {
    const pair = isMap(node) ? pairAt(node, String(key)) : undefined;
    node = isSeq(node) ? node.items[Number(key)] : pair?.value;
    found = pair?.key ?? node ?? found;
  }
  return isNode(found) ? (found.range?.[0] ?? 0) : 0;
}

/** The one document of a text; empty documents around it are ignored. */
export function parseYaml(text: string, source: string, options: YamlOptions = {}): YamlDocument {
  const [first, second] = parseYamlDocuments(text, source, options).filter((document) => document.value !== null);
  if (!first) throw new InputError(`${source} is empty`);
  if (second)
    throw new InputError(`${source}, line ${second.lineOf([])}: a second YAML document, where one is expected`);
  return first;
}

/**
 * Unless these characters are escaped, YAML 1.1 readers reject them or treat them as line breaks.
 * The controls of text direction would make a terminal or an editor show something other than the value.
 */
const UNPRINTABLE = /[\u007f-\u009f\u2028\u2029\ufeff\ufffe\uffff\p{Bidi_Control}]/gu;

/** YAML that a 1.1 and a 1.2 reader both read back as `value`. */
export function formatYaml(value: unknown): string {
  // The merge tag would write the text "<<" without its quotes.
  const customTags = (tags: Tags): Tags => tags.filter((tag) => typeof tag === "string" || !tag.tag.endsWith(":merge"));
  const document = new Document(value, { version: "1.1", compat: "core", customTags, aliasDuplicateObjects: false });
  visit(document, {
    Scalar(_, node): void {
      if (typeof node.value !== "string") return;
      // Go's reader refuses a tab at the start of a block, and = and << are types of their own in 1.1.
      if (node.value.search(UNPRINTABLE) >= 0 || /^\s*\t|^\s+$|^(=|<<)$/.test(node.value)) node.type = "QUOTE_DOUBLE";
    },
  });
  return document
    .toString({ lineWidth: 0, indentSeq: false, doubleQuotedAsJSON: true })
    .replace(UNPRINTABLE, unicodeEscape);
}
