import { AsnConvert, OctetString } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import {
  type AsnType,
  Constructed,
  Boolean as Flag,
  fromBER,
  Integer,
  ObjectIdentifier,
  OctetString as Octets,
} from "asn1js";
import { InputError } from "../input/errors.ts";
import type { Certificate } from "./certificate.ts";
import { canonicalIp, type San } from "./names.ts";

export type Usage = "server" | "client";

export const USAGE_OIDS: Readonly<Record<Usage, string>> = {
  server: asn.id_kp_serverAuth,
  client: asn.id_kp_clientAuth,
};
export const NAME_OIDS = { commonName: "2.5.4.3", organization: "2.5.4.10" } as const;

/** The parts of a certificate that verification and reissue need. */
export interface Details {
  readonly version: number;
  readonly rawSubject: Buffer;
  readonly rawIssuer: Buffer;
  /** The Kubernetes user name. */
  readonly commonName: string;
  /** The Kubernetes groups. */
  readonly organizations: readonly string[];
  readonly signatureAlgorithm: string;
  readonly extensions: readonly asn.Extension[];
  /** All alternative names, of any type. */
  readonly alternativeNames: readonly asn.GeneralName[];
  readonly sans: readonly San[];
  /** What the extended key usage allows. Without that extension, both. */
  readonly usages: readonly Usage[];
  /** Bits of `KeyUsageFlags`; 0 without the extension. */
  readonly keyUsage: number;
  readonly basicConstraints: asn.BasicConstraints | undefined;
  readonly nameConstraints: asn.NameConstraints | undefined;
  readonly subjectKeyId: ArrayBuffer | undefined;
}

const cache = new WeakMap<Certificate, Details>();

export function detailsOf(certificate: Certificate): Details {
  try {
    const details = cache.get(certificate) ?? readDetails(certificate);
    cache.set(certificate, details);
    return details;
  } catch (cause) {
    throw new InputError(`the certificate "${certificate.subject}" has a damaged extension or name`, { cause });
  }
}

/** The children of a constructed ASN.1 value. */
function childrenOf(value: AsnType | undefined): AsnType[] {
  return value instanceof Constructed ? value.valueBlock.value : [];
}

/** The bytes that a value was read from. */
function rawOf(value: AsnType | undefined): Buffer {
  return Buffer.from(value?.valueBeforeDecodeView ?? []);
}

export function sanOf(name: asn.GeneralName): San | undefined {
  if (name.dNSName !== undefined) return { type: "dns", value: name.dNSName };
  return name.iPAddress === undefined
    ? undefined
    : { type: "ip", value: canonicalIp(name.iPAddress) ?? name.iPAddress };
}

function extensionOf(value: AsnType): asn.Extension {
  const [id, ...rest] = childrenOf(value);
  const [content, flag] = rest.reverse();
  if (!(id instanceof ObjectIdentifier && content instanceof Octets)) throw new TypeError("not an extension");
  const critical = flag instanceof Flag && flag.getValue();
  return new asn.Extension({ extnID: id.getValue(), critical, extnValue: new OctetString(content.getValue()) });
}

const decoded = new Map<string, unknown>();

/** Most extensions are the same in many certificates, and decoding is slow. */
function decodeOnce<T>({ extnID, extnValue }: asn.Extension, type: new () => T): T {
  const key = `${extnID} ${Buffer.from(extnValue.buffer).toString("latin1")}`;
  if (decoded.size >= 100) decoded.clear();
  if (!decoded.has(key)) decoded.set(key, AsnConvert.parse(extnValue.buffer, type));
  return decoded.get(key) as T;
}

function readDetails({ der, sans }: Certificate): Details {
  const fields = childrenOf(childrenOf(fromBER(der, { parseEmbedded: false }).result)[0]);
  const [version] = childrenOf(fields[0]);
  const [, signature, issuer, , subject, , ...optional] = fields.slice(version ? 1 : 0);
  const [algorithm] = childrenOf(signature);
  const [list] = childrenOf(optional.find((field) => field.idBlock.tagNumber === 3));
  const extensions = childrenOf(list).map(extensionOf);
  function extension<T>(oid: string, type: new () => T): T | undefined {
    const found = extensions.find(({ extnID }) => extnID === oid);
    return found && decodeOnce(found, type);
  }

  const named = (oid: string): string[] =>
    [...AsnConvert.parse(rawOf(subject), asn.Name)]
      .flatMap((set) => [...set])
      .filter(({ type }) => type === oid)
      .map(({ value }) => String(value));
  const alternativeNames = [...(extension(asn.id_ce_subjectAltName, asn.SubjectAlternativeName) ?? [])];
  const purposes = [...(extension(asn.id_ce_extKeyUsage, asn.ExtendedKeyUsage) ?? [])];
  const anyPurpose = purposes.length === 0 || purposes.includes(asn.anyExtendedKeyUsage);
  return {
    version: version instanceof Integer ? version.valueBlock.valueDec + 1 : 1,
    rawSubject: rawOf(subject),
    rawIssuer: rawOf(issuer),
    // Verification needs neither of these two, and decoding a name is slow.
    get commonName(): string {
      return named(NAME_OIDS.commonName).at(-1) ?? "";
    },
    get organizations(): string[] {
      return named(NAME_OIDS.organization);
    },
    signatureAlgorithm: algorithm instanceof ObjectIdentifier ? algorithm.getValue() : "",
    extensions,
    alternativeNames,
    sans,
    usages: (["server", "client"] as const).filter((usage) => anyPurpose || purposes.includes(USAGE_OIDS[usage])),
    keyUsage: extension(asn.id_ce_keyUsage, asn.KeyUsage)?.toNumber() ?? 0,
    basicConstraints: extension(asn.id_ce_basicConstraints, asn.BasicConstraints),
    nameConstraints: extension(asn.id_ce_nameConstraints, asn.NameConstraints),
    subjectKeyId: extension(asn.id_ce_subjectKeyIdentifier, asn.SubjectKeyIdentifier)?.buffer,
  };
}
