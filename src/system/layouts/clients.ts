// Reads kubeconfigs into the graph, with their links to the machine's API server.

import { InputError } from "../../core/base/errors.ts";
import { decodeBase64, decodeText } from "../../core/base/text.ts";
import type { ClusterEntry, UserEntry } from "../../core/kubeconfig/read.ts";
import { parseKubeconfig, selectContext, verifiedName } from "../../core/kubeconfig/read.ts";
import type { Credential } from "../../core/trust/model.ts";
import type { Roles } from "../../core/trust/roles.ts";
import { parseCertificates } from "../../core/x509/certificate.ts";
import type { ApiServer } from "./api-server.ts";
import { servingCredential } from "./api-server.ts";
import type { PemSource } from "./reader.ts";
import { type GraphReader, sourceOf } from "./reader.ts";

/** One context of a kubeconfig on the node. `bundle` and `credential` are names of materials. */
export interface Client {
  /** The layout's name for the file, such as `admin.conf`, or the path of a user's copy. */
  readonly name: string;
  readonly path: string;
  /** The process that reads it, if any. */
  readonly consumer: string | undefined;
  readonly cluster: ClusterEntry;
  readonly bundle: string | undefined;
  readonly credential: string | undefined;
  readonly token?: string | undefined;
}

/** What the kubeconfig readers need to know about a machine. */
export interface ClientSite {
  readonly reader: GraphReader;
  readonly roles: Roles;
  /** Maps a path in a kubeconfig to the file's actual location, which `--cert-dir` may change. */
  moved(path: string): string;
  /** The name of the material in this file. */
  nameOf(path: string): string;
}

interface KubeconfigContext {
  readonly name: string;
  readonly path: string;
  readonly consumer?: string | undefined;
  readonly cluster: ClusterEntry;
  readonly user: UserEntry | undefined;
}

export function readContext(
  site: ClientSite,
  name: string,
  path: string,
  consumer?: string,
): KubeconfigContext | undefined {
  const selected = site.reader.parse(name, { path }, (bytes) =>
    selectContext(parseKubeconfig(decodeText(bytes), path)),
  );
  return selected && { name, path, consumer, ...selected };
}

export function linkClient(
  site: ClientSite,
  apiServer: ApiServer | undefined,
  context: KubeconfigContext,
  credentialName: string,
  extra?: Partial<Credential>,
): Client {
  const { reader } = site;
  const { name, path, consumer, cluster, user } = context;
  const moved = (source: PemSource): PemSource => (source.embedded ? source : { path: site.moved(source.path) });
  const trusted =
    cluster.authorities && moved(sourceOf(cluster.authorities, "certificate-authority", path, cluster.name));
  const bundle = trusted && reader.bundle(trusted.embedded ? `${name}:ca` : site.nameOf(trusted.path), trusted);
  let credential: string | undefined;
  if (user?.certificate) {
    const source = moved(sourceOf(user.certificate, "client-certificate", path, user.name));
    const keySource = moved(sourceOf(user.key ?? { data: "" }, "client-key", path, user.name));
    credential = reader.credential(credentialName, source, keySource, site.roles.clientCa, extra);
  }
  for (const material of [bundle, credential]) if (consumer && material) reader.reads(consumer, material, "restart");

  const [api, client] = ["kube-apiserver", consumer ?? name];
  const host = reader.attempt(name, { path }, () => verifiedName(cluster));
  if (apiServer && bundle && host && !cluster.insecureSkipTlsVerify) {
    reader.link({
      presenter: api,
      credential: servingCredential(apiServer, host),
      verifier: client,
      bundle,
      usage: "server",
      name: host,
    });
  }
  if (apiServer?.clientCa && credential) {
    reader.link({ presenter: client, credential, verifier: api, bundle: apiServer.clientCa, usage: "client" });
  }
  return { name, path, consumer, cluster, bundle, credential };
}

/** One context of any kubeconfig, with its token. */
export function readStandaloneClient(site: ClientSite, path: string, contextName: string | undefined): Client {
  const text = site.reader.files.readText(path);
  if (text === undefined) throw new InputError(`${path} does not exist`);
  const selected = selectContext(parseKubeconfig(text, path), contextName);
  const client = linkClient(site, undefined, { name: path, path, ...selected }, path, { renewer: "external" });
  return { ...client, token: selected.user?.token };
}

/**
 * The contexts of a user's kubeconfig that hold a copy of the administrator's credential, current or earlier.
 * Every cluster's administrator has the same subject, so the CA's signature decides.
 */
export function readAdminCopies(site: ClientSite, apiServer: ApiServer | undefined, typed: string): Client[] {
  const { files, materials } = site.reader;
  const path = files.nodePath(typed);
  const text = files.readText(path);
  if (text === undefined)
    throw new InputError(`${path} does not exist${files.root === "/" ? "" : ` under ${files.root}`}`);
  const [admin, trusted] = [materials.get(site.roles.admin ?? ""), materials.get(apiServer?.clientCa ?? "")];
  if (admin?.kind !== "credential" || trusted?.kind !== "bundle")
    throw new InputError(`this node has no ${site.roles.admin ?? "administrator's kubeconfig"} to update ${path} from`);
  if (files.realPath(path) === files.realPath(admin.location.path)) return [];

  const config = parseKubeconfig(text, path);
  const isCopy = ({ certificate: field }: UserEntry): boolean => {
    if (!field || !("data" in field)) return false;
    try {
      const [certificate] = site.reader.withPreviews(parseCertificates(decodeBase64(field.data, path), path));
      return (
        certificate.subject === admin.certificate.subject &&
        trusted.certificates.some((ca) => certificate.isSignedBy(ca))
      );
    } catch {
      // An entry that can't be parsed may belong to another cluster, so it is skipped.
      return false;
    }
  };
  const contexts = config.contexts.flatMap((context) => {
    const user = config.users.find((each) => each.name === context.user);
    const cluster = config.clusters.find((each) => each.name === context.cluster);
    return user && cluster && isCopy(user) ? [{ user, cluster, context }] : [];
  });
  if (contexts.length === 0) {
    throw new InputError(`no context of ${path} embeds a copy of this cluster's ${admin.name}`, {
      fix: `copy ${admin.location.path} there once, or merge it in with: kubectl config view --flatten`,
    });
  }
  return contexts.map(({ user, cluster, context }) => {
    const name = contexts.length > 1 ? `${path}#${context.name}` : path;
    return linkClient(site, apiServer, { name, path, cluster, user }, name, { copyOf: admin.name });
  });
}
