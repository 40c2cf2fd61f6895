import { AsnConvert } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import type { CertificateDetails } from "./details.ts";

const ANY_POLICY = "2.5.29.32.0";

function extension<T>({ extensions }: CertificateDetails, oid: string, type: new () => T): T | undefined {
  const found = extensions.find(({ extnID }) => extnID === oid);
  return found && AsnConvert.parse(found.extnValue.buffer, type);
}

/** Decodes SkipCerts (RFC 5280): how many more certificates may appear in the path before a constraint applies. */
function skipCerts(integer: ArrayBuffer | undefined): number {
  return integer ? new Uint8Array(integer).reduce((value, byte) => value * 256 + byte, 0) : Infinity;
}

/**
 * Whether a CA in the chain requires an explicit policy and no policy is valid for the whole path (RFC 5280, section
 * 6.1). Go rejects such a chain since 1.24. The chain runs from the leaf to its anchor, whose own policies are ignored.
 */
export function lacksRequiredPolicy(chain: readonly CertificateDetails[]): boolean {
  const path = chain.slice(0, -1).reverse();
  if (!path.some(({ extensions }) => extensions.some(({ extnID }) => extnID === asn.id_ce_policyConstraints))) {
    return false;
  }
  let valid = new Set([ANY_POLICY]);
  let [untilRequired, untilNoMapping, untilNoAny] = [Infinity, Infinity, Infinity];

  for (const [index, details] of path.entries()) {
    const isLeaf = index === path.length - 1;
    const selfIssued = !isLeaf && details.rawIssuer.equals(details.rawSubject);
    const own = [...(extension(details, asn.id_ce_certificatePolicies, asn.CertificatePolicies) ?? [])].map(
      ({ policyIdentifier }) => policyIdentifier,
    );
    const inherited = own.includes(ANY_POLICY) && (untilNoAny > 0 || selfIssued) ? valid : [];
    const asserted = own.filter((policy) => policy !== ANY_POLICY && (valid.has(policy) || valid.has(ANY_POLICY)));
    const held = new Set([...inherited, ...asserted]);

    const mappings = isLeaf ? [] : [...(extension(details, asn.id_ce_policyMappings, asn.PolicyMappings) ?? [])];
    valid = new Set([
      ...[...held].filter((policy) => !mappings.some(({ issuerDomainPolicy }) => issuerDomainPolicy === policy)),
      ...mappings
        .filter(({ issuerDomainPolicy }) => untilNoMapping > 0 && held.has(issuerDomainPolicy))
        .map(({ subjectDomainPolicy }) => subjectDomainPolicy),
    ]);

    const step = selfIssued ? 0 : 1;
    const constraints = extension(details, asn.id_ce_policyConstraints, asn.PolicyConstraints);
    const inhibitAny = extension(details, asn.id_ce_inhibitAnyPolicy, asn.InhibitAnyPolicy);
    untilRequired = Math.min(untilRequired - step, skipCerts(constraints?.requireExplicitPolicy));
    untilNoMapping = Math.min(untilNoMapping - step, skipCerts(constraints?.inhibitPolicyMapping));
    untilNoAny = Math.min(untilNoAny - step, skipCerts(inhibitAny?.value));
  }
  return untilRequired <= 0 && valid.size === 0;
}
