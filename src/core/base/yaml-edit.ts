import { isDeepStrictEqual } from "node:util";
import { isCollection, isMap, isNode, isScalar, isSeq, type Node, type YAMLMap, type YAMLSeq } from "yaml";
import { InputError } from "./errors.ts";
import { formatJson } from "./text.ts";
import { formatYaml, isMapping, type Mapping, parseYamlDocuments, type YamlOptions } from "./yaml.ts";

/**
 * Calls `change` with a copy of each document's data, and returns `text` with those changes and no others:
 * comments, order, quoting, line endings and JSON stay. The result is parsed back and compared before it is returned.
 */
export function editYaml(
  text: string,
  source: string,
  change: (value: Mapping, index: number) => void,
  options: YamlOptions = {},
): string {
  const documents = parseYamlDocuments(text, source, options);
  const wanted: unknown[] = [];
  let result = "";
  let offset = 0;
  for (const [index, { value, tree }] of documents.entries()) {
    const copy = deepCopy(value);
    if (isMapping(copy)) change(copy, index);
    wanted.push(copy);
    if (!tree.contents || isDeepStrictEqual(value, copy)) continue;
    result += text.slice(offset, startOf(tree.contents)) + rewrite(text, tree.contents, value, copy, false);
    offset = endOf(text, tree.contents);
  }
  if (offset === 0) return text;
  result += text.slice(offset);
  if (!isDeepStrictEqual(readBack(result, source, options), wanted)) {
    throw new InputError(`cannot change ${source} without changing something else in it`, {
      fix: "write out the values that it shares through YAML anchors (&name, *name, <<)",
    });
  }
  return result;
}

/** Undefined if the edit has removed an anchor and left its aliases. */
function readBack(text: string, source: string, options: YamlOptions): unknown[] | undefined {
  try {
    return parseYamlDocuments(text, source, options).map((document) => document.value);
  } catch (error) {
    if (error instanceof InputError && /alias has no anchor/.test(error.message)) return undefined;
    throw error;
  }
}

/** A deep copy in which aliased values are separate. */
function deepCopy(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(deepCopy);
  if (!isMapping(value) || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, deepCopy(item)]));
}

function startOf(node: unknown): number {
  return isNode(node) ? (node.range?.[0] ?? 0) : 0;
}

/**
 * The offset at which a node's text ends. A block collection runs to the end of its last line, including any comment.
 */
function endOf(text: string, node: unknown): number {
  if (!isNode(node)) return 0;
  if (isCollection(node) && !node.flow) {
    const last = isMap(node) ? (node.items.at(-1)?.value ?? node.items.at(-1)?.key) : node.items.at(-1);
    let end = endOf(text, last);
    while (end < text.length && text[end] !== "\n" && text[end] !== "\r") end++;
    return end;
  }
  let end = node.range?.[1] ?? 0;
  while (end > startOf(node) && /\s/.test(text[end - 1] ?? "")) end--;
  return end;
}

/** An item of a collection: its range in the original text, and its new text, or undefined if it is removed. */
interface Entry {
  readonly start: number;
  readonly end: number;
  readonly text: string | undefined;
}

function rewrite(text: string, node: Node, before: unknown, after: unknown, inFlow: boolean): string {
  if (isDeepStrictEqual(before, after)) return text.slice(startOf(node), endOf(text, node));
  if (isMap(node) && node.items.length > 0 && isMapping(before) && isMapping(after) && Object.keys(after).length > 0) {
    return rewriteMap(text, node, before, after);
  }
  if (isSeq(node) && node.items.length > 0 && Array.isArray(before) && Array.isArray(after) && after.length > 0) {
    return rewriteList(text, node, before, after);
  }
  // A block list may have the same indentation as its key, but other values may not.
  const gap = isSeq(node) && !node.flow ? "  " : /[:-]/.test(text[startOf(node) - 1] ?? "") && !inFlow ? " " : "";
  const quoted = inFlow || (isScalar(node) && node.type === "QUOTE_DOUBLE") || typeof after === "object";
  const plain = quoted ? "" : formatYaml(after).trimEnd();
  return gap + (plain === "" || plain.includes("\n") ? formatJson(after) : plain);
}

