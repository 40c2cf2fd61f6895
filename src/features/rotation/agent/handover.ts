// How a node obtains the new CAs of a CARotation, and how a control-plane node passes them on.

import type { KeyObject } from "node:crypto";
import { parseValidity } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { allOf } from "../../../core/trust/model.ts";
import { generateKey, keyId } from "../../../core/x509/key.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { NodeAccess } from "../cluster/api.ts";
import { peersOf, requireNoOtherRotation } from "../cluster/peers.ts";
import { type CARotation, type CARotationReport, type Report, ROTATION_REPORTS } from "../cluster/resources.ts";
import {
  digestOf,
  offeredChanges,
  openKeys,
  sealKeys,
  signKeyRequest,
  signOffer,
  UntrustedMessage,
  verifyOffer,
  verifySuccessor,
} from "../cluster/sealing.ts";
import { oldClusterCa } from "../cluster/signed-progress.ts";
import { type MessageKey, messageKeyOf, publicKeyOf } from "../keys/jws.ts";
import { encodeRotation } from "../node/format.ts";
import { joinRotation } from "../node/join.ts";
import { authorityOf, casInAuthorityFile, newRotation, parseTargets } from "../node/start.ts";
import type { RotationState } from "../node/state.ts";
import type { Rotation, Succession } from "../plan/model.ts";
import { type KeyChange, keyChangesOf } from "../plan/observation.ts";
import { positionsOf } from "../plan/position.ts";
import { signSuccessors } from "../plan/succession.ts";
import { CLUSTER_CA } from "../plan/targets.ts";
import { newCasOf, requireAllowedKeys } from "./new-cas.ts";

/** The key that every control-plane node had when the rotation began, and no other machine. */
export function clusterKey(node: NodeGraph, rotation?: Rotation): MessageKey {
  const key = messageKeyOf(oldClusterCa(node, rotation));
  if (key) return key;
  throw new KubetrustError("the cluster CA's key is not on this node, so it can't authenticate to the other nodes", {
    fix: "if it is in a signer, give the agent --ca-key; or rotate by hand, with kubetrust rotate-ca",
  });
}

/** The offer's new key, if the node's own files hold it: after the end, or on a node that joined after switch. */
export function installedNewKey(node: NodeGraph, { status }: CARotation): MessageKey | undefined {
  const [first] = offeredChanges(status?.offer);
  const keys = [
    ...allOf(node, "authority").map(messageKeyOf),
    ...allOf(node, "token-keys").map(({ keys: [key] }) => (key?.type === "private" ? key : undefined)),
  ];
  return keys.find((key) => key && keyId(publicKeyOf(key)) === first?.next);
}

/** The offer's old and new cluster CA, if the node trusts both. */
function installedCas(node: NodeGraph, offer: string): Succession | undefined {
  const [ids] = offeredChanges(offer);
  const trusted = casInAuthorityFile(node, authorityOf(node, CLUSTER_CA));
  const [old, next] = [ids?.old, ids?.next].map((id) => trusted.find((each) => each.keyId === id));
  if (!old || !next || old === next) return undefined;
  return {
    name: CLUSTER_CA,
    old: { certificate: old, chain: issuersOf(old, trusted) },
    next: { certificate: next, chain: [] },
  };
}

/** Throws unless the node has the offered keys. Two nodes with different new CAs must not both continue. */
export function requireOffered(rotation: Rotation, { status }: CARotation): void {
  const offered = offeredChanges(status?.offer);
  const isOffered = ({ name, next }: KeyChange): boolean =>
    offered.some((each) => each.name === name && each.next === next);
  if (!status?.offer || keyChangesOf(rotation).every(isOffered)) return;
  throw new UntrustedMessage("this node's new keys differ from those that the rotation offers", {
    fix: "abort the rotation, and make another",
  });
}

/**
 * A node that joined after switch signs its request with a key that only the offer says is new, and that key may be a
 * leaked one. So the answer may hold only the private keys of what the node already trusts.
 */
function requireNothingNew(node: NodeGraph, rotation: Rotation): void {
  if (positionsOf(node, rotation).every(({ position }) => position === "switched")) return;
  throw new UntrustedMessage("the sealed keys in the API are not those that this node joined the cluster with", {
    fix: "find out who wrote them, and abort the rotation",
  });
}

/** One rotation's exchange of keys, as this process takes part in it. */
export class Handover {
  readonly id: string;
  /** The request's key is never stored, so the sealed keys in the API are useless once this process has dropped it. */
  #pendingRequest:
    | { readonly key: KeyObject; readonly request: string; readonly proof: MessageKey; readonly isLate: boolean }
    | undefined;
  readonly #allowedSigners: readonly string[];
  #offer: string | undefined;
  #answer: Pick<Report, "sealed" | "sealedFor"> = {};

  /** `allowedSigners` are the places where this node's settings allow the new keys to be. */
  constructor(id: string, allowedSigners: readonly string[] = []) {
    this.id = id;
    this.#allowedSigners = allowedSigners;
  }

