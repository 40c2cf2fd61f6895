import { createHash, createPrivateKey, createPublicKey, generateKeyPair, type KeyObject } from "node:crypto";
import { promisify } from "node:util";
import { InputError } from "../base/errors.ts";
import { suggestion } from "../base/suggest.ts";
import { formatPem, parsePem } from "./pem.ts";

export const KEY_TYPES = ["RSA-2048", "RSA-3072", "RSA-4096", "ECDSA-P256", "ECDSA-P384"] as const;
export type KeyType = (typeof KEY_TYPES)[number];

const CURVES: Readonly<Record<string, string>> = { prime256v1: "P256", secp384r1: "P384", secp521r1: "P521" };

/** Reads kubeadm's names for key types, in any case and with or without their dashes. */
export function parseKeyType(text: string): KeyType {
  const squeeze = (name: string): string => name.toUpperCase().replace(/[-_: ]/g, "");
  const type = KEY_TYPES.find((known) => squeeze(known) === squeeze(text));
  if (!type) throw new InputError(`unknown key type "${text}"`, { fix: suggestion(text, KEY_TYPES) });
  return type;
}

/** A name such as RSA-2048, also for keys of a type that kubetrust does not generate. */
export function describeKey(key: KeyObject): string {
  const { modulusLength, namedCurve = "" } = key.asymmetricKeyDetails ?? {};
  if (key.asymmetricKeyType === "rsa") return `RSA-${modulusLength}`;
  return key.asymmetricKeyType === "ec" ? `ECDSA-${CURVES[namedCurve] ?? namedCurve}` : String(key.asymmetricKeyType);
}

export function keyTypeOf(key: KeyObject): KeyType | undefined {
  return KEY_TYPES.find((type) => type === describeKey(key));
}

/** The type for a key that replaces this one: the same, or the nearest that is no weaker and that Kubernetes reads. */
export function successorType(key: KeyObject): KeyType {
  const bits = key.asymmetricKeyDetails?.modulusLength;
  if (bits) return bits <= 2048 ? "RSA-2048" : bits <= 3072 ? "RSA-3072" : "RSA-4096";
  return keyTypeOf(key) ?? "ECDSA-P384";
}

/** Runs on the thread pool, so several calls at once use several cores. */
export async function generateKey(type: KeyType): Promise<KeyObject> {
  const generate = promisify(generateKeyPair);
  const pair = type.startsWith("RSA")
    ? await generate("rsa", { modulusLength: Number(type.slice(4)) })
    : await generate("ec", { namedCurve: `P-${type.slice(7)}` });
  return pair.privateKey;
}

const KEY_FORMS: Readonly<Record<string, "pkcs1" | "sec1" | "pkcs8">> = {
  "RSA PRIVATE KEY": "pkcs1",
  "EC PRIVATE KEY": "sec1",
  "PRIVATE KEY": "pkcs8",
};

/** The first private key of a PEM file, which may also hold certificates. */
export function parsePrivateKey(input: string | Uint8Array, source: string): KeyObject {
  const block = parsePem(input, source).find(({ label }) => label.endsWith("PRIVATE KEY"));
  if (!block) throw new InputError(`${source} holds no private key`);
  if (block.encrypted || block.label.startsWith("ENCRYPTED")) {
    throw new InputError(`${source} is an encrypted key, which Kubernetes cannot read`, {
      fix: "decrypt it with: openssl pkey",
    });
  }
  const type = KEY_FORMS[block.label];
  if (!type) throw new InputError(`${source} is a key of the kind "${block.label}", which Kubernetes cannot read`);
  try {
    return createPrivateKey({ key: block.der, format: "der", type });
  } catch (cause) {
    throw new InputError(`${source} holds a damaged private key`, { cause });
  }
}

/** Every readable private key in a file of any kind: PEM, or text that quotes PEM, such as JSON. It never throws. */
export function privateKeysIn(content: string | Buffer): KeyObject[] {
  const blocks = content.toString().matchAll(/-----BEGIN ((?:RSA |EC )?PRIVATE KEY)-----([^-]*)-----END \1-----/g);
  return [...blocks].flatMap(([, label = "", body = ""]) => {
    try {
      const der = Buffer.from(body.replace(/\\[nr]/g, ""), "base64");
      return [createPrivateKey({ key: der, format: "der", type: KEY_FORMS[label] ?? "pkcs8" })];
    } catch {
      return [];
    }
  });
}

/** PKCS#1 or SEC 1, as kubeadm writes keys; PKCS#8 for other types. */
export function formatPrivateKey(key: KeyObject): string {
  const type = key.asymmetricKeyType === "rsa" ? "pkcs1" : key.asymmetricKeyType === "ec" ? "sec1" : "pkcs8";
  return key.export({ type, format: "pem" }).toString();
}

/** The public half of a private key, or a public key as it is. */
export function publicHalf(key: KeyObject): KeyObject {
  return key.type === "private" ? createPublicKey(key) : key;
}

/** Exported keys are cached, because OpenSSL takes longer to export a key than to sign with it. */
const publicKeyInfos = new WeakMap<KeyObject, Buffer>();

/** The DER SubjectPublicKeyInfo of a public or private key. */
export function publicKeyInfo(key: KeyObject): Buffer {
  const info = publicKeyInfos.get(key) ?? publicHalf(key).export({ type: "spki", format: "der" });
  publicKeyInfos.set(key, info);
  return info;
}

/** The SHA-256 of the public key, in hex: the identity of a CA, and the hash in a `kubeadm join` pin. */
export function keyId(key: KeyObject): string {
  return createHash("sha256").update(publicKeyInfo(key)).digest("hex");
}

export function formatPublicKey(key: KeyObject): string {
  return formatPem("PUBLIC KEY", publicKeyInfo(key));
}

/** The public keys of a file such as `sa.pub`, which may hold public keys, private keys and certificates. */
export function parsePublicKeys(input: string | Uint8Array, source: string): KeyObject[] {
  return parsePem(input, source)
    .filter(({ label }) => label !== "EC PARAMETERS")
    .map(({ label, der }) => {
      try {
        return createPublicKey(formatPem(label, der));
      } catch (cause) {
        throw new InputError(`${source} holds a damaged key`, { cause });
      }
    });
}