function rewriteMap(text: string, node: YAMLMap, before: Mapping, after: Mapping): string {
  const written = new Set<string>();
  const entries = node.items.map(({ key, value }): Entry => {
    const name = isScalar(key) ? String(key.value) : "";
    const start = startOf(key);
    const end = endOf(text, value ?? key);
    written.add(name);
    if (!Object.hasOwn(before, name) || !isNode(value)) return { start, end, text: text.slice(start, end) };
    if (!Object.hasOwn(after, name)) return { start, end, text: undefined };
    const changed = rewrite(text, value, before[name], after[name], node.flow === true);
    const head = text.slice(start, startOf(value));
    const emptied = isCollection(value) && !value.flow && /^\s*(\{\}|\[\])$/.test(changed) && !head.includes("#");
    return { start, end, text: emptied ? `${head.trimEnd()} ${changed.trim()}` : head + changed };
  });
  const added = Object.entries(after)
    .filter(([name, value]) => !written.has(name) && !isDeepStrictEqual(before[name], value))
    .map(([name, value]) => (node.flow ? `${formatJson(name)}: ${formatJson(value)}` : formatYaml({ [name]: value })));
  return join(text, node, entries, added);
}

function rewriteList(text: string, node: YAMLSeq, before: readonly unknown[], after: readonly unknown[]): string {
  let next = 0;
  const entries = node.items.map((item, index): Entry => {
    const start = node.flow ? startOf(item) : text.lastIndexOf("-", startOf(item) - 1);
    const end = endOf(text, item);
    const surplus = before.length - index > after.length - next;
    if (!isNode(item) || (surplus && !isDeepStrictEqual(before[index], after[next])))
      return { start, end, text: undefined };
    const changed = rewrite(text, item, before[index], after[next++], node.flow === true);
    return { start, end, text: text.slice(start, startOf(item)) + changed };
  });
  const added = after.slice(next).map((value) => (node.flow ? formatJson(value) : formatYaml([value])));
  return join(text, node, entries, added);
}

/** Builds a collection's text from its entries, keeping the original separators and comments between them. */
function join(text: string, node: YAMLMap | YAMLSeq, entries: readonly Entry[], added: readonly string[]): string {
  const first = entries[0]?.start ?? 0;
  const end = endOf(text, node);
  const opening = text.slice(startOf(node), first);
  const gapAfter = (entry: Entry, index: number): string => text.slice(entry.end, entries[index + 1]?.start ?? end);

  if (node.flow) {
    const separator = `,${/\s+$/.exec(opening)?.[0] ?? " "}`;
    const kept = entries.flatMap((entry, index) =>
      entry.text === undefined ? [] : [entry.text, index + 1 < entries.length ? gapAfter(entry, index) : separator],
    );
    const items = [...kept, ...added.flatMap((item) => [item, separator])].slice(0, -1);
    return opening + items.join("") + text.slice(entries.at(-1)?.end, end);
  }

  const kept = entries.map((entry, index) =>
    entry.text === undefined ? gapAfter(entry, index).replace(/^.*\s*/, "") : entry.text + gapAfter(entry, index),
  );
  let lineStart = first;
  while (lineStart > 0 && text[lineStart - 1] !== "\n" && text[lineStart - 1] !== "\r") lineStart--;
  const lineEnd = /\r\n?|\n/.exec(text)?.[0] ?? "\n";
  const newLine = lineEnd + " ".repeat(first - lineStart);
  const body = entries.at(-1)?.text === undefined ? kept.join("").trimEnd() : kept.join("");
  const lines = added.flatMap((item) => item.trimEnd().split("\n"));
  return opening + (body === "" ? lines : [body, ...lines]).join(newLine);
}
