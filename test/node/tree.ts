// Looking at a node's tree without the product's reader, and ageing it.
import assert from "node:assert/strict";
import { createPrivateKey, X509Certificate } from "node:crypto";
import { join } from "node:path";
import { parse, stringify } from "yaml";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { detailsOf } from "../../src/core/x509/details.ts";
import { identityOf } from "../../src/core/x509/identity.ts";
import { type LabNode, ok, repository } from "../harness/lab.ts";
import { signCertificate } from "../harness/pki.ts";

export const PKI = "/etc/kubernetes/pki";
export const DAY = 86_400_000;
export const LEAF_FILES = {
  apiserver: "ca",
  "apiserver-kubelet-client": "ca",
  "apiserver-etcd-client": "etcd/ca",
  "etcd/server": "etcd/ca",
  "etcd/peer": "etcd/ca",
  "etcd/healthcheck-client": "etcd/ca",
  "front-proxy-client": "front-proxy-ca",
};
export const CONFS = ["admin.conf", "super-admin.conf", "controller-manager.conf", "scheduler.conf"];
export const CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/** The options that run the command under test/harness/faults.cjs. */
export const withFault = (env) => ({
  env: { NODE_OPTIONS: `--require ${join(repository, "test/harness/faults.cjs")}`, ...env },
});

export const confPath = (name) => (name.startsWith("/") ? name : `/etc/kubernetes/${name}`);

/** The PEM of a certificate and its key, by a file's stem, a kubeconfig's name, or the path of a combined file. */
export function pairOf(node: LabNode, name: string): [string, string] {
  if (name.endsWith(".pem")) return [node.read(name), node.read(name)];
  if (!/\.conf$|config$/.test(name)) return [node.read(`${PKI}/${name}.crt`), node.read(`${PKI}/${name}.key`)];
  const { user } = parse(node.read(confPath(name))).users[0];
  return [atob(user["client-certificate-data"]), atob(user["client-key-data"])];
}

export const certificateOf = (node: LabNode, name: string) =>
  new X509Certificate(
    name in LEAF_FILES || name.endsWith("ca") ? node.read(`${PKI}/${name}.crt`) : pairOf(node, name)[0],
  );
export const certificatesIn = (pem: string) =>
  (pem.match(/-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g) ?? []).map(
    (each) => new X509Certificate(each),
  );
export const trustedBy = (node: LabNode, name: string) =>
  certificatesIn(atob(parse(node.read(confPath(name))).clusters[0].cluster["certificate-authority-data"]));
export const timeLeft = (node: LabNode, name: string) => Date.parse(certificateOf(node, name).validTo) - Date.now();

export function editConf(node: LabNode, name: string, edit): void {
  const config = parse(node.read(confPath(name)));
  edit({ config, cluster: config.clusters[0].cluster, user: config.users[0].user });
  node.write(confPath(name), stringify(config, { lineWidth: 0 }));
}

/** Signs a certificate again with dates given in days from now. */
export function redate(node: LabNode, name: string, from: number, to: number): void {
  const isCA = name.endsWith("ca");
  const [pem, keyPem] = pairOf(node, name);
  const [caPem, caKey] = pairOf(node, isCA ? name : (LEAF_FILES[name] ?? "ca"));
  const key = createPrivateKey(keyPem);
  const [notBefore, notAfter] = [new Date(Date.now() + from * DAY), new Date(Date.now() + to * DAY)];
  const signer = { key: createPrivateKey(caKey), certificate: isCA ? undefined : parseCertificates(caPem, "ca")[0] };
  const [old] = parseCertificates(pem, name);
  const [identity, { subjectKeyId }] = [identityOf(old), detailsOf(old)];
  const fresh = signCertificate({ identity, key, notBefore, notAfter, subjectKeyId }, signer).pem;
  if (name.endsWith(".pem")) node.write(name, fresh + key.export({ type: "pkcs8", format: "pem" }));
  else if (name.endsWith(".conf"))
    editConf(node, name, ({ user }) => Object.assign(user, { "client-certificate-data": btoa(fresh) }));
  else node.write(`${PKI}/${name}.crt`, fresh, 0o644);
}

/** Every certificate matches its key and its CA, and nothing stray is left. */
export function assertWhole(node: LabNode, what = ""): void {
  for (const name of [...Object.keys(LEAF_FILES), ...CONFS.filter((each) => node.exists(confPath(each)))]) {
    const [pem, key] = pairOf(node, name);
    const certificate = new X509Certificate(pem);
    assert.ok(certificate.checkPrivateKey(createPrivateKey(key)), `${what}: ${name} matches its key`);
    assert.ok(
      certificate.verify(certificateOf(node, LEAF_FILES[name] ?? "ca").publicKey),
      `${what}: ${name} is signed`,
    );
  }
  const stray = Object.keys(node.snapshot()).filter((path) => /\/\.[^/]*kubetrust$|\/pending\/|\.new$/.test(path));
  assert.deepEqual(stray, [], what);
}

export const json = async (node: LabNode, ...args: string[]) =>
  JSON.parse(await ok(node.kubetrust([...args, "-o", "json"])));
export const names = (list) => list.map(({ name }) => name).sort();
