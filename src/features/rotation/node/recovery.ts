// Recovers a node whose files are in the middle of a rotation that no state matches. The files show its progress. Only
// the user can choose the direction, by naming the CA to retire.

import { createHash, type KeyObject } from "node:crypto";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { type Anchor, anchorsOf, nameAnchor, shortId } from "../../../core/trust/anchors.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import { keyId, privateKeysIn } from "../../../core/x509/key.ts";
import { ROTATION_STATE, statePath } from "../../../system/host/state-folder.ts";
import { clientTrustOf } from "../../../system/layouts/client-trust.ts";
import { hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { backupFolder, backupIds } from "../../../system/transaction/journal.ts";
import { signsFrom } from "../etcd/part.ts";
import { keyIdsOf, matchesKeyId } from "../plan/anchors.ts";
import {
  abortLeakWarning,
  containsCa,
  type Generation,
  type Rotation,
  type Succession,
  targetsOf,
} from "../plan/model.ts";
import { fitsStage, positionsOf, STAGE_AT } from "../plan/position.ts";
import { ETCD_CA, TOKEN_KEY } from "../plan/targets.ts";
import { markPath } from "./mark.ts";
import { casInAuthorityFile, stateOf } from "./start.ts";
import { type RotationState, setAsideStates } from "./state.ts";

type Side = "old" | "next";

/** By key id, the signing keys on the node, and those in its state folder. */
function keysOnNode(node: NodeGraph): Map<string, KeyObject> {
  const { files } = node;
  const backups = backupIds(files).map((id) => backupFolder(files, id));
  const stored = [
    statePath(files, ROTATION_STATE),
    ...setAsideStates(files),
    ...backups.flatMap((folder) => files.list(folder).map((name) => `${folder}/${name}`)),
  ];
  const keys = [
    ...stored.flatMap((path) => privateKeysIn(files.read(path) ?? "")),
    ...allOf(node, "authority").flatMap(({ key }) => key ?? []),
    ...allOf(node, "token-keys").flatMap((each) => each.keys.filter(({ type }) => type === "private")),
  ];
  return new Map(keys.map((key) => [keyId(key), key]));
}

function withKeys(node: NodeGraph, rotation: Rotation): Rotation {
  const keys = signsFrom(node, ETCD_CA) ? keysOnNode(node) : new Map<string, KeyObject>();
  const keyed = (generation: Generation): Generation => ({
    ...generation,
    key: keys.get(generation.certificate.keyId),
    signer:
      generation.signer ??
      allOf(node, "authority").find(({ certificate }) => containsCa([certificate], generation))?.signer,
  });
  const found = (key: KeyObject): KeyObject => keys.get(keyId(key)) ?? key;
  const { authorities, tokens } = rotation;
  return {
    ...rotation,
    authorities: authorities.map(({ name, old, next }) => ({
      name,
      old: keyed(old),
      next: keyed(next),
      ...(name === ETCD_CA && hasExternalEtcd(node) && !canSign(find(node, "authority", name)) && { isBorrowed: true }),
    })),
    tokens: tokens && { old: found(tokens.old), next: found(tokens.next) },
  };
}

/** Why the node can't end up with only one side of the rotation, whose keys `withKeys` has looked for. */
function obstacleTo(node: NodeGraph, rotation: Rotation, kept: Side): string | undefined {
  const positions = positionsOf(node, rotation);
  if (kept === "old" && positions.some(({ position }) => position === "after")) return "the old CA is already retired";
  if (!signsFrom(node, ETCD_CA)) return undefined;
  const signsAlready = (name: string): boolean =>
    positions.some((each) => each.name === name && ["switched", "after"].includes(each.position) === (kept === "next"));
  const keyless = [
    ...rotation.authorities.filter((each) => !canSign(each[kept])).map(({ name }) => name),
    ...(rotation.tokens && rotation.tokens[kept].type !== "private" ? [TOKEN_KEY] : []),
  ].find((name) => !signsAlready(name));
  return keyless && `the key of the ${kept === "old" ? "old" : "new"} ${keyless} is not on this node`;
}

function firstAnchor(rotation: Rotation, side: Side): Pick<Anchor, "keyId" | "certificate"> {
  return { keyId: keyIdsOf(rotation, side)[0] ?? "", certificate: rotation.authorities[0]?.[side].certificate };
}

/** The commands that end a rotation, limited to those that can work on this node. */
function recoveryCommands(node: NodeGraph, rotation: Rotation): string {
  const command = (side: Side): string => `kubetrust rotate-ca --retire ${shortId(firstAnchor(rotation, side).keyId)}`;
  const [forward, back] = [obstacleTo(node, rotation, "next"), obstacleTo(node, rotation, "old")];
  return [
    forward
      ? `${forward}, so it can continue only with another control-plane node's export, given to --from`
      : `to finish it, retire the old CA: ${command("old")}`,
    ...(back ? [] : [`to go back, retire the new CA: ${command("next")}${abortLeakWarning(rotation)}`]),
  ].join("; ");
}

/** The error for a node whose files are in the middle of `rotation` without a matching state. */
export function untrackedRotationError(node: NodeGraph, rotation: Rotation, cause: string): KubetrustError {
  const [old, next] = [firstAnchor(rotation, "old"), firstAnchor(rotation, "next")].map(nameAnchor);
  const what = `${targetsOf(rotation).join(", ")} from ${old} to ${next}`;
  return new KubetrustError(`this node is in the middle of rotating ${what}, but ${cause}`, {
    fix: recoveryCommands(node, withKeys(node, rotation)),
    failure: "rotation-in-progress",
  });
}

/** Builds a rotation that retires the named CAs and keys, for files that have neither a state nor a marker. */
function rotationFrom(node: NodeGraph, ids: readonly string[]): Rotation {
  const named = ids.map((id) => {
    const [anchor, duplicate] = anchorsOf(node).filter((each) => matchesKeyId(each.keyId, [id]));
    if (anchor && !duplicate) return anchor;
    throw new InputError(`${duplicate ? "more than one" : "no"} CA or key that this node trusts has the key id ${id}`, {
      fix: "list them with: kubetrust rotate-ca --status",
    });
  });
  const authorities = named.flatMap((anchor) => (anchor.certificate ? [successionFrom(node, anchor)] : []));
  const tokens = named.filter(({ certificate }) => !certificate).map((anchor) => tokensFrom(node, anchor));
  if (tokens.length > 1 || new Set(authorities.map(({ name }) => name)).size < authorities.length)
    throw new InputError("--retire takes one CA of each kind at a time");
  const order = allOf(node, "authority").map(({ name }) => name);
  authorities.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
  // Every node of a cluster derives the same id.
  const digest = createHash("sha256").update(
    named
      .map((each) => each.keyId)
      .sort()
      .join(),
  );
  return {
    id: `retire-${shortId(digest.digest("hex"))}`,
    compromised: false,
    signedProgress: true,
    authorities,
    tokens: tokens[0],
  };
}

function onlyOther<T>(others: readonly T[], anchor: Anchor): T {
  const [other, ...more] = others;
  if (other !== undefined && more.length === 0) return other;
  throw new InputError(
    `${nameAnchor(anchor)} is the current signer, and there is not exactly one other trusted CA or key to replace it`,
    {
      fix: "to replace it with a new one, run kubetrust rotate-ca without --retire",
    },
  );
}

function successionFrom(node: NodeGraph, anchor: Anchor): Succession {
  const isAnchor = (certificate: { keyId: string }): boolean => certificate.keyId === anchor.keyId;
  const [authorities, stores] = [allOf(node, "authority"), allOf(node, "bundle")];
  const sharesStore = (authority: Generation): boolean =>
    stores.some(({ certificates }) => certificates.some(isAnchor) && containsCa(certificates, authority));
  const authority = authorities.find(({ certificate }) => isAnchor(certificate)) ?? authorities.find(sharesStore);
  if (!authority || !anchor.certificate)
    throw new InputError(`${nameAnchor(anchor)} shares no trust store with one of the cluster's CAs`);
  const { name } = authority;
  if (!isAnchor(authority.certificate))
    return { name, old: { certificate: anchor.certificate, chain: [] }, next: authority };
  const others = casInAuthorityFile(node, authority).filter(
    (each) => !isAnchor(each) && !authority.chain.includes(each),
  );
  return { name, old: authority, next: { certificate: onlyOther(others, anchor), chain: [] } };
}

function tokensFrom(node: NodeGraph, anchor: Anchor): NonNullable<Rotation["tokens"]> {
  const keys = allOf(node, "token-keys").flatMap((each) => each.keys);
  const [named, others] = [true, false].map((is) => keys.filter((key) => (keyId(key) === anchor.keyId) === is));
  const [old] = named ?? [];
  if (!old || !others) throw new InputError(`${nameAnchor(anchor)} is not on this node`);
  return { old, next: others.find(({ type }) => type === "private") ?? onlyOther(others, anchor) };
}

export interface Retirement {
  readonly state: RotationState;
  /** The named CAs are the rotation's new ones. */
  readonly abort: boolean;
}

/** Whether the ids name a rotation's new CAs, and so ask for an abort. Throws if they name neither side. */
export function namesNewCas(rotation: Rotation, ids: readonly string[]): boolean {
  const names = (side: Side): boolean =>
    ids.every((id) => keyIdsOf(rotation, side).some((each) => matchesKeyId(each, [id])));
  if (names("old") || names("next")) return names("next");
  const [old, next] = [firstAnchor(rotation, "old"), firstAnchor(rotation, "next")].map(nameAnchor);
  throw new InputError(`rotation ${rotation.id} must finish first: retire either its old ${old}, or its new ${next}`);
}

/**
 * The state from which the named CAs are retired. `untracked` is the rotation that the files are in, if that is known.
 */
export function planRetirement(
  node: NodeGraph,
  untracked: Rotation | undefined,
  ids: readonly string[],
  compromised: boolean,
): Retirement {
  const found = withKeys(node, untracked ?? rotationFrom(node, ids));
  const abort = namesNewCas(found, ids);
  const rotation = { ...found, compromised: found.compromised || (compromised && !abort) };
  const obstacle = obstacleTo(node, rotation, abort ? "old" : "next");
  if (obstacle)
    throw new KubetrustError(`cannot retire that CA: ${obstacle}`, {
      fix: recoveryCommands(node, rotation),
      failure: "refused",
    });
  const positions = positionsOf(node, rotation);
  const stage = positions
    .flatMap(({ position }) => STAGE_AT[position] ?? [])
    .find((each) => positions.every((position) => fitsStage(position, each, false)));
  if (!stage) {
    throw new KubetrustError(`the files of ${targetsOf(rotation).join(", ")} are not at the same phase`, {
      fix: untracked ? untrackedRotationFix(node) : "retire one CA at a time",
      failure: "refused",
    });
  }
  if (!untracked && stage === "switch") requireNoNewClients(node, rotation);
  return { abort, state: { ...stateOf(node, rotation), stage, recovered: true } };
}

/** `switch` puts both CAs in every trust store. That must not admit new clients of a CA that is to be retired. */
function requireNoNewClients(node: NodeGraph, { authorities }: Rotation): void {
  for (const { name, old, next } of authorities) {
    const store = clientTrustOf(node).find(
      ({ bundle }) => containsCa(bundle.certificates, next) && !containsCa(bundle.certificates, old),
    );
    if (!store) continue;
    const { certificate } = old;
    const anchor = nameAnchor({ keyId: certificate.keyId, certificate });
    throw new KubetrustError(
      `cannot retire ${anchor} this way: meanwhile, ${store.bundle.location.path} would accept its clients`,
      {
        fix: `drop it in a rotation: kubetrust rotate-ca ${name} --drop-ca ${shortId(certificate.keyId)}`,
        failure: "would-break-trust",
      },
    );
  }
}

function untrackedRotationFix(node: NodeGraph): string {
  const paths = [statePath(node.files, ROTATION_STATE), markPath(node)];
  return `move ${paths.join(" and ")} to a safe place, then retire one CA at a time; kubetrust rotate-ca --status lists them`;
}
