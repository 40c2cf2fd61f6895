// Reads a PKCS#10 request that somebody else has made. Its signature proves only that they hold the key.
import { constants, createPublicKey, type KeyObject, verify } from "node:crypto";
import { AsnConvert } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import { InputError } from "../base/errors.ts";
import { type Element, elementsOf, readObjectId } from "./der.ts";
import { NAME_OIDS, sanOf } from "./details.ts";
import { describeKey } from "./key.ts";
import { parsePem } from "./pem.ts";

export const MAX_CSR_BYTES: number = 1024 * 1024;

export interface SigningRequest {
  readonly publicKey: KeyObject;
  readonly commonName: string;
  readonly organizations: readonly string[];
  /** What else it asks for that a plain client certificate lacks, each in a few words. */
  readonly extras: readonly string[];
}

export const EXTENSION_REQUEST = "1.2.840.113549.1.9.14";
const RSA_PSS = "1.2.840.113549.1.1.10";

/** The digest of each signature algorithm, and of each hash that RSA-PSS may name. Ed25519 has none. */
const DIGESTS: ReadonlyMap<string, string | null> = new Map([
  // Windows still signs requests with SHA-1. Go accepts that in a request, since nothing of it is signed again.
  ["1.2.840.113549.1.1.5", "sha1"],
  ["1.2.840.113549.1.1.11", "sha256"],
  ["1.2.840.113549.1.1.12", "sha384"],
  ["1.2.840.113549.1.1.13", "sha512"],
  ["1.2.840.10045.4.1", "sha1"],
  ["1.2.840.10045.4.3.2", "sha256"],
  ["1.2.840.10045.4.3.3", "sha384"],
  ["1.2.840.10045.4.3.4", "sha512"],
  ["1.3.101.112", null],
  ["2.16.840.1.101.3.4.2.1", "sha256"],
  ["2.16.840.1.101.3.4.2.2", "sha384"],
  ["2.16.840.1.101.3.4.2.3", "sha512"],
]);

const ATTRIBUTE_NAMES: Readonly<Record<string, string>> = {
  "2.5.4.6": "C",
  "2.5.4.7": "L",
  "2.5.4.8": "ST",
  "2.5.4.11": "OU",
  "1.2.840.113549.1.9.1": "emailAddress",
};

/** The command with which a person makes a good key and its request. */
const NEW_REQUEST = "openssl req -new -newkey rsa:3072 -nodes -keyout NAME.key -subj /CN=NAME -out NAME.csr";

/** Why a client certificate should not be issued for this key, or undefined if the key is good. */
export function clientKeyFault(key: KeyObject): string | undefined {
  const type = describeKey(key);
  if (key.asymmetricKeyType !== "rsa")
    return /^(ECDSA-P(256|384|521)|ed25519)$/.test(type) ? undefined : `Go's TLS does not accept ${type}`;
  const { modulusLength = 0, publicExponent = 0n } = key.asymmetricKeyDetails ?? {};
  if (modulusLength < 2048) return `${type} is too weak`;
  if (modulusLength > 8192) return `Go's TLS does not accept ${type}`;
  const isUsual = publicExponent >= 65537n && publicExponent < 2n ** 31n && publicExponent % 2n === 1n;
  return isUsual ? undefined : "its RSA exponent is weak, or too large for Go";
}

/** A request whose key is a good one, and has signed it. Its subject and attributes are not decoded yet. */
export interface VerifiedCsr {
  readonly publicKey: KeyObject;
  readonly subject: Element;
  readonly attributes: Element | undefined;
}

/** Verifies a request in DER, and passes it to `read`. An error of decoding there is reported as damage too. */
export function readVerifiedCsr<T>(der: Buffer, source: string, read: (request: VerifiedCsr) => T): T {
  try {
    const [whole, trailing] = elementsOf(der);
    const [content, algorithm, signature] = within(whole);
    const [, subject, keyInfo, attributes] = within(content);
    if (trailing || !content || !algorithm || !signature || !subject || !keyInfo) throw new TypeError("not a request");
    const key = createPublicKey({ key: keyInfo.raw, format: "der", type: "spki" });
    const fault = clientKeyFault(key);
    if (fault)
      throw new InputError(`the key of ${source} is refused: ${fault}`, { fix: `ask for another: ${NEW_REQUEST}` });
    requireSignature(content.raw, algorithm, signature.content.subarray(1), key, source);
    // This drops the encodings of an EC key that Go can't read: a compressed point, and a curve that is spelled out.
    const publicKey = createPublicKey({ key: key.export({ format: "jwk" }), format: "jwk" });
    return read({ publicKey, subject, attributes });
  } catch (cause) {
    if (cause instanceof InputError) throw cause;
    throw new InputError(`${source} is not a certificate signing request, or is damaged`, { cause });
  }
}

