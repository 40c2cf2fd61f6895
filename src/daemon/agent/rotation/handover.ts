// How a node comes by the new CAs of a CARotation, and how a control-plane node passes them on.
import type { KeyObject } from "node:crypto";
import { withApi } from "../../../cluster/rotation/api.ts";
import { peersOf, requireOnlyOne } from "../../../cluster/rotation/peers.ts";
import {
  type CARotation,
  type CARotationReport,
  type Report,
  ROTATION_REPORTS,
} from "../../../cluster/rotation/resources.ts";
import {
  digestOf,
  newKeyIds,
  offeredKeyId,
  openKeys,
  sealKeys,
  signOffer,
  signRequest,
  verifyOffer,
} from "../../../cluster/rotation/sealing.ts";
import { parseValidity } from "../../../input/duration.ts";
import { KubetrustError } from "../../../input/errors.ts";
import type { NodeGraph } from "../../../node/discover.ts";
import { joinRotation } from "../../../node/rotation/join.ts";
import { authorityOf, newRotation, parseTargets, trustedWith } from "../../../node/rotation/start.ts";
import type { RotationState } from "../../../node/rotation/state.ts";
import type { Rotation } from "../../../trust/rotation/model.ts";
import { generateKey } from "../../../x509/key.ts";

/** The key that every control-plane node had when the rotation began, and no other machine. */
export function proofKey(node: NodeGraph, rotation?: Rotation): KeyObject {
  const { key } = rotation?.authorities.find(({ name }) => name === "ca")?.old ?? authorityOf(node, "ca");
  if (key) return key;
  throw new KubetrustError("the cluster CA's key is not on this node, so it can't prove itself to the others", {
    fix: "rotate by hand, with kubetrust rotate-ca",
  });
}

/** Two nodes with different new CAs must not both go on. */
export function requireOffered(rotation: Rotation, { status }: CARotation): void {
  const offer = status?.offer;
  if (!offer || Object.entries(newKeyIds(rotation)).every(([name, id]) => offeredKeyId(offer, name) === id)) return;
  throw new KubetrustError("this node has other new keys than the rotation offers", {
    fix: "abort the rotation, and make another",
  });
}

/** One rotation's exchange of keys, as this process takes part in it. */
export class Handover {
  readonly id: string;
  /** Never stored, so that a copy of the API's content is worthless once this process has forgotten it. */
  #asked: { readonly key: KeyObject; readonly request: string } | undefined;
  #offer: string | undefined;
  #answer: Pick<Report, "sealed" | "sealedFor"> = {};

  constructor(id: string) {
    this.id = id;
  }

  /** This node's part of the exchange, for its report. */
  async messages(node: NodeGraph, rotation: Rotation | undefined, { status }: CARotation): Promise<Partial<Report>> {
    if (!rotation) return { request: this.#asked?.request };
    this.#asked = undefined;
    if (!node.apiServer) return {};
    if (!status?.offer) {
      this.#offer ??= await signOffer(rotation, proofKey(node, rotation));
      return { offer: this.#offer };
    }
    const { request } = status;
    if (!request) return {};
    const sealedFor = digestOf(request);
    if (this.#answer.sealedFor !== sealedFor)
      this.#answer = { sealed: await sealKeys(rotation, request, proofKey(node, rotation)), sealedFor };
    return this.#answer;
  }

  /** The state with which the node enters the rotation, or undefined while it has to wait for others. */
  async obtain(node: NodeGraph, resource: CARotation): Promise<RotationState | undefined> {
    const { spec, status } = resource;
    const offer = status?.offer;
    if (!offer) return node.apiServer ? await this.#make(node, resource) : undefined;
    // Whoever has the leaked key could sign an offer too.
    if (spec.compromised) return undefined;
    const encoded = node.apiServer ? await this.#receive(node, resource) : await this.#verify(node, offer);
    if (encoded === undefined) return undefined;
    const state = joinRotation(node, encoded, `CARotation ${resource.metadata.name}`);
    requireOffered(state.rotation, resource);
    return state;
  }

  async #make(node: NodeGraph, { spec }: CARotation): Promise<RotationState> {
    const { id } = this;
    const peers = await peersOf(node, { ignore: spec.ignore });
    const maker = peers.find(({ report }) => report?.id === id);
    if (maker) throw new KubetrustError(`${maker.name} has this rotation's keys already, but their offer is missing`);
    const { keyType, compromised = false } = spec;
    const [targets, validity] = [parseTargets(spec.targets), parseValidity(spec.validity)];
    const state = await newRotation(node, { id, targets, validity, keyType, compromised, now: new Date() });
    requireOnlyOne(peers, state);
    return state;
  }

  /** A worker that joined the cluster after switch has the new CA first, and the one that signed the offer after it. */
  #verify(node: NodeGraph, offer: string): Promise<unknown> {
    const own = authorityOf(node, "ca");
    const cas = own.certificate.keyId === offeredKeyId(offer, "ca") ? trustedWith(node, own) : [own.certificate];
    return verifyOffer(
      this.id,
      offer,
      cas.map(({ publicKey }) => publicKey),
    );
  }

  async #receive(node: NodeGraph, { status }: CARotation): Promise<unknown> {
    if (!this.#asked) {
      const key = await generateKey("ECDSA-P256");
      this.#asked = { key, request: await signRequest(this.id, key, proofKey(node)) };
    }
    const { key, request } = this.#asked;
    const name = status?.request === request ? status.sealedBy : undefined;
    const answer = name
      ? await withApi(node, (client) => client.get<CARotationReport>(ROTATION_REPORTS, { name }))
      : undefined;
    const sealed = answer?.report.sealed;
    return sealed ? await openKeys(this.id, sealed, key, authorityOf(node, "ca").certificate.publicKey) : undefined;
  }
}
