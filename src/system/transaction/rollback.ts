// Plans the rollback of one change. It is a plan like any other, and passes the same safety check.
import { dirname, join } from "node:path";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { suggestion } from "../../core/base/suggest.ts";
import { anchorsOf, nameAnchor } from "../../core/trust/anchors.ts";
import { linkFaults } from "../../core/trust/links.ts";
import { describeLink, find, locationsOf, type Material, sameContent } from "../../core/trust/model.ts";
import { type FileWrite, type Plan, restartsFor } from "../../core/trust/plan.ts";
import { timeFault } from "../../core/x509/verify.ts";
import type { NodeFiles } from "../host/files.ts";
import { readNode } from "../layouts/discover.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { keyRecordPath } from "../signers/record.ts";
import { backupFolder, hashOf, type Journal, type JournalFile, listChanges } from "./journal.ts";
import { pendingRestarts } from "./pending-restarts.ts";

export interface RollbackPlan extends Plan {
  readonly change: Journal;
  readonly restored: readonly string[];
  readonly kept: readonly { readonly path: string; readonly reason: string }[];
  /** Consumers that never loaded the change, and so need no restart once it is undone. */
  readonly untouched: readonly string[];
}

/** The change of that id or serial number, or else the last one that is still in effect. */
export function changeToUndo(files: NodeFiles, id?: string): Journal {
  const changes = listChanges(files);
  const undone = new Set(changes.map(({ undoes }) => undoes));
  const change = changes.find((each) =>
    id === undefined
      ? each.undoes === undefined && !undone.has(each.id)
      : each.id === id || Number.parseInt(each.id, 10) === Number(id),
  );
  if (!change && id !== undefined) {
    const ids = changes.map((each) => each.id);
    throw new InputError(`there is no backup ${id}`, { fix: ids.length > 0 ? suggestion(id, ids) : undefined });
  }
  if (!change) throw new KubetrustError("there is no change to roll back", { failure: "refused" });
  if (change.command === "rotate-ca") {
    throw new KubetrustError(`change ${change.id} is a step of a CA rotation, which can't be undone by itself`, {
      fix: "until the retire phase, you can undo the whole rotation with: kubetrust rotate-ca --abort",
      failure: "refused",
    });
  }
  if (change.command === "kubelet-serving") {
    throw new KubetrustError(
      `change ${change.id} changed the kubelet's serving certificate settings, which API servers may rely on`,
      {
        fix: "on a control-plane node, run kubetrust kubelet-serving with enable or disable",
        failure: "refused",
      },
    );
  }
  return change;
}

/** `restarted` names consumers that may have loaded the change, though their restart is still pending. */
export function planRollback(
  node: NodeGraph,
  change: Journal,
  now: Date,
  restarted: readonly string[] = [],
): RollbackPlan {
  const files: FileWrite[] = [];
  const materials: Material[] = [];
  const kept: RollbackPlan["kept"][number][] = [];
  for (const name of new Set(change.files.map(({ group }) => group))) {
    const group = change.files.filter((file) => file.group === name);
    const result = restoreGroup(node, change, group, now);
    if (typeof result === "string") kept.push(...group.map(({ path }) => ({ path, reason: result })));
    else {
      files.push(...result.files);
      materials.push(...result.materials);
    }
  }

  const names = materials.map(({ name }) => name);
  const keptPaths = new Set(kept.map(({ path }) => path));
  const stillNew = [...node.materials.values()].filter(({ location }) =>
    keptPaths.has(node.files.realPath(location.path)),
  );
  const needed = restartsFor(
    node,
    stillNew.map(({ name }) => name),
  ).map(({ consumer }) => consumer);
  const untouched = pendingRestarts(node.files)
    .filter((pending) => pending.change === change.id && ![...restarted, ...needed].includes(pending.consumer))
    .map(({ consumer }) => consumer);
  const restarts = restartsFor(node, names).filter(({ consumer }) => !untouched.includes(consumer));
  const reason = `undo the ${change.command} of ${change.time}`;
  return {
    steps: files.length > 0 ? [{ action: "write", materials, files, reason }, ...restarts] : [],
    change,
    restored: files.map(({ path }) => path),
    kept,
    untouched,
  };
}

