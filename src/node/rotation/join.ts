// How a node enters a rotation that another node has begun.
import { InputError } from "../../input/errors.ts";
import { allOf } from "../../trust/model.ts";
import { holds, type Succession } from "../../trust/rotation/model.ts";
import { keyId } from "../../x509/key.ts";
import type { NodeGraph } from "../discover.ts";
import { kubeletCredential } from "../kubelet-identity.ts";
import { decodeRotation } from "./format.ts";
import { authorityOf, replaceable, stateOf, tokenKeyOf, trustedWith } from "./start.ts";
import type { RotationState } from "./state.ts";

/** Takes over another node's rotation: the parts of it that this node has, with its own old keys. */
export function joinRotation(node: NodeGraph, encoded: unknown, source: string): RotationState {
  const oldTokenKey = allOf(node, "token-keys").find(({ keys }) => keys[0]?.type === "private")?.keys[0];
  const handed = decodeRotation(encoded, source, oldTokenKey);
  const authorities = handed.authorities.flatMap(({ name, old, next }): Succession[] => {
    if (!node.materials.has(name) && !node.apiServer) return [];
    const own = node.apiServer ? replaceable(node, name, true) : authorityOf(node, name);
    // A worker that joined the cluster after switch has both CAs, the new one first.
    if (!node.apiServer && holds([own.certificate], next) && holds(trustedWith(node, own), old))
      return [{ name, old: { ...old, key: undefined }, next: { ...next, key: undefined } }];
    if (own.certificate.keyId !== old.certificate.keyId) {
      throw new InputError(`${source} replaces another ${name} than the one in ${own.location.path}`);
    }
    if (node.apiServer && !next.key) {
      throw new InputError(`${source} lacks the new keys, which a control-plane node needs`, {
        fix: "use the file from --export",
      });
    }
    return [{ name, old: own, next: node.apiServer ? next : { ...next, key: undefined } }];
  });
  if (handed.tokens && keyId(tokenKeyOf(node)) === keyId(handed.tokens.next)) {
    throw new InputError(`this node has already finished the rotation in ${source}`);
  }
  const hasSwitched = authorities.some(
    ({ name, next }) =>
      holds([authorityOf(node, name).certificate], next) ||
      kubeletCredential(node)?.certificate.isSignedBy(next.certificate),
  );
  return { ...stateOf(node, { ...handed, authorities }), stage: hasSwitched ? "switch" : "prepare" };
}
