// needs: kubernetes
// takes: 30s
// Each fault is made on a tree that kubeadm wrote, and must go away with the very command that doctor prints.
import assert from "node:assert/strict";
import { chmodSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { OctetString } from "@peculiar/asn1-schema";
import { Extension } from "@peculiar/asn1-x509";
import { DAY, later } from "../../src/core/base/duration.ts";
import { formatCertificates } from "../../src/core/x509/certificate.ts";
import { identityOf } from "../../src/core/x509/identity.ts";
import { formatPrivateKey, formatPublicKey } from "../../src/core/x509/key.ts";
import { formatPem } from "../../src/core/x509/pem.ts";
import { createNode, createWorker, kubetrust, type LabNode, ok, repository, run, scratch } from "../harness/lab.ts";
import { makeAuthority, makeCredential, newKey, signCertificate } from "../harness/pki.ts";
import {
  addNamedCertificate,
  corporate,
  doctor,
  editFile,
  findingsOf,
  NAME,
  PKI,
  readPair,
  writePair,
} from "./fixtures.ts";

const ETC = "/etc/kubernetes";
const stock = await createNode({ kubelet: true });
const days = (count: number) => later(new Date(), count * DAY);
const CA_DATA = /certificate-authority-data: .*/;
const trusting = (pem: string) => `certificate-authority-data: ${btoa(pem)}`;
const dial = (node: LabNode, file: string, host: string) => editFile(node, `${ETC}/${file}`, node.address, host);

/** The same certificate with other dates, or from another CA. */
function resign(
  node: LabNode,
  file: string,
  changes,
  issuer = readPair(node, file.startsWith("etcd/") ? "etcd/ca" : "ca"),
) {
  const { certificate: old, key } = readPair(node, file);
  const request = { identity: identityOf(old), key, notBefore: old.notBefore, notAfter: old.notAfter, ...changes };
  writePair(node, file, { key, certificate: signCertificate(request, old.isCA ? { key } : issuer) });
}

function embedCa(node: LabNode, pem: string) {
  for (const name of ["admin", "super-admin", "controller-manager", "scheduler", "kubelet"]) {
    editFile(node, `${ETC}/${name}.conf`, CA_DATA, trusting(pem));
  }
}

/** Gives ca.crt twenty years with the same key, as guides do. `mask` is how openssl encodes the name. */
async function resignWithOpenssl(node: LabNode, mask: string, ...extensions: string[]) {
  const lines = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign", ...extensions];
  node.write("/root/ca.cnf", `[req]\nstring_mask=${mask}\nx509_extensions=ca\n[ca]\n${lines.join("\n")}\n`);
  const args = `req -x509 -config ca.cnf -subj /CN=kubernetes -days 7300 -key ${PKI}/ca.key -out ${PKI}/ca.crt`;
  await ok(node.run(["openssl", ...args.split(" ")]));
}

/** The checks that Python 3.13 turns on. */
const verifyStrictly = (node: LabNode) =>
  node.run(["openssl", "verify", "-x509_strict", "-CAfile", `${PKI}/ca.crt`, `${PKI}/apiserver.crt`]);

interface Case {
  name: string;
  code: string;
  severity?: string;
  subject: string;
  message?: RegExp;
  flags?: string[];
  damage: (node: LabNode) => unknown;
  /** Other codes that the same damage brings, which that fix need not end. */
  also?: string[];
  after?: (node: LabNode) => unknown;
}

const CASES: Case[] = [
  {
    name: "the kubelet dials a named certificate whose CA it lacks",
    code: "unknown-authority",
    subject: `${ETC}/kubelet.conf`,
    message: /^kubelet -> kube-apiserver: .*Corp Root CA/,
    also: ["bundle-drift"],
    damage: (node) => {
      addNamedCertificate(node);
      dial(node, "kubelet.conf", NAME);
    },
    after: (node) => assert.deepEqual(node.systemctlCalls, ["restart kubelet"]),
  },
  {
    name: "a kubeconfig embeds an earlier CA of the same name",
    code: "unknown-authority",
    subject: `${ETC}/scheduler.conf`,
    message: /the trusted CA of that name has a different key/,
    damage: (node) =>
      editFile(node, `${ETC}/scheduler.conf`, CA_DATA, trusting(makeAuthority("kubernetes").certificate.pem)),
  },
  {
    name: "the API server's certificate is from an earlier CA",
    code: "unknown-authority",
    subject: `${PKI}/apiserver.crt`,
    message: /admin\.conf.*kube-scheduler.*kubelet/,
    damage: (node) => resign(node, "apiserver", {}, makeAuthority("kubernetes")),
  },
  {
    name: "the cluster's CA was overwritten with a new one",
    code: "unknown-authority",
    subject: `${PKI}/ca.crt`,
    message: /is not the one that signed apiserver, /,
    also: ["bundle-drift"],
    damage: (node) => writePair(node, "ca", makeAuthority("kubernetes")),
  },
  {
    name: "the etcd client is signed by the cluster CA",
    code: "unknown-authority",
    subject: `${PKI}/apiserver-etcd-client.crt`,
    message: /^kube-apiserver -> etcd/,
    damage: (node) => resign(node, "apiserver-etcd-client", {}),
    after: (node) => assert.equal(node.read(`${PKI}/etcd/ca.crt`), stock.read(`${PKI}/etcd/ca.crt`)),
  },
  {
    name: "etcd's peers are checked against a file without etcd's CA",
    code: "unknown-authority",
    subject: `${PKI}/etcd/peers.crt`,
    damage: (node) => {
      node.write(`${PKI}/etcd/peers.crt`, makeAuthority("other").certificate.pem, 0o644);
      node.setFlags("etcd", { "peer-trusted-ca-file": `${PKI}/etcd/peers.crt` });
    },
  },
  {
    name: "admin.conf dials a new address",
    code: "name-mismatch",
    subject: `${PKI}/apiserver.crt`,
    message: /^admin\.conf -> kube-apiserver: .* not lb\.example$/,
    damage: (node) => dial(node, "admin.conf", "lb.example"),
  },
  {
    name: "etcd advertises another address to its peers",
    code: "name-mismatch",
    subject: `${PKI}/etcd/peer.crt`,
    damage: (node) => node.setFlags("etcd", { "initial-advertise-peer-urls": "https://192.0.2.77:2380" }),
  },
  {
    name: "the front proxy's client has expired",
    code: "expired",
    subject: `${PKI}/front-proxy-client.crt`,
    message: /expired 2d(\d+s)? ago/,
    damage: (node) =>
      resign(node, "front-proxy-client", { notBefore: days(-9), notAfter: days(-2) }, readPair(node, "front-proxy-ca")),
  },
  {
    name: "kubelet.conf embeds an expired certificate beside a valid rotated one",
    code: "expired",
    subject: `${ETC}/kubelet.conf`,
    damage: (node) => {
      const old = makeCredential("system:node:cp1", readPair(node, "ca"), { notBefore: days(-9), notAfter: days(-1) });
      editFile(
        node,
        `${ETC}/kubelet.conf`,
        /client-certificate: .*/,
        `client-certificate-data: ${btoa(old.certificate.pem)}`,
      );
      editFile(node, `${ETC}/kubelet.conf`, /client-key: .*/, `client-key-data: ${btoa(formatPrivateKey(old.key))}`);
    },
  },
  {
    name: "admin.conf embeds the CA's earlier, expired certificate",
    code: "expired",
    subject: `${ETC}/admin.conf`,
    damage: (node) => {
      const { certificate, key } = readPair(node, "ca");
      const old = signCertificate(
        { identity: identityOf(certificate), key, notBefore: days(-9), notAfter: days(-1) },
        { key },
      );
      editFile(node, `${ETC}/admin.conf`, CA_DATA, trusting(old.pem));
    },
  },
  {
    name: "a certificate was issued under a clock that ran ahead",
    code: "not-yet-valid",
    subject: `${PKI}/etcd/server.crt`,
    damage: (node) => resign(node, "etcd/server", { notBefore: days(3) }),
  },
  {
    name: "etcd's peer certificate is for servers only",
    code: "wrong-usage",
    subject: `${PKI}/etcd/peer.crt`,
    damage: (node) =>
      writePair(
        node,
        "etcd/peer",
        makeCredential("cp1", readPair(node, "etcd/ca"), { sans: [node.address], usages: ["server"] }),
      ),
  },
  {
    name: "a certificate has a critical extension that Go does not know",
    code: "invalid-chain",
    subject: `${PKI}/apiserver-kubelet-client.crt`,
    damage: (node) => {
      const extensions = [
        new Extension({ extnID: "1.3.6.1.4.1.32473.1", critical: true, extnValue: new OctetString([5, 0]) }),
      ];
      writePair(
        node,
        "apiserver-kubelet-client",
        makeCredential("client", readPair(node, "ca"), { extensions, organizations: ["kubeadm:cluster-admins"] }),
      );
    },
  },
  {
    name: "the API server's key is another's",
    code: "key-mismatch",
    subject: `${PKI}/apiserver.crt`,
    damage: (node) => node.write(`${PKI}/apiserver.key`, formatPrivateKey(newKey())),
  },
  {
    name: "sa.pub is not the public half of sa.key",
    code: "key-mismatch",
    subject: `${PKI}/sa.pub`,
    damage: (node) => node.write(`${PKI}/sa.pub`, formatPublicKey(newKey())),
  },
  {
    name: "a key is gone",
    code: "missing",
    subject: `${PKI}/etcd/peer.key`,
    damage: (node) => rmSync(node.path(`${PKI}/etcd/peer.key`)),
  },
  {
    name: "a certificate is gone",
    code: "missing",
    subject: `${PKI}/apiserver.crt`,
    damage: (node) => rmSync(node.path(`${PKI}/apiserver.crt`)),
  },
  {
    name: "a full disk left scheduler.conf empty",
    code: "unreadable",
    subject: `${ETC}/scheduler.conf`,
    damage: (node) => node.write(`${ETC}/scheduler.conf`, ""),
  },
  {
    name: "CA data was encoded twice",
    code: "unreadable",
    subject: `${ETC}/kubelet.conf`,
    message: /base64-encoded once too often/,
    damage: (node) => editFile(node, `${ETC}/kubelet.conf`, CA_DATA, trusting(btoa(node.read(`${PKI}/ca.crt`)))),
  },
  {
    name: "two CAs were joined without a newline",
    code: "malformed-pem",
    subject: `${PKI}/etcd/ca.crt`,
    damage: (node) =>
      node.write(`${PKI}/etcd/ca.crt`, node.read(`${PKI}/etcd/ca.crt`).trim() + makeAuthority("next").certificate.pem),
    after: (node) => assert.equal(node.read(`${PKI}/etcd/ca.crt`).match(/^-----BEGIN/gm)?.length, 2),
  },
  {
    name: "ca.crt became a bundle",
    code: "signer-is-bundle",
    subject: `${PKI}/ca.crt`,
    damage: (node) => {
      const bundle = makeAuthority("next").certificate.pem + node.read(`${PKI}/ca.crt`);
      node.write(`${PKI}/ca.crt`, bundle, 0o644);
      embedCa(node, bundle);
    },
    after: (node) => assert.equal(node.read(`${PKI}/ca-signer.crt`), stock.read(`${PKI}/ca.crt`)),
  },
  {
    name: "the corporate CA was added to ca.crt",
    code: "outside-ca-in-client-trust",
    subject: `${PKI}/ca.crt`,
    message: /Corp Root CA.*kube-apiserver.*kubelet/,
    also: ["signer-is-bundle"],
    damage: (node) => {
      const bundle = node.read(`${PKI}/ca.crt`) + addNamedCertificate(node).root.certificate.pem;
      node.write(`${PKI}/ca.crt`, bundle, 0o644);
      embedCa(node, bundle);
    },
    after: (node) => {
      assert.equal(node.read(`${PKI}/ca.crt`), stock.read(`${PKI}/ca.crt`));
      assert.equal(node.read(`${PKI}/server-trust.crt`).match(/BEGIN/g)?.length, 2);
    },
  },
  {
    name: "the cluster's CA is an intermediate, stored with its root",
    code: "outside-ca-in-client-trust",
    severity: "warning",
    subject: `${PKI}/ca.crt`,
    also: ["signer-is-bundle"],
    damage: (node) => {
      const [root, { certificate, key }] = [makeAuthority("Corp Root CA"), readPair(node, "ca")];
      const request = { identity: identityOf(certificate), key, notBefore: days(-1), notAfter: days(3000) };
      const bundle = formatCertificates([signCertificate(request, root), root.certificate]);
      node.write(`${PKI}/ca.crt`, bundle, 0o644);
      embedCa(node, bundle);
    },
  },
  {
    name: "a named certificate was added, and no kubeconfig dials it yet",
    code: "bundle-drift",
    severity: "warning",
    subject: `${ETC}/kubelet.conf`,
    damage: (node) => addNamedCertificate(node),
  },
  {
    name: "a leaf is in the last tenth of its life",
    code: "expires-soon",
    severity: "warning",
    subject: `${PKI}/etcd/server.crt`,
    damage: (node) => resign(node, "etcd/server", { notBefore: days(-340), notAfter: days(25) }),
  },
  {
    name: "a young leaf ends within --horizon",
    code: "expires-soon",
    severity: "warning",
    subject: `${PKI}/apiserver.crt`,
    flags: ["--horizon", "60d"],
    damage: async (node) => {
      resign(node, "apiserver", { notAfter: days(45) });
      assert.deepEqual(await doctor(node), []);
    },
  },
  {
    name: "leaves outlive their CA",
    code: "outlives-issuer",
    severity: "warning",
    subject: `${PKI}/etcd/ca.crt`,
    damage: (node) => resign(node, "etcd/ca", { notAfter: days(200) }),
  },
  {
    name: "a CA has expired",
    code: "expired",
    subject: `${PKI}/etcd/ca.crt`,
    damage: (node) => resign(node, "etcd/ca", { notBefore: days(-3000), notAfter: days(-1) }),
  },
  {
    name: "the cluster's CA is in the last tenth of its life",
    code: "expires-soon",
    severity: "warning",
    subject: `${PKI}/ca.crt`,
    also: ["outlives-issuer"],
    damage: (node) => {
      resign(node, "ca", { notBefore: days(-3000), notAfter: days(100) });
      embedCa(node, node.read(`${PKI}/ca.crt`));
    },
  },
  {
    name: "the API server verifies a kubelet whose certificate is self-signed",
    code: "unknown-authority",
    subject: "/var/lib/kubelet/pki/kubelet.crt",
    also: ["name-mismatch"],
    damage: (node) => node.setFlags("kube-apiserver", { "kubelet-certificate-authority": `${PKI}/ca.crt` }),
  },
  {
    name: "a rotation has left its bridge for clients of the old CA",
    code: "cross-signed-chain",
    severity: "warning",
    subject: `${PKI}/apiserver.crt`,
    damage: async (node) => {
      await ok(node.kubetrust(["repair", "signer"]));
      await ok(node.kubetrust(["rotate-ca", "ca", "--offline", "--yes"]));
    },
    after: (node) => assert.equal(node.read(`${PKI}/ca-signer.crt`), node.read(`${PKI}/ca.crt`)),
  },
  {
    name: "etcd's certificates came from another node",
    code: "name-mismatch",
    subject: `${PKI}/etcd/server.crt`,
    message: /^etcdctl -> etcd: .* not 192\.0\.2\.10\. It was issued to another member$/,
    damage: (node) => {
      const sans = ["cp2", "localhost", "etcd.example", "192.0.2.11", "127.0.0.1"];
      writePair(node, "etcd/server", makeCredential("cp2", readPair(node, "etcd/ca"), { sans }));
    },
    after: (node) => {
      const { subject, sans } = readPair(node, "etcd/server").certificate;
      assert.equal(subject, "CN=cp1");
      assert.deepEqual(sans.map(({ value }) => value).sort(), [
        "127.0.0.1",
        node.address,
        "cp1",
        "etcd.example",
        "localhost",
      ]);
    },
  },
  {
    name: "the API server's certificate lacks the address of its Service",
    code: "name-mismatch",
    subject: `${PKI}/apiserver.crt`,
    message: /^pods -> kube-apiserver: .* not 10\.100\.0\.1$/,
    damage: (node) => node.setFlags("kube-apiserver", { "service-cluster-ip-range": "10.100.0.0/16" }),
  },
  {
    name: "the CA has no key identifier",
    code: "missing-key-identifier",
    severity: "warning",
    subject: `${PKI}/ca.crt`,
    damage: async (node) => {
      await resignWithOpenssl(node, "nombstr", "subjectKeyIdentifier=none", "authorityKeyIdentifier=none");
      embedCa(node, node.read(`${PKI}/ca.crt`));
      assert.match((await verifyStrictly(node)).stderr, /Missing Subject Key Identifier/);
    },
    after: (node) => ok(verifyStrictly(node)),
  },
  {
    name: "ca.crt was re-signed by openssl, which made its name a UTF8String",
    code: "unknown-authority",
    subject: `${PKI}/ca.crt`,
    message: /encodes that name differently/,
    damage: (node) => resignWithOpenssl(node, "utf8only"),
    after: (node) => assert.ok(readPair(node, "ca").certificate.notAfter > days(7000)),
  },
  {
    name: "the controller-manager's signing key is not where its flag says",
    code: "cannot-start",
    subject: `${ETC}/manifests/kube-controller-manager.yaml`,
    message: /its signing key \S+\/signer\.key does not exist/,
    damage: (node) => node.setFlags("kube-controller-manager", { "cluster-signing-key-file": `${PKI}/signer.key` }),
  },
  {
    name: "scheduler.conf has the controller-manager's identity",
    code: "wrong-subject",
    subject: `${ETC}/scheduler.conf`,
    damage: (node) => node.write(`${ETC}/scheduler.conf`, node.read(`${ETC}/controller-manager.conf`)),
  },
  {
    name: "a key is readable by all",
    code: "loose-permissions",
    severity: "warning",
    subject: `${PKI}/ca.key`,
    damage: (node) => chmodSync(node.path(`${PKI}/ca.key`), 0o644),
  },
  {
    name: "a kubeconfig skips verification",
    code: "insecure-skip-verify",
    severity: "warning",
    subject: `${ETC}/admin.conf`,
    damage: (node) => editFile(node, `${ETC}/admin.conf`, CA_DATA, "insecure-skip-tls-verify: true"),
  },
];

describe("a printed fix ends its finding", { concurrency: 2 }, () => {
  for (const {
    name,
    code,
    severity = "error",
    subject,
    message = /./,
    flags = [],
    damage,
    also = [],
    after,
  } of CASES) {
    test(`${code}: ${name}`, async () => {
      const node = stock.clone();
      await damage(node);
      const findings = await doctor(node, ...flags);
      const found = findings.find((each) => each.code === code && each.subject === subject);
      assert.ok(found, JSON.stringify(findings, null, 2));
      assert.equal(findings.filter((each) => each.code === code && each.subject === subject).length, 1);
      assert.equal(found.severity, severity);
      assert.match(found.message, message);
      assert.deepEqual(
        findings.filter((each) => ![code, ...also].includes(each.code)),
        [],
      );
      await ok(node.run(["sh", "-ec", found.fix], { stdin: "y\n" }));
      assert.deepEqual(await doctor(node, ...flags), [], found.fix);
      await after?.(node);
    });
  }
});

test("docs/reference/doctor.md lists the codes that are tested here, against a running node or with a rotation, and no other", () => {
  const listed = [
    ...readFileSync(join(repository, "docs/reference/doctor.md"), "utf8").matchAll(
      /^\| `([a-z-]+)` +\| (error|warning)/gm,
    ),
  ];
  const elsewhere = [
    "stale-in-memory",
    "unreachable",
    "unauthorized",
    "rotation-state",
    "key-beside-signer",
    "signer-failing",
    "leaked-key",
    "newer-than-datastore",
    "cross-signed-missing",
    "no-request-signer",
    "not-running",
    "shared-ca",
    "stale-cluster-info",
    "stops-at-retire",
  ];
  const tested = new Set([...CASES.map(({ code }) => code), ...elsewhere]);
  assert.deepEqual(listed.map(([, code]) => code).sort(), [...tested].sort());
});

test("a stock tree and a stock worker have no finding", async () => {
  assert.match(
    await ok(stock.kubetrust(["doctor"])),
    /^Checked 13 certificates and \d\d links: no findings\.\n\nNot checked:\n {2}running processes.*\n {2}other nodes.*\n$/,
  );
  assert.equal((await stock.kubetrust(["doctor"])).stderr, "");
  assert.deepEqual(await doctor(await createWorker(stock)), []);
});

test("a key that a group may read, and a CA without its key, are no finding", async () => {
  const node = stock.clone();
  chmodSync(node.path(`${PKI}/apiserver.key`), 0o640);
  rmSync(node.path(`${PKI}/etcd/ca.key`));
  assert.deepEqual(await doctor(node), []);
});

test("every fault of one link is reported", async () => {
  const node = stock.clone();
  addNamedCertificate(
    node,
    corporate("Corp", { sans: ["old.example"], usages: ["client"], notBefore: days(-9), notAfter: days(-1) }),
  );
  node.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.crt,${PKI}/named.key:*.corp.example` });
  dial(node, "admin.conf", NAME);
  const codes = (await doctor(node))
    .filter(({ message }) => message.startsWith("admin.conf ->"))
    .map(({ code }) => code);
  assert.deepEqual(codes.sort(), ["expired", "name-mismatch", "unknown-authority", "wrong-usage"]);
});

test("a worker's expired client certificate is an error, though no link on that node covers it", async () => {
  const worker = await createWorker(stock);
  const path = "/var/lib/kubelet/pki/kubelet-client-current.pem";
  const old = makeCredential("system:node:worker1", readPair(stock, "ca"), {
    organizations: ["system:nodes"],
    notBefore: days(-9),
    notAfter: days(-1),
  });
  worker.write(path, old.certificate.pem + formatPrivateKey(old.key));
  assert.deepEqual(
    (await doctor(worker)).map(({ code, severity, subject }) => [code, severity, subject]),
    [["expired", "error", path]],
  );
});

test("a signing flag whose certificate is not that of its key is an error", async () => {
  const node = stock.clone();
  node.write(`${PKI}/signer.crt`, makeAuthority("kubernetes").certificate.pem, 0o644);
  node.setFlags("kube-controller-manager", { "cluster-signing-cert-file": `${PKI}/signer.crt` });
  const findings = await doctor(node);
  assert.deepEqual(
    findings.map(({ code }) => code),
    ["key-mismatch"],
  );
  assert.match(findings[0].message, /signer\.crt/);
});

test("a front-proxy client whose name is not allowed is an error", async () => {
  const node = stock.clone();
  node.setFlags("kube-apiserver", { "requestheader-allowed-names": "aggregator" });
  assert.deepEqual(
    (await doctor(node)).map(({ code }) => code),
    ["name-mismatch"],
  );
});

test("a fix carries --root, and a hostile name stays one word of it", async () => {
  const node = stock.clone();
  const cwd = scratch();
  editFile(node, `${ETC}/admin.conf`, /( +)server: /, '$1tls-server-name: "x\'; touch ran #"\n$1server: ');
  const [{ fix }] = await findingsOf(kubetrust(["doctor", "--root", node.root, "-o", "json"]));
  const words = await ok(run(["sh", "-c", `kubetrust() { printf '%s\\n' "$@"; }; ${fix}`], { cwd }));
  assert.deepEqual(words.trim().split("\n"), ["renew", "apiserver", "--add-san=x'; touch ran #", "--root", node.root]);
});

test("the fix suits the distribution", async () => {
  const node = stock.clone();
  dial(node, "admin.conf", "lb.example");
  const [{ fix }] = await doctor(node, "--distribution", "canonical");
  assert.match(fix, /^add lb\.example to extra-sans/);
});

test("a damaged extension is named, and hides no other finding", async () => {
  const node = stock.clone();
  const der = Buffer.from(readPair(node, "etcd/peer").certificate.der);
  // The tag of the list inside the extended key usage.
  der[der.indexOf(Buffer.from("0603551d25", "hex")) + 7] = 0x04;
  node.write(`${PKI}/etcd/peer.crt`, formatPem("CERTIFICATE", der), 0o644);
  dial(node, "admin.conf", "lb.example");
  assert.deepEqual(
    (await doctor(node)).map(({ code }) => code),
    ["unreadable", "name-mismatch"],
  );
});

test("a place without a node is an error, not a clean bill", async () => {
  const { status, stderr } = await kubetrust(["doctor", "--root", scratch()]);
  assert.equal(status, 2);
  assert.match(stderr, /no Kubernetes certificates/);
});
