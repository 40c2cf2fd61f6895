import { existsSync } from "node:fs";
import { isIPv6 } from "node:net";
import { homedir } from "node:os";
import { delimiter, dirname, join, resolve } from "node:path";
import { MINUTE } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { decodeBase64, decodeText } from "../../core/base/text.ts";
import { isMapping, listAt, type Mapping, parseYaml, stringAt, valueAt } from "../../core/base/yaml.ts";
import {
  type ClusterEntry,
  type Kubeconfig,
  nameAt,
  type PemField,
  parseKubeconfig,
  selectContext,
} from "../../core/kubeconfig/read.ts";
import { formatCertificates, parseCertificates } from "../../core/x509/certificate.ts";
import { formatPrivateKey, parsePrivateKey } from "../../core/x509/key.ts";
import { readBytes } from "../host/read-file.ts";
import { proxyFor } from "../host/route.ts";
import { ApiClient } from "./client.ts";
import { pluginOf } from "./credential-plugin.ts";
import type { Connection, Credentials, Refresh } from "./transport.ts";

/** kubectl's flags of the same names. */
export interface ClusterOptions {
  readonly kubeconfig?: string | undefined;
  readonly context?: string | undefined;
  readonly namespace?: string | undefined;
}

interface ConnectOptions extends ClusterOptions {
  /** The folder that stands for the node's `/`. A node reaches its own cluster without the environment's proxy. */
  readonly root?: string | undefined;
}

export interface Cluster {
  readonly client: ApiClient;
  /** The namespace from the options, or else the context's, the pod's own, or `default`. */
  readonly namespace: string;
  /** These settings can open a second client, such as one with another timeout. */
  readonly connection: Connection;
  /** The name of the kubeconfig's context. A pod's ServiceAccount has none. */
  readonly context?: string | undefined;
}

/** There is neither a kubeconfig nor a ServiceAccount. */
export class NoClusterError extends InputError {
  override readonly failure = "no-cluster";
}

const SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount";

/**
 * Finds the cluster as kubectl does: `--kubeconfig`, `KUBECONFIG`, `~/.kube/config`, then the pod's ServiceAccount. It
 * opens no connection.
 */
export function connect(options: ConnectOptions = {}, env = process.env, serviceAccount = SERVICE_ACCOUNT): Cluster {
  const listed = env.KUBECONFIG ? env.KUBECONFIG.split(delimiter) : [join(env.HOME ?? homedir(), ".kube", "config")];
  const files = options.kubeconfig
    ? [readConfig(options.kubeconfig, readText(options.kubeconfig))]
    : listed.filter(existsSync).flatMap((path) => {
        const text = readText(path);
        return text.trim() === "" ? [] : [readConfig(path, text)];
      });
  const found = files.length > 0 ? fromKubeconfigs(files, options, env) : inCluster(env, serviceAccount);
  if (!found || (files.length === 0 && options.context)) {
    throw new NoClusterError(`no cluster to talk to: there is no kubeconfig at ${listed.join(" or ")}`, {
      fix: "give --kubeconfig, set KUBECONFIG, or run in a pod that has a ServiceAccount token",
    });
  }
  const { connection, context, namespace = "default" } = found;
  return { client: new ApiClient(connection), namespace: options.namespace ?? namespace, connection, context };
}

interface Found {
  readonly connection: Connection;
  readonly namespace: string | undefined;
  readonly context?: string;
}

const readText = (path: string): string => decodeText(readBytes(path));

/** A pod reaches its own cluster directly. Unlike client-go, this does not depend on NO_PROXY naming the Service network. */
function inCluster(env: NodeJS.ProcessEnv, folder: string): Found | undefined {
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port } = env;
  if (!host || !port || !existsSync(join(folder, "token"))) return undefined;
  const caFile = join(folder, "ca.crt");
  let ca = readText(caFile);
  const connection: Connection = {
    server: `https://${isIPv6(host) ? `[${host}]` : host}:${port}`,
    ca,
    reloadCa(): string {
      try {
        ca = readText(caFile) || ca;
      } catch {
        // The kubelet is replacing the volume's files, and the next request finds the new ones.
      }
      return ca;
    },
    refresh: cached(async () => ({ token: readText(join(folder, "token")) })),
  };
  return { connection, namespace: env.POD_NAMESPACE || readText(join(folder, "namespace")).trim() };
}

interface ConfigFile extends Kubeconfig {
  readonly raw: unknown;
}

