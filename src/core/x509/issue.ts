import { createHash, type KeyObject, randomBytes, sign } from "node:crypto";
import { AsnConvert } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import { KubetrustError } from "../base/errors.ts";
import { Certificate } from "./certificate.ts";
import { element, objectId, sequence, TAGS, tagged, time } from "./der.ts";
import { detailsOf } from "./details.ts";
import type { Identity } from "./identity.ts";
import { describeKey, publicKeyInfo } from "./key.ts";
import { formatPem } from "./pem.ts";
import type { Digest, Signer } from "./signer.ts";

export interface CertificateRequest {
  readonly identity: Identity;
  /** The subject's key, public or private. */
  readonly key: KeyObject;
  readonly notBefore: Date;
  readonly notAfter: Date;
  /** The default is the hash of the public key. A CA that is reissued with the same key must keep its identifier. */
  readonly subjectKeyId?: ArrayBuffer | undefined;
}

export interface CertificateIssuer {
  /** This is omitted for a self-signed certificate. */
  readonly certificate?: Certificate;
  readonly signer: Signer;
}

/** Encodes a certificate, and leaves it unsigned. The caller chooses the validity period: see `issuance/issuing.ts`. */
export function draftCertificate(
  request: CertificateRequest,
  { certificate: issuerCertificate, signer }: CertificateIssuer,
  random: Buffer = randomBytes(20),
): Certificate {
  const { identity, key } = request;
  const issuer = issuerCertificate && detailsOf(issuerCertificate);
  const subjectKeyId = request.subjectKeyId ?? keyIdentifier(key);
  const authorityKeyId = issuer ? (issuer.subjectKeyId ?? keyIdentifier(signer.publicKey)) : subjectKeyId;
  const extensions = [
    ...subjectExtensions(identity, key),
    extension(asn.id_ce_subjectKeyIdentifier, element(TAGS.octets, subjectKeyId)),
    extension(asn.id_ce_authorityKeyIdentifier, sequence(element(0x80, authorityKeyId))),
  ];
  // With its top bits set to 01, a serial is positive and minimal, and needs no 21st byte.
  const serial = Buffer.from([((random[0] ?? 0) & 0x3f) | 0x40, ...random.subarray(1, 20)]);
  const { identifier, digest } = algorithmOf(signer.publicKey);
  const content = sequence(
    tagged(0, element(TAGS.integer, Buffer.of(2))),
    element(TAGS.integer, serial),
    identifier,
    issuer?.rawSubject ?? identity.rawSubject,
    sequence(time(request.notBefore), time(request.notAfter)),
    identity.rawSubject,
    publicKeyInfo(key),
    tagged(3, sequence(...extensions)),
  );
  const withSignature = (signature: Uint8Array): Buffer => signedForm(content, identifier, signature);
  const draft = new Certificate(withSignature(Buffer.of(0)), { signer, content, digest, withSignature });
  if (!draft.isSignedBy(issuerCertificate ?? draft)) {
    throw new KubetrustError(`the new certificate for "${draft.subject}" does not verify under its issuer`);
  }
  return draft;
}

/** A PKCS#10 request, in PEM, that asks for `identity`. */
export function createCsr(identity: Identity, key: KeyObject): string {
  const { content, digest, withSignature } = draftCsr(identity, key);
  return withSignature(sign(digest, content, key));
}

/** The same request, for a key that may be in a signer. */
export async function signCsr(identity: Identity, signer: Signer): Promise<string> {
  const { content, digest, withSignature } = draftCsr(identity, signer.publicKey);
  return withSignature(await signer.sign(content, digest));
}

interface CsrDraft {
  readonly content: Buffer;
  readonly digest: Digest;
  withSignature(signature: Uint8Array): string;
}

function draftCsr(identity: Identity, key: KeyObject): CsrDraft {
  const extensions = sequence(...subjectExtensions(identity, key));
  const extensionRequest = sequence(objectId("1.2.840.113549.1.9.14"), element(TAGS.set, extensions));
  const version = element(TAGS.integer, Buffer.of(0));
  const content = sequence(version, identity.rawSubject, publicKeyInfo(key), tagged(0, extensionRequest));
  const { identifier, digest } = algorithmOf(key);
  const withSignature = (signature: Uint8Array): string =>
    formatPem("CERTIFICATE REQUEST", signedForm(content, identifier, signature));
  return { content, digest, withSignature };
}

function subjectExtensions(identity: Identity, key: KeyObject): Buffer[] {
  const { digitalSignature, keyEncipherment, keyCertSign } = asn.KeyUsageFlags;
  const usual = digitalSignature | keyEncipherment | (identity.isCA ? keyCertSign : 0);
  const asked = identity.keyUsage || usual;
  // Only an RSA key can encipher.
  const keyUsage = key.asymmetricKeyType === "rsa" ? asked : asked & ~keyEncipherment || digitalSignature;
  const extensions = [
    extension(asn.id_ce_keyUsage, AsnConvert.serialize(new asn.KeyUsage(keyUsage)), true),
    ...identity.extensions.map(({ extnID, extnValue, critical }) => extension(extnID, extnValue.buffer, critical)),
  ];
  if (identity.alternativeNames.length === 0) return extensions;
  const names = new asn.SubjectAlternativeName([...identity.alternativeNames]);
  const subjectIsEmpty = identity.rawSubject.length === 2;
  return [...extensions, extension(asn.id_ce_subjectAltName, AsnConvert.serialize(names), subjectIsEmpty)];
}

function extension(oid: string, value: Buffer | ArrayBuffer, critical = false): Buffer {
  const flag = critical ? [element(TAGS.boolean, Buffer.of(0xff))] : [];
  return sequence(objectId(oid), ...flag, element(TAGS.octets, value));
}

/** The first 160 bits of the SHA-256 of the public key's DER. */
function keyIdentifier(key: KeyObject): ArrayBuffer {
  return new Uint8Array(createHash("sha256").update(publicKeyInfo(key)).digest().subarray(0, 20)).buffer;
}

/** The signature algorithm that Go would choose for this key. */
function algorithmOf(key: KeyObject): { identifier: Buffer; digest: Digest } {
  const identifier = (oid: string, ...parameters: Buffer[]): Buffer => sequence(objectId(oid), ...parameters);
  if (key.asymmetricKeyType === "rsa")
    return { identifier: identifier("1.2.840.113549.1.1.11", element(TAGS.null)), digest: "sha256" };
  const type = describeKey(key);
  if (type === "ECDSA-P256") return { identifier: identifier("1.2.840.10045.4.3.2"), digest: "sha256" };
  if (type === "ECDSA-P384") return { identifier: identifier("1.2.840.10045.4.3.3"), digest: "sha384" };
  if (type === "ECDSA-P521") return { identifier: identifier("1.2.840.10045.4.3.4"), digest: "sha512" };
  throw new KubetrustError(`cannot sign with a key of type ${type}`);
}

function signedForm(content: Buffer, algorithm: Buffer, signature: Uint8Array): Buffer {
  return sequence(content, algorithm, element(TAGS.bits, Buffer.of(0), signature));
}
