import { InputError } from "../base/errors.ts";
import type { Certificate, Certificates } from "../x509/certificate.ts";
import { detailsOf } from "../x509/details.ts";
import { coversHost } from "../x509/names.ts";
import { canonicalBundle, issuersOf } from "./bundle.ts";

/** A certificate that an API server presents for some of its names. */
export interface ServingCertificate {
  /** Where it was read, for messages. */
  readonly source: string;
  /** The certificates in the order in which the server sends them: the leaf, then its chain. */
  readonly certificates: Certificates;
  /** CAs that are stored beside it and not sent: a TLS Secret's `ca.crt`. */
  readonly authorities?: readonly Certificate[] | undefined;
}

export interface ServerTrustInputs {
  /** The cluster CA's bundle. Its first certificate stays first in the result. */
  readonly clusterCa: readonly Certificate[];
  readonly named: readonly ServingCertificate[];
  readonly extra?: readonly Certificate[] | undefined;
  /** Trust the leaf itself where no CA is known for it. Its next reissue then breaks every client. */
  readonly pinLeaf?: boolean | undefined;
}

/**
 * The CA bundle for clients of an API server. Every kind of client gets this same bundle. It is only for verifying
 * servers: it must never be written to a file that decides which clients are accepted.
 */
export function serverTrust(inputs: ServerTrustInputs): Certificate[] {
  const { clusterCa, named, extra = [] } = inputs;
  return canonicalBundle([...clusterCa, ...named.flatMap((each) => anchorsOf(each, inputs)), ...extra]);
}

function anchorsOf(serving: ServingCertificate, { clusterCa, extra = [], pinLeaf }: ServerTrustInputs): Certificate[] {
  const { source, certificates, authorities = [] } = serving;
  const [leaf, ...sent] = certificates;
  const issuers = issuersOf(leaf, [...sent, ...authorities, ...extra, ...clusterCa]);
  const highest = issuers.at(-1);
  if (!highest) {
    if (pinLeaf || [...clusterCa, ...extra].some((each) => each.equals(leaf))) return [leaf];
    throw leaf.isSelfSigned
      ? new InputError(`${source} is self-signed, so there is no CA to trust for it`, {
          fix: "trust the certificate itself with --pin-leaf; reissuing it will then break every client",
        })
      : new InputError(`${source} holds "${leaf.subject}" without its CA, "${leaf.issuer}"`, {
          fix: "give that CA with --ca, or trust the certificate itself with --pin-leaf, which breaks when it is reissued",
        });
  }
  // A client builds its chain from what the server sends, so it must hold the first issuer that is not sent.
  const firstUnsent = issuers.find((issuer) => !sent.some((each) => each.keyId === issuer.keyId)) ?? highest;
  return [highest, firstUnsent];
}

/** Refuses a server name that none of the server's certificates is valid for. */
export function requireCovered(name: string, serving: readonly Pick<ServingCertificate, "certificates">[]): void {
  const sans = serving.flatMap(({ certificates }) => detailsOf(certificates[0]).sans);
  if (coversHost(sans, name)) return;
  const names = [...new Set(sans.map((san) => san.value))].join(", ");
  throw new InputError(`no serving certificate covers ${name}: they are valid for ${names || "no name"}`, {
    fix: "use one of those names, or give the certificate that the server presents for it with --named-cert",
  });
}
