// Reads a control plane from its processes' flags.

import { firstAddress } from "../../../core/x509/names.ts";
import type { ApiServer, NamedCredential } from "../api-server.ts";
import type { SigningFlag } from "../machine.ts";
import { type Component, httpsUrls, keyFlagOf } from "../static-pod.ts";
import type { Site } from "./site.ts";

const API = "kube-apiserver";
const MANAGER = "kube-controller-manager";

export function readControlPlane(site: Site): ApiServer | undefined {
  const { roles } = site;
  const serving = site.credentialOf(API, "tls-cert-file", "tls-private-key-file", "serving");
  readEtcd(site);
  if (!serving) return undefined;
  roles.apiServer = serving;

  const proxy = site.credentialOf(API, "proxy-client-cert-file", "proxy-client-key-file", "proxy-client");
  if (proxy) roles.frontProxyClient = proxy;
  const proxyCa = site.bundleOf(API, "requestheader-client-ca-file", "client-ca");
  site.link([API, proxy], ["aggregated API servers", proxyCa], "client");

  const podsCa = site.bundleOf(MANAGER, "root-ca-file", "once");
  const service = firstAddress(site.flag(API, "service-cluster-ip-range")?.split(",")[0] ?? "");
  for (const name of new Set([undefined, service])) site.link([API, serving], ["pods", podsCa], "server", name);
  readTokenKeys(site);
  return {
    serving,
    named: readNamed(site),
    clientCa: site.bundleOf(API, "client-ca-file", "client-ca"),
    kubeletClient: site.credentialOf(API, "kubelet-client-certificate", "kubelet-client-key", "kubelet-client"),
  };
}

function readEtcd(site: Site): void {
  const hosts = (component: Component, flag: string): string[] =>
    httpsUrls(site.flag(component, flag)).map((url) => url.hostname.replace(/^\[|\]$/g, ""));
  const client = site.credentialOf(API, "etcd-certfile", "etcd-keyfile", "etcd-client");
  const server = site.credentialOf("etcd", "cert-file", "key-file", "etcd-own");
  const peer = site.credentialOf("etcd", "peer-cert-file", "peer-key-file", "etcd-own");
  if (client) site.roles.etcdClient = client;
  if (server) site.roles.etcdServer = server;
  if (peer) site.roles.etcdPeer = peer;

  const trusted = site.bundleOf(API, "etcd-cafile", "once");
  const local = [...hosts("etcd", "listen-client-urls"), "127.0.0.1", "::1", "localhost"];
  for (const host of hosts(API, "etcd-servers").filter((each) => local.includes(each)))
    site.link(["etcd", server], [API, trusted], "server", host);
  site.link([API, client], ["etcd", site.bundleOf("etcd", "trusted-ca-file", "once")], "client");
  const peers = site.bundleOf("etcd", "peer-trusted-ca-file", "once");
  site.link(["etcd", peer], ["etcd", peers], "server", hosts("etcd", "initial-advertise-peer-urls")[0]);
  site.link(["etcd", peer], ["etcd", peers], "client");
}

function readNamed(site: Site): NamedCredential[] {
  return (site.processes.get(API)?.flags.get("tls-sni-cert-key") ?? []).flatMap((value) => {
    const [, path, keyPath, names = ""] = /^([^,:]+),([^:]+)(?::(.*))?$/.exec(value.replace(/\s/g, "")) ?? [];
    if (!path || !keyPath) return [];
    const credential = site.reader.credential(`sni:${site.nameOf(path)}`, { path }, { path: keyPath }, undefined);
    site.operators.add(site.reads(API, credential, "serving"));
    const material = site.reader.materials.get(credential);
    if (material?.kind !== "credential") return [];
    return [{ credential, certificate: material.certificate, names: names.split(",").filter(Boolean) }];
  });
}

/** A file that holds the private key may also be the one that tokens are checked against. It is then one material. */
function readTokenKeys(site: Site): void {
  const read = (component: Component, path: string | undefined, half: "private" | "public"): string | undefined =>
    path && site.reads(component, site.reader.tokenKeys(site.nameOf(path), path, half), "once");
  const signers = [
    [API, read(API, site.flag(API, "service-account-signing-key-file"), "private")],
    [MANAGER, read(MANAGER, site.flag(MANAGER, "service-account-private-key-file"), "private")],
  ] as const;
  const files = site.processes.get(API)?.flags.get("service-account-key-file") ?? [];
  const [accepted, ...others] = files.map((path) => read(API, path, "public"));
  // With several files, any of them may hold the signer's public key, and a link can name only one.
  if (others.length === 0) for (const signer of signers) site.link(signer, [API, accepted], "token");
}

export function readSigningFlags(site: Site): SigningFlag[] {
  return [...(site.processes.get(MANAGER)?.flags.keys() ?? [])]
    .filter((flag) => /^cluster-signing-(.+-)?cert-file$/.test(flag))
    .flatMap((flag) => {
      const path = site.flag(MANAGER, flag);
      return path ? [{ flag, path, keyPath: site.flag(MANAGER, keyFlagOf(flag)) }] : [];
    });
}
