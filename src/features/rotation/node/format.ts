// A rotation as JSON: in a node's state, and in the file that carries it to other nodes. docs/guides/rotation.md describes it.

import type { KeyObject } from "node:crypto";
import { InputError } from "../../../core/base/errors.ts";
import { formatJson } from "../../../core/base/text.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey, formatPublicKey, parsePrivateKey, parsePublicKeys } from "../../../core/x509/key.ts";
import { openSigner } from "../../../system/signers/signer.ts";
import type { Generation, Rotation } from "../plan/model.ts";

/**
 * Which private keys are encoded. The old ones are sent only to a control-plane node that joined after switch. `public`
 * encodes no private key, but unlike `none` it includes the public service-account keys, and the URIs of keys in signers.
 */
export type KeyScope = "all" | "new" | "none" | "public";

export function encodeRotation(rotation: Rotation, keys: KeyScope): object {
  const { id, compromised, signedProgress, authorities, tokens } = rotation;
  const generation = ({ certificate, chain, crossSigned, key, signer }: Generation, withKey: boolean): object => ({
    certificates: formatCertificates([certificate, ...chain]),
    crossSigned: crossSigned && formatCertificates(crossSigned),
    key: withKey && key ? formatPrivateKey(key) : undefined,
    keyUri: withKey || keys === "public" ? signer?.uri : undefined,
  });
  const tokenKey = (field: string, key: KeyObject): object =>
    key.type === "private" && keys !== "public"
      ? { [field]: formatPrivateKey(key) }
      : { [`${field}Public`]: formatPublicKey(key) };
  return {
    id,
    compromised,
    signedProgress,
    authorities: authorities.map(({ name, old, next, isBorrowed }) => ({
      name,
      borrowed: keys === "all" ? isBorrowed : undefined,
      old: generation(old, keys === "all"),
      next: generation(next, keys === "all" || keys === "new"),
    })),
    tokens:
      tokens && keys !== "none"
        ? { ...(keys !== "new" && tokenKey("old", tokens.old)), ...tokenKey("next", tokens.next) }
        : undefined,
  };
}

/** `oldTokenKey` is used if `data` lacks the old service-account key. Without either, the result has no `tokens`. */
export function decodeRotation(data: unknown, source: string, oldTokenKey?: KeyObject): Rotation {
  const id = stringAt(data, "id");
  if (!id || !/^[a-z0-9][a-z0-9.-]{0,62}$/.test(id)) throw new InputError(`${source} does not describe a rotation`);
  const keyAt = (value: unknown, field: string): KeyObject | undefined => {
    const pem = stringAt(value, field);
    return pem === undefined ? undefined : parsePrivateKey(pem, source);
  };
  const generation = (value: unknown): Generation => {
    const [certificate, ...chain] = parseCertificates(stringAt(value, "certificates") ?? "", source);
    const [crossed, key] = [stringAt(value, "crossSigned"), keyAt(value, "key")];
    const crossSigned: readonly Certificate[] | undefined =
      crossed === undefined ? undefined : parseCertificates(crossed, source);
    if (key && !certificate.matchesKey(key)) throw new InputError(`${source} holds a key that does not match its CA`);
    const uri = stringAt(value, "keyUri");
    const signer = uri === undefined ? undefined : openSigner(uri, certificate.publicKey);
    return { certificate, chain, crossSigned, key, signer };
  };
  const [old = oldTokenKey, next] = ["old", "next"].map((field) => {
    const publicKey = stringAt(data, "tokens", `${field}Public`);
    return publicKey ? parsePublicKeys(publicKey, source)[0] : keyAt(valueAt(data, "tokens"), field);
  });
  return {
    id,
    compromised: valueAt(data, "compromised") === true,
    signedProgress: valueAt(data, "signedProgress") === true || undefined,
    authorities: listAt(data, "authorities").map((each) => ({
      name: stringAt(each, "name") ?? "",
      old: generation(valueAt(each, "old")),
      next: generation(valueAt(each, "next")),
      ...(valueAt(each, "borrowed") === true && { isBorrowed: true }),
    })),
    tokens: old && next ? { old, next } : undefined,
  };
}

const KIND = "KubetrustRotation";

/** Formats the file that exports a rotation to other nodes. */
export function formatHandover(rotation: Rotation, keys: "new" | "none"): string {
  // A kubetrust that reads only version 1 would not see the URIs.
  const version = keys === "new" && rotation.authorities.some(({ next }) => next.signer) ? 2 : 1;
  return `${formatJson({ kind: KIND, version, rotation: encodeRotation(rotation, keys) }, 2)}\n`;
}

/** The encoded rotation in an exported file. */
export function handoverContent(data: unknown, source: string): unknown {
  if (valueAt(data, "kind") !== KIND) {
    throw new InputError(`${source} is not a rotation`, {
      fix: "make one on the first node: kubetrust rotate-ca --export FILE",
    });
  }
  const version = valueAt(data, "version");
  if (version !== 1 && version !== 2) throw new InputError(`${source} is from a newer kubetrust`);
  return valueAt(data, "rotation");
}
