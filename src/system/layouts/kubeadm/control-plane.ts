import { join } from "node:path";
import type { Link } from "../../../core/trust/model.ts";
import { firstAddress } from "../../../core/x509/names.ts";
import type { ApiServer, NamedCredential } from "../api-server.ts";
import type { SigningFlag } from "../machine.ts";
import { keyBeside } from "../reader.ts";
import type { FileUse } from "../reload.ts";
import { type Component, flagOf, httpsUrls, keyFlagOf } from "../static-pod.ts";
import { AUTHORITY_FILES, type AuthorityName, LEAVES, type LeafLayout, type LeafName } from "./names.ts";
import type { Site } from "./site.ts";

const API = "kube-apiserver";
const USES: Readonly<Record<LeafName, FileUse>> = {
  apiserver: "serving",
  "apiserver-etcd-client": "etcd-client",
  "apiserver-kubelet-client": "kubelet-client",
  "etcd-healthcheck-client": "once",
  "etcd-peer": "etcd-own",
  "etcd-server": "etcd-own",
  "front-proxy-client": "proxy-client",
};

/** The flags that name each CA's file. */
const AUTHORITY_FLAGS: Readonly<Record<AuthorityName, readonly (readonly [Component, string])[]>> = {
  ca: [[API, "client-ca-file"]],
  "etcd-ca": [
    ["etcd", "trusted-ca-file"],
    [API, "etcd-cafile"],
  ],
  "front-proxy-ca": [[API, "requestheader-client-ca-file"]],
};

export function readCaFiles(site: Site): void {
  const { reader, kubelet } = site;
  for (const name of Object.keys(AUTHORITY_FILES) as AuthorityName[]) {
    const usual = join(site.certDir, `${AUTHORITY_FILES[name]}.crt`);
    const usualKey = usual.replace(/crt$/, "key");
    const named = AUTHORITY_FLAGS[name].flatMap(([component, flag]) => site.fileOf(component, flag) ?? []);
    if (name === "ca" && kubelet.clientCaFile && !site.isDetached) named.push(site.moved(kubelet.clientCaFile));
    // The API server may have only a copy of the CA whose key lies beside etcd's own file.
    const members = name === "etcd-ca" ? site.etcd?.caFile : undefined;
    if (members && site.etcd?.member && reader.files.exists(keyBeside(reader.files, members))) named.unshift(members);
    // A flag may name a bundle that is kept apart from the CA's own files.
    const path = reader.files.exists(usualKey) ? usual : (named[0] ?? (reader.files.exists(usual) ? usual : undefined));
    if (path === undefined) continue;
    const keys = [
      keyBeside(reader.files, path),
      ...(name === "ca" ? [site.fileOf("kube-controller-manager", "cluster-signing-key-file") ?? usualKey] : []),
    ];
    reader.authority(name, path, keys.find((key) => reader.files.exists(key)) ?? keys[0] ?? usualKey);
    if (reader.materials.has(name)) reader.bundle(site.nameOf(path), { path });
  }
}

/** The name of the credential, or undefined if this node has none of that kind. */
function readLeaf(site: Site, name: LeafName): string | undefined {
  const { file, authority, flags }: LeafLayout = LEAVES[name];
  if (flags?.[0] === "etcd" && site.etcd?.member) return undefined;
  const [usual, usualKey] = [join(site.certDir, `${file}.crt`), join(site.certDir, `${file}.key`)];
  const path = flags && site.fileOf(flags[0], flags[1]);
  if (!path && !site.reader.files.exists(usual) && !site.reader.files.exists(usualKey)) return undefined;
  const keyPath = (flags && site.fileOf(flags[0], flags[2])) ?? usualKey;
  const credential = site.reader.credential(name, { path: path ?? usual }, { path: keyPath }, authority);
  if (flags && (path || runsWithoutManifest(site, flags[0])))
    site.reads(flags[0], credential, USES[name], path ?? usual, keyPath);
  return credential;
}

/**
 * A server without a manifest may run under systemd, but not without its serving certificate. Its other files prove
 * nothing, since a worker may hold them for a network plugin, and a host of etcd for the control plane.
 */
function runsWithoutManifest(site: Site, component: Component): boolean {
  const stem = join(site.certDir, LEAVES[component === API ? "apiserver" : "etcd-server"].file);
  return !site.pods.has(component) && ["crt", "key"].some((end) => site.reader.files.exists(`${stem}.${end}`));
}

function readNamed(site: Site): NamedCredential[] {
  return (site.pods.get(API)?.flags.get("tls-sni-cert-key") ?? []).flatMap((value) => {
    const [, certificateFile, keyFile, names = ""] = /^([^,:]+),([^:]+)(?::(.*))?$/.exec(value.trim()) ?? [];
    if (!certificateFile || !keyFile) return [];
    const [path, keyPath] = [site.onNode(API, certificateFile.trim()), site.onNode(API, keyFile.trim())];
    const credential = site.reader.credential(`sni:${site.nameOf(path)}`, { path }, { path: keyPath }, undefined);
    site.reads(API, credential, "serving", path, keyPath);
    const material = site.reader.materials.get(credential);
    if (material?.kind !== "credential") return [];
    return [
      {
        credential,
        certificate: material.certificate,
        names: names
          .split(",")
          .map((name) => name.trim())
          .filter(Boolean),
      },
    ];
  });
}

