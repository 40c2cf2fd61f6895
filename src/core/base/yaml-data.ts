import { isAlias, isMap, isNode, isPair, isScalar, isSeq, type Pair } from "yaml";

export const MAX_DEPTH = 100;
export const TOO_DEEP: string = `nested deeper than the limit of ${MAX_DEPTH} levels`;

/** A number or boolean with the text that it was read from. Go's reader gives a string field that text. */
export class Literal {
  readonly value: number | boolean;
  readonly text: string;

  constructor(value: number | boolean, text: string) {
    this.value = value;
    this.text = text;
  }
}

interface ReadOptions {
  /** How many more bytes aliases may expand to, across all the documents of a text. */
  readonly budget: { readonly maxBytes: number; left: number };
  readonly literals?: boolean;
  readonly repeatedKeys?: boolean;
  readonly refuse: (offset: number, cause: string) => never;
}

/** A value, with the size and depth that it has once its aliases are expanded. */
interface Data {
  readonly value: unknown;
  readonly size: number;
  readonly depth: number;
}

/** Each value counts this many bytes in addition to its text, so that copies of empty values use up the budget too. */
const VALUE_SIZE = 8;

/**
 * Converts a syntax tree to plain data in one pass. The library's own conversion searches the document again for each
 * alias, and counts aliases but not the size or depth that they add.
 */
export function plainData(root: unknown, { budget, literals, repeatedKeys, refuse }: ReadOptions): unknown {
  const anchors = new Map<string, Data | "open">();
  const fail = (node: unknown, cause: string): never => refuse(isNode(node) ? (node.range?.[0] ?? 0) : 0, cause);

  function read(node: unknown): Data {
    if (isAlias(node)) {
      const target = anchors.get(node.source) ?? fail(node, "an alias has no anchor; quote a value that starts with *");
      if (target === "open") return fail(node, "an alias refers to the value that holds it");
      budget.left -= target.size;
      if (budget.left < 0) fail(node, `aliases expand past the limit of ${budget.maxBytes / 2 ** 20} MiB`);
      return target;
    }
    const anchor = isNode(node) ? node.anchor : undefined;
    if (anchor) anchors.set(anchor, "open");
    const data = readValue(node);
    if (data.depth > MAX_DEPTH) fail(node, TOO_DEEP);
    if (anchor) anchors.set(anchor, data);
    return data;
  }

  function readValue(node: unknown): Data {
    if (isMap(node)) return readMap(node.items);
    if (isPair(node)) return readMap([node]);
    if (isSeq(node)) {
      const items = node.items.map(read);
      return collection(
        items.map((item) => item.value),
        items,
      );
    }
    const { value = null, source = "" } = isScalar(node) ? node : {};
    const isLiteral = literals && (typeof value === "number" || typeof value === "boolean");
    return { value: isLiteral ? new Literal(value, source) : value, size: VALUE_SIZE + source.length, depth: 0 };
  }

  function readMap(pairs: readonly Pair[]): Data {
    const parts: Data[] = [];
    const entries = new Map<string, unknown>();
    const written = new Set<string>();
    for (const pair of pairs) {
      const [key, item] = [read(pair.key), read(pair.value)];
      parts.push(key, item);
      if (typeof key.value === "symbol") {
        for (const [name, value] of mergedEntries(item.value, pair.key))
          if (!entries.has(name)) entries.set(name, value);
        continue;
      }
      if (key.depth > 0) fail(pair.key, "a key is a map or a list; quote a value that starts with {{");
      const name = key.value instanceof Literal ? key.value.text : String(key.value ?? "");
      if (written.has(name) && !repeatedKeys) fail(pair.key, `the key "${name.slice(0, 64)}" appears twice`);
      written.add(name);
      entries.set(name, item.value);
    }
    return collection(Object.fromEntries(entries), parts);
  }

  function mergedEntries(value: unknown, at: unknown): [string, unknown][] {
    return (Array.isArray(value) ? value : [value]).flatMap((map: unknown) =>
      map instanceof Object && Object.getPrototypeOf(map) === Object.prototype
        ? Object.entries(map)
        : fail(at, "a merge key (<<) needs a map"),
    );
  }

  return read(root).value;
}

function collection(value: unknown, parts: readonly Data[]): Data {
  return {
    value,
    size: parts.reduce((sum, part) => sum + part.size, VALUE_SIZE),
    depth: 1 + parts.reduce((deepest, part) => Math.max(deepest, part.depth), 0),
  };
}
