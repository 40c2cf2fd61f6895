import { AsnConvert, OctetString } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import type { Certificate } from "./certificate.ts";
import { detailsOf, NAME_OIDS, sanOf, USAGE_OIDS, type Usage } from "./details.ts";
import { type San, sameSan } from "./names.ts";

/** What a certificate says about its subject. A renewal copies exactly this. */
export interface Identity {
  readonly rawSubject: Buffer;
  readonly alternativeNames: readonly asn.GeneralName[];
  readonly isCA: boolean;
  /** Bits of `KeyUsageFlags`; 0 leaves the choice to the issuing code. */
  readonly keyUsage: number;
  /** Extensions that are carried over as they are. */
  readonly extensions: readonly asn.Extension[];
}

export function encodeExtension(oid: string, value: unknown, critical = false): asn.Extension {
  return new asn.Extension({ extnID: oid, critical, extnValue: new OctetString(AsnConvert.serialize(value)) });
}

function encodeSubject(commonName: string, organizations: readonly string[]): Buffer {
  const part = (type: string, utf8String: string): asn.RelativeDistinguishedName =>
    new asn.RelativeDistinguishedName([
      new asn.AttributeTypeAndValue({ type, value: new asn.AttributeValue({ utf8String }) }),
    ]);
  const parts = [
    ...organizations.map((name) => part(NAME_OIDS.organization, name)),
    part(NAME_OIDS.commonName, commonName),
  ];
  return Buffer.from(AsnConvert.serialize(new asn.Name(parts)));
}

export interface LeafProfile {
  readonly commonName: string;
  readonly organizations?: readonly string[];
  readonly sans?: readonly San[];
  readonly usages: readonly Usage[];
}

export function leafIdentity({ commonName, organizations = [], sans = [], usages }: LeafProfile): Identity {
  const identity: Identity = {
    rawSubject: encodeSubject(commonName, organizations),
    alternativeNames: [],
    isCA: false,
    keyUsage: 0,
    extensions: [
      encodeExtension(asn.id_ce_extKeyUsage, new asn.ExtendedKeyUsage(usages.map((usage) => USAGE_OIDS[usage]))),
      encodeExtension(asn.id_ce_basicConstraints, new asn.BasicConstraints(), true),
    ],
  };
  return withSans(identity, sans, []);
}

export function authorityIdentity(commonName: string, pathLength?: number): Identity {
  const constraints = new asn.BasicConstraints({
    cA: true,
    ...(pathLength !== undefined && { pathLenConstraint: pathLength }),
  });
  return {
    rawSubject: encodeSubject(commonName, []),
    alternativeNames: [],
    isCA: true,
    keyUsage: 0,
    extensions: [encodeExtension(asn.id_ce_basicConstraints, constraints, true)],
  };
}

/** These extensions are either encoded again for each certificate, or describe only the original issuance. */
const NOT_COPIED: ReadonlySet<string> = new Set([
  asn.id_ce_subjectAltName,
  asn.id_ce_keyUsage,
  asn.id_ce_subjectKeyIdentifier,
  asn.id_ce_authorityKeyIdentifier,
  asn.id_ce_cRLDistributionPoints,
  asn.id_pe_authorityInfoAccess,
  "1.3.6.1.4.1.11129.2.4.2", // signed certificate timestamps
]);

export function identityOf(certificate: Certificate): Identity {
  const { rawSubject, alternativeNames, keyUsage, basicConstraints, extensions } = detailsOf(certificate);
  return {
    rawSubject,
    alternativeNames,
    isCA: basicConstraints?.cA ?? false,
    keyUsage,
    extensions: extensions.filter(({ extnID }) => !NOT_COPIED.has(extnID)),
  };
}

/** Adds and removes SANs. The remaining names keep their order, and no name is added twice. */
export function withSans(identity: Identity, add: readonly San[], remove: readonly San[]): Identity {
  const isOneOf = (name: asn.GeneralName, sans: readonly San[]): boolean => {
    const san = sanOf(name);
    return san !== undefined && sans.some((other) => sameSan(san, other));
  };
  const alternativeNames = identity.alternativeNames.filter((name) => !isOneOf(name, remove));
  for (const san of add) {
    if (alternativeNames.some((name) => isOneOf(name, [san]))) continue;
    alternativeNames.push(new asn.GeneralName(san.type === "ip" ? { iPAddress: san.value } : { dNSName: san.value }));
  }
  return { ...identity, alternativeNames };
}
