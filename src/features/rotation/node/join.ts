// How a node enters a rotation that another node has begun.

import { formatTime } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf } from "../../../core/trust/model.ts";
import { keyId } from "../../../core/x509/key.ts";
import { hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { signsFrom, usesEtcd } from "../etcd/part.ts";
import { containsCa, type Stage, type Succession } from "../plan/model.ts";
import { keyChangesOf, keyUse, observe } from "../plan/observation.ts";
import { ETCD_CA } from "../plan/targets.ts";
import { decodeRotation } from "./format.ts";
import { readMark } from "./mark.ts";
import {
  authorityOf,
  casInAuthorityFile,
  requireFitForSigner,
  rotatableAuthority,
  stateOf,
  tokenKeyOf,
} from "./start.ts";
import type { RotationState } from "./state.ts";

/**
 * Takes over another node's rotation: the parts of it that this node has, with its own old keys. A node that joined
 * the cluster meanwhile starts at the stage that its files show.
 */
export function joinRotation(node: NodeGraph, encoded: unknown, source: string): RotationState {
  const ownTokenKey = allOf(node, "token-keys").find(({ keys }) => keys[0]?.type === "private")?.keys[0];
  // A node that has switched and then lost its state finds the old public key in its marker file.
  const marked = readMark(node);
  const lostTokenKey = marked?.id === stringAt(encoded, "id") ? marked?.tokens?.old : undefined;
  const isReplaced = lostTokenKey && ownTokenKey && keyId(lostTokenKey) !== keyId(ownTokenKey);
  const imported = decodeRotation(encoded, source, isReplaced ? lostTokenKey : ownTokenKey);
  const authorities = imported.authorities
    .filter(({ name }) => node.apiServer || node.materials.has(name))
    .map((succession) => ownPart(node, succession, source));
  const { tokens } = imported;
  // The node's own key is used as the old key if the export did not include that.
  if (tokens && [tokenKeyOf(node), tokens.old].every((key) => keyId(key) === keyId(tokens.next))) {
    throw new InputError(
      `this node has already finished the rotation in ${source}, or joined the cluster after switch`,
      {
        fix: "if it still accepts the old service-account key, run kubeadm reset, and join it again after the rotation",
      },
    );
  }
  const rotation = { ...imported, authorities };
  const changes = keyChangesOf(rotation);
  const { presented, trusted } = keyUse(observe(node, changes), changes, "next");
  const stage: Stage = presented ? "switch" : trusted ? "trust" : "prepare";
  return { ...stateOf(node, rotation), stage, switchedAt: presented ? formatTime(new Date()) : undefined };
}

function ownPart(node: NodeGraph, { name, old, next }: Succession, source: string): Succession {
  const isExternalEtcds = name === ETCD_CA && hasExternalEtcd(node) && usesEtcd(node);
  // A worker that is a client of etcd can't get that certificate from the CSR API.
  const signs = signsFrom(node, name) || (isExternalEtcds && canSign(next));
  const own = signs ? rotatableAuthority(node, name, true) : authorityOf(node, name);
  // A node that joined the cluster after switch has both CAs, the new one first.
  const joinedAfterSwitch = containsCa([own.certificate], next) && containsCa(casInAuthorityFile(node, own), old);
  if (!joinedAfterSwitch && !containsCa([own.certificate], old))
    throw new InputError(`${source} replaces a different ${name} from the one in ${own.location.path}`);
  const present = joinedAfterSwitch ? old : own;
  const keyless = { key: undefined, signer: undefined };
  if (!signs) return { name, old: { ...present, ...keyless }, next: { ...next, ...keyless } };
  if (canSign(next)) {
    const succession = { name, old: present, next, ...(isExternalEtcds && !canSign(own) && { isBorrowed: true }) };
    requireFitForSigner(node, succession);
    return succession;
  }
  throw new InputError(
    `${source} lacks the new keys, which ${node.apiServer ? "a control-plane node" : "an etcd host"} needs`,
    {
      fix: "use the file from --export",
    },
  );
}
