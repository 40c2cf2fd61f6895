// Finds or makes the key of a new CA in a signer.
import type { KeyObject } from "node:crypto";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { anchorsOf, nameAnchor } from "../../../core/trust/anchors.ts";
import { type Authority, allOf } from "../../../core/trust/model.ts";
import {
  describeKey,
  generateKey,
  KEY_TYPES,
  type KeyType,
  keyId,
  keyTypeOf,
  publicHalf,
  successorType,
} from "../../../core/x509/key.ts";
import type { Signer } from "../../../core/x509/signer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { readKeyRecord } from "../../../system/signers/record.ts";
import { createKey, openSigner, readPublicKey } from "../../../system/signers/signer.ts";
import { leakedIds } from "../node/leaked.ts";

/** In the place of a URI, this asks for a key in a file. */
export const IN_FILE = "file";

export interface NewKeyRequest {
  readonly keyType?: KeyType | undefined;
  /** Whether a key that the signer lacks is made, or only stood in for, or an error. */
  readonly ifMissing: "create" | "preview" | "refuse";
}

/** Stands for a key that is yet to be made, in a plan that is only shown. */
class PlannedKey implements Signer {
  readonly uri: string;
  readonly publicKey: KeyObject;

  constructor(uri: string, publicKey: KeyObject) {
    this.uri = uri;
    this.publicKey = publicKey;
  }

  sign(): Promise<Uint8Array> {
    return Promise.reject(new KubetrustError(`the key ${this.uri} has not been made yet`));
  }
}

export function isPlannedKey(signer: Signer | undefined): boolean {
  return signer instanceof PlannedKey;
}

/** A key that is already at the URI is used if it fits, so a run that stopped after it had made one can be repeated. */
export async function newSigner(node: NodeGraph, old: Authority, uri: string, request: NewKeyRequest): Promise<Signer> {
  const present = await readPublicKey(uri);
  if (present) {
    const fault = reuseFault(node, present) ?? typeFault(present, request.keyType);
    if (!fault) return openSigner(uri, present);
    throw new InputError(`the key at ${uri} can't be that of the new ${old.name}: ${fault}`, {
      fix: "name a key that does not exist yet, and kubetrust makes it",
    });
  }
  if (request.ifMissing === "refuse") {
    throw new InputError(`there is no key at ${uri}`, {
      fix: "give the URI of the key that the new CA's certificate was issued for",
    });
  }
  const type = request.keyType ?? successorType(old.certificate.publicKey);
  if (request.ifMissing === "create") return openSigner(uri, await createKey(uri, type));
  return new PlannedKey(uri, publicHalf(await generateKey(type)));
}

/** Why this is not a new key, if the node knows it. */
export function reuseFault(node: NodeGraph, key: KeyObject): string | undefined {
  const id = keyId(key);
  const owner = [...allOf(node, "authority"), ...allOf(node, "credential")].find(
    ({ certificate }) => certificate.keyId === id,
  );
  if (owner) return `it is the key of the current ${owner.name}`;
  const anchor = anchorsOf(node).find((each) => each.keyId === id);
  if (anchor) return `it is the key of ${nameAnchor(anchor)}, which this node trusts`;
  if (leakedIds(node.files, undefined).includes(id)) return "it has leaked";
  return readKeyRecord(node.files).has(id) ? "it is the key of a CA that was retired" : undefined;
}

export function typeFault(key: KeyObject, wanted: KeyType | undefined): string | undefined {
  const type = keyTypeOf(key);
  if (type && type === (wanted ?? type)) return undefined;
  return `its type is ${describeKey(key)}, and not ${wanted ?? `one of ${KEY_TYPES.join(", ")}`}`;
}

/** A CA whose key is in a signer gets a key in a file only if the user says so. */
export function unplacedKeyError({ name, signer }: Pick<Authority, "name" | "signer">, fix: string): InputError {
  const where = signer?.uri ?? "a signer";
  return new InputError(
    `the key of ${name} is in ${where}, and kubetrust writes the new key to a file only if you ask for that`,
    { fix },
  );
}

/** The fix of that error on the command line. */
export function placeKeyFix(name: string): string {
  return `add --new-ca-key ${name}=URI, or --new-ca-key ${name}=${IN_FILE}`;
}
