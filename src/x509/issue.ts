import { createHash, type KeyObject, randomBytes, sign } from "node:crypto";
import { AsnConvert } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import { BitString, Integer, Null, ObjectIdentifier, Primitive } from "asn1js";

import { KubetrustError } from "../input/errors.ts";
import { Certificate } from "./certificate.ts";
import { type Details, detailsOf } from "./details.ts";
import { encodeExtension, type Identity } from "./identity.ts";
import { describeKey, publicKeyInfo } from "./key.ts";
import { formatPem } from "./pem.ts";

export interface CertificateRequest {
  readonly identity: Identity;
  /** The holder's key, public or private. */
  readonly key: KeyObject;
  readonly notBefore: Date;
  readonly notAfter: Date;
  /** Defaults to the hash of the public key. A CA that is reissued with its key must keep the one it had. */
  readonly subjectKeyId?: ArrayBuffer | undefined;
}

export interface Signer {
  /** Left out for a self-signed certificate. */
  readonly certificate?: Certificate;
  readonly key: KeyObject;
}

/** What a CA that was just made gives to its leaves. Decoding it again would cost more than making it did. */
const signedHere = new WeakMap<Certificate, Pick<Details, "rawSubject" | "subjectKeyId">>();

/** Encodes and signs a certificate, and reads it back. Lifetimes are the caller's business: see `trust/issuing.ts`. */
export function signCertificate(
  request: CertificateRequest,
  signer: Signer,
  random: Buffer = randomBytes(20),
): Certificate {
  const { identity, key } = request;
  const issuer = signer.certificate && (signedHere.get(signer.certificate) ?? detailsOf(signer.certificate));
  const subjectKeyId = request.subjectKeyId ?? keyIdentifier(key);
  const authorityKeyId = issuer ? (issuer.subjectKeyId ?? keyIdentifier(signer.key)) : subjectKeyId;
  const extensions = [
    ...holderExtensions(identity, key),
    encodeExtension(asn.id_ce_subjectKeyIdentifier, new asn.SubjectKeyIdentifier(subjectKeyId)),
    encodeExtension(
      asn.id_ce_authorityKeyIdentifier,
      new asn.AuthorityKeyIdentifier({ keyIdentifier: new asn.KeyIdentifier(authorityKeyId) }),
    ),
  ];
  // With its top bits set to 01, a serial is positive and minimal, and needs no 21st byte.
  const serial = Buffer.from([((random[0] ?? 0) & 0x3f) | 0x40, ...random.subarray(1, 20)]);
  const certificate = new Certificate(
    signed(signer.key, [
      tagged(0, new Integer({ value: 2 })),
      new Integer({ valueHex: serial }),
      algorithmOf(signer.key).identifier,
      issuer?.rawSubject ?? identity.rawSubject,
      AsnConvert.serialize(new asn.Validity(request)),
      identity.rawSubject,
      publicKeyInfo(key),
      tagged(3, AsnConvert.serialize(new asn.Extensions(extensions))),
    ]),
  );
  if (!certificate.isSignedBy(signer.certificate ?? certificate)) {
    throw new KubetrustError(`the new certificate for "${certificate.subject}" does not verify under its issuer`);
  }
  signedHere.set(certificate, { rawSubject: identity.rawSubject, subjectKeyId });
  return certificate;
}

/** A PKCS#10 request, in PEM, that asks for `identity`. */
export function signRequest(identity: Identity, key: KeyObject): string {
  const extensions = AsnConvert.serialize(new asn.Extensions(holderExtensions(identity, key)));
  const extensionRequest = sequence(new ObjectIdentifier({ value: "1.2.840.113549.1.9.14" }), set(extensions));
  const fields = [new Integer({ value: 0 }), identity.rawSubject, publicKeyInfo(key), tagged(0, extensionRequest)];
  return formatPem("CERTIFICATE REQUEST", signed(key, fields));
}

function holderExtensions(identity: Identity, key: KeyObject): asn.Extension[] {
  const { digitalSignature, keyEncipherment, keyCertSign } = asn.KeyUsageFlags;
  const usual = digitalSignature | keyEncipherment | (identity.isCA ? keyCertSign : 0);
  const asked = identity.keyUsage || usual;
  // Only an RSA key can encipher.
  const keyUsage = key.asymmetricKeyType === "rsa" ? asked : asked & ~keyEncipherment || digitalSignature;
  const extensions = [encodeExtension(asn.id_ce_keyUsage, new asn.KeyUsage(keyUsage), true), ...identity.extensions];
  if (identity.alternativeNames.length === 0) return extensions;
  const names = new asn.SubjectAlternativeName([...identity.alternativeNames]);
  const subjectIsEmpty = identity.rawSubject.length === 2;
  return [...extensions, encodeExtension(asn.id_ce_subjectAltName, names, subjectIsEmpty)];
}

/** RFC 5280, section 4.2.1.2, method 1. */
function keyIdentifier(key: KeyObject): ArrayBuffer {
  const { subjectPublicKey } = AsnConvert.parse(publicKeyInfo(key), asn.SubjectPublicKeyInfo);
  return new Uint8Array(createHash("sha1").update(Buffer.from(subjectPublicKey)).digest()).buffer;
}

/** The signature algorithm that Go would choose for this key. */
function algorithmOf(key: KeyObject): { identifier: Buffer; digest: string } {
  const identifier = (oid: string, ...parameters: Part[]): Buffer =>
    sequence(new ObjectIdentifier({ value: oid }), ...parameters);
  if (key.asymmetricKeyType === "rsa")
    return { identifier: identifier("1.2.840.113549.1.1.11", new Null()), digest: "sha256" };
  const type = describeKey(key);
  if (type === "ECDSA-P256") return { identifier: identifier("1.2.840.10045.4.3.2"), digest: "sha256" };
  if (type === "ECDSA-P384") return { identifier: identifier("1.2.840.10045.4.3.3"), digest: "sha384" };
  if (type === "ECDSA-P521") return { identifier: identifier("1.2.840.10045.4.3.4"), digest: "sha512" };
  throw new KubetrustError(`cannot sign with a key of type ${type}`);
}

/** A value that is still to be encoded, or DER that must stay exactly as it is. */
type Part = { toBER(): ArrayBuffer } | ArrayBuffer | Uint8Array;

function constructed(tagClass: number, tagNumber: number, parts: readonly Part[]): Buffer {
  const valueHex = Buffer.concat(parts.map((part) => new Uint8Array("toBER" in part ? part.toBER() : part)));
  const block = new Primitive({ idBlock: { tagClass, tagNumber }, valueHex });
  block.idBlock.isConstructed = true;
  return Buffer.from(block.toBER());
}

const sequence = (...parts: readonly Part[]): Buffer => constructed(1, 16, parts);
const set = (...parts: readonly Part[]): Buffer => constructed(1, 17, parts);
const tagged = (tagNumber: number, part: Part): Buffer => constructed(3, tagNumber, [part]);

function signed(key: KeyObject, fields: readonly Part[]): Buffer {
  const { identifier, digest } = algorithmOf(key);
  const content = sequence(...fields);
  return sequence(content, identifier, new BitString({ valueHex: sign(digest, content, key) }));
}
