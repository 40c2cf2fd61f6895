import type { Certificate } from "../x509/certificate.ts";
import { canonicalIp } from "../x509/names.ts";

/** One `--tls-sni-cert-key` flag: its certificate, and the names given after the colon. */
export interface NamedCertificate {
  readonly certificate: Certificate;
  readonly names: readonly string[];
}

/** Without names in the flag, the API server takes the common name and the DNS SANs, never the IP SANs. */
export function servedNames({ certificate, names }: NamedCertificate): string[] {
  if (names.length > 0) return [...names];
  const commonName = /(?:^|, )CN=([a-z0-9*.-]+)(?:, |$)/.exec(certificate.subject)?.[1];
  const dnsNames = certificate.sans.filter((san) => san.type === "dns").map((san) => san.value);
  return commonName === undefined || canonicalIp(commonName) ? dnsNames : [commonName, ...dnsNames];
}

/**
 * The named certificate that the API server presents for `host`, or undefined for its default certificate. An exact
 * name takes precedence over a wildcard, a name in a flag over one in a certificate, and an earlier flag over a later
 * one.
 */
export function selectNamed<T extends NamedCertificate>(named: readonly T[], host: string): T | undefined {
  const ip = canonicalIp(host);
  const name = host.toLowerCase().replace(/\.$/, "");
  const serving = (wanted: string): T | undefined =>
    named.find(({ names }) => names.includes(wanted)) ?? named.find((each) => servedNames(each).includes(wanted));
  return ip ? serving(ip) : (serving(name) ?? serving(name.replace(/^[^.]*/, "*")));
}
