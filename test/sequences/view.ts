// What a node's disk holds, read with Node's own crypto and without the product's reader.
import { createHash, createPrivateKey, createPublicKey, X509Certificate } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { CONFS, CURRENT, confPath, LEAF_FILES, PKI } from "../node/tree.ts";

export const STATE = "/var/lib/kubetrust";
const STEMS = { ca: "ca", "etcd-ca": "etcd/ca", "front-proxy-ca": "front-proxy-ca" };
export const TARGETS = [...Object.keys(STEMS), "sa"];

/** By node path, each file's text, or where a link leads. */
export type Disk = Map<string, { text: string; mode?: number; isLink?: boolean }>;

export function readDisk(root: string, folder: string, disk: Disk = new Map()): Disk {
  if (!fs.existsSync(root + folder)) return disk;
  for (const entry of fs.readdirSync(root + folder, { withFileTypes: true })) {
    const path = `${folder}/${entry.name}`;
    if (entry.isDirectory()) readDisk(root, path, disk);
    else if (entry.isSymbolicLink()) disk.set(path, { text: fs.readlinkSync(root + path), isLink: true });
    else if (entry.name !== "reserve") disk.set(path, { text: fs.readFileSync(root + path, "utf8") });
  }
  return disk;
}

/** Makes `folder` hold what `disk` has under it. The folder itself stays, since it may be a mount. */
export function writeDisk(root: string, folder: string, disk: Disk): void {
  fs.mkdirSync(root + folder, { recursive: true });
  for (const name of fs.readdirSync(root + folder)) fs.rmSync(join(root + folder, name), { recursive: true });
  for (const [path, { text, isLink }] of disk) {
    if (!path.startsWith(`${folder}/`)) continue;
    fs.mkdirSync(dirname(root + path), { recursive: true });
    if (isLink) fs.symlinkSync(text, root + path);
    else fs.writeFileSync(root + path, text, { mode: 0o600 });
  }
}

export function remembered<T>(read: (input) => T): (input) => T {
  const known = new Map();
  return (text) => {
    if (known.size > 2000) known.clear();
    if (!known.has(text)) known.set(text, read(text));
    return known.get(text)!;
  };
}

const blocks = (text: string, label: string) =>
  text.match(new RegExp(`-----BEGIN [A-Z ]*${label}-----[^-]+-----END [A-Z ]*${label}-----`, "g")) ?? [];
const idOf = (publicKey) =>
  createHash("sha256")
    .update(publicKey.export({ type: "spki", format: "der" }))
    .digest("hex");
const privateId = remembered((pem) => idOf(createPublicKey(createPrivateKey(pem))));
const publicId = remembered((pem) => idOf(createPublicKey(pem)));
const parse = remembered((pem) => {
  const x509 = new X509Certificate(pem);
  return { x509, id: idOf(x509.publicKey), signers: new Map<string, boolean>() };
});
type Parsed = ReturnType<typeof parse>;

const certificatesIn = (text: string) => blocks(text, "CERTIFICATE").map(parse);
const keysIn = (text: string) => blocks(text.replaceAll("\\n", "\n"), "PRIVATE KEY").map(privateId);
const embedded = (text: string, field: string) => atob(new RegExp(`${field}-data: (\\S+)`).exec(text)?.[1] ?? "");

export function isSignedBy({ x509, signers }: Parsed, ca: Parsed): boolean {
  if (!signers.has(ca.id)) signers.set(ca.id, x509.checkIssued(ca.x509) && x509.verify(ca.x509.publicKey));
  return signers.get(ca.id)!;
}

export type View = ReturnType<typeof viewOf>;

export function viewOf(disk: Disk) {
  const text = (path: string): string => {
    const file = disk.get(path);
    if (!file?.isLink) return file?.text ?? "";
    return text(file.text.startsWith("/") ? file.text : join(dirname(path), file.text));
  };
  const kubeconfigs = [...CONFS, "kubelet.conf"].map(confPath);
  /** For each target, the CAs in its own file. */
  const cas = Object.fromEntries(
    Object.entries(STEMS).map(([target, stem]) => [target, certificatesIn(text(`${PKI}/${stem}.crt`))]),
  );
  const kubeconfigCas = kubeconfigs.map((path) => ({
    path,
    cas: certificatesIn(embedded(text(path), "certificate-authority")),
  }));
  /** For each target, the key ids in each of its trust stores. */
  const stores: Record<string, string[][]> = {
    ...Object.fromEntries(Object.entries(cas).map(([target, all]) => [target, [all.map(({ id }) => id)]])),
    sa: [blocks(text(`${PKI}/sa.pub`), "PUBLIC KEY").map(publicId)],
  };
  stores.ca.push(...kubeconfigCas.map((each) => each.cas.map(({ id }) => id)));
  const leaf = (name: string, target: string, certificate: string, key: string) => ({
    name,
    target,
    certificate: certificatesIn(certificate)[0],
    key: keysIn(key)[0],
  });
  const targetOf = (stem: string) => Object.keys(STEMS).find((target) => STEMS[target] === stem)!;
  const signingFile = /--cluster-signing-cert-file=(\S+)/.exec(
    text("/etc/kubernetes/manifests/kube-controller-manager.yaml"),
  )![1];
  return {
    disk,
    cas,
    kubeconfigCas,
    stores,
    trusted: (target: string) => [...new Set(stores[target].flat())],
    /** The id of the key that signs for a target. */
    signer: (target: string) => keysIn(text(`${PKI}/${STEMS[target] ?? "sa"}.key`))[0],
    leaves: [
      ...Object.entries(LEAF_FILES).map(([stem, ca]) =>
        leaf(stem, targetOf(ca), text(`${PKI}/${stem}.crt`), text(`${PKI}/${stem}.key`)),
      ),
      ...CONFS.map((name) => {
        const config = text(confPath(name));
        return leaf(name, "ca", embedded(config, "client-certificate"), embedded(config, "client-key"));
      }),
      leaf("kubelet", "ca", text(CURRENT), text(CURRENT)),
    ],
    /** What the controller-manager would sign with at its next start. */
    signingCas: certificatesIn(text(signingFile)).map(({ id }) => id),
    /** The ids of the signing keys anywhere on the disk, backups included. A file that is only staged does not count. */
    keys: new Set(
      [...disk].flatMap(([path, file]) => (/(ca|sa)\.key$|rotation[^/]*\.json$/.test(path) ? keysIn(file.text) : [])),
    ),
    isMidWrite: disk.has(`${STATE}/pending/journal.json`),
  };
}
