// Reads a CertificateSigningRequest's PKCS#10 as Go does. Admission, approvers and kubectl all judge what Go reads, so
// what two readers could take differently is refused, and nothing that Go skips is ever copied to a certificate.
import type { KeyObject } from "node:crypto";
import { id_ce_subjectAltName } from "@peculiar/asn1-x509";
import { InputError } from "../../../core/base/errors.ts";
import { EXTENSION_REQUEST, readVerifiedCsr } from "../../../core/x509/csr.ts";
import { type Element, element, elementsOf, objectId, sequence, TAGS } from "../../../core/x509/der.ts";
import { canonicalIp } from "../../../core/x509/names.ts";

/** A kubelet's request takes under 2 KiB. */
const MAX_REQUEST_BYTES: number = 64 * 1024;

export interface RequestContent {
  readonly publicKey: KeyObject;
  readonly commonName: string;
  readonly organizations: readonly string[];
  /** The subject as the controller-manager writes it: the attributes that Go knows, in Go's order. */
  readonly rawSubject: Buffer;
  readonly dnsNames: readonly string[];
  /** Each is in its shortest form. */
  readonly ipAddresses: readonly string[];
  readonly emailAddresses: readonly string[];
  readonly uris: readonly string[];
}

const SOURCE = "the request";
const PEM = /(?:^|\n)-----BEGIN CERTIFICATE REQUEST-----[ \t\r]*\n([A-Za-z\d+/=\s]+)-----END CERTIFICATE REQUEST-----/;

/** The last numbers of the attributes 2.5.4.x that Go keeps: C, ST, L, street, postalCode, O, OU, CN, serialNumber. */
const ATTRIBUTES = [6, 8, 7, 9, 17, 10, 11, 3, 5] as const;
const [ORGANIZATION, COMMON_NAME, SERIAL_NUMBER] = [10, 3, 5];
const STRING_TAGS = { utf8: 0x0c, numeric: 0x12, printable: 0x13, t61: 0x14, ia5: 0x16, bmp: 0x1e } as const;
const NAME_TAGS = { email: 0x81, dns: 0x82, uri: 0x86, ip: 0x87 } as const;

const encodedId = (oid: string): Buffer => Buffer.from(objectId(oid));
const ATTRIBUTE_IDS = new Map<number, Buffer>(ATTRIBUTES.map((number) => [number, encodedId(`2.5.4.${number}`)]));
const [EXTENSIONS_ID, SANS_ID] = [encodedId(EXTENSION_REQUEST), encodedId(id_ce_subjectAltName)];

const isAscii = (bytes: Buffer): boolean => bytes.every((byte) => byte < 0x80);

/** Reads `spec.request`. It throws an `InputError` unless the key is a good one, and has signed the request. */
export function readRequestContent(base64: string): RequestContent {
  const text = Buffer.from(base64, "base64").toString("latin1");
  if (text.length > MAX_REQUEST_BYTES) throw new InputError(`${SOURCE} is larger than ${MAX_REQUEST_BYTES / 1024} KiB`);
  const [, body] = PEM.exec(text) ?? [];
  if (body === undefined || text.split("-----BEGIN").length !== 2)
    throw new InputError(`${SOURCE} must be exactly one CERTIFICATE REQUEST block of PEM, with no headers`);
  return readVerifiedCsr(Buffer.from(body, "base64"), SOURCE, ({ publicKey, subject, attributes }) => {
    const values = subjectValues(subject);
    const names = requestedNames(attributes);
    const ofKind = (tag: number): Buffer[] => names.filter((name) => name.tag === tag).map(({ content }) => content);
    return {
      publicKey,
      commonName: values.get(COMMON_NAME)?.[0] ?? "",
      organizations: values.get(ORGANIZATION) ?? [],
      rawSubject: encodeSubject(values),
      dnsNames: ofKind(NAME_TAGS.dns).map(asciiName),
      ipAddresses: ofKind(NAME_TAGS.ip).map(ipAddress),
      emailAddresses: ofKind(NAME_TAGS.email).map(asciiName),
      uris: ofKind(NAME_TAGS.uri).map(asciiName),
    };
  });
}

