// Seeded serving chains, each with a few of the traits on which verifiers differ.
import { sign } from "node:crypto";
import { AsnConvert, OctetString } from "@peculiar/asn1-schema";
import * as asn from "@peculiar/asn1-x509";
import fc from "fast-check";
import { DAY, later } from "../../src/core/base/duration.ts";
import { Certificate } from "../../src/core/x509/certificate.ts";
import { authorityIdentity, encodeExtension, leafIdentity } from "../../src/core/x509/identity.ts";
import { makeAuthority, newKey, signCertificate } from "../harness/pki.ts";

const NAME = "api.corp.example";
const dns = (dNSName) => new asn.GeneralName({ dNSName });
const ip = (iPAddress) => new asn.GeneralName({ iPAddress });
const uri = (uniformResourceIdentifier) => new asn.GeneralName({ uniformResourceIdentifier });
const email = (rfc822Name) => new asn.GeneralName({ rfc822Name });
const directory = new asn.GeneralName({
  directoryName: AsnConvert.parse(authorityIdentity("corp").rawSubject, asn.Name),
});
const integer = (value) => new Uint8Array([value]).buffer;
const days = (count) => later(new Date(), count * DAY);

const add = (spec, oid, value, critical = false) => spec.extensions.set(oid, encodeExtension(oid, value, critical));
const purposes =
  (...oids) =>
  (spec) =>
    add(spec, asn.id_ce_extKeyUsage, new asn.ExtendedKeyUsage(oids));
const constrain =
  (kind, base, critical = true) =>
  (spec) => {
    const subtrees = new asn.GeneralSubtrees([new asn.GeneralSubtree({ base })]);
    add(spec, asn.id_ce_nameConstraints, new asn.NameConstraints({ [`${kind}Subtrees`]: subtrees }), critical);
  };
const policy = (spec, policyIdentifier) =>
  add(
    spec,
    asn.id_ce_certificatePolicies,
    new asn.CertificatePolicies([new asn.PolicyInformation({ policyIdentifier })]),
  );
const requirePolicy = (spec, skip) =>
  add(spec, asn.id_ce_policyConstraints, new asn.PolicyConstraints({ requireExplicitPolicy: integer(skip) }));
const unknownExtension = (critical) => (spec) =>
  spec.extensions.set(
    "unknown",
    new asn.Extension({ extnID: "1.3.6.1.4.1.32473.1", critical, extnValue: new OctetString([5, 0]) }),
  );
const set = (fields) => (spec) => Object.assign(spec, fields);

/** Traits of any one certificate. */
const ANY = {
  expired: set({ notBefore: days(-9), notAfter: days(-1) }),
  "not yet valid": set({ notBefore: days(1) }),
  "valid past 2050": set({ notAfter: days(40 * 365) }),
  "for clients only": purposes(asn.id_kp_clientAuth),
  "for servers and clients": purposes(asn.id_kp_clientAuth, asn.id_kp_serverAuth),
  "for any purpose": purposes(asn.anyExtendedKeyUsage),
  "for an unknown purpose": purposes("1.3.6.1.4.1.32473.2"),
  "without purposes": (spec) => spec.extensions.delete(asn.id_ce_extKeyUsage),
  "unknown critical extension": unknownExtension(true),
  "unknown extension": unknownExtension(false),
  "SHA-1": set({ sha1: true }),
  "negative serial": set({ negativeSerial: true }),
  "wrong authority key id": set({ otherKeyId: true }),
};

