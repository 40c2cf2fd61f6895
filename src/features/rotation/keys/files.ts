// The files that say where a CA's key is: the key's own file, and the node's record of the keys in signers.
import { KubetrustError } from "../../../core/base/errors.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { type Authority, find, locationsOf } from "../../../core/trust/model.ts";
import type { FileWrite, Step } from "../../../core/trust/plan.ts";
import { keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { keyRecordWrite } from "../../../system/signers/record.ts";
import {
  containsCa,
  isInSigner,
  type Rotation,
  STAGE_RULES,
  type Stage,
  type Succession,
  usesSigner,
} from "../plan/model.ts";

type RecordEntry = readonly [keyId: string, uri: string | undefined];

/** Those of the writes that would change a file. */
export function changed({ files }: NodeGraph, writes: readonly FileWrite[]): FileWrite[] {
  const unique = [...new Map(writes.map((write) => [write.path, write])).values()];
  return unique.filter(({ path, content }) => files.readText(path) !== content);
}

/** Adds files to the last write of `steps`, so that they change in its transaction, or else to a write of their own. */
export function withFiles(steps: readonly Step[], files: readonly FileWrite[]): Step[] {
  if (files.length === 0) return [...steps];
  const write = steps.findLast((step) => step.action === "write");
  if (!write) return [{ action: "write", materials: [], files, reason: "they must match the signing CA" }, ...steps];
  return steps.map((step) => (step === write ? { ...write, files: [...(write.files ?? []), ...files] } : step));
}

/** Adds the record of the stage's signers, and removes the key file of each CA that a signer's key replaces. */
export function withKeyFiles(node: NodeGraph, rotation: Rotation, stage: Stage, steps: readonly Step[]): Step[] {
  const own = rotation.authorities.filter((each) => usesSigner(each) && !each.isBorrowed);
  const entries = own.flatMap((succession) => recordEntries(node, succession, stage));
  const record = entries.length > 0 ? [keyRecordWrite(node.files, entries)] : [];
  const removals = own.flatMap((succession) => keyRemoval(node, succession, stage));
  return withFiles(steps, changed(node, [...record, ...removals]));
}

/** The old key stays in the record, which so shows that a setting that still names it is out of date. */
function recordEntries(node: NodeGraph, { name, old, next }: Succession, stage: Stage): RecordEntry[] {
  const entriesOf = (...generations: (typeof old)[]): RecordEntry[] =>
    generations.flatMap(({ certificate, signer }) => (signer?.uri ? [[certificate.keyId, signer.uri] as const] : []));
  if (STAGE_RULES[stage].signer === "next") return entriesOf(old, next);
  const authority = find(node, "authority", name);
  const signsAlready = authority && canSign(authority) && containsCa([authority.certificate], old);
  const isKnown = signsAlready && authority.signer?.uri === old.signer?.uri;
  return [...(isKnown ? [] : entriesOf(old)), [next.certificate.keyId, undefined]];
}

/** The rotation's state holds that key until the end, for an abort. */
function keyRemoval(node: NodeGraph, succession: Succession, stage: Stage): FileWrite[] {
  const [{ files }, { signer, other }] = [node, STAGE_RULES[stage]];
  const authority = find(node, "authority", succession.name);
  if (!authority || !isInSigner(succession[signer])) return [];
  const { path } = authority.keyLocation;
  const isReplaced = privateKeysIn(files.read(path) ?? "").some(
    (key) => keyId(key) === succession[other].certificate.keyId,
  );
  return isReplaced ? [{ path, content: undefined, group: files.realPath(authority.location.path) }] : [];
}

/** A key's file may also hold the CA's certificate, or be the service-account key. No signer replaces it there. */
export function requireNoOtherUse({ files, materials }: NodeGraph, { name, keyLocation }: Authority): void {
  const keyPath = files.realPath(keyLocation.path);
  const other = [...materials.values()].find((each) =>
    (each.kind === "authority" ? [each.location] : locationsOf(each)).some(
      ({ path }) => files.realPath(path) === keyPath,
    ),
  );
  if (!other) return;
  const use = other.name === name ? "its certificate" : other.name;
  throw new KubetrustError(`${keyLocation.path} can't be removed: besides the key of ${name}, it holds ${use}`, {
    fix: `nothing was changed; give ${use} a file of its own first`,
    failure: "would-break-trust",
  });
}
