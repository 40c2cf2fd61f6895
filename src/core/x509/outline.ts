// Reads the few fields that a listing shows straight from the DER. OpenSSL 3 takes a sixth of a millisecond to load one
// certificate or key, which for a cluster's Secrets is several times what it takes to fetch them.
//
// Only the plainest encodings have an outline. All else is left to OpenSSL, and so is every check of validity.
import { hash } from "node:crypto";
import { type Element, element, elementsOf, sequence, TAGS } from "./der.ts";
import type { San } from "./names.ts";

export interface KeyOutline {
  readonly keyId: string;
  readonly keyType: string;
}

/** A certificate that is not a CA. Each field equals the one that `Certificate` gets from OpenSSL. */
export interface Outline extends KeyOutline {
  readonly subject: string;
  readonly issuer: string;
  readonly serialNumber: string;
  readonly notBefore: Date;
  readonly notAfter: Date;
  readonly sans: readonly San[];
}

const hex = (text: string): Buffer => Buffer.from(text, "hex");
const RSA = hex("300d06092a864886f70d0101010500");
const EC = hex("06072a8648ce3d0201");
/** Each curve's AlgorithmIdentifier, and the size of the bit string that holds an uncompressed point. */
const CURVES = [
  { keyType: "ECDSA-P256", algorithm: sequence(EC, hex("06082a8648ce3d030107")), size: 66 },
  { keyType: "ECDSA-P384", algorithm: sequence(EC, hex("06052b81040022")), size: 98 },
];
const ATTRIBUTES: Readonly<Record<number, string>> = {
  5571587: "CN",
  5571590: "C",
  5571591: "L",
  5571592: "ST",
  5571594: "O",
  5571595: "OU",
};
const [ALTERNATIVE_NAMES, BASIC_CONSTRAINTS] = [0x551d11, 0x551d13];
/** UTF8String and PrintableString. */
const TEXT_TAGS = [0x0c, 0x13];
/** Text that OpenSSL prints without escapes. */
const PLAIN = /^(?! )[\w *@:./()-]+(?<! )$/;

function required<T>(value: T | undefined | null | false): T {
  if (!value) throw new RangeError("not a plain encoding");
  return value;
}

const within = (parent: Element | undefined): Element[] => elementsOf(required(parent).content);

/** The object identifiers of interest all have three bytes. */
function shortId(id: Element | undefined): number {
  const content = id?.content;
  return content?.length === 3 ? content.readUIntBE(0, 3) : 0;
}

function plainText({ content }: Element): string {
  const text = content.toString("latin1");
  return required(PLAIN.test(text) && text);
}

function nameOf(name: Element | undefined): string {
  const parts = within(name).map((set) => {
    const [attribute, another] = within(set);
    const [id, value] = within(attribute);
    const text = plainText(required(!another && value && TEXT_TAGS.includes(value.tag) && value));
    return `${required(ATTRIBUTES[shortId(id)])}=${text}`;
  });
  return parts.join(", ");
}

function timeOf(time: Element | undefined): Date {
  const text = required(time).content.toString("latin1");
  const [, year = "", month, day, hour, minute, second] = required(/^(\d\d|2\d{3})(..)(..)(..)(..)(..)Z$/.exec(text));
  const century = year.length === 4 ? "" : year < "50" ? "20" : "19";
  const date = new Date(`${century}${year}-${month}-${day}T${hour}:${minute}:${second}Z`);
  return required(date.getUTCDate() === Number(day) && date);
}

function sansOf(names: Element | undefined): San[] {
  return within(names).map((name): San => {
    if (name.tag === 0x82) return { type: "dns", value: plainText(name) };
    return { type: "ip", value: required(name.tag === 0x87 && name.content.length === 4 && name.content.join(".")) };
  });
}

function outlineOfPublicKey(info: Buffer): KeyOutline {
  const [algorithm, bits] = within(elementsOf(info)[0]);
  const [{ raw }, { content }] = [required(algorithm), required(bits)];
  const keyId = hash("sha256", info);
  if (!raw.equals(RSA)) {
    const curve = CURVES.find(({ algorithm: known, size }) => raw.equals(known) && content.length === size);
    return { keyId, keyType: required(curve).keyType };
  }
  const modulus = required(within(elementsOf(content.subarray(1))[0])[0]).content;
  // A leading zero means that the next byte has its top bit set, so the size is a whole number of bytes.
  required(modulus[0] === 0 && (modulus[1] ?? 0) >= 0x80);
  return { keyId, keyType: `RSA-${(modulus.length - 1) * 8}` };
}

function readCertificate(der: Buffer): Outline {
  const [whole, trailing] = elementsOf(der);
  const [version, serial, , issuer, validity, subject, key, last] = within(within(whole)[0]);
  required(!trailing && version?.tag === 0xa0 && last?.tag === 0xa3);
  let sans: San[] = [];
  for (const extension of within(within(last)[0])) {
    const fields = within(extension);
    const id = shortId(fields[0]);
    if (id === ALTERNATIVE_NAMES) sans = sansOf(within(fields.at(-1))[0]);
    if (id === BASIC_CONSTRAINTS) required(within(within(fields.at(-1))[0]).length === 0);
  }
  const [notBefore, notAfter] = within(validity);
  const digits = required(serial).content.toString("hex");
  return {
    subject: nameOf(subject),
    issuer: nameOf(issuer),
    serialNumber: required(digits < "8" && digits.replace(/^00/, "")),
    notBefore: timeOf(notBefore),
    notAfter: timeOf(notAfter),
    sans,
    ...outlineOfPublicKey(required(key).raw),
  };
}

/** A private key stores its public half, in PKCS#1 always and in SEC 1 usually. PKCS#8 wraps either. */
function readPrivateKey(der: Buffer, wrapping?: Buffer): KeyOutline {
  const [, second, third, ...rest] = within(elementsOf(der)[0]);
  if (second?.tag === 0x30 && !wrapping) return readPrivateKey(required(third).content, second.raw);
  if (second?.tag === TAGS.integer) {
    const numbers = sequence(second.raw, required(third).raw);
    return outlineOfPublicKey(sequence(wrapping ?? RSA, element(TAGS.bits, Buffer.of(0), numbers)));
  }
  const tagged = (tag: number): Buffer => required([third, ...rest].find((each) => each?.tag === tag)).content;
  return outlineOfPublicKey(sequence(wrapping ?? sequence(EC, tagged(0xa0)), tagged(0xa1)));
}

function unlessUnusual<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

export function outlineOf(der: Buffer): Outline | undefined {
  return unlessUnusual(() => readCertificate(der));
}

/** The id and type of an unencrypted private key. */
export function outlineOfPrivateKey(der: Buffer): KeyOutline | undefined {
  return unlessUnusual(() => readPrivateKey(der));
}
