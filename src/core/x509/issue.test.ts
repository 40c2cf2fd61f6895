// needs: openssl
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { scratch } from "../../../test/harness/context.ts";
import { makeAuthority, makeCredential, newKey, signCertificate } from "../../../test/harness/pki.ts";
import { parseCertificates } from "./certificate.ts";
import { detailsOf } from "./details.ts";
import { identityOf, leafIdentity } from "./identity.ts";
import { createCsr } from "./issue.ts";
import { formatPrivateKey, generateKey, KEY_TYPES } from "./key.ts";

const cwd = scratch();
const openssl = (line, ...more) =>
  execFileSync("openssl", [...line.split(" "), ...more], { cwd, encoding: "utf8", stdio: "pipe" });
const dates = { notBefore: new Date(Date.now() - 1000), notAfter: new Date(Date.now() + 86_400_000) };

test("a random serial that starts with 00, 80 or ff comes out positive, minimal and within 20 bytes", () => {
  const key = newKey();
  for (const byte of [0x00, 0x80, 0xff]) {
    const request = { identity: leafIdentity({ commonName: "a", usages: ["client"] }), key, ...dates };
    const { der, serialNumber } = signCertificate(request, { key }, Buffer.alloc(20, byte));
    assert.match(serialNumber, /^[1-7][0-9a-f]{39}$/);
    assert.ok(der.includes(Buffer.from(`0214${serialNumber}`, "hex")));
  }
});

test("a strict verifier accepts every mix of CA and leaf key", async () => {
  const keys = await Promise.all(KEY_TYPES.map(generateKey));
  for (const caKey of keys) {
    const ca = makeAuthority("ca", { key: caKey });
    writeFileSync(`${cwd}/ca.crt`, ca.certificate.pem);
    const files = keys.map((key, index) => {
      writeFileSync(
        `${cwd}/${index}.crt`,
        makeCredential("leaf", ca, { key, sans: ["api.example.com"] }).certificate.pem,
      );
      return `${index}.crt`;
    });
    const verdicts = openssl(
      "verify -x509_strict -purpose sslserver -verify_hostname api.example.com -CAfile ca.crt",
      ...files,
    );
    assert.equal(verdicts.match(/: OK/g).length, keys.length);
  }
});

test("a subject that another tool encoded, and names of any type, are copied byte for byte", () => {
  const key = newKey();
  writeFileSync(`${cwd}/key`, formatPrivateKey(key));
  const names = "subjectAltName=DNS:b,IP:::1,URI:spiffe://lab/api,email:a@example.com,DNS:a";
  const pem = openssl(
    "req -x509 -config /dev/null -key key -utf8 -multivalue-rdn -subj",
    "/C=DE/O=b+O=a/OU=Zürich/CN=x",
    "-addext",
    names,
  );
  const [old] = parseCertificates(pem, "old");
  const fresh = signCertificate({ identity: identityOf(old), key, ...dates }, { key });
  assert.deepEqual(detailsOf(fresh).rawSubject, detailsOf(old).rawSubject);
  assert.deepEqual(detailsOf(fresh).alternativeNames, detailsOf(old).alternativeNames);
  writeFileSync(`${cwd}/request`, createCsr(identityOf(old), key));
  assert.match(openssl("req -verify -noout -text -in request"), /DNS:b, IP Address:0:0:0:0:0:0:0:1, URI:spiffe/);
});

test("an end from 2050 on is encoded so that it reads back", () => {
  const notAfter = new Date("2051-01-01T00:00:00Z");
  assert.deepEqual(makeAuthority("ca", { notAfter }).certificate.notAfter, notAfter);
});

test("a signer whose key is not its certificate's issues nothing", () => {
  assert.throws(
    () => makeCredential("leaf", { ...makeAuthority(), key: newKey() }),
    /does not verify under its issuer/,
  );
});