function readConfig(path: string, text: string): ConfigFile {
  return { ...parseKubeconfig(text, path), raw: parseYaml(text, path).value };
}

/** The body of a named entry, such as a `user` of `users`. */
function entryOf(parent: unknown, kind: string, name: string | undefined): unknown {
  return valueAt(
    listAt(parent, `${kind}s`).find((each) => nameAt(each, "name") === name),
    kind,
  );
}

/** Of several files, the first that has an entry wins, and the entry's paths are relative to that file. */
function fromKubeconfigs(files: readonly ConfigFile[], options: ConnectOptions, env: NodeJS.ProcessEnv): Found {
  const merged: Kubeconfig = {
    source: files.map(({ source }) => source).join(delimiter),
    clusters: files.flatMap(({ clusters }) => clusters),
    users: files.flatMap(({ users }) => users),
    contexts: files.flatMap(({ contexts }) => contexts),
    currentContext: files.find(({ currentContext }) => currentContext)?.currentContext,
  };
  const { context, cluster, user } = selectContext(merged, options.context);
  const clusterFile = files.find(({ clusters }) => clusters.includes(cluster));
  const userFile = files.find(({ users }) => user && users.includes(user));
  const source = userFile?.source ?? "";
  const raw = entryOf(userFile?.raw, "user", user?.name);

  const read = (field: PemField, file: string, name: string): [Buffer, string] => {
    if ("data" in field) return [decodeBase64(field.data, `${file}: ${name}-data`), `${file}: ${name}-data`];
    const path = resolve(dirname(file), field.path);
    return [readBytes(path), path];
  };
  const certificates = (field: PemField | undefined, file: string, name: string): string | undefined =>
    field && formatCertificates(parseCertificates(...read(field, file, name)));
  const tokenFile = stringAt(raw, "tokenFile");
  const stored = (): Credentials => ({
    certificate: certificates(user?.certificate, source, "client-certificate"),
    key: user?.key && formatPrivateKey(parsePrivateKey(...read(user.key, source, "client-key"))),
    token: tokenFile ? readText(resolve(dirname(source), tokenFile)) : user?.token,
  });
  const ca = certificates(cluster.authorities, clusterFile?.source ?? "", "certificate-authority");
  // As in kubectl, the plugin is not run if the user already has a credential.
  const hasCredential = user?.token ?? tokenFile ?? (user?.certificate && user.key);
  const plugin =
    isMapping(raw) && !hasCredential ? pluginOf(raw, source, clusterInfo(cluster, ca, clusterFile)) : undefined;
  const changes = plugin || tokenFile || (user?.certificate && "path" in user.certificate);
  const impersonated = stringAt(raw, "as");
  const connection: Connection = {
    server: cluster.server,
    ca,
    tlsServerName: cluster.tlsServerName,
    insecureSkipTlsVerify: cluster.insecureSkipTlsVerify,
    ...proxyFor(cluster, clusterFile?.source ?? "", options.root, env),
    ...stored(),
    isAttended: plugin?.isAttended,
    refresh: changes ? cached(async (refused) => ({ ...stored(), ...(await plugin?.refresh(refused)) })) : undefined,
    headers: impersonated
      ? { "impersonate-user": impersonated, "impersonate-group": listAt(raw, "as-groups").map(String) }
      : undefined,
  };
  return { connection, namespace: context.namespace, context: context.name };
}

/** The cluster details that a plugin with `provideClusterInfo` receives. */
function clusterInfo(cluster: ClusterEntry, ca: string | undefined, file: ConfigFile | undefined): Mapping {
  return {
    server: cluster.server,
    "tls-server-name": cluster.tlsServerName,
    "insecure-skip-tls-verify": cluster.insecureSkipTlsVerify || undefined,
    "certificate-authority-data": ca && Buffer.from(ca).toString("base64"),
    "proxy-url": cluster.proxyUrl,
    config: entryOf(entryOf(file?.raw, "cluster", cluster.name), "extension", "client.authentication.k8s.io/exec"),
  };
}

/** Caches credentials for a minute, or until the server rejects them. */
function cached(load: Refresh): Refresh {
  let last: { credentials: Promise<Credentials>; until: number } | undefined;
  return (refused) => {
    if (last && !refused && performance.now() < last.until) return last.credentials;
    const credentials = load(refused);
    last = { credentials, until: performance.now() + MINUTE };
    credentials.catch(() => {
      last = undefined;
    });
    return credentials;
  };
}
