// How the first node enters a rotation: it makes the new CAs.

import type { KeyObject } from "node:crypto";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { type Authority, allOf, find } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { generateKey, keyId, successorType } from "../../../core/x509/key.ts";
import { clusterTrust } from "../../../system/layouts/cluster-trust.ts";
import { hasEtcdMember, hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { tokenSignerOf } from "../../../system/layouts/machine.ts";
import { requireRotatableMember } from "../etcd/part.ts";
import { requireNoOtherUse } from "../keys/files.ts";
import { IN_FILE, newSigner, placeKeyFix, unplacedKeyError } from "../keys/new-keys.ts";
import { waitingKeyFor, waitingKeysFolder } from "../keys/requests.ts";
import { containsCa, isInSigner, type Rotation, type Succession, usesSigner } from "../plan/model.ts";
import { createSuccessorCa, type SuccessionRequest, type SuppliedAuthority } from "../plan/succession.ts";
import { CLUSTER_CA, ETCD_CA, TARGETS, TOKEN_KEY } from "../plan/targets.ts";
import type { RotationState } from "./state.ts";

/** Returns the targets in a fixed order. An empty list means the cluster CA. */
export function parseTargets(typed: readonly string[], known: readonly string[] = TARGETS): string[] {
  const names = typed.flatMap((list) => list.split(","));
  const unknown = names.find((name) => name !== "all" && !known.includes(name));
  if (unknown !== undefined) throw new InputError(`cannot rotate "${unknown}"`, { fix: suggestion(unknown, known) });
  return names.length === 0 ? [CLUSTER_CA] : known.filter((name) => names.includes(name) || names.includes("all"));
}

export function authorityOf(node: NodeGraph, name: string): Authority {
  const damage = node.damage.find((each) => each.name === name);
  if (damage) throw new KubetrustError(damage.message, { fix: damage.fix, failure: "damaged" });
  const authority = find(node, "authority", name);
  if (!authority) throw new InputError(`this node has no ${name}`);
  return authority;
}

/** What the user says about one new CA. By default, it is self-signed and its key is a new file. */
export interface NewCa {
  /** A key in a signer, or `file`. */
  readonly keyUri?: string | undefined;
  readonly brought?: SuppliedAuthority | undefined;
}

export interface RotationRequest extends Omit<SuccessionRequest, "crossSign" | "signer"> {
  /** By the CA's name. `brought` is short for the entry of a rotation's only CA. */
  readonly newCas?: Readonly<Record<string, NewCa>> | undefined;
  /** No key is made in a signer. If one would have been, the result can only be shown. */
  readonly isPreview?: boolean | undefined;
  readonly id: string;
  readonly targets: readonly string[];
  readonly compromised: boolean;
  /** Allows a supplied CA that is also an issuer of a named serving certificate. */
  readonly allowClientCa?: boolean | undefined;
}

/** Makes the new keys, and drafts of the new CAs. `signSuccessors` completes those. */
export async function newRotation(node: NodeGraph, request: RotationRequest): Promise<RotationState> {
  const { id, targets, compromised, brought, newCas = {} } = request;
  if (!node.apiServer && hasEtcdMember(node) && targets.join() !== ETCD_CA) {
    throw new InputError(`this host runs etcd and no API server, so only a rotation of ${ETCD_CA} can start here`, {
      fix: `kubetrust rotate-ca ${ETCD_CA}`,
    });
  }
  if (targets.includes(ETCD_CA) && node.apiServer && node.materials.has(ETCD_CA) && !hasEtcdMember(node)) {
    throw new KubetrustError(`etcd is external, so a rotation of ${ETCD_CA} starts on the host of an etcd member`, {
      fix: "start it there, and join it here with --from FILE; or name the others: kubetrust rotate-ca ca front-proxy-ca sa",
      failure: "refused",
    });
  }
  if (!node.apiServer && !hasEtcdMember(node)) {
    throw new KubetrustError("a rotation starts on a control-plane node", {
      fix: "start it there, and join it here with: kubetrust rotate-ca --from FILE",
      failure: "refused",
    });
  }
  requireCorrectClock(node, request.now);
  const names = targets.filter((name) => name !== TOKEN_KEY);
  requireTargeted(Object.keys(newCas), names);
  const wanted = names.map((name) => {
    const newCa = { brought, ...newCas[name] };
    return { old: rotatableAuthority(node, name, newCa.brought !== undefined), newCa };
  });
  if (brought && names.length !== 1) throw new InputError("--new-cert replaces one CA at a time");
  const unplaced = wanted.find(({ old, newCa }) => old.signer && !newCa.keyUri && !newCa.brought)?.old;
  if (unplaced) throw unplacedKeyError(unplaced, placeKeyFix(unplaced.name));
  requireDistinct(names, (name) => (newCas[name]?.keyUri === IN_FILE ? undefined : newCas[name]?.keyUri));
  const old = targets.includes(TOKEN_KEY) ? tokenKeyOf(node) : undefined;
  // A token is asked for one thing at a time.
  const successors: (SuccessionRequest & { readonly old: Authority })[] = [];
  for (const { old, newCa } of wanted) {
    const crossSign = old.name === CLUSTER_CA && !compromised;
    successors.push({ ...request, ...(await keyOf(node, old, newCa, request)), old, crossSign });
  }
  const [authorities, next] = await Promise.all([
    Promise.all(successors.map((each) => createSuccessorCa(each.old, each))),
    old && generateKey(request.keyType ?? successorType(old)),
  ]);
  requireDistinct(names, (_, index) => authorities[index]?.next.certificate.keyId);
  for (const [index, each] of authorities.entries()) {
    if (successors[index]?.brought) requireDedicatedCa(node, each, request.allowClientCa ?? false);
    requireFitForSigner(node, each);
  }
  const notCrossSigned = authorities.find((each) => each.notCrossSigned)?.notCrossSigned;
  if (next) node.layout.requireUsableTokenKey?.(next, node.pods.get("kube-apiserver")?.version);
  const tokens = old && next && { old, next };
  return { ...stateOf(node, { id, compromised, signedProgress: true, authorities, tokens }), notCrossSigned };
}

/** Throws if a new key or certificate is given for a CA that is not rotated. */
export function requireTargeted(named: readonly string[], targets: readonly string[]): void {
  const stray = named.find((name) => !targets.includes(name));
  if (stray === undefined) return;
  throw new InputError(`a new key is given for ${stray}, which is not among the CAs to rotate`, {
    fix: `name each CA to rotate, as in: kubetrust rotate-ca ${named.join(" ")}`,
  });
}

function requireDistinct(names: readonly string[], keyOf: (name: string, index: number) => string | undefined): void {
  const keys = names.map(keyOf);
  const second = keys.findIndex((key, index) => key !== undefined && keys.indexOf(key) < index);
  if (second < 0) return;
  throw new InputError(`the new ${names[keys.indexOf(keys[second])]} and ${names[second]} would have the same key`, {
    fix: "give each CA a key of its own",
  });
}

/** The key of a new CA, unless that is to be generated here. */
async function keyOf(
  node: NodeGraph,
  old: Authority,
  { keyUri, brought }: NewCa,
  { keyType, isPreview }: RotationRequest,
): Promise<Pick<SuccessionRequest, "brought" | "signer">> {
  if (keyUri !== undefined && keyUri !== IN_FILE) {
    if (brought?.key) throw new InputError("--new-key and --new-ca-key both give the new key");
    const ifMissing = brought ? "refuse" : isPreview ? "preview" : "create";
    return { brought, signer: await newSigner(node, old, keyUri, { keyType, ifMissing }) };
  }
  if (!brought || brought.key) return { brought };
  const key = waitingKeyFor(node.files, brought.certificates);
  if (key) return { brought: { ...brought, key } };
  throw new InputError(`the key for ${brought.source} is not given, and is not in ${waitingKeysFolder(node.files)}`, {
    fix: "put it there; or give its file with --new-key, or its URI with --new-ca-key (keyURI in a CARotation)",
  });
}

/**
 * Throws if this node can't do without the CA's key file. That file must hold nothing else in use. And without it, only
 * its place in the CA's file tells which CA signs: it is the first that has signed no other.
 */
export function requireFitForSigner(node: NodeGraph, succession: Succession): void {
  const { name, old, next } = succession;
  if (!usesSigner(succession) || succession.isBorrowed) return;
  const authority = authorityOf(node, name);
  if (authority.key && isInSigner(next)) requireNoOtherUse(node, authority);
  const [first] = casInAuthorityFile(node, authority);
  if (first && !containsCa([first], old) && !containsCa([first], next)) {
    throw new InputError(
      `${name} is not the first certificate in ${authority.location.path}, as a CA in a signer must be`,
      {
        fix: "move it to the top of that file",
      },
    );
  }
  if (old.signer && next.certificate.isSignedBy(old.certificate)) {
    throw new InputError(
      `the current ${name} has signed the new one, and without a key file kubetrust can't tell the two apart`,
      {
        fix: "have another CA sign the new one",
      },
    );
  }
}

/** All the CAs in an authority's own file. */
export function casInAuthorityFile(node: NodeGraph, { location }: Authority): readonly Certificate[] {
  return allOf(node, "bundle").find((bundle) => bundle.location.path === location.path)?.certificates ?? [];
}

export function stateOf(node: NodeGraph, rotation: Rotation): RotationState {
  const { certDir, caKeys = {}, alsoUpdate = [] } = node.options;
  const paths = alsoUpdate.map((path) => node.files.nodePath(path));
  return {
    rotation,
    stage: "prepare",
    running: [],
    certDir: certDir && node.certDir,
    caKeys: Object.keys(caKeys).length > 0 ? caKeys : undefined,
    alsoUpdate: paths,
    marked: true,
  };
}

export function rotatableAuthority(node: NodeGraph, name: string, isSupplied: boolean): Authority {
  const authority = authorityOf(node, name);
  const duplicate = allOf(node, "authority").find(
    (each) => each !== authority && each.certificate.keyId === authority.certificate.keyId,
  );
  if (duplicate)
    throw new KubetrustError(`${name} and ${duplicate.name} are the same CA, so neither can be rotated by itself`, {
      failure: "unsupported-layout",
    });
  if (canSign(authority)) requireOnePurpose(node, name, authority.certificate.publicKey);
  if (name === ETCD_CA) requireRotatableMember(node);
  if (!canSign(authority) && !isSupplied) {
    throw new KubetrustError(`${name} is external: ${authority.keyLocation.path} is not on this node`, {
      fix: `${name === ETCD_CA && hasExternalEtcd(node) ? "start on the host that has that key; or, " : ""}to put a CA with its key here, give it with --new-cert and --new-key; if its key is in a signer, add --ca-key ${name}=URI`,
      failure: "ca-unusable",
    });
  }
  return authority;
}

export function tokenKeyOf(node: NodeGraph): KeyObject {
  const signer = tokenSignerOf(node);
  if (signer) {
    throw new KubetrustError(
      `the signer at ${signer} holds the keys of service-account tokens, so ${TOKEN_KEY} is not in use`,
      {
        fix: `rotate those keys in that signer, and name the others here: kubetrust rotate-ca ${TARGETS.filter((name) => name !== TOKEN_KEY).join(" ")}`,
        failure: "unsupported-layout",
      },
    );
  }
  const keys = allOf(node, "token-keys").flatMap((each) => each.keys);
  const [key, ...others] = keys.filter(({ type }) => type === "private");
  if (!key) throw new KubetrustError("this node has no readable service-account signing key", { failure: "damaged" });
  if (others.some((other) => keyId(other) !== keyId(key)))
    throw new KubetrustError("this node signs tokens with two different keys", { failure: "unsupported-layout" });
  if (!keys.some((each) => each.type === "public" && keyId(each) === keyId(key))) {
    throw new KubetrustError(
      "the API server's --service-account-key-file is not a file of public keys that holds the signer's",
      {
        fix: "point that flag at sa.pub",
        failure: "unsupported-layout",
      },
    );
  }
  requireOnePurpose(node, TOKEN_KEY, key);
  return key;
}

/** Some hand-made clusters sign tokens with the key of their CA or API server. A new key would break the other use. */
function requireOnePurpose(node: NodeGraph, name: string, key: KeyObject): void {
  const id = keyId(key);
  const other = [...node.materials.values()].find((each) =>
    each.kind === "token-keys"
      ? name !== TOKEN_KEY && each.keys.some((token) => keyId(token) === id)
      : each.kind !== "bundle" && each.name !== name && each.certificate.keyId === id,
  );
  if (!other) return;
  throw new KubetrustError(`${name} and ${other.name} have the same key, so ${name} can't be rotated by itself`, {
    fix: other.kind === "credential" ? `give ${other.name} a key of its own, in a file of its own` : undefined,
    failure: "unsupported-layout",
  });
}

/**
 * Throws if a supplied CA shares its key with another of the cluster's, or if it is an issuer of a named serving
 * certificate and `allowClientCa` is not set.
 */
function requireDedicatedCa(node: NodeGraph, { name, next }: Succession, allowClientCa: boolean): void {
  requireOnePurpose(node, name, next.certificate.publicKey);
  const served = clusterTrust(node, { clusterCa: [], named: [] }).named.find(({ certificates: [leaf, ...sent] }) =>
    containsCa(issuersOf(leaf, [...sent, next.certificate]), next),
  );
  if (!served || allowClientCa) return;
  throw new InputError(
    `"${next.certificate.subject}" is an issuer of the serving certificate in ${served.source}; as ${name}, it would also authenticate every client that it has signed`,
    {
      fix: "use a CA that is dedicated to this cluster; or, if this one is meant to sign its clients, add --allow-client-ca",
    },
  );
}