  /** This node's part of the exchange, for its report. */
  async messages(node: NodeGraph, rotation: Rotation | undefined, { status }: CARotation): Promise<Partial<Report>> {
    if (!rotation) return { request: this.#pendingRequest?.request };
    this.#pendingRequest = undefined;
    if (!node.apiServer) return {};
    if (!status?.offer) {
      this.#offer ??= await signOffer(rotation, clusterKey(node, rotation));
      return { offer: this.#offer };
    }
    const { request } = status;
    if (!request) return {};
    const sealedFor = digestOf(request);
    if (this.#answer.sealedFor !== sealedFor)
      this.#answer = {
        sealed: await sealKeys(rotation, request, messageKeyOf(oldClusterCa(node, rotation))),
        sealedFor,
      };
    return this.#answer;
  }

  /**
   * Whether a person has to copy the keys to this node. Whoever has the leaked key could sign an offer or a request.
   */
  needsManualHandover(node: NodeGraph, resource: CARotation): boolean {
    const { spec, status } = resource;
    if (!spec.compromised || !status?.offer) return false;
    return node.apiServer ? !installedNewKey(node, resource) : !installedCas(node, status.offer);
  }

  /** The state with which the node enters the rotation, or undefined while it has to wait for others. */
  async obtain(node: NodeAccess, resource: CARotation): Promise<RotationState | undefined> {
    const [{ graph }, offer] = [node, resource.status?.offer];
    if (!offer) return graph.apiServer && !resource.spec.abort ? await this.#make(node, resource) : undefined;
    if (this.needsManualHandover(graph, resource)) return undefined;
    const forWorker = (): Promise<unknown> =>
      resource.spec.compromised ? this.#fromOwnFiles(graph, offer) : this.#verify(graph, offer);
    const encoded = await (graph.apiServer ? this.#receive(node, resource) : forWorker());
    if (encoded === undefined) return undefined;
    const state = joinRotation(graph, encoded, `CARotation ${resource.metadata.name}`);
    requireOffered(state.rotation, resource);
    requireAllowedKeys(graph, state.rotation, this.#allowedSigners);
    if (graph.apiServer && this.#pendingRequest?.isLate) requireNothingNew(graph, state.rotation);
    return state;
  }

  async #make({ graph, api }: NodeAccess, { spec }: CARotation): Promise<RotationState> {
    const { id } = this;
    const peers = await peersOf(graph, { ignore: spec.ignore }, api);
    const keyHolder = peers.find(
      ({ controlPlane, annotation }) => controlPlane && annotation?.id === id && annotation.stage,
    );
    if (keyHolder)
      throw new UntrustedMessage(`${keyHolder.name} has this rotation's keys already, but their offer is missing`);
    const { keyType, compromised = false } = spec;
    const [targets, validity] = [parseTargets(spec.targets), parseValidity(spec.validity)];
    const newCas = newCasOf(graph, spec, this.#allowedSigners);
    const state = await newRotation(graph, { id, targets, newCas, validity, keyType, compromised, now: new Date() });
    requireNoOtherRotation(peers, state);
    await signSuccessors(state.rotation);
    return state;
  }

  /** A worker that joined the cluster after switch has the new CA first, and the one that signed the offer after it. */
  #verify(node: NodeGraph, offer: string): Promise<unknown> {
    const own = authorityOf(node, CLUSTER_CA);
    const isLate = offeredChanges(offer).some(({ next }) => next === own.certificate.keyId);
    const keys = (isLate ? casInAuthorityFile(node, own) : [own.certificate]).map(({ publicKey }) => publicKey);
    return verifyOffer(this.id, offer, keys);
  }

  /**
   * A worker that joined with both CAs takes them from its files. The offer only says which one is retired, and both
   * must have signed it.
   */
  async #fromOwnFiles(node: NodeGraph, offer: string): Promise<unknown> {
    const [{ id }, succession] = [this, installedCas(node, offer)];
    if (!succession) return undefined;
    await verifyOffer(id, offer, [succession.old.certificate.publicKey]);
    await verifySuccessor(id, offer, succession.next.certificate.publicKey);
    return encodeRotation({ id, compromised: true, authorities: [succession] }, "none");
  }

  async #receive({ graph, api }: NodeAccess, resource: CARotation): Promise<unknown> {
    if (!this.#pendingRequest) {
      const [key, newKey] = [await generateKey("ECDSA-P256"), installedNewKey(graph, resource)];
      const proof = newKey ?? clusterKey(graph);
      const isLate = newKey !== undefined;
      this.#pendingRequest = { key, proof, isLate, request: await signKeyRequest(this.id, key, proof, isLate) };
    }
    const [{ key, proof, request }, { status }] = [this.#pendingRequest, resource];
    const name = status?.request === request ? status.sealedBy : undefined;
    const answer = name ? await api((client) => client.get<CARotationReport>(ROTATION_REPORTS, { name })) : undefined;
    const sealed = answer?.report.sealedFor === digestOf(request) ? answer.report.sealed : undefined;
    return sealed ? await openKeys(this.id, sealed, key, publicKeyOf(proof)) : undefined;
  }
}