/** Reads a request in PEM or DER. It throws unless the key is a good one, and has signed the request. */
export function parseCsr(bytes: Buffer, source: string): SigningRequest {
  return readVerifiedCsr(derOf(bytes, source), source, ({ publicKey, subject, attributes }) => {
    const parts = [...AsnConvert.parse(subject.raw, asn.Name)].flatMap((set) => [...set]);
    const named = (oid: string): string[] => parts.filter(({ type }) => type === oid).map(({ value }) => String(value));
    const others = parts.filter(({ type }) => type !== NAME_OIDS.commonName && type !== NAME_OIDS.organization);
    return {
      publicKey,
      commonName: named(NAME_OIDS.commonName).at(-1) ?? "",
      organizations: named(NAME_OIDS.organization),
      extras: [
        ...others.map(({ type, value }) => `${ATTRIBUTE_NAMES[type] ?? type}=${value}`),
        ...requestedExtensions(attributes).flatMap(describeExtension),
      ],
    };
  });
}

const within = (parent: Element | undefined): Element[] => elementsOf(parent?.content);

function derOf(bytes: Buffer, source: string): Buffer {
  // DER begins with a sequence of a long length, which no text does.
  if (bytes[0] === 0x30 && (bytes[1] ?? 0) > 0x80) return bytes;
  const blocks = parsePem(bytes, source);
  const [request, second] = blocks.filter(({ label }) => /^(NEW )?CERTIFICATE REQUEST$/.test(label));
  if (second) throw new InputError(`${source} holds more than one request`, { fix: "give each its own file" });
  if (request) return request.der;
  throw new InputError(`${source} holds no certificate signing request, only a "${blocks[0]?.label}" block`, {
    fix: `the person makes one with: ${NEW_REQUEST}`,
  });
}

function requireSignature(
  content: Buffer,
  algorithm: Element,
  signature: Buffer,
  key: KeyObject,
  source: string,
): void {
  const [id, parameters] = within(algorithm);
  const oid = id ? readObjectId(id.raw) : "";
  const isPss = oid === RSA_PSS;
  const [hash] = isPss ? within(within(within(parameters).find(({ tag }) => tag === 0xa0))[0]) : [];
  const digest = DIGESTS.get(hash ? readObjectId(hash.raw) : oid);
  if (digest === undefined) {
    throw new InputError(`${source} is signed with a weak or unknown algorithm (${oid})`, {
      fix: "ask for a request that is signed with SHA-256",
    });
  }
  if (verify(digest, content, isPss ? { key, padding: constants.RSA_PKCS1_PSS_PADDING } : key, signature)) return;
  throw new InputError(`the signature of ${source} is wrong: it was changed, or its maker does not hold the key`, {
    fix: "ask for the request again",
  });
}

function requestedExtensions(attributes: Element | undefined): asn.Extension[] {
  return within(attributes).flatMap((attribute) => {
    const [id, values] = within(attribute);
    if (!id || readObjectId(id.raw) !== EXTENSION_REQUEST) return [];
    return within(values).flatMap(({ raw }) => [...AsnConvert.parse(raw, asn.Extensions)]);
  });
}

function describeExtension({ extnID, extnValue }: asn.Extension): string[] {
  const { keyCertSign, cRLSign } = asn.KeyUsageFlags;
  switch (extnID) {
    case asn.id_ce_subjectKeyIdentifier:
      return [];
    case asn.id_ce_basicConstraints:
      return AsnConvert.parse(extnValue, asn.BasicConstraints).cA ? ["the rights of a CA"] : [];
    case asn.id_ce_keyUsage:
      return AsnConvert.parse(extnValue, asn.KeyUsage).toNumber() & (keyCertSign | cRLSign)
        ? ["signing for others"]
        : [];
    case asn.id_ce_extKeyUsage:
      return [...AsnConvert.parse(extnValue, asn.ExtendedKeyUsage)]
        .filter((usage) => usage !== asn.id_kp_clientAuth)
        .map((usage) => (usage === asn.id_kp_serverAuth ? "server authentication" : `the usage ${usage}`));
    case asn.id_ce_subjectAltName:
      return [...AsnConvert.parse(extnValue, asn.SubjectAlternativeName)].map((name) => {
        const text = sanOf(name)?.value ?? name.rfc822Name ?? name.uniformResourceIdentifier;
        return text === undefined ? "an alternative name" : `the name ${text}`;
      });
    default:
      return [`the extension ${extnID}`];
  }
}
