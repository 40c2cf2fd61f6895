// Requests that OpenSSL makes, and the answers to them as OpenSSL reads them.
import assert from "node:assert/strict";
import { generateKeyPairSync, X509Certificate } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type LabNode, ok, readClient, request, run, scratch, until } from "../harness/lab.ts";

export const SERVING = "kubernetes.io/kubelet-serving";
export const KUBELET = "kubernetes.io/kube-apiserver-client-kubelet";
export const CLIENT = "kubernetes.io/kube-apiserver-client";
export const NODE = "/O=system:nodes/CN=system:node:w1";
const PATH = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const keyFiles = new Map();
const KEYS = { ec: { namedCurve: "P-256" }, rsa: { modulusLength: 2048 }, ed25519: {} };

export async function specOf({ signer = KUBELET, subject = NODE, key = "ec", extensions = [], usages, seconds } = {}) {
  if (!keyFiles.has(key)) {
    keyFiles.set(key, join(scratch(), "key.pem"));
    const { privateKey } = generateKeyPairSync(key, KEYS[key]);
    writeFileSync(keyFiles.get(key), privateKey.export({ type: "pkcs8", format: "pem" }));
  }
  const added = extensions.flatMap((extension) => ["-addext", extension]);
  const pem = await ok(run(["openssl", "req", "-new", "-utf8", "-key", keyFiles.get(key), "-subj", subject, ...added]));
  usages ??= ["digital signature", signer === SERVING ? "server auth" : "client auth"];
  return { request: btoa(pem), signerName: signer, usages, expirationSeconds: seconds };
}

export async function api(node: LabNode, method: string, path: string, json?: object) {
  const { server, options } = readClient(node);
  const { status, body } = await request(server + path, { ...options, method, json });
  assert.ok(status < 300, body);
  return JSON.parse(body);
}

/** Creates a request and decides it, as `ago` milliseconds before now. A null `decision` leaves it pending. */
export async function submit(node: LabNode, spec: object, { decision = "Approved", ago = 0 } = {}): Promise<string> {
  const created = await api(node, "POST", PATH, { metadata: { generateName: "test-" }, spec });
  const { name } = created.metadata;
  const conditions = [{ type: decision, status: "True", lastUpdateTime: new Date(Date.now() - ago) }];
  if (!decision) return name;
  await api(node, "PUT", `${PATH}/${name}/approval`, { ...created, status: { conditions } }).catch((error) => {
    // The controller-manager approves an administrator's request for a kubelet, and may be first.
    assert.match(error.message, /the object has been modified/);
    assert.equal(decision, "Approved");
  });
  return name;
}

/** The certificate or the Failed condition, or undefined while there is neither. */
export async function answerNow(node: LabNode, name: string) {
  const { status } = await api(node, "GET", `${PATH}/${name}`);
  const failed = status.conditions?.find(({ type }) => type === "Failed");
  if (failed) return { failed };
  return status.certificate && { certificate: new X509Certificate(atob(status.certificate)) };
}

export const answer = (node: LabNode, name: string) => until(() => answerNow(node, name), `the answer to ${name}`);

/** Every field but the random ones and the dates, with each extension by its name. */
export async function fieldsOf(certificate: X509Certificate) {
  const argv = ["openssl", "x509", "-noout", "-text", "-nameopt", "RFC2253,show_type"];
  const text = await ok(run([...argv, "-certopt", "no_serial,no_validity,no_sigdump"], { stdin: String(certificate) }));
  const [head, tail] = text.split("X509v3 extensions:\n");
  const extensions = tail.split(/^ {12}(?=\S)/m).filter(Boolean);
  const entries = extensions.map((each) => /^(?:X509v3 )?([^:]+):(.*)$/s.exec(each).slice(1));
  return {
    head,
    lifetime: Date.parse(certificate.validTo) - Date.parse(certificate.validFrom),
    ...Object.fromEntries(entries.map(([name, value]) => [name, value.trim().replace(/\s+/g, " ")])),
  };
}
