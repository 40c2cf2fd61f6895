import { isIP, SocketAddress } from "node:net";
import { domainToASCII } from "node:url";
import { InputError } from "../input/errors.ts";

/** A subject alternative name that a client can dial. IP addresses are in their shortest form. */
export interface San {
  readonly type: "dns" | "ip";
  readonly value: string;
}

/** The shortest form of an IP address, or undefined for anything else. Like Go, reads ::ffff:a.b.c.d as IPv4. */
export function canonicalIp(text: string): string | undefined {
  const address = text.replace(/^\[(.*)\]$/, "$1");
  const version = isIP(address);
  if (version === 0) return undefined;
  if (version === 4) return address;
  return new SocketAddress({ address, family: "ipv6" }).address.replace(/^::ffff:(?=.*\.)/, "");
}

/** A name as a user types it: an IP address or a DNS name by its form, with or without OpenSSL's `DNS:` or `IP:`. */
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

/** Whether a client that dials `host` accepts these names. As in Go, the common name does not count. */
export function coversHost(sans: readonly San[], host: string): boolean {
  const ip = canonicalIp(host);
  if (ip) return sans.some((san) => san.type === "ip" && san.value === ip);
  const name = host.toLowerCase().replace(/\.$/, "");
  const wildcard = name.replace(/^[^.]+(?=\.)/, "*");
  return sans.some(({ type, value }) => type === "dns" && [name, wildcard].includes(value.toLowerCase()));
}