const CA = {
  "path length 0": (spec) =>
    add(spec, asn.id_ce_basicConstraints, new asn.BasicConstraints({ cA: true, pathLenConstraint: 0 })),
  "path length 1": (spec) =>
    add(spec, asn.id_ce_basicConstraints, new asn.BasicConstraints({ cA: true, pathLenConstraint: 1 })),
  "not a CA": (spec) => add(spec, asn.id_ce_basicConstraints, new asn.BasicConstraints()),
  "no basic constraints": (spec) => spec.extensions.delete(asn.id_ce_basicConstraints),
  "may not sign certificates": set({ keyUsage: asn.KeyUsageFlags.digitalSignature }),
  "version 1": set({ version1: true }),
  "has a SAN of another domain": set({ names: [dns("ca.other.example")] }),
  "permits the domain": constrain("permitted", dns("corp.example")),
  "permits the domain, in capitals": constrain("permitted", dns("CORP.example")),
  "permits subdomains": constrain("permitted", dns(".corp.example")),
  "permits only subdomains of the name": constrain("permitted", dns(`.${NAME}`)),
  "permits a suffix that is no label": constrain("permitted", dns("orp.example")),
  "permits another domain, not critically": constrain("permitted", dns("other.example"), false),
  "excludes the name": constrain("excluded", dns(NAME)),
  "excludes a sibling": constrain("excluded", dns("db.corp.example")),
  "permits loopback": constrain("permitted", ip("127.0.0.0/8")),
  "permits another network": constrain("permitted", ip("192.0.2.0/24")),
  "excludes loopback": constrain("excluded", ip("127.0.0.0/8")),
  "permits mail of the domain": constrain("permitted", email("corp.example")),
  "permits URIs of the domain": constrain("permitted", uri("corp.example")),
  "constrains directory names": constrain("permitted", directory),
  "constrains directory names, not critically": constrain("permitted", directory, false),
};

const names = (...list) => set({ names: list });
const LEAF = {
  wildcard: names(dns("*.corp.example")),
  "wildcard one level up": names(dns("*.example")),
  "partial wildcard": names(dns("a*.corp.example")),
  capitals: names(dns("API.Corp.Example")),
  "SAN with a final dot": names(dns(`${NAME}.`)),
  "common name only": names(),
  "another name": names(dns("db.corp.example")),
  "also a name of another domain": names(dns(NAME), dns("api.other.example"), ip("127.0.0.1")),
  "address as a DNS name": names(dns(NAME), dns("127.0.0.1")),
  "also IPv6": names(dns(NAME), ip("127.0.0.1"), ip("2001:db8::1")),
  "also mail": names(dns(NAME), email("ops@other.example")),
  "also a URI": names(dns(NAME), uri("spiffe://corp.example/api")),
  "also a URI without a host": names(dns(NAME), uri("urn:example:api")),
  "also a URI with an address": names(dns(NAME), uri("https://192.0.2.1/api")),
  "is a CA": (spec) => add(spec, asn.id_ce_basicConstraints, new asn.BasicConstraints({ cA: true })),
};

/** Traits of the chain as a whole, before it is signed. */
const SHAPE = {
  "requires a policy that the leaf lacks": (c) => requirePolicy(c.specs[1], 0),
  "requires a policy later than the chain ends": (c) => requirePolicy(c.specs[1], 3),
  "requires a policy that all have": (c) => {
    for (const spec of c.specs) policy(spec, "2.23.140.1.2.1");
    requirePolicy(c.specs[1], 0);
  },
  "requires a policy, and CAs allow any": (c) => {
    for (const spec of c.specs) policy(spec, spec === c.specs[0] ? "2.23.140.1.2.1" : "2.5.29.32.0");
    requirePolicy(c.specs[1], 0);
  },
  "requires a policy, and the leaf has another": (c) => {
    for (const spec of c.specs) policy(spec, spec === c.specs[0] ? "2.23.140.1.2.2" : "2.23.140.1.2.1");
    requirePolicy(c.specs[1], 1);
  },
  "all CAs share one name": (c) => c.specs.slice(1).forEach(set({ commonName: "kubernetes" })),
  "dialled by address": set({ name: undefined }),
  "dialled by IPv6 address": set({ name: "2001:DB8:0::1" }),
  "dialled in capitals": set({ name: "API.CORP.example" }),
  "dialled with a final dot": set({ name: `${NAME}.` }),
  "dialled one level down": set({ name: `eu.${NAME}` }),
};

