// Names, addresses and ranges, each in one spelling, so that equal ones compare as equal.

import { BlockList, isIPv4 } from "node:net";
import { InputError } from "../../../../core/base/errors.ts";
import { canonicalIp } from "../../../../core/x509/names.ts";

/** Kubernetes reads the zeros in 010.000.0.1 as padding, and older versions store such an address as it is written. */
export function addressOf(text: string): string | undefined {
  return canonicalIp(text.includes(".") ? text.replace(/(?<=^|[.:])0+(?=\d+(\.|$))/g, "") : text);
}

/** An address in its shortest form, or a name in lower case without a final dot. */
export function canonicalHost(text: string): string {
  // Only ASCII is folded, as in TLS. toLowerCase would turn the Kelvin sign into a k.
  return addressOf(text) ?? text.replace(/[A-Z]+/g, (letters: string) => letters.toLowerCase()).replace(/\.$/, "");
}

const familyOf = (address: string): "ipv4" | "ipv6" => (isIPv4(address) ? "ipv4" : "ipv6");

/** A network in CIDR notation. An IPv6 range never holds an IPv4 address. */
export class AddressRange {
  readonly text: string;
  readonly #family: "ipv4" | "ipv6";
  readonly #list: BlockList = new BlockList();

  constructor(text: string) {
    this.text = text.trim();
    const [, network = "", prefix] = /^([\da-f.:]+)\/(\d{1,3})$/i.exec(this.text) ?? [];
    const address: string | undefined = addressOf(network);
    this.#family = familyOf(address ?? "");
    if (address === undefined || Number(prefix) > (this.#family === "ipv4" ? 32 : 128)) {
      throw new InputError(`"${text.slice(0, 64)}" is not a range of addresses`, {
        fix: "write it like 10.0.0.0/24 or fd00:1::/64; one address is 10.0.0.5/32",
      });
    }
    this.#list.addSubnet(address, Number(prefix), this.#family);
  }

  /** `address` must be canonical. */
  has(address: string): boolean {
    return familyOf(address) === this.#family && this.#list.check(address, this.#family);
  }
}

/** Ranges with commas between them, as in kubeadm's `serviceSubnet`. */
export function parseRanges(text: string): AddressRange[] {
  return text.split(",").map((each: string) => new AddressRange(each));
}

const SPECIAL: Readonly<Record<string, readonly AddressRange[]>> = {
  "a loopback": parseRanges("127.0.0.0/8,::1/128"),
  "an unspecified": parseRanges("0.0.0.0/8,::/128"),
  "a link-local": parseRanges("169.254.0.0/16,fe80::/10"),
  "a multicast or broadcast": parseRanges("224.0.0.0/4,255.255.255.255/32,ff00::/8"),
};

/** The kind of an address that does not stand for one machine, with its article. */
export function specialKindOf(address: string): string | undefined {
  return Object.entries(SPECIAL).find(([, ranges]) => ranges.some((range: AddressRange) => range.has(address)))?.[0];
}

/** Why no node may have this canonical name in any cluster, or undefined. */
export function reservedNameFault(name: string): string | undefined {
  const labels: string[] = name.split(".");
  if (name.includes("*")) return "is a wildcard";
  // A resolver also reads 10.1, 167772161 and 0xa000001 as addresses.
  if (name.includes(":") || /^(\d+|0x[\da-f]*)$/.test(labels.at(-1) ?? "")) return "looks like an IP address";
  if (/^((ip6-)?localhost[46]?|ip6-loopback)$/.test(labels[0] ?? "") || labels.at(-1) === "localhost") {
    return "is a name of the loopback address";
  }
  if (name === "kubernetes" || name === "kubernetes.default") return "is a name of the API server's Service";
  return labels.includes("svc", 2) ? "has the form of a Service's name" : undefined;
}