/** A group's old files with the materials in them, or why they must stay as they are. */
function restoreGroup(
  node: NodeGraph,
  change: Journal,
  group: readonly JournalFile[],
  now: Date,
): string | { files: FileWrite[]; materials: Material[] } {
  const { files } = node;
  const contents = new Map<string, Buffer>();
  for (const { path, before, after, backup, purged } of group) {
    if (purged) return `the backup of ${path} was purged when the CA's key moved to a signer`;
    if (path === files.realPath(keyRecordPath(files)))
      return "it records which signer holds each CA key, and the key files may be gone; to change a URI, use kubetrust repair key-file";
    if (dirname(path) === files.realPath(node.kubelet.manifestsDir))
      return "static-pod manifests are not restored from backups";
    if (hashOf(files.read(path)) !== after) return `${path} has changed since that backup was made`;
    if (!backup) return `${path} did not exist before, and rollback removes nothing`;
    const old = files.read(join(backupFolder(files, change.id), backup));
    if (!old || hashOf(old) !== before) return `the backup of ${path} is missing or damaged`;
    contents.set(path, old);
  }

  const alsoUpdate = change.alsoUpdate?.filter((path) => contents.has(files.realPath(path)));
  const options = { certDir: node.options.certDir, alsoUpdate };
  let [current, old] = [node, node];
  try {
    [current, old] = [readNode(files, options), readNode(files.with(contents), options)];
  } catch (error) {
    if (error instanceof InputError) return "its old credential is not trusted by this cluster";
    throw error;
  }
  const damage = old.damage.find(({ message }) => !current.damage.some((each) => each.message === message));
  if (damage) return `it was damaged: ${damage.message}`;
  const materials = [...old.materials.values()].filter(
    (each) =>
      locationsOf(each).some(({ path }) => contents.has(files.realPath(path))) &&
      !sameContent(each, current.materials.get(each.name)),
  );
  return (
    materials.map((each) => credentialError(old, each, now)).find(Boolean) ??
    retiredCaError(old, current, change) ??
    brokenLinkError(old, current, now) ?? {
      files: group.map(({ path, group, user }) => ({ path, group, user, content: contents.get(path) })),
      materials,
    }
  );
}

function credentialError(old: NodeGraph, material: Material, now: Date): string | undefined {
  if (material.kind !== "credential") return undefined;
  const { certificate, key, name, renewer } = material;
  const fault = timeFault(certificate, now);
  if (fault) return `the old ${name} is not valid: ${fault.message}`;
  if (key && !certificate.matchesKey(key)) return `the old ${name} does not match its key`;
  const authority = find(old, "authority", material.authority);
  const isOurs = authority && (renewer === "kubetrust" || renewer === "kubelet");
  return isOurs && !certificate.isSignedBy(authority.certificate)
    ? `the old ${name} is not signed by the current ${authority.name}`
    : undefined;
}

/** A CA that the node trusts nowhere may be one that a later rotation has retired. */
function retiredCaError(old: NodeGraph, current: NodeGraph, change: Journal): string | undefined {
  const trusted = new Set(anchorsOf(current).map(({ keyId }) => keyId));
  const returning = anchorsOf(old).find(({ keyId }) => !trusted.has(keyId));
  if (!returning) return undefined;
  const changes = listChanges(current.files);
  const later = changes.slice(
    0,
    changes.findIndex(({ id }) => id === change.id),
  );
  const isRotated = later.some(({ command }) => command === "rotate-ca");
  return isRotated ? `it would trust ${nameAnchor(returning)} again, and CAs have been rotated since` : undefined;
}

function brokenLinkError(old: NodeGraph, current: NodeGraph, now: Date): string | undefined {
  const working = new Set(
    current.links.filter((link) => linkFaults(current, link, now).length === 0).map(describeLink),
  );
  for (const link of old.links.filter((each) => working.has(describeLink(each)))) {
    const [fault] = linkFaults(old, link, now);
    if (fault) return `${describeLink(link)}, but ${fault.message}`;
  }
  return undefined;
}
