// A node's statement of its progress is a JWT, the same in the node's report and in its Node's annotation. A
// control-plane node signs it. A worker has no key that proves anything, so its statement counts only for itself.

import { createPublicKey, type KeyObject } from "node:crypto";
import { UnsecuredJWT } from "jose";
import { KubetrustError } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { find, type TrustGraph } from "../../../core/trust/model.ts";
import { keyTypeOf } from "../../../core/x509/key.ts";
import type { Metadata } from "../../../system/kube/resources.ts";
import { type MessageKey, messageKeyOf, publicKeyOf } from "../keys/jws.ts";
import type { NodeStatus } from "../plan/gate.ts";
import { type Rotation, STAGE_RULES, type Stage } from "../plan/model.ts";
import { keyChangesOf } from "../plan/observation.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";
import { newKeyOf, sign, unverified, verified } from "./sealing.ts";

export interface NodeProgress extends NodeStatus {
  /** The id of the rotation's first new key. It names the rotation for a node that has had to rebuild its state. */
  readonly newKey?: string | undefined;
}

/** A Node that is deleted and registers again has another uid, so its earlier progress does not count. */
type NodeId = Pick<Metadata, "name" | "uid">;

export function stageNamed(name: string | undefined): Stage | undefined {
  return name !== undefined && Object.hasOwn(STAGE_RULES, name) ? (name as Stage) : undefined;
}

/** The cluster CA as it was before the rotation. */
export function oldClusterCa(
  graph: TrustGraph,
  rotation?: Rotation,
): Rotation["authorities"][number]["old"] | undefined {
  return ofClusterCa(rotation?.authorities ?? [])?.old ?? find(graph, "authority", CLUSTER_CA);
}

/**
 * The keys with which a control-plane node can sign its progress, the preferred one first. An old one may be too weak
 * for a JWS, such as RSA-1024.
 */
export function progressKeys(graph: TrustGraph, rotation: Rotation): MessageKey[] {
  const old = rotation.compromised ? undefined : messageKeyOf(oldClusterCa(graph, rotation));
  return [old && keyTypeOf(publicKeyOf(old)) ? old : undefined, newKeyOf(rotation)].flatMap((key) => key ?? []);
}

/** The public keys whose signature proves a control-plane node of this rotation. A leaked key proves nothing. */
export function progressVerifiers(graph: TrustGraph, rotation: Rotation): KeyObject[] {
  const old = rotation.compromised ? undefined : oldClusterCa(graph, rotation)?.certificate.publicKey;
  const next = rotation.authorities[0]?.next.certificate.publicKey ?? rotation.tokens?.next;
  return [old, next?.type === "private" ? createPublicKey(next) : next].flatMap((key) => key ?? []);
}

export function newKeyIdOf(rotation: Rotation): string | undefined {
  return keyChangesOf(rotation)[0]?.next;
}

/** Encodes the progress as a JWT, with the first of `keys` whose signer answers. Without keys, it is unsigned. */
export async function encodeProgress(
  id: string,
  { name, uid }: NodeId,
  progress: NodeProgress,
  keys: MessageKey | readonly MessageKey[] | undefined,
): Promise<string> {
  const claims = { node: name, uid, progress };
  const [key, ...others] = [keys ?? []].flat();
  if (!key) return new UnsecuredJWT(claims).setSubject(id).encode();
  return await sign("progress", id, claims, key).catch((error: unknown) => {
    if (others.length === 0 || !(error instanceof KubetrustError)) throw error;
    return encodeProgress(id, { name, ...(uid !== undefined && { uid }) }, progress, others);
  });
}

/** Whether one of `keys` has signed the token, for this rotation and for a node of this name. */
export async function isProgressVerified(
  id: string,
  name: string,
  token: string,
  keys: readonly KeyObject[],
): Promise<boolean> {
  const isUnsigned = token.endsWith(".");
  return !isUnsigned && stringAt(await verified("progress", id, token, keys), "node") === name;
}

/** The progress in a token, if it is for this rotation and this Node's name and uid. The signature is not checked. */
export function decodeProgress(id: string, { name, uid }: NodeId, token: string | undefined): NodeProgress | undefined {
  const claims = unverified(token);
  if (claims?.sub !== id || claims.node !== name || claims.uid !== uid) return undefined;
  const { progress } = claims;
  const ids = (list: readonly unknown[]): string[] => list.filter((each) => typeof each === "string");
  return {
    stage: stageNamed(stringAt(progress, "stage")),
    complete: valueAt(progress, "complete") === true,
    ended: valueAt(progress, "ended") === true,
    hasSwitched: valueAt(progress, "hasSwitched") === true,
    completedAt: stringAt(progress, "completedAt"),
    newKey: stringAt(progress, "newKey"),
    seen: {
      stores: listAt(progress, "seen", "stores").map((store) => ids(listAt(store))),
      signers: ids(listAt(progress, "seen", "signers")),
    },
  };
}
