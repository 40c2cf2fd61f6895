// Reads one workload cluster's settings from a Cluster API management cluster.
import { setTimeout } from "node:timers/promises";
import { formatDuration, SECOND } from "../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { decodeText } from "../../core/base/text.ts";
import { listAt, type Mapping, stringAt, valueAt } from "../../core/base/yaml.ts";
import type { Endpoint } from "../../core/kubeconfig/read.ts";
import { formatCertificates } from "../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../core/x509/key.ts";
import { type ApiClient, ApiError } from "../../system/kube/client.ts";
import { type ApiObject, describeObject, resource, SECRETS } from "../../system/kube/resources.ts";
import { readSource } from "../../system/kube/sources.ts";
import { readPair } from "./key-pairs.ts";
import { configInSecret, hasBooted, NO_CONFIG, type UserInput, userInputOf } from "./plan/config/provider.ts";
import { parseEndpoint } from "./plan/document.ts";
import { configSecretName } from "./plan/formats.ts";
import type { Networks } from "./plan/inputs.ts";

export interface ClusterName {
  readonly namespace: string;
  readonly name: string;
}

export interface ManagedCluster extends ClusterName {
  readonly endpoint: Endpoint;
  readonly networks: Networks;
  /** The CK8sControlPlane, and the user's config in it or in the Secret that it points to. */
  readonly user: UserInput;
  /** The keys of the config that describe an external datastore. */
  readonly datastore: Mapping;
  /** Whether its first node has booted. */
  readonly initialized: boolean;
}

/** Thrown when Cluster API's controllers have not yet written an object or a field. */
export class NotReadyError extends KubetrustError {}

/** Retries `read` every second for up to `wait`, on `NotReadyError`, a connection failure or a 5xx response. */
export async function pollUntilReady<T>(
  read: () => Promise<T>,
  wait: number,
  note: (message: string) => void,
): Promise<T> {
  const deadline = performance.now() + wait;
  let lastMessage: string | undefined;
  for (;;) {
    try {
      return await read();
    } catch (error) {
      const isTransient = error instanceof ApiError && wait > 0 && (error.status === undefined || error.status >= 500);
      if (!(error instanceof NotReadyError || isTransient)) throw error;
      const left = deadline - performance.now();
      if (wait === 0) throw new KubetrustError(error.message, { fix: error.fix ?? "wait for it with --wait" });
      if (left <= 0)
        throw new KubetrustError(`timed out after ${formatDuration(wait)}: ${error.message}`, { failure: "timeout" });
      if (lastMessage !== error.message) note(`waiting: ${error.message}`);
      lastMessage = error.message;
      await setTimeout(Math.min(SECOND, left));
    }
  }
}

/** Gets an object in the API server's preferred version, since Cluster API adds and removes versions. */
async function getPreferred(client: ApiClient, group: string, kind: string, ref: ClusterName): Promise<ApiObject> {
  const found = await client.json({ method: "GET", path: `/apis/${group}` }).catch((error: unknown) => {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
    throw new InputError(`${client.server} does not serve ${group}`, {
      fix: "choose the management cluster with --kubeconfig or --context",
    });
  });
  const object = await client.get(resource(stringAt(found, "preferredVersion", "groupVersion") ?? "", kind), ref);
  if (!object) throw new NotReadyError(`${describeObject({ kind }, ref)} does not exist`);
  return object;
}

export async function readManagedCluster(client: ApiClient, ref: ClusterName): Promise<ManagedCluster> {
  const cluster = await getPreferred(client, "cluster.x-k8s.io", "Cluster", ref);
  const title = describeObject({ kind: "Cluster" }, ref);
  const [kind, name] = ["kind", "name"].map((key) => stringAt(cluster, "spec", "controlPlaneRef", key));
  if (!name) throw new NotReadyError(`${title} has no controlPlaneRef yet`);
  if (kind !== "CK8sControlPlane")
    throw new InputError(`the control plane of ${title} is a ${kind}, not a CK8sControlPlane`);
  const controlPlane = await getPreferred(client, "controlplane.cluster.x-k8s.io", kind, { ...ref, name });
  return await managedClusterOf(client, cluster, controlPlane);
}

type SecretReader = Pick<ApiClient, "get">;

/** The settings in a Cluster, its CK8sControlPlane, and the Secrets that those name. */
export async function managedClusterOf(
  client: SecretReader,
  cluster: ApiObject,
  controlPlane: ApiObject,
): Promise<ManagedCluster> {
  const { spec, metadata } = cluster;
  const ref = { namespace: metadata.namespace ?? "", name: metadata.name };
  const host = stringAt(spec, "controlPlaneEndpoint", "host");
  if (!host) throw new NotReadyError(`${describeObject({ kind: "Cluster" }, ref)} has no control-plane endpoint yet`);
  const network = valueAt(spec, "clusterNetwork");
  return {
    ...ref,
    endpoint: { host: parseEndpoint(host).host, port: Number(valueAt(spec, "controlPlaneEndpoint", "port")) || 6443 },
    networks: {
      pods: listAt(network, "pods", "cidrBlocks").map(String),
      services: listAt(network, "services", "cidrBlocks").map(String),
      domain: stringAt(network, "serviceDomain"),
      apiServerPort: Number(valueAt(network, "apiServerPort")) || undefined,
    },
    user: await readUserConfig(client, ref, controlPlane),
    datastore: await readDatastore(client, ref, valueAt(controlPlane, "spec", "spec", "controlPlane")),
    initialized: hasBooted(cluster) || hasBooted(controlPlane),
  };
}

async function readUserConfig(
  client: SecretReader,
  { namespace, name }: ClusterName,
  controlPlane: ApiObject,
): Promise<UserInput> {
  const input = userInputOf(controlPlane, describeObject({ kind: "CK8sControlPlane" }, controlPlane.metadata));
  if (!input.secret) return input;
  const ref = { namespace, name: input.secret.name };
  const secret = await client.get(SECRETS, ref);
  if (secret) return { ...input, layer: configInSecret(secret, input.secret) };
  // A control plane may point at the rendered Secret before it exists: the provider then waits for the render.
  if (ref.name === configSecretName(name)) return { ...input, layer: NO_CONFIG };
  throw new NotReadyError(`${describeObject(SECRETS, ref)}, which holds the bootstrapConfig, does not exist`);
}

async function readDatastore(
  client: SecretReader,
  { namespace, name }: ClusterName,
  settings: unknown,
): Promise<Mapping> {
  if (["etcd", "k8s-dqlite"].includes(stringAt(settings, "datastoreType") ?? "etcd")) return {};
  const [secret = "", key] = ["name", "key"].map((field) => stringAt(settings, "datastoreServersSecretRef", field));
  const [servers, ca, own] = await Promise.all([
    readSource(`secret:${namespace}/${secret}${key ? `:${key}` : ""}`, [], { client }),
    readPair({ certificate: `secret:${namespace}/${name}-etcd` }, false, { client }),
    readPair({ certificate: `secret:${namespace}/${name}-apiserver-etcd-client` }, true, { client }),
  ]);
  return {
    "datastore-type": "external",
    "datastore-servers": decodeText(servers.bytes)
      .split(",")
      .map((server) => server.trim()),
    "datastore-ca-crt": formatCertificates(ca.certificates),
    "datastore-client-crt": formatCertificates(own.certificates),
    "datastore-client-key": own.key ? formatPrivateKey(own.key) : null,
  };
}
