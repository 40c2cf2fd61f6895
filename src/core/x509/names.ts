import { isIPv4, SocketAddress } from "node:net";
import { domainToASCII } from "node:url";
import { InputError } from "../base/errors.ts";

/** A DNS or IP subject alternative name. IP addresses are in their shortest form. */
export interface San {
  readonly type: "dns" | "ip";
  readonly value: string;
}

/** The shortest form of an IP address, or undefined for anything else. Like Go, reads ::ffff:a.b.c.d as IPv4. */
export function canonicalIp(text: string): string | undefined {
  const address = text.replace(/^\[(.*)\]$/, "$1");
  if (isIPv4(address)) return address;
  if (!address.includes(":")) return undefined;
  // This avoids `isIPv6`, which takes milliseconds to compile its pattern.
  try {
    const short = new SocketAddress({ address, family: "ipv6" }).address.replace(/^::ffff:(?=.*\.)/, "");
    // The ASN.1 library misreads the form ::192.0.2.1, so that is written in hexadecimal, as Go writes it.
    return /^::.*\./.test(short) ? new URL(`http://[${short}]`).hostname.slice(1, -1) : short;
  } catch {
    return undefined;
  }
}

/** Parses a SAN as a user types it: an IP address or a DNS name, with or without OpenSSL's `DNS:` or `IP:` prefix. */
export function parseSan(text: string): San {
  const name = text.trim().replace(/^(DNS|IP|IP Address):/i, "");
  const ip = canonicalIp(name);
  if (ip) return { type: "ip", value: ip };
  const refuse = (cause: string): InputError => new InputError(`"${text}" cannot be a SAN: ${cause}`);
  if (/^[\d.]+$/.test(name)) throw refuse("it is not a valid IP address");
  if (/[:/]/.test(name)) throw refuse("give the host alone, without scheme, port, path or prefix length");
  const value = /^[\w.*-]*$/.test(name) ? name.toLowerCase().replace(/\.$/, "") : domainToASCII(name);
  if (value.length > 253 || !/^(\*\.)?\w[\w-]{0,62}(\.\w[\w-]{0,62})*$/.test(value)) {
    throw refuse("it is neither an IP address nor a DNS name");
  }
  return { type: "dns", value };
}

export function sameSan(a: San, b: San): boolean {
  return a.type === b.type && a.value.toLowerCase() === b.value.toLowerCase();
}

/** Whether these SANs are valid for `host`. As in Go, the common name is ignored. */
export function coversHost(sans: readonly San[], host: string): boolean {
  const ip = canonicalIp(host);
  if (ip) return sans.some((san) => san.type === "ip" && san.value === ip);
  const name = host.toLowerCase().replace(/\.$/, "");
  const wildcard = name.replace(/^[^.]+(?=\.)/, "*");
  const matching = [name, wildcard, host.toLowerCase()];
  return sans.some(({ type, value }) => type === "dns" && matching.includes(value.toLowerCase()));
}

/**
 * The first host address of a CIDR, which Kubernetes gives to the API server's Service. Undefined for an invalid CIDR.
 */
export function firstAddress(cidr: string): string | undefined {
  const [, address = "", prefix] = /^([\da-f.:]+)\/(\d+)$/i.exec(cidr.trim()) ?? [];
  const ip = canonicalIp(address);
  if (!ip) return undefined;
  const [count, width, radix, separator] = ip.includes(":") ? [8, 16n, 16, ":"] : [4, 8n, 10, "."];
  const [head = [], tail = []] = ip.split("::").map((half) => half.split(separator).filter(Boolean));
  const parts = [...head, ...Array<string>(count - head.length - tail.length).fill("0"), ...tail];
  const hostBits = BigInt(count) * width - BigInt(prefix ?? 0);
  if (hostBits < 1n) return undefined;
  const value = parts.reduce((sum, part) => (sum << width) | BigInt(Number.parseInt(part, radix)), 0n);
  const first = ((value >> hostBits) << hostBits) + 1n;
  const digits = parts.map((_, index) => BigInt.asUintN(Number(width), first >> (BigInt(count - 1 - index) * width)));
  return canonicalIp(digits.map((part) => part.toString(radix)).join(separator));
}
