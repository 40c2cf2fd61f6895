// Certificates made in memory, for tests that need no real tree.
import { generateKeyPairSync, sign as signData } from "node:crypto";
import { later, YEAR } from "../../src/core/base/duration.ts";
import { Certificate } from "../../src/core/x509/certificate.ts";
import { authorityIdentity, leafIdentity } from "../../src/core/x509/identity.ts";
import { draftCertificate } from "../../src/core/x509/issue.ts";
import { parseSan } from "../../src/core/x509/names.ts";
import { keySigner } from "../../src/core/x509/signer.ts";

export const newKey = () => generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;

/** The product's draft of a certificate, signed at once. `issuer` has no `certificate` for a self-signed one. */
export function signCertificate(request, { certificate, key }, random?) {
  const { draft } = draftCertificate(request, { certificate, signer: keySigner(key) }, random);
  return new Certificate(draft.withSignature(signData(draft.digest, draft.content, key)));
}

function sign(identity, { issuer, key = newKey(), notBefore, notAfter, extensions = [] }, years) {
  const now = new Date();
  const request = {
    identity: { ...identity, extensions: [...identity.extensions, ...extensions] },
    key,
    notBefore: notBefore ?? later(now, -300_000),
    notAfter: notAfter ?? later(now, years * YEAR),
  };
  return { key, certificate: signCertificate(request, issuer ?? { key }) };
}

const stored = (name) => ({ name, location: { path: `/${name}.crt` }, keyLocation: { path: `/${name}.key` } });

/** An Authority. Options: issuer, key, commonName, pathLength, notBefore, notAfter, extensions. */
export function makeAuthority(name = "ca", options = {}) {
  const { issuer, commonName = name, pathLength } = options;
  const chain = issuer ? [issuer.certificate, ...issuer.chain] : [];
  return { kind: "authority", ...stored(name), chain, ...sign(authorityIdentity(commonName, pathLength), options, 10) };
}

/** A Credential. Options: sans, usages, organizations, commonName, key, chain, notBefore, notAfter, extensions. */
export function makeCredential(name, issuer, options = {}) {
  const { sans = [], usages = ["server", "client"], commonName = name, organizations, chain = [] } = options;
  const identity = leafIdentity({ commonName, organizations, sans: sans.map(parseSan), usages });
  const signed = sign(identity, { ...options, issuer }, 1);
  return { kind: "credential", ...stored(name), chain, authority: issuer?.name, renewer: "kubetrust", ...signed };
}

/** A Bundle of these authorities' certificates. */
export function makeBundle(name, ...authorities) {
  return {
    kind: "bundle",
    name,
    location: { path: `/${name}` },
    certificates: authorities.map((each) => each.certificate),
  };
}
