// Decides what is stored when a CK8sControlPlane with the merge label is created or updated.
//
// The provider replaces every machine whose CK8sConfig differs from the control plane's `spec.spec`. So the swap is
// made or undone only before the provider starts, and from then on each apply must lead to the spec that is stored.
import { isDeepStrictEqual } from "node:util";
import { InputError } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { type Layer, readConfig, settingsOf } from "./config/config.ts";
import { CONFIG_KEY, hasBooted } from "./config/provider.ts";
import {
  annotationOf,
  bootstrapConfigOf,
  type ConfigSource,
  formatRecord,
  intactRecordOf,
  isSwapped,
  MERGE_LABEL,
  mergedSecretName,
  RECORD_ANNOTATION,
  recordOf,
  sourceOf,
} from "./config/swap.ts";
import { checkSource, INLINE_SOURCE } from "./inline.ts";
import { withSortedNames } from "./snap.ts";

/** The provider adds its finalizer in a write of its own, before it makes a CA or a machine. */
const PROVIDER_FINALIZER: string = "ck8s.controlplane.cluster.x-k8s.io";
const LONGEST_NAME: number = 253;

/** What to store. Undefined removes the field or the annotation. */
export interface Admitted {
  readonly bootstrapConfig: unknown;
  readonly record: string | undefined;
  readonly warnings: readonly string[];
  /** Whether this write is the one that points the control plane at the merged Secret. */
  readonly claimsSecret?: boolean;
}

export const NOT_MERGED: string =
  "the provider had started on this control plane before kubetrust saw it, so its bootstrapConfig is not merged: " +
  "changing the spec would replace its machines";

const labelOf = (controlPlane: unknown): unknown => valueAt(controlPlane, "metadata", "labels", MERGE_LABEL);

/** `kubectl replace` drops the finalizer and `clusterctl move` drops the status, so either one counts. */
export function hasStarted(controlPlane: unknown): boolean {
  return (
    listAt(controlPlane, "metadata", "finalizers").includes(PROVIDER_FINALIZER) ||
    ["observedGeneration", "replicas", "initialized"].some((field) => valueAt(controlPlane, "status", field))
  );
}

/**
 * Throws an `InputError` to refuse the write. `old` is undefined for a creation. `hasMachines` tells of a start that
 * `old` no longer shows.
 */
export function admit(object: unknown, old: unknown, hasMachines: boolean = false): Admitted {
  // A control plane that is moved or restored arrives with machines, and must arrive as it left.
  if (old === undefined && hasStarted(object)) return asWritten(object, ...unmergedWarnings(object));
  const label: unknown = labelOf(object);
  if (label !== labelOf(old) && label !== undefined && label !== "true" && label !== "false")
    throw new InputError(`the label ${MERGE_LABEL} must be "true" or "false"`);
  if (!hasStarted(old) && !hasMachines) return label === "true" ? swapBeforeStart(object, old) : undoSwap(object, old);
  if (!isSwapped(old)) return leaveUnmerged(object, old);
  return label === "true" ? keepSwap(object, old) : releaseSwap(object, old);
}

function asWritten(object: unknown, ...warnings: readonly string[]): Admitted {
  return { bootstrapConfig: bootstrapConfigOf(object), record: annotationOf(object, RECORD_ANNOTATION), warnings };
}

function unmergedWarnings(object: unknown): string[] {
  return labelOf(object) === "true" && sourceOf(object) && !isSwapped(object) ? [NOT_MERGED] : [];
}

/** The config that the user means. A write that leaves the swap in place means the recorded one. */
function wantedSource(object: unknown, old: unknown): ConfigSource | undefined {
  return isSwapped(object) ? (recordOf(object) ?? intactRecordOf(old)) : sourceOf(object);
}

function swapBeforeStart(object: unknown, old: unknown): Admitted {
  const source: ConfigSource | undefined = wantedSource(object, old);
  const name: string = mergedSecretName(object);
  if (!source && !isSwapped(object)) return { ...asWritten(object), record: undefined };
  if (!source) {
    throw new InputError(`bootstrapConfig.contentFrom names ${name}, which is the Secret that kubetrust writes`, {
      fix: "give your own settings in bootstrapConfig.content, or in a Secret of another name",
    });
  }
  if (!stringAt(object, "metadata", "name") || name.length > LONGEST_NAME) {
    throw new InputError("the merged Secret is named after the control plane, whose name is missing or too long", {
      fix: `set metadata.name to at most ${LONGEST_NAME - mergedSecretName(undefined).length} characters`,
    });
  }
  return {
    bootstrapConfig: { contentFrom: { secret: { name, key: CONFIG_KEY } } },
    record: formatRecord(source),
    warnings: checkSource(source, object),
    claimsSecret: !isSwapped(old),
  };
}