const reissued = (c, index, changes, issuer = c.made[index + 1]) =>
  make({ ...c.specs[index], ...changes }, issuer).certificate;
const stranger = (commonName = "stranger") => makeAuthority("stranger", { commonName });

/** What is sent and what is trusted. By default the root is trusted, and all below it is sent. */
const DELIVERY = {
  "sends the root too": (c) => c.sent.push(c.root),
  "sends no intermediate": (c) => c.sent.splice(0),
  "sends the chain backwards": (c) => c.sent.reverse(),
  "sends the chain twice": (c) => c.sent.push(...c.sent),
  "sends a stranger first": (c) => c.sent.unshift(stranger().certificate),
  "sends an expired copy of the issuer first": (c) =>
    c.sent.unshift(reissued(c, 1, { notBefore: days(-9), notAfter: days(-1) })),
  "sends a needless certificate with a negative serial": (c) =>
    c.sent.push(reissued(c, 1, { commonName: "needless", negativeSerial: true })),
  "trusts the issuer alone": (c) => c.trusted.splice(0, Infinity, c.made[1].certificate),
  "trusts the leaf alone": (c) => c.trusted.splice(0, Infinity, c.made[0].certificate),
  "trusts every CA and is sent none": (c) => c.trusted.push(...c.sent.splice(0)),
  "trusts a stranger alone": (c) => c.trusted.splice(0, Infinity, stranger().certificate),
  "trusts a namesake of the root alone": (c) => c.trusted.splice(0, Infinity, stranger("ca").certificate),
  "trusts a namesake of the root first": (c) => c.trusted.unshift(stranger("ca").certificate),
  "trusts an expired copy of the root first": (c) =>
    c.trusted.unshift(reissued(c, c.specs.length - 1, { notBefore: days(-9), notAfter: days(-1) })),
  "trusts the root's key under another name": (c) =>
    c.trusted.splice(0, Infinity, reissued(c, c.specs.length - 1, { commonName: "renamed" })),
  "trusts an old root that cross-signs the new": (c) => {
    const old = stranger("old root");
    c.sent.push(reissued(c, c.specs.length - 1, {}, old));
    c.trusted.splice(0, Infinity, old.certificate);
  },
};

function make(spec, issuer) {
  const base = spec.isCA ? authorityIdentity(spec.commonName) : leafIdentity({ ...spec, usages: [] });
  const extensions = [...spec.extensions.values()];
  const identity = { ...base, keyUsage: spec.keyUsage ?? 0, alternativeNames: spec.names, extensions };
  const signer = issuer ?? { key: spec.key };
  const certificate = signCertificate({ ...spec, identity }, signer);
  if (!(spec.sha1 || spec.negativeSerial || spec.version1 || spec.otherKeyId)) return { certificate, key: spec.key };

  // kubetrust issues none of these, so the certificate is changed and signed again.
  const parsed = AsnConvert.parse(certificate.der, asn.Certificate);
  const { tbsCertificate: body } = parsed;
  if (spec.sha1)
    parsed.signatureAlgorithm = body.signature = new asn.AlgorithmIdentifier({ algorithm: "1.2.840.10045.4.1" });
  if (spec.negativeSerial) body.serialNumber = new Uint8Array([0x85, 1, 2, 3, 4]).buffer;
  if (spec.otherKeyId) {
    const keyIdentifier = new asn.KeyIdentifier([1, 2, 3]);
    body.extensions.splice(
      -1,
      1,
      encodeExtension(asn.id_ce_authorityKeyIdentifier, new asn.AuthorityKeyIdentifier({ keyIdentifier })),
    );
  }
  if (spec.version1) Object.assign(body, { version: 0, extensions: undefined });
  const signature = sign(spec.sha1 ? "sha1" : "sha256", Buffer.from(AsnConvert.serialize(body)), signer.key);
  parsed.signatureValue = new Uint8Array(signature).buffer;
  return { certificate: new Certificate(new Uint8Array(AsnConvert.serialize(parsed))), key: spec.key };
}

