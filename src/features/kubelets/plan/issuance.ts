// Drafts the certificate that answers an approved request, as the controller-manager would issue it.
import * as asn from "@peculiar/asn1-x509";
import { HOUR, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { issue } from "../../../core/issuance/issuing.ts";
import { BACKDATING } from "../../../core/issuance/lifetime.ts";
import { chainFor } from "../../../core/issuance/reissue.ts";
import type { Authority } from "../../../core/trust/model.ts";
import type { Certificates } from "../../../core/x509/certificate.ts";
import { type Identity, leafIdentity } from "../../../core/x509/identity.ts";
import type { RequestContent } from "./request-content.ts";
import type { CertificateSigningRequest } from "./requests.ts";

const SHORTEST_REQUESTED = 10 * MINUTE;
/** From this lifetime up, Kubernetes counts the backdating as a part of it. */
const LONG_LIVED = 8 * HOUR;

/** How long from now the certificate lasts, if the CA does. A request can only shorten the cluster's `longest`. */
export function lifetimeFor(expirationSeconds: number | undefined, longest: number): number {
  const requested = Math.max((expirationSeconds ?? Infinity) * SECOND, SHORTEST_REQUESTED);
  const lifetime = Math.min(requested, longest);
  return lifetime < LONG_LIVED ? lifetime : lifetime - BACKDATING;
}

/** The usages come from the object, which `checkRequest` has passed. No extension of the PKCS#10 is copied. */
function identityFor(content: RequestContent, usages: readonly string[]): Identity {
  const { digitalSignature, keyEncipherment } = asn.KeyUsageFlags;
  const names = [
    ...content.dnsNames.map((dNSName) => ({ dNSName })),
    ...content.emailAddresses.map((rfc822Name) => ({ rfc822Name })),
    ...content.ipAddresses.map((iPAddress) => ({ iPAddress })),
    ...content.uris.map((uniformResourceIdentifier) => ({ uniformResourceIdentifier })),
  ];
  return {
    ...leafIdentity({ commonName: "", usages: [usages.includes("server auth") ? "server" : "client"] }),
    rawSubject: content.rawSubject,
    alternativeNames: names.map((name) => new asn.GeneralName(name)),
    // TLS 1.3 needs a signature from every key.
    keyUsage: digitalSignature | (usages.includes("key encipherment") ? keyEncipherment : 0),
  };
}

/** The draft, and then the CAs that a peer needs if it trusts only the root, or only an earlier CA. */
export function draftAnswer(
  { spec }: CertificateSigningRequest,
  content: RequestContent,
  authority: Authority,
  longest: number,
  now: Date,
): Certificates {
  const identity = identityFor(content, spec.usages ?? []);
  const validity = lifetimeFor(spec.expirationSeconds, longest);
  const leaf = issue({ identity, key: content.publicKey, validity, now }, authority);
  const intermediates = [authority.certificate, ...authority.chain].filter((each) => !each.isSelfSigned);
  return [leaf, ...chainFor(leaf, intermediates, authority, now)];
}