/** Without the label nothing writes the merged Secret, so the provider gets the user's own config back. */
function undoSwap(object: unknown, old: unknown): Admitted {
  if (!isSwapped(old)) return asWritten(object);
  return { bootstrapConfig: wantedSource(object, old), record: undefined, warnings: [] };
}

function leaveUnmerged(object: unknown, old: unknown): Admitted {
  const isChanged: boolean = !isDeepStrictEqual(bootstrapConfigOf(object), bootstrapConfigOf(old));
  if (isChanged && hasBooted(old) && labelOf(object) === "true") {
    throw new InputError(
      "the cluster has booted, so a change to bootstrapConfig would replace every control-plane machine and change no setting",
      { fix: `undo the change; or remove the label ${MERGE_LABEL} to make the change anyway` },
    );
  }
  return asWritten(object, ...unmergedWarnings(object));
}

function keepSwap(object: unknown, old: unknown): Admitted {
  const stored: Admitted = asWritten(old);
  if (isDeepStrictEqual(asWritten(object), stored)) return stored;
  const wanted: ConfigSource | undefined = wantedSource(object, old);
  // With no record left, the user's config is not known. It must not be taken for an empty one.
  if (!wanted && isSwapped(object)) return { ...stored, record: undefined };
  const source: ConfigSource = wanted ?? { content: "" };
  const recorded: ConfigSource | undefined = intactRecordOf(old);
  if (isDeepStrictEqual(source, recorded)) return stored;
  if (hasBooted(old) && recorded) {
    const change: string | undefined = describeChange(recorded, source);
    if (!change) return stored;
    throw new InputError(`${change}, but the cluster has booted, and does not read this config again`, {
      fix: "undo the change, and make it in the running cluster, with `k8s set` or the control plane's other fields",
    });
  }
  const late: string =
    "if the first machine has its bootstrap data already, delete that Machine for this config to take effect";
  const warnings: string[] = [...checkSource(source, object), ...(hasBooted(old) ? [] : [late])];
  return { ...stored, record: formatRecord(source), warnings };
}

/** The webhook does not see a control plane without the label, so this is its last chance to keep the spec. */
function releaseSwap(object: unknown, old: unknown): Admitted {
  const kept: string = `bootstrapConfig: ${JSON.stringify(bootstrapConfigOf(old))}`;
  if (!isDeepStrictEqual(bootstrapConfigOf(object), bootstrapConfigOf(old))) {
    throw new InputError(
      `without the label ${MERGE_LABEL}, this bootstrapConfig would replace every control-plane machine`,
      { fix: `keep the label, or write ${kept}` },
    );
  }
  if (labelOf(old) !== "true") return asWritten(object);
  return asWritten(object, `without the label, a manifest replaces every control-plane machine unless it has ${kept}`);
}

/** Names the first setting that differs, and never its value. Comments, order and style are no difference. */
function describeChange(before: ConfigSource, after: ConfigSource): string | undefined {
  if (!("content" in before && "content" in after)) return "bootstrapConfig has another source";
  const read = (text: string): Layer => readConfig({ text, source: INLINE_SOURCE });
  const valuesOf = ({ config }: Layer): Map<string, string> =>
    new Map(
      settingsOf(withSortedNames(config)).map(({ path, value }) => [JSON.stringify(path), JSON.stringify(value)]),
    );
  const layer: Layer = read(after.content);
  const was: Map<string, string> = valuesOf(read(before.content));
  const is: Map<string, string> = valuesOf(layer);
  const key: string | undefined = [...is.keys(), ...was.keys()].find((each) => was.get(each) !== is.get(each));
  if (key === undefined) return undefined;
  const path: string[] = JSON.parse(key);
  const name: string = path.join(".").slice(0, 200);
  return is.has(key) ? `${layer.where(path)}: ${name} is changed` : `${INLINE_SOURCE}: ${name} is removed`;
}
