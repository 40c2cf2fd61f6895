// What the suites of doctor, explain, bundle and kubeconfig share.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:https";
import type { AddressInfo } from "node:net";
import { parse } from "yaml";
import { formatKubeconfig } from "../../src/core/kubeconfig/write.ts";
import type { Finding } from "../../src/core/trust/findings.ts";
import { formatCertificates, parseCertificates } from "../../src/core/x509/certificate.ts";
import { formatPrivateKey, parsePrivateKey } from "../../src/core/x509/key.ts";
import type { LabNode, Result } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";

export const PKI = "/etc/kubernetes/pki";
export const NAME = "api.corp.example";

/** An HTTPS server on the loopback, which records what each client shows it. */
export async function serve({ certificate, key, chain = [] }, status = 200, options = {}, body = "ok") {
  const seen: string[] = [];
  const requested: string[] = [];
  const identity = { key: formatPrivateKey(key), cert: formatCertificates([certificate, ...chain]) };
  const tls = { ...identity, ciphers: "DEFAULT@SECLEVEL=0", requestCert: true, rejectUnauthorized: false, ...options };
  const server = createServer(tls, (request, response) => {
    seen.push(`request ${request.headers.authorization ?? ""}`.trim());
    requested.push(`https://${request.headers.host}${request.url}`);
    response.writeHead(status).end(body);
  });
  server.on("secureConnection", (socket) => {
    const { subject } = socket.getPeerCertificate() ?? {};
    if (subject) seen.push(`certificate ${subject.CN}`);
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return {
    url: `https://127.0.0.1:${(server.address() as AddressInfo).port}`,
    seen,
    requested,
    close: () => server.close(),
  };
}

export function kubeconfigFor(server: string, trusted, options = {}): string {
  const authorities = formatCertificates(trusted);
  return formatKubeconfig({
    clusterName: "c",
    server,
    authorities,
    userName: "u",
    credential: { token: "s3cret" },
    ...options,
  });
}

/** A corporate root, its issuing CA, and a serving certificate that is sent with that. */
export function corporate(name = "Corp", options = {}) {
  const root = makeAuthority(`${name} Root CA`);
  const issuing = makeAuthority(`${name} Issuing CA`, { issuer: root });
  const leaf = makeCredential(NAME, issuing, {
    sans: [NAME],
    usages: ["server"],
    chain: [issuing.certificate],
    ...options,
  });
  return { root, issuing, leaf };
}

/** Writes `PKI/file.crt` and its key. */
export function writePair(node: LabNode, file: string, { certificate, chain = [], key }): void {
  node.write(`${PKI}/${file}.key`, formatPrivateKey(key));
  node.write(`${PKI}/${file}.crt`, formatCertificates([certificate, ...chain]), 0o644);
}

export function readPair(node: LabNode, file: string) {
  const [certificate, ...chain] = parseCertificates(node.read(`${PKI}/${file}.crt`), file);
  return { name: file, certificate, chain, key: parsePrivateKey(node.read(`${PKI}/${file}.key`), file) };
}

/** Gives the node's API server a named certificate, whose file holds the whole chain. */
export function addNamedCertificate(node: LabNode, corp = corporate()) {
  writePair(node, "named", { ...corp.leaf, chain: [corp.issuing.certificate, corp.root.certificate] });
  node.setFlags("kube-apiserver", { "tls-sni-cert-key": `${PKI}/named.crt,${PKI}/named.key` });
  return corp;
}

export function editFile(node: LabNode, path: string, pattern: RegExp | string, replacement: string): void {
  const text = node.read(path);
  assert.notEqual(text.replace(pattern, replacement), text);
  node.write(path, text.replace(pattern, replacement));
}

/** The subjects of the CAs that a kubeconfig's first cluster embeds. */
export function trustedBy(kubeconfig: string, index = 0): string[] {
  const data = parse(kubeconfig).clusters[index].cluster["certificate-authority-data"];
  return parseCertificates(atob(data), "CA data").map(({ subject }) => subject);
}

/** The findings of `doctor -o json`, whose exit status must agree with them. */
export async function findingsOf(pending: Promise<Result>): Promise<Finding[]> {
  const { status, stdout, stderr } = await pending;
  assert.ok(status < 2 && stdout.includes('"findings": ['), stderr);
  assert.doesNotMatch(stdout + stderr, /PRIVATE KEY|s3cret/);
  const { findings } = JSON.parse(stdout);
  assert.equal(status, Number(findings.some(({ severity }) => severity === "error")));
  return findings;
}

export const doctor = (node: LabNode, ...flags: string[]) =>
  findingsOf(node.kubetrust(["doctor", "-o", "json", ...flags]));

/** A fix without the advice to wait, which leads it just after a change. */
export const lastResort = (fix: string) => fix.replace(/^repeat this command .*? Only if it stays down: /, "");
