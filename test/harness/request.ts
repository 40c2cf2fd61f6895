// Single HTTPS requests and handshakes, each on a new connection.
import type { X509Certificate } from "node:crypto";
import { once } from "node:events";
import https from "node:https";
import { dirname, resolve } from "node:path";
import { text } from "node:stream/consumers";
import tls from "node:tls";
import { parse } from "yaml";

export interface Response {
  status: number;
  body: string;
}

/** Rejects when the connection or handshake fails, or after `timeout` (10 s) of silence. `json` is sent as the body. */
export function request(url: string, options: https.RequestOptions & { json?: unknown } = {}): Promise<Response> {
  const { json, ...rest } = options;
  const headers = { ...(json !== undefined && { "content-type": "application/json" }), ...options.headers };
  return new Promise((resolve, reject) => {
    const outgoing = https.request(url, { agent: false, timeout: 10_000, ...rest, headers }, (response) => {
      text(response).then((body) => resolve({ status: response.statusCode!, body }), reject);
    });
    outgoing.on("timeout", () => outgoing.destroy(Object.assign(new Error("no answer"), { code: "ETIMEDOUT" })));
    outgoing.on("error", reject).end(json === undefined ? undefined : JSON.stringify(json));
  });
}

/** The leaf that a server presents, unverified. */
export async function servedCertificate(host: string, port: number, servername?: string): Promise<X509Certificate> {
  const socket = tls.connect({ host, port, servername, rejectUnauthorized: false, timeout: 10_000 });
  socket.on("timeout", () => socket.destroy(new Error(`no handshake with ${host}:${port}`)));
  try {
    await once(socket, "secureConnect");
    return socket.getPeerX509Certificate()!;
  } finally {
    socket.destroy();
  }
}

export interface Client {
  server: string;
  /** For `request`. */
  options: https.RequestOptions;
}

/** Whoever holds kubeconfigs: a node, or an administrator outside the cluster. */
export interface KubeconfigHolder {
  adminKubeconfig: string;
  read(path: string): string;
}

const parsed = new Map();

/** The server and credentials of a kubeconfig's current context. Independent of the product's reader, which it judges. */
export function readClient(node: KubeconfigHolder, path = node.adminKubeconfig): Client {
  const text = node.read(path);
  if (!parsed.has(text)) parsed.set(text, parse(text));
  const config = parsed.get(text);
  const named = (kind: string, name: string) =>
    config[`${kind}s`].find((entry: { name: string }) => entry.name === name)[kind];
  const context = named("context", config["current-context"]);
  const [cluster, user] = [named("cluster", context.cluster), named("user", context.user)];
  const material = (entry: Record<string, string>, field: string) => {
    if (entry[`${field}-data`]) return Buffer.from(entry[`${field}-data`]!, "base64");
    return entry[field] ? node.read(resolve(dirname(path), entry[field])) : undefined;
  };
  const options = {
    ca: material(cluster, "certificate-authority"),
    cert: material(user, "client-certificate"),
    key: material(user, "client-key"),
    servername: cluster["tls-server-name"],
    headers: user.token ? { authorization: `Bearer ${user.token}` } : {},
    // Go takes any certificate of the pool as an anchor.
    allowPartialTrustChain: true,
  };
  return { server: cluster.server, options };
}
