// A webhook server behind a Service, for a real API server to call.
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:https";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { Certificate } from "../../src/core/x509/certificate.ts";
import type { ApiClient } from "../../src/system/kube/client.ts";
import { SECRETS, SERVICES } from "../../src/system/kube/resources.ts";
import { scratch } from "./context.ts";
import { addAddress } from "./network.ts";
import type { LabNode } from "./node.ts";
import { ok } from "./process.ts";
import { until } from "./until.ts";

/** Puts a Service's cluster IP on the loopback, in place of kube-proxy. */
export async function routeService(client: ApiClient, namespace: string, name: string): Promise<string> {
  const { clusterIP } = (await client.get(SERVICES, { namespace, name })).spec;
  await addAddress(clusterIP);
  return clusterIP;
}

/**
 * Stands for a pod that mounts a Secret and sees each change `lag` milliseconds late. It admits and converts
 * anything, and closes each connection, so that every call makes a handshake.
 */
export async function startWebhookPod(client: ApiClient, options) {
  const { namespace, service, secret = "manager-serving-cert", keys = ["tls.crt", "tls.key"], lag = 0 } = options;
  const read = async () => {
    const { data } = await client.get(SECRETS, { namespace, name: secret });
    const [cert, key] = keys.map((name) => Buffer.from(data[name], "base64").toString());
    return { cert, key };
  };
  let seen = await until(read, `the Secret ${secret}`);
  let timer: NodeJS.Timeout;
  const pod = {
    /** Each certificate that a call has met, in order. */
    served: [] as Certificate[],
    calls: { AdmissionReview: 0, ConversionReview: 0 },
    stop() {
      clearInterval(timer);
      server.close().closeAllConnections();
    },
  };
  const server = createServer(seen, async (incoming, outgoing) => {
    const certificate = new Certificate(incoming.socket.getCertificate().raw);
    if (!pod.served.some((each) => each.equals(certificate))) pod.served.push(certificate);
    const { apiVersion, kind, request } = await json(incoming).catch(() => ({}));
    if (!request) return void outgoing.writeHead(404).end();
    pod.calls[kind]++;
    const convertedObjects = request.objects?.map((each) => ({ ...each, apiVersion: request.desiredAPIVersion }));
    const answer = convertedObjects ? { result: { status: "Success" }, convertedObjects } : { allowed: true };
    outgoing.writeHead(200, { "content-type": "application/json", connection: "close" });
    outgoing.end(JSON.stringify({ apiVersion, kind, response: { uid: request.uid, ...answer } }));
  });
  await once(server.listen(443, await routeService(client, namespace, service)).unref(), "listening");
  timer = setInterval(async () => {
    const pair = await read().catch(() => seen);
    if (pair.cert === seen.cert) return;
    seen = pair;
    setTimeout(() => server.setSecureContext(pair), lag).unref();
  }, 100).unref();
  return pod;
}

/** The path of a kubeconfig with only a ServiceAccount's rights. */
export async function serviceAccountKubeconfig(node: LabNode, namespace: string, name: string): Promise<string> {
  const token = (await ok(node.kubectl(["create", "token", name, "-n", namespace]))).trim();
  const cluster = {
    server: `https://${node.address}:6443`,
    "certificate-authority": node.path("/etc/kubernetes/pki/ca.crt"),
  };
  const path = join(scratch(), "kubeconfig");
  const config = {
    apiVersion: "v1",
    kind: "Config",
    "current-context": name,
    clusters: [{ name, cluster }],
    users: [{ name, user: { token } }],
    contexts: [{ name, context: { cluster: name, user: name, namespace } }],
  };
  writeFileSync(path, JSON.stringify(config));
  return path;
}
