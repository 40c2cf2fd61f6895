import {
  Composer,
  type CST,
  type Document,
  isNode,
  isScalar,
  Lexer,
  LineCounter,
  Parser,
  stringify,
  type Tags,
  visit,
} from "yaml";
import { InputError } from "./errors.ts";
import { requireText } from "./text.ts";

const MIB = 1024 * 1024;
const MAX_DEPTH = 100;
const MAX_ALIASES = 1000;

export interface YamlOptions {
  /** The size limit; 4 MiB by default. */
  readonly maxBytes?: number;
}

export interface YamlDocument {
  /** The content as plain data; null for an empty document. */
  readonly value: unknown;
  /** The syntax tree, whose ranges index the text that was parsed. */
  readonly tree: Document.Parsed;
  /** The line of the value at `path`, or of its nearest parent that exists. */
  lineOf(path: readonly PropertyKey[]): number;
}

export type Mapping = Record<string, unknown>;

export function isMapping(value: unknown): value is Mapping {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** The value at `path` in plain data, or undefined where the path leads nowhere. */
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

/** Kubernetes reads YAML 1.1 without its dates and base-60 numbers, and wants a digit in every number. */
function kubernetesTags(tags: Tags): Tags {
  return tags.flatMap((tag): Tags => {
    if (typeof tag === "string" || !tag.test) return [tag];
    if (tag.format === "TIME" || tag.tag.endsWith(":timestamp")) return [];
    if (!tag.tag.endsWith(":float") || tag.test.test(".inf")) return [tag];
    return [{ ...tag, test: new RegExp(`(?=[-+]?\\.?\\d)${tag.test.source}`) }];
  });
}

/** Every document of a YAML or JSON text, read as Kubernetes reads it. No error quotes the text, which may hold keys. */
export function parseYamlDocuments(text: string, source: string, options: YamlOptions = {}): YamlDocument[] {
  const maxBytes = options.maxBytes ?? 4 * MIB;
  if (text.length > maxBytes) throw new InputError(`${source} is larger than the limit of ${maxBytes / MIB} MiB`);
  requireText(text, source);
  const lines = new LineCounter();
  lines.addNewLine(0);
  const refuse = (offset: number, cause: string): never => {
    throw new InputError(`${source}, line ${lines.linePos(offset).line}: ${cause}`);
  };

  const parser = new Parser(lines.addNewLine);
  function* tokens(): Generator<CST.Token> {
    for (const lexeme of new Lexer().lex(text)) {
      yield* parser.next(lexeme);
      if (parser.stack.length > MAX_DEPTH + 2)
        refuse(parser.offset, `nested deeper than the limit of ${MAX_DEPTH} levels`);
    }
    yield* parser.end();
  }
  // The library's own check for repeated keys is quadratic.
  const composer = new Composer({ version: "1.1", customTags: kubernetesTags, uniqueKeys: false, logLevel: "error" });

  return Array.from(composer.compose(tokens()), (tree): YamlDocument => {
    const [error] = tree.errors;
    if (error) refuse(error.pos[0], `not valid YAML: ${error.message.replace(/: .*/s, "").slice(0, 100)}`);
    checkTree(tree, refuse);
    return {
      value: plainData(tree, refuse),
      tree,
      lineOf(path: readonly PropertyKey[]): number {
        for (let length = path.length; length >= 0; length--) {
          const node = tree.getIn(path.slice(0, length), true);
          if (isNode(node) && node.range) return lines.linePos(node.range[0]).line;
        }
        return 1;
      },
    };
  });
}

type Refuse = (offset: number, cause: string) => never;

function checkTree(tree: Document.Parsed, refuse: Refuse): void {
  let aliases = 0;
  const anchors = new Map<string, unknown>();
  visit(tree, {
    Alias(_, alias, parents): void {
      const offset = alias.range?.[0] ?? 0;
      const target = anchors.get(alias.source);
      if (++aliases > MAX_ALIASES) refuse(offset, `more than the limit of ${MAX_ALIASES} aliases`);
      if (!target) refuse(offset, "an alias has no anchor; quote a value that starts with *");
      if (parents.some((parent) => parent === target)) refuse(offset, "an alias refers to the value that holds it");
    },
    Value(_, node): void {
      if (node.anchor) anchors.set(node.anchor, node);
      if (!("items" in node)) return;
      const keys = new Set<string>();
      for (const item of node.items) {
        const key: unknown = typeof item === "object" && item !== null && "key" in item ? item.key : undefined;
        if (!isScalar(key) || typeof key.value === "symbol") continue;
        const name = String(key.value);
        if (keys.has(name)) refuse(key.range?.[0] ?? 0, `the key "${name.slice(0, 64)}" appears twice`);
        keys.add(name);
      }
    },
  });
}

function plainData(tree: Document.Parsed, refuse: Refuse): unknown {
  try {
    return tree.toJS({ maxAliasCount: MAX_ALIASES });
  } catch (error) {
    const multiplied = error instanceof ReferenceError;
    return refuse(
      tree.range[0],
      multiplied ? `aliases multiply past the limit of ${MAX_ALIASES} copies` : "a merge key (<<) needs a map",
    );
  }
}

/** The one document of a text; empty documents around it are ignored. */
export function parseYaml(text: string, source: string, options: YamlOptions = {}): YamlDocument {
  const [first, second] = parseYamlDocuments(text, source, options).filter((document) => document.value !== null);
  if (!first) throw new InputError(`${source} is empty`);
  if (second)
    throw new InputError(`${source}, line ${second.lineOf([])}: a second YAML document, where one is expected`);
  return first;
}

/** YAML that a 1.1 and a 1.2 reader both read back as `value`. */
export function formatYaml(value: unknown): string {
  return stringify(value, {
    version: "1.1",
    compat: "core",
    lineWidth: 0,
    indentSeq: false,
    aliasDuplicateObjects: false,
  });
}
