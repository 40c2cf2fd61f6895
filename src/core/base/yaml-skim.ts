import * as library from "js-yaml";
import { FAILSAFE_SCHEMA, loadAll, type Type, YAMLException } from "js-yaml";
import { InputError } from "./errors.ts";
import { requireText } from "./text.ts";

const MAX_BYTES = 1024 * 1024;
const { types } = library as unknown as { types: Record<"null" | "merge", Type> };
const schema = FAILSAFE_SCHEMA.extend({ implicit: [types.null, types.merge] });

/**
 * The first document of a text, with every scalar but null as a string, for a reader that looks up a few known fields.
 * Aliased values are shared, so never walk the result whole. `parseYaml` keeps the lines and comments that edits need,
 * and for a node's manifests takes longer than all the rest of `status`.
 */
export function skimYaml(text: string, source: string): unknown {
  if (Buffer.byteLength(text) > MAX_BYTES) throw new InputError(`${source} is larger than the limit of 1 MiB`);
  requireText(text, source);
  let documents: unknown[];
  try {
    documents = loadAll(text, undefined, { schema, json: true });
  } catch (error) {
    if (!(error instanceof YAMLException)) throw error;
    // Its message quotes the text.
    throw new InputError(`${source}, line ${error.mark.line + 1}: not valid YAML: ${error.reason.slice(0, 100)}`);
  }
  const first = documents.find((document) => document !== null && document !== undefined);
  if (first === undefined) throw new InputError(`${source} is empty`);
  return first;
}
