// The flags of `rotate-ca` that say where keys are, and what the user is told about them.

import type { Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { find } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { readCertificates } from "../../../core/x509/formats/input.ts";
import { parsePrivateKey } from "../../../core/x509/key.ts";
import { IN_FILE, isPlannedKey, unplacedKeyError } from "../../../features/rotation/keys/new-keys.ts";
import { withKeysAt } from "../../../features/rotation/keys/reach.ts";
import type { RotationRequest } from "../../../features/rotation/node/start.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { isInSigner, type Rotation, type Stage } from "../../../features/rotation/plan/model.ts";
import { CLUSTER_CA } from "../../../features/rotation/plan/targets.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { unattendedNotices } from "../../../system/signers/unattended.ts";
import { parseCaKey } from "../options/ca-key.ts";
import { repeatableOption } from "../options/common.ts";
import type { RotateFlags } from "./flags.ts";

function parseNewCaKey(text: string, previous: Readonly<Record<string, string>> = {}): Record<string, string> {
  const name = /^([\w-]+)=file$/.exec(text.trim())?.[1];
  if (name === undefined) return parseCaKey(text, previous);
  if (name in previous) throw new InputError(`${name} is given twice`);
  return { ...previous, [name]: IN_FILE };
}

export function newCaKeyOption(): Option {
  const help = `create the new CA's key in an HSM or Vault, at a pkcs11: or vault:// URI; NAME=${IN_FILE} goes back to a key file`;
  return repeatableOption("--new-ca-key <name=uri>", help, parseNewCaKey);
}

/** What the flags say about the new CAs. */
export function newCasOf({
  newCaKey = {},
  newCert: source,
  newKey,
}: RotateFlags): Pick<RotationRequest, "newCas" | "brought"> {
  const newCas = Object.fromEntries(Object.entries(newCaKey).map(([name, keyUri]) => [name, { keyUri }]));
  if (source === undefined) return { newCas };
  const certificates = readCertificates(readBytes(source), source);
  const key = newKey === undefined ? undefined : parsePrivateKey(readBytes(newKey), newKey);
  return { newCas, brought: { source, certificates, key } };
}

/** Whether `--new-ca-key` asks for a key in a place where this rotation has none. */
export function asksForOtherKeys({ authorities }: Rotation, { newCaKey = {} }: RotateFlags): boolean {
  return Object.entries(newCaKey).some(([name, uri]) => {
    const next = authorities.find((each) => each.name === name)?.next;
    return !next || (uri === IN_FILE) !== (next.signer === undefined);
  });
}

/** The state of a rotation that this run continues or joins, with the URIs that the flags give to its keys. */
export async function withGivenKeys(
  state: RotationState,
  { caKeys, newCaKey = {} }: RotateFlags,
): Promise<RotationState> {
  const inSigners = Object.fromEntries(Object.entries(newCaKey).filter(([, uri]) => uri !== IN_FILE));
  const rotation = await withKeysAt(await withKeysAt(state.rotation, inSigners, ["next"]), caKeys ?? {}, [
    "old",
    "next",
  ]);
  return { ...state, rotation, caKeys: caKeys ? { ...state.caKeys, ...caKeys } : state.caKeys };
}

/** Throws if an export would put a key on the disk of a node whose own is in a signer, and the user has not said so. */
export function requireAskedForFiles({ authorities }: Rotation, { newCaKey = {} }: RotateFlags): void {
  for (const { name, old, next } of authorities) {
    if (!old.signer || !next.key || newCaKey[name] === IN_FILE) continue;
    throw unplacedKeyError(
      { name, signer: old.signer },
      `that rotation has the new key in a file; to accept it, add --new-ca-key ${name}=${IN_FILE}`,
    );
  }
}

/** What changes about where keys are, and about who signs requests. `isNew` means that this run begins the rotation. */
export function keyNotices(
  node: NodeGraph,
  { authorities }: Rotation,
  stages: readonly Stage[],
  isNew: boolean,
): Notice[] {
  const isAbort = stages.includes("revert") || stages.includes("withdraw");
  const messages = authorities.flatMap(({ name, old, next, isBorrowed }) => {
    const authority = find(node, "authority", name);
    const [to, stage] = isAbort ? [old, "revert"] : [next, "switch"];
    const leavesFile = !isBorrowed && isInSigner(to) && authority?.key !== undefined;
    const path = authority?.keyLocation.path;
    const origin = isPlannedKey(next.signer) ? "will be made at" : "is the one that is already at";
    return [
      isNew && next.signer && `the key of the new ${name} ${origin} ${next.signer.uri}`,
      leavesFile &&
        `${path} is removed at ${stage}, and its copies at the end; kubeadm then treats ${name} as an external CA, and renews nothing that it has signed`,
      leavesFile &&
        name === CLUSTER_CA &&
        `from ${stage} on the controller-manager signs no requests: nodes join, and kubelets renew their certificates, only while kubetrust agent runs on a control-plane node`,
      !isAbort &&
        to.key &&
        authority?.signer &&
        !authority.key &&
        `the key of the new ${name} is written to ${path} at switch`,
    ];
  });
  const uris = isAbort ? [] : authorities.flatMap(({ next }) => next.signer?.uri ?? []);
  const unreached = unattendedNotices(node.files, uris);
  return [...messages.flatMap((message) => (message ? [{ message }] : [])), ...unreached];
}
