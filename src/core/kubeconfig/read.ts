import { InputError } from "../base/errors.ts";
import { suggestion } from "../base/suggest.ts";
import { isPemContent } from "../base/text.ts";
import { isMapping, listAt, parseYaml, stringAt, valueAt } from "../base/yaml.ts";

/** PEM that a kubeconfig embeds (still in base64), or names by a path that may be relative to the kubeconfig. */
export type PemField = { readonly data: string } | { readonly path: string };

export interface ClusterEntry {
  readonly name: string;
  readonly server: string;
  readonly tlsServerName: string | undefined;
  readonly insecureSkipTlsVerify: boolean;
  readonly proxyUrl: string | undefined;
  readonly authorities: PemField | undefined;
}

export interface UserEntry {
  readonly name: string;
  readonly certificate: PemField | undefined;
  readonly key: PemField | undefined;
  readonly token: string | undefined;
}

export interface ContextEntry {
  readonly name: string;
  readonly cluster: string;
  readonly user: string | undefined;
  readonly namespace: string | undefined;
}

/** The parts of a kubeconfig that affect trust. */
export interface Kubeconfig {
  readonly source: string;
  readonly clusters: readonly ClusterEntry[];
  readonly users: readonly UserEntry[];
  readonly contexts: readonly ContextEntry[];
  readonly currentContext: string | undefined;
}

export function parseKubeconfig(text: string, source: string): Kubeconfig {
  const document = parseYaml(text, source);
  const config = document.value;
  const kind = stringAt(config, "kind") ?? "Config";
  if (typeof config === "string" && /^(YXBpVmVyc2lvbj|LS0t|a2luZD|Y2x1c3Rlcn)/.test(config)) {
    throw new InputError(`${source} is base64-encoded, as in a Secret`, { fix: "decode it: base64 -d" });
  }
  if (!isMapping(config) || kind !== "Config" || !["clusters", "users", "contexts"].some((list) => list in config)) {
    throw new InputError(`${source} is not a kubeconfig${kind === "Config" ? "" : `: its kind is ${kind}`}`);
  }

  function entries<T>(list: string, field: string, read: (body: unknown, name: string) => T): T[] {
    const refuse = (path: PropertyKey[], cause: string): InputError =>
      new InputError(`${source}, line ${document.lineOf(path)}: ${cause}`);
    if (!Array.isArray(valueAt(config, list) ?? [])) throw refuse([list], `${list} must be a list`);
    const names = new Set<string>();
    return listAt(config, list).map((entry, index) => {
      const name = nameAt(entry, "name") ?? "";
      if (names.has(name)) throw refuse([list, index], `two ${list} are named "${name}"`);
      names.add(name);
      return read(valueAt(entry, field), name);
    });
  }

  return {
    source,
    clusters: entries("clusters", "cluster", (cluster, name) => ({
      name,
      server: stringAt(cluster, "server") ?? "",
      tlsServerName: stringAt(cluster, "tls-server-name"),
      insecureSkipTlsVerify: valueAt(cluster, "insecure-skip-tls-verify") === true,
      proxyUrl: stringAt(cluster, "proxy-url"),
      authorities: pemField(cluster, "certificate-authority", source),
    })),
    users: entries("users", "user", (user, name) => ({
      name,
      certificate: pemField(user, "client-certificate", source),
      key: pemField(user, "client-key", source),
      token: stringAt(user, "token"),
    })),
    contexts: entries("contexts", "context", (context, name) => ({
      name,
      cluster: nameAt(context, "cluster") ?? "",
      user: nameAt(context, "user"),
      namespace: nameAt(context, "namespace"),
    })),
    currentContext: nameAt(config, "current-context"),
  };
}

/** Reads a name as a string, even if YAML has parsed it as a number. */
export function nameAt(value: unknown, key: string): string | undefined {
  const name = valueAt(value, key);
  return typeof name === "number" ? String(name) : stringAt(value, key);
}

function pemField(entry: unknown, field: string, source: string): PemField | undefined {
  const data = stringAt(entry, `${field}-data`);
  const path = stringAt(entry, field);
  if (data !== undefined) return { data };
  if (path === undefined) return undefined;
  if (!isPemContent(path)) return { path };
  throw new InputError(`${source}: ${field} holds PEM, which belongs under ${field}-data, in base64`);
}

export interface Selection {
  readonly context: ContextEntry;
  readonly cluster: ClusterEntry;
  readonly user: UserEntry | undefined;
}

/** The named context, or else the current one, or else the only one. */
export function selectContext(config: Kubeconfig, name: string | undefined = config.currentContext): Selection {
  const { source, contexts } = config;
  const only = contexts.length === 1 ? contexts[0] : undefined;
  const context = name === undefined ? only : contexts.find((each) => each.name === name);
  if (!context) {
    const names = contexts.map((each) => each.name);
    throw new InputError(`${source} has no ${name === undefined ? "current context" : `context "${name}"`}`, {
      fix: names.length > 0 ? suggestion(name ?? "", names) : undefined,
    });
  }
  const cluster = config.clusters.find((each) => each.name === context.cluster);
  if (!cluster)
    throw new InputError(`${source}: context "${context.name}" names the missing cluster "${context.cluster}"`);
  return { context, cluster, user: config.users.find((each) => each.name === context.user) };
}

export interface Endpoint {
  /** A DNS name or an IP address, without brackets. */
  readonly host: string;
  readonly port: number;
}

/** Where a server URL points. As in kubectl, the scheme may be left out. */
export function parseServer(server: string): Endpoint {
  const url = URL.parse(server.includes("://") ? server.trim() : `https://${server.trim()}`);
  if (url?.protocol !== "https:" || url.hostname === "") {
    const shown = server.replace(/\/\/.*@/, "//");
    throw new InputError(`"${shown}" is not an https URL`, { fix: "write it like https://api.example.com:6443" });
  }
  return { host: url.hostname.replace(/^\[|\]$/g, ""), port: Number(url.port || 443) };
}

/** The path of a server URL, under which a proxy such as Rancher's serves the API. It is usually empty. */
export function serverPrefix(server: string): string {
  return server.trim().replace(/^(https:\/\/)?[^/]*|\/+$/g, "");
}

export function formatServer({ host, port }: Endpoint): string {
  return `https://${host.includes(":") ? `[${host}]` : host}:${port}`;
}

/** The name that a client of this entry checks the serving certificate against. */
export function verifiedName(cluster: ClusterEntry): string {
  return cluster.tlsServerName ?? parseServer(cluster.server).host;
}