/** Go silently skips an attribute that has a padded length or a bad tag of several bytes, so neither is accepted. */
function within(parent: Element | undefined): Element[] {
  const elements = elementsOf(parent?.content);
  const isStrict = ({ tag, raw, content }: Element): boolean =>
    (tag & 0x1f) !== 0x1f && element(tag, content).length === raw.length;
  if (elements.every(isStrict)) return elements;
  throw new InputError(`${SOURCE} is not strict DER`);
}

/** The values of each attribute that Go keeps. Of several common names or serial numbers, it keeps the last. */
function subjectValues(subject: Element): Map<number, string[]> {
  const pairs = within(subject).flatMap(within).map(within);
  return new Map(
    [...ATTRIBUTE_IDS].map(([number, id]) => {
      const all = pairs.filter(([type]) => type?.raw.equals(id)).map(([, value]) => stringOf(value));
      return [number, number === COMMON_NAME || number === SERIAL_NUMBER ? all.slice(-1).filter(Boolean) : all];
    }),
  );
}

function stringOf(value: Element | undefined): string {
  const { tag = 0, content = Buffer.alloc(0) } = value ?? {};
  const { utf8, bmp, numeric, printable, t61, ia5 } = STRING_TAGS;
  if (tag === utf8) return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(content);
  if ([numeric, printable, t61, ia5].some((each) => each === tag) && isAscii(content)) return content.toString();
  const wide = tag === bmp ? Buffer.from(content).swap16().toString("utf16le") : undefined;
  // Go drops a final NUL from such a string, and its versions differ on surrogates.
  if (wide !== undefined && !wide.includes("\0") && !/[\ud800-\udfff]/.test(wide)) return wide;
  throw new InputError(`the subject of ${SOURCE} has a string in an ambiguous encoding; use UTF-8`);
}

function encodeSubject(values: ReadonlyMap<number, readonly string[]>): Buffer {
  const encode = (text: string): Buffer =>
    element(/^[A-Za-z\d '()+,\-./:=?]*$/.test(text) ? STRING_TAGS.printable : STRING_TAGS.utf8, Buffer.from(text));
  const sets = [...ATTRIBUTE_IDS].flatMap(([number, id]) => {
    const pairs = (values.get(number) ?? []).map((text) => sequence(id, encode(text)));
    return pairs.length > 0 ? [element(TAGS.set, ...pairs.sort(Buffer.compare))] : [];
  });
  return sequence(...sets);
}

/** Go reads only the first value of an attribute, and skips an attribute that is not a sequence with a set in it. */
function requestedNames(attributes: Element | undefined): Element[] {
  const extensions = within(attributes).flatMap((attribute) => {
    const [id, values] = within(attribute);
    return attribute.tag === 0x30 && id?.raw.equals(EXTENSIONS_ID) && values?.tag === TAGS.set
      ? within(within(values)[0])
      : [];
  });
  const [found, second] = extensions.map(within).filter(([id]) => id?.raw.equals(SANS_ID));
  if (second) throw new InputError(`${SOURCE} has two lists of alternative names`);
  // The extension's value follows its identifier, and its criticality if that is given.
  return within(within(found?.[found[1]?.tag === TAGS.boolean ? 2 : 1])[0]);
}

function asciiName(bytes: Buffer): string {
  if (isAscii(bytes)) return bytes.toString();
  throw new InputError(`${SOURCE} has an alternative name that is not ASCII`);
}

function ipAddress(bytes: Buffer): string {
  const text = bytes.length === 16 ? bytes.toString("hex").replace(/.{4}(?!$)/g, "$&:") : bytes.join(".");
  const address = canonicalIp(text);
  if (address) return address;
  throw new InputError(`${SOURCE} has an IP address of ${bytes.length} bytes`);
}
