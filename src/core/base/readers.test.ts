// Seeded fuzzing of the readers: damaged input is read or refused in words, and a refusal never quotes a key.
import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { makeAuthority, makeCredential } from "../../../test/harness/pki.ts";
import { parseStaticPod, withRestartAnnotation } from "../../system/layouts/static-pod.ts";
import { parseKubeconfig, parseServer, selectContext } from "../kubeconfig/read.ts";
import { editKubeconfig, formatKubeconfig } from "../kubeconfig/write.ts";
import { parseCertificates } from "../x509/certificate.ts";
import { identityOf } from "../x509/identity.ts";
import { describeKey, formatPrivateKey, parsePrivateKey } from "../x509/key.ts";
import { firstAddress, parseSan } from "../x509/names.ts";
import { formatPem } from "../x509/pem.ts";
import { verifyChain } from "../x509/verify.ts";
import { formatDuration, parseDuration } from "./duration.ts";
import { KubetrustError } from "./errors.ts";

const runs = Number(process.env.FUZZ_RUNS ?? 400);
const ca = makeAuthority();
const leaf = makeCredential("leaf", ca, { sans: ["api.example.com", "10.0.0.1", "::1"], organizations: ["group"] });
const key = formatPrivateKey(leaf.key);
const kubeconfig = formatKubeconfig({
  clusterName: "c",
  server: "https://api:6443",
  authorities: ca.certificate.pem,
  userName: "u",
  credential: { certificate: leaf.certificate.pem, key },
});
const pod = `kind: Pod
metadata:
  name: etcd
spec:
  containers:
  - command: [etcd, --cert-file=/pki/server.crt]
    image: etcd:3.5.0
    volumeMounts:
    - {name: pki, mountPath: /pki}
  volumes:
  - {name: pki, hostPath: {path: /etc/pki}}
`;
const SECRETS = [key.split("\n")[1].slice(20, 40), btoa(key).slice(80, 100)];

const piece = fc.oneof(
  fc.uint8Array({ maxLength: 2 }).map(Buffer.from),
  fc.constantFrom(..."\n\r\t :-[]{}&*!|>'\"#%,=0".split(""), "-----", "null", "<<: ", "\ufeff").map(Buffer.from),
);
const damaged = (sample) =>
  fc
    .array(fc.tuple(fc.noBias(fc.nat(sample.length)), fc.constantFrom(0, 1, 1, 2, 30), piece), {
      minLength: 1,
      maxLength: 3,
    })
    .map((edits) =>
      edits.reduce(
        (bytes, [at, cut, added]) => Buffer.concat([bytes.subarray(0, at), added, bytes.subarray(at + cut)]),
        Buffer.from(sample),
      ),
    );
const flipped = (der) =>
  fc.tuple(fc.noBias(fc.nat(der.length - 1)), fc.nat(255)).map(([at, byte]) => Buffer.from(der).fill(byte, at, at + 1));

function useCertificate(der) {
  const [certificate] = parseCertificates(formatPem("CERTIFICATE", der), "input");
  verifyChain(certificate, {
    intermediates: [],
    roots: [ca.certificate],
    usage: "server",
    name: "api",
    now: new Date(),
  });
  verifyChain(leaf.certificate, { intermediates: [], roots: [certificate], usage: "server", now: new Date() });
  return [
    certificate.sans,
    certificate.keyId,
    describeKey(certificate.publicKey),
    certificate.matchesKey(leaf.key),
    identityOf(certificate),
  ];
}

const readers = {
  "PEM certificates": [
    damaged(leaf.certificate.pem + ca.certificate.pem + key),
    (bytes) => parseCertificates(bytes, "input"),
  ],
  "a leaf's DER": [flipped(leaf.certificate.der), useCertificate],
  "a CA's DER": [flipped(ca.certificate.der), useCertificate],
  "a private key": [damaged(key), (bytes) => leaf.certificate.matchesKey(parsePrivateKey(bytes, "input"))],
  "a kubeconfig": [
    damaged(kubeconfig),
    (bytes) => {
      const { cluster } = selectContext(parseKubeconfig(`${bytes}`, "input"));
      editKubeconfig(`${bytes}`, "input", [{ entry: cluster.name, field: "certificate-authority", pem: "x" }]);
      parseServer(cluster.server);
    },
  ],
  "a static pod": [
    damaged(pod),
    (bytes) => parseStaticPod(`${bytes}`, "input") && withRestartAnnotation(`${bytes}`, "input", new Date()),
  ],
  "a duration": [damaged("1y30d1.5h"), (bytes) => assert.ok(Number.isSafeInteger(parseDuration(`${bytes}`)))],
  "a name or network": [damaged("2001:db8::1/64"), (bytes) => firstAddress(`${bytes}`) ?? parseSan(`${bytes}`)],
};

for (const [what, [inputs, read]] of Object.entries(readers)) {
  test(`${what}, damaged at random`, () => {
    const outcomes = new Set();
    const property = fc.property(inputs, (input) => {
      try {
        read(input);
        outcomes.add("read");
      } catch (error) {
        if (!(error instanceof KubetrustError)) throw error;
        assert.ok(!SECRETS.some((secret) => `${error.message} ${error.fix}`.includes(secret)), error.message);
        outcomes.add("refused");
      }
    });
    fc.assert(property, { seed: 3, numRuns: runs });
    assert.equal(outcomes.size, 2);
  });
}

test("durations are read as people type them, and a slip is named", () => {
  const typed = ["15m", " 1h30m ", "1h 30m", "1.5h", "90d", "1y", "8760h0m0s"];
  assert.deepEqual(
    typed.map((text) => formatDuration(parseDuration(text))),
    ["15m", "1h30m", "1h30m", "1h30m", "90d", "1y", "1y"],
  );
  for (const [text, cause] of [
    ["15", /no unit/],
    ["15M", /lower case/],
    ["1,5h", /not a duration/],
    ["-5m", /not a duration/],
    ["999y", /limit of 200y/],
  ]) {
    assert.throws(() => parseDuration(text), cause);
  }
});
