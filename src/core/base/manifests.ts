import { InputError } from "./errors.ts";
import { formatYaml, isMapping, listAt, type Mapping, parseYamlDocuments, stringAt, withLineFeeds } from "./yaml.ts";
import { editYaml } from "./yaml-edit.ts";

/** This limit applies to all the files of one run together. */
export const MAX_MANIFEST_BYTES: number = 32 * 1024 * 1024;
const LIMITS = { maxBytes: MAX_MANIFEST_BYTES };

/** A file of Kubernetes manifests: its text and its parsed objects. */
export interface ManifestFile {
  readonly source: string;
  readonly text: string;
  /** Each object, including those inside a List, with the offset in `text` at which its YAML document ends. */
  readonly objects: readonly { readonly value: Mapping; readonly end: number }[];
}

function objectsIn(value: unknown): Mapping[] {
  if (!isMapping(value)) return [];
  const isList = stringAt(value, "kind")?.endsWith("List") && Array.isArray(value.items);
  return isList ? listAt(value, "items").flatMap(objectsIn) : [value];
}

export function parseManifests(written: string, source: string): ManifestFile {
  // kubectl finds the documents of a stream by line feeds alone.
  const text = withLineFeeds(written);
  const objects = parseYamlDocuments(text, source, LIMITS).flatMap(({ value, tree, lineOf }) => {
    if (value !== null && stringAt(value, "kind") === undefined) {
      throw new InputError(`${source}, line ${lineOf([])}: not a Kubernetes object, since it has no kind`, {
        fix: "give rendered manifests, such as the output of helm template or kubectl kustomize",
      });
    }
    const separator = /^---(?=\s|$)/gm;
    separator.lastIndex = tree.contents?.range[1] ?? tree.range[1];
    const end = separator.exec(text)?.index ?? text.length;
    return objectsIn(value).map((each) => ({ value: each, end }));
  });
  return { source, text, objects };
}

export interface ManifestEdit {
  /** The objects that `change` may alter. A file without one is not touched. */
  readonly concerns: (object: Mapping) => boolean;
  readonly change: (object: Mapping) => void;
  /** New objects. They go straight after the last object for which `follows` is true, or first if there is none. */
  readonly added: readonly Mapping[];
  readonly follows: (object: Mapping) => boolean;
}

/** Joins the files into one YAML stream. Everything that the edit does not change keeps its original text. */
export function editManifests(files: readonly ManifestFile[], edit: ManifestEdit): string {
  const added = edit.added.map(formatYaml);
  const insertionFile = files.findLast(({ objects }) => objects.some(({ value }) => edit.follows(value)));
  const parts = files.flatMap((file) => {
    const { source, text, objects } = file;
    const change = (value: Mapping): void => objectsIn(value).filter(edit.concerns).forEach(edit.change);
    const isAffected = objects.some(({ value }) => edit.concerns(value));
    const edited = (part: string): string => (isAffected ? editYaml(part, source, change, LIMITS) : part);
    if (file !== insertionFile) return [edited(text)];
    const at = objects.findLast(({ value }) => edit.follows(value))?.end;
    return [edited(text.slice(0, at)), ...added, edited(text.slice(at))];
  });
  const all = [...(insertionFile ? [] : added), ...parts].filter((part) => part.trim() !== "");
  return all
    .map((part, index) => {
      // kubectl reads a stream that starts with a brace as JSON throughout.
      const needsMarker = index > 0 ? !/^---\s/.test(part) : all.length > 1 && part.trimStart().startsWith("{");
      return `${needsMarker ? "---\n" : ""}${part}${part.endsWith("\n") ? "" : "\n"}`;
    })
    .join("");
}