/** Reads the control plane's certificates and keys, and the links among its processes. */
export function readControlPlane(site: Site): ApiServer | undefined {
  const { reader, pods } = site;
  const leaves = new Map((Object.keys(LEAVES) as LeafName[]).map((name) => [name, readLeaf(site, name)]));
  const link = (
    presenter: string,
    leaf: LeafName,
    verifier: string,
    bundle: string | undefined,
    usage: Link["usage"],
    name?: string,
  ): void => {
    const credential = leaves.get(leaf);
    if (credential && bundle) reader.link({ presenter, credential, verifier, bundle, usage, name });
  };
  const hosts = (component: Component, flag: string): string[] =>
    httpsUrls(flagOf(pods.get(component), flag)).map((url) => url.hostname.replace(/^\[|\]$/g, ""));
  const serving = leaves.get("apiserver");

  const etcdCa = serving && site.bundleOf(API, "etcd-cafile", "once", "etcd/ca.crt");
  if (leaves.get("etcd-server")) {
    const clients = site.bundleOf("etcd", "trusted-ca-file", "once", "etcd/ca.crt");
    const peers = site.bundleOf("etcd", "peer-trusted-ca-file", "once", "etcd/ca.crt");
    const local = [
      ...hosts("etcd", "listen-client-urls"),
      ...hosts("etcd", "advertise-client-urls"),
      "127.0.0.1",
      "localhost",
    ];
    const dialled = pods.has(API) ? hosts(API, "etcd-servers").filter((host) => local.includes(host)) : ["127.0.0.1"];
    for (const host of dialled.length > 0 ? dialled : [undefined])
      link("etcd", "etcd-server", API, etcdCa, "server", host);
    link(API, "apiserver-etcd-client", "etcd", clients, "client");
    // The other nodes' API servers and kubeadm dial the address that the member advertises. They trust what this API
    // server does, which need not be the CA of etcd's clients.
    for (const host of hosts("etcd", "advertise-client-urls"))
      link("etcd", "etcd-server", "etcdctl", etcdCa ?? clients, "server", host);
    link("etcdctl", "etcd-healthcheck-client", "etcd", clients, "client");
    link("etcd", "etcd-peer", "etcd", peers, "server", hosts("etcd", "initial-advertise-peer-urls")[0]);
    link("etcd", "etcd-peer", "etcd", peers, "client");
  }
  if (!serving) return undefined;

  const frontProxyCa = site.bundleOf(API, "requestheader-client-ca-file", "client-ca", "front-proxy-ca.crt");
  link(API, "front-proxy-client", "aggregated API servers", frontProxyCa, "client");
  const manager = "kube-controller-manager";
  const podsCa = site.bundleOf(manager, "root-ca-file", "once", "ca.crt");
  link(API, "apiserver", "pods", podsCa, "server");
  // In a dual-stack cluster, the API server's Service is in the first CIDR.
  const service = firstAddress(flagOf(pods.get(API), "service-cluster-ip-range")?.split(",")[0] ?? "");
  if (service) link(API, "apiserver", "pods", podsCa, "server", service);
  for (const component of [manager, "kube-scheduler"] as const) {
    site.bundleOf(component, "client-ca-file", "client-ca");
    site.bundleOf(component, "requestheader-client-ca-file", "client-ca");
  }
  site.bundleOf(API, "kubelet-certificate-authority", "once");
  readTokenKeys(site);
  return {
    serving,
    named: readNamed(site),
    // Canonical Kubernetes has no manifests, and a CA of its own for clients.
    clientCa:
      site.bundleOf(API, "client-ca-file", "client-ca", "client-ca.crt") ??
      site.bundleOf(API, "client-ca-file", "client-ca", "ca.crt"),
    kubeletClient: leaves.get("apiserver-kubelet-client"),
  };
}

function readTokenKeys(site: Site): void {
  const read = (component: Component, path: string | undefined, half: "private" | "public"): string | undefined => {
    const name = path && site.reader.tokenKeys(site.nameOf(path), path, half);
    if (name) site.reads(component, name, "once");
    return name;
  };
  const signers = (
    [
      [API, "service-account-signing-key-file"],
      ["kube-controller-manager", "service-account-private-key-file"],
    ] as const
  ).map(
    ([component, flag]) => [component, read(component, site.fileOf(component, flag, "sa.key"), "private")] as const,
  );
  const bundle = read(API, site.fileOf(API, "service-account-key-file", "sa.pub"), "public");
  const earlier = site.pods.get(API)?.flags.get("service-account-key-file")?.slice(0, -1) ?? [];
  for (const path of earlier) read(API, site.onNode(API, path), "public");
  // With several files, any of them may hold the signer's public key, and a link can name only one.
  if (!bundle || earlier.length > 0) return;
  for (const [presenter, credential] of signers) {
    if (credential) site.reader.link({ presenter, credential, verifier: API, bundle, usage: "token" });
  }
}

export function readSigningFlags(site: Site): SigningFlag[] {
  const manager = "kube-controller-manager";
  const flags = [...(site.pods.get(manager)?.flags.keys() ?? ["cluster-signing-cert-file"])];
  return flags
    .filter((flag) => /^cluster-signing-(.+-)?cert-file$/.test(flag))
    .flatMap((flag) => {
      const keyPath = site.fileOf(manager, keyFlagOf(flag), "ca.key");
      // kubeadm leaves these flags empty when the CA is external.
      const path = site.fileOf(manager, flag, keyPath && "ca.crt");
      return path ? [{ flag, path, keyPath }] : [];
    });
}