const TRAITS = [
  ...Object.entries({ ...ANY, ...LEAF }).map(([name, apply]) => ({
    name: `leaf: ${name}`,
    before: (c) => apply(c.specs[0]),
  })),
  ...Object.entries({ ...ANY, ...CA }).flatMap(([name, apply]) => [
    { name: `issuer: ${name}`, before: (c) => apply(c.specs[1]) },
    { name: `root: ${name}`, before: (c) => apply(c.specs.at(-1)) },
  ]),
  ...Object.entries(SHAPE).map(([name, before]) => ({ name, before })),
  ...Object.entries(DELIVERY).map(([name, after]) => ({ name, after })),
];
const trait = (name) => TRAITS.find((each) => each.name === name);

/** Traits that matter only together. */
const PAIRS = [
  ["leaf: wildcard", "root: excludes a sibling"],
  ["leaf: wildcard", "root: permits the domain"],
  ["leaf: wildcard", "dialled one level down"],
  ["leaf: also mail", "root: permits mail of the domain"],
  ["leaf: also a URI", "root: permits URIs of the domain"],
  ["leaf: also a URI without a host", "root: permits the domain"],
  ["leaf: also a URI with an address", "root: permits the domain"],
  ["leaf: also a URI with an address", "root: permits URIs of the domain"],
  ["leaf: also IPv6", "root: permits loopback"],
  ["leaf: also IPv6", "dialled by IPv6 address"],
  ["leaf: address as a DNS name", "dialled by address"],
  ["leaf: SAN with a final dot", "dialled with a final dot"],
  ["leaf: also a name of another domain", "root: permits the domain"],
  ["issuer: has a SAN of another domain", "root: permits the domain"],
  ["leaf: SHA-1", "trusts the leaf alone"],
  ["leaf: expired", "trusts the leaf alone"],
  ["root: expired", "trusts the issuer alone"],
  ["issuer: version 1", "trusts the issuer alone"],
  ["root: path length 0", "trusts every CA and is sent none"],
].map((pair) => pair.map(trait));

function build(intermediates, traits) {
  const spec = (commonName, isCA) => {
    const made = { commonName, isCA, key: newKey(), notBefore: days(-1), notAfter: days(30), extensions: new Map() };
    add(made, asn.id_ce_basicConstraints, new asn.BasicConstraints({ cA: isCA }), true);
    if (!isCA) purposes(asn.id_kp_serverAuth)(made);
    return { ...made, names: isCA ? [] : [dns(NAME), ip("127.0.0.1")] };
  };
  const middle = Array.from({ length: intermediates }, (_, index) => spec(`intermediate ${index}`, true));
  const chain = { name: NAME, specs: [spec(NAME, false), ...middle, spec("ca", true)], made: [] };
  for (const { before } of traits) before?.(chain);
  for (const each of chain.specs.toReversed()) chain.made.unshift(make(each, chain.made[0]));
  const [leaf, ...above] = chain.made.map(({ certificate }) => certificate);
  Object.assign(chain, { root: above.at(-1), sent: above.slice(0, -1), trusted: above.slice(-1) });
  for (const { after } of traits) after?.(chain);
  const title = `${intermediates} intermediates; ${traits.map(({ name }) => name).join("; ")}`;
  return { title, leaf, key: chain.made[0].key, sent: chain.sent, trusted: chain.trusted, name: chain.name };
}

/** Every trait alone, the chosen pairs, and `mixes` random mixes. */
export function* generateChains(mixes, seed) {
  for (const each of TRAITS) yield build(each.after ? 2 : 1, [each]);
  for (const pair of PAIRS) yield build(1, pair);
  const mix = fc.tuple(fc.nat(3), fc.shuffledSubarray(TRAITS, { minLength: 2, maxLength: 3 }));
  for (const [intermediates, traits] of fc.sample(fc.noBias(mix), { numRuns: mixes, seed }))
    yield build(intermediates, traits);
}
