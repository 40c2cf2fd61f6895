// Adds and removes DER tag and length headers around content that is already encoded. A subject must be copied byte for
// byte, which a library that decodes and re-encodes it does not guarantee. The ASN.1 library handles the content.
import { fromBER, ObjectIdentifier } from "asn1js";

type Part = Uint8Array | ArrayBuffer;

export const TAGS = { boolean: 0x01, integer: 0x02, bits: 0x03, octets: 0x04, null: 0x05, set: 0x31 } as const;

export function element(tag: number, ...parts: readonly Part[]): Buffer {
  const content = Buffer.concat(parts.map((part) => (part instanceof Uint8Array ? part : new Uint8Array(part))));
  const digits: number[] = [];
  for (let rest = content.length; rest > 0; rest >>>= 8) digits.unshift(rest & 0xff);
  const length = content.length < 0x80 ? [content.length] : [0x80 | digits.length, ...digits];
  return Buffer.concat([Buffer.from([tag, ...length]), content]);
}

export function sequence(...parts: readonly Part[]): Buffer {
  return element(0x30, ...parts);
}

/** `[number] EXPLICIT`. */
export function tagged(number: number, ...parts: readonly Part[]): Buffer {
  return element(0xa0 | number, ...parts);
}

export function objectId(value: string): ArrayBuffer {
  return new ObjectIdentifier({ value }).toBER();
}

/** Encodes a time as RFC 5280, section 4.1.2.5 requires: UTCTime from 1950 to 2049, and GeneralizedTime otherwise. */
export function time(date: Date): Buffer {
  const text = date.toISOString().replace(/[-:T]|\.\d+/g, "");
  const isShort = date.getUTCFullYear() >= 1950 && date.getUTCFullYear() < 2050;
  return isShort ? element(0x17, Buffer.from(text.slice(2))) : element(0x18, Buffer.from(text));
}

/** A view of one element. Most elements are only stepped over, so their slices are made when they are asked for. */
export class Element {
  readonly tag: number;
  readonly #bytes: Buffer;
  readonly #start: number;
  readonly #contentStart: number;
  readonly #end: number;

  constructor(bytes: Buffer, start: number, contentStart: number, end: number) {
    this.tag = bytes.readUInt8(start);
    this.#bytes = bytes;
    this.#start = start;
    this.#contentStart = contentStart;
    this.#end = end;
  }

  /** The whole element, including its tag and length. */
  get raw(): Buffer {
    return this.#bytes.subarray(this.#start, this.#end);
  }

  get content(): Buffer {
    return this.#bytes.subarray(this.#contentStart, this.#end);
  }
}

/** The consecutive elements in `bytes`. It throws if one is cut short or has no definite length. */
export function elementsOf(bytes: Buffer | undefined): Element[] {
  const elements: Element[] = [];
  for (let start = 0; bytes && start < bytes.length; ) {
    const first = bytes.readUInt8(start + 1);
    const digits = first < 0x80 ? 0 : first - 0x80;
    const from = start + 2 + digits;
    const end = from + (first < 0x80 ? first : bytes.readUIntBE(start + 2, digits));
    if (end > bytes.length) throw new RangeError("an element is cut short");
    elements.push(new Element(bytes, start, from, end));
    start = end;
  }
  return elements;
}

export function readObjectId(raw: Buffer): string {
  const { result } = fromBER(raw);
  if (!(result instanceof ObjectIdentifier)) throw new TypeError("not an object identifier");
  return result.getValue();
}
