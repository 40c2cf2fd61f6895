import { join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { decodeBase64, decodeText } from "../../../core/base/text.ts";
import {
  type ClusterEntry,
  parseKubeconfig,
  selectContext,
  type UserEntry,
  verifiedName,
} from "../../../core/kubeconfig/read.ts";
import type { Credential } from "../../../core/trust/model.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import { type Source, sourceOf } from "../reader.ts";
import { reloadRule } from "../reload.ts";
import { type ApiServer, servingCredential } from "./control-plane.ts";
import { KUBECONFIGS, KUBERNETES_DIR } from "./names.ts";
import type { Site } from "./site.ts";

/** One context of a kubeconfig on the node. `bundle` and `credential` are names of materials. */
export interface Client {
  /** kubeadm's name for the file, such as `admin.conf`, or the path of a user's copy. */
  readonly name: string;
  readonly path: string;
  /** The process that reads it, if any. */
  readonly consumer: string | undefined;
  readonly cluster: ClusterEntry;
  readonly bundle: string | undefined;
  readonly credential: string | undefined;
  readonly token?: string | undefined;
}

interface Context {
  readonly name: string;
  readonly path: string;
  readonly consumer?: string | undefined;
  readonly cluster: ClusterEntry;
  readonly user: UserEntry | undefined;
}

function readContext(site: Site, name: string, path: string, consumer?: string): Context | undefined {
  const selected = site.reader.parse(name, { path }, (bytes) =>
    selectContext(parseKubeconfig(decodeText(bytes), path)),
  );
  return selected && { name, path, consumer, ...selected };
}

function linkClient(
  site: Site,
  apiServer: ApiServer | undefined,
  context: Context,
  credentialName: string,
  extra?: Partial<Credential>,
): Client {
  const { reader } = site;
  const { name, path, consumer, cluster, user } = context;
  const moved = (source: Source): Source => (source.embedded ? source : { path: site.moved(source.path) });
  const trusted =
    cluster.authorities && moved(sourceOf(cluster.authorities, "certificate-authority", path, cluster.name));
  const bundle = trusted && reader.bundle(trusted.embedded ? `${name}:ca` : site.nameOf(trusted.path), trusted);
  let credential: string | undefined;
  if (user?.certificate) {
    const source = moved(sourceOf(user.certificate, "client-certificate", path, user.name));
    const keySource = moved(sourceOf(user.key ?? { data: "" }, "client-key", path, user.name));
    credential = reader.credential(credentialName, source, keySource, "ca", extra);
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

/** kubeadm's kubeconfigs for the administrators, the controller-manager and the scheduler. */
export function readControlPlaneClients(site: Site, apiServer: ApiServer | undefined): Client[] {
  return Object.entries(KUBECONFIGS).flatMap(([name, component]) => {
    const named = component && site.fileOf(component, "kubeconfig");
    const path = named ?? join(KUBERNETES_DIR, name);
    const context = named || site.reader.files.exists(path) ? readContext(site, name, path, component) : undefined;
    return context ? [linkClient(site, apiServer, context, name)] : [];
  });
}

/** One context of any kubeconfig, with its token. */
export function readLoneClient(site: Site, path: string, contextName: string | undefined): Client {
  const text = site.reader.files.readText(path);
  if (text === undefined) throw new InputError(`${path} does not exist`);
  const selected = selectContext(parseKubeconfig(text, path), contextName);
  const client = linkClient(site, undefined, { name: path, path, ...selected }, path, { renewer: "external" });
  return { ...client, token: selected.user?.token };
}

/** The kubeconfig with which the kubelet asks for its certificate. Its credential is not the node's to renew. */
export function readBootstrapClient(site: Site, apiServer: ApiServer | undefined): Client[] {
  const [name, path] = ["bootstrap-kubelet.conf", site.kubelet.bootstrapKubeconfig];
  const context = site.reader.files.exists(path) ? readContext(site, name, path, "kubelet") : undefined;
  return context ? [linkClient(site, apiServer, { ...context, user: undefined }, name)] : [];
}

/**
 * The kubelet's kubeconfig and certificates. A certificate that `kubelet.conf` embeds is listed under that name,
 * beside `kubelet-client`, the file that the kubelet rotates.
 */
export function readKubelet(site: Site, apiServer: ApiServer | undefined): Client[] {
  const { reader, kubelet } = site;
  const { files } = reader;
  const rotated: Partial<Credential> = kubelet.rotatesClient ? { renewer: "kubelet" } : {};
  const context = files.exists(kubelet.kubeconfig)
    ? readContext(site, "kubelet.conf", kubelet.kubeconfig, "kubelet")
    : undefined;
  const embeds = context?.user?.certificate !== undefined && "data" in context.user.certificate;
  const isSuperseded = embeds && kubelet.rotatesClient && files.exists(kubelet.currentClient);
  const client =
    context &&
    linkClient(site, apiServer, context, embeds ? "kubelet.conf" : "kubelet-client", {
      ...rotated,
      ...(isSuperseded && { copyOf: "kubelet-client" }),
    });
  if ((embeds || !client?.credential) && kubelet.rotatesClient && files.exists(kubelet.currentClient)) {
    const source = { path: kubelet.currentClient };
    const credential = reader.credential("kubelet-client", source, source, "ca", rotated);
    reader.reads("kubelet", credential, "restart");
    const bundle = apiServer?.clientCa;
    if (bundle) reader.link({ presenter: "kubelet", credential, verifier: "kube-apiserver", bundle, usage: "client" });
  }

  const caFile = kubelet.clientCaFile && site.moved(kubelet.clientCaFile);
  const clientCa = caFile ? reader.bundle(site.nameOf(caFile), { path: caFile }) : apiServer?.clientCa;
  if (clientCa && (context || kubelet.configPath)) reader.reads("kubelet", clientCa, "restart");
  if (clientCa && apiServer?.kubeletClient) {
    reader.link({
      presenter: "kube-apiserver",
      credential: apiServer.kubeletClient,
      verifier: "kubelet",
      bundle: clientCa,
      usage: "client",
      // client-go's poll only ends connections that are open.
      rereads: reloadRule("kubelet-client", site.pods.get("kube-apiserver")?.version) !== "restart",
    });
  }
  if (files.exists(kubelet.servingCertificate)) readKubeletServing(site);
  return client ? [client] : [];
}

function readKubeletServing(site: Site): void {
  const { reader, kubelet } = site;
  const credential = reader.credential(
    "kubelet-serving",
    { path: kubelet.servingCertificate },
    { path: kubelet.servingKey },
    "ca",
  );
  const serving = reader.materials.get(credential);
  if (serving?.kind === "credential") {
    // The kubelet makes a CA for this one certificate, named like host-ca@1700000000, and throws its key away.
    const selfMade = /^CN=.*-ca@\d+$/.test(serving.certificate.issuer) || serving.certificate.isSelfSigned;
    const renewer = kubelet.rotatesServing ? "kubelet" : selfMade ? "nobody" : serving.renewer;
    reader.materials.set(credential, { ...serving, renewer });
  }
  reader.reads("kubelet", credential, "restart");
  const bundle = site.bundleOf("kube-apiserver", "kubelet-certificate-authority", "once");
  if (bundle) reader.link({ presenter: "kubelet", credential, verifier: "kube-apiserver", bundle, usage: "server" });
}

/**
 * The contexts of a user's kubeconfig that hold a copy of `admin.conf`'s credential, current or earlier.
 * Every kubeadm cluster's administrator has the same subject, so the CA's signature decides.
 */
export function readAdminCopies(site: Site, apiServer: ApiServer | undefined, typed: string): Client[] {
  const { files, materials } = site.reader;
  const path = files.nodePath(typed);
  const text = files.readText(path);
  if (text === undefined)
    throw new InputError(`${path} does not exist${files.root === "/" ? "" : ` under ${files.root}`}`);
  const [admin, trusted] = [materials.get("admin.conf"), materials.get(apiServer?.clientCa ?? "")];
  if (admin?.kind !== "credential" || trusted?.kind !== "bundle")
    throw new InputError(`this node has no admin.conf for ${path} to follow`);
  if (files.realPath(path) === files.realPath(admin.location.path)) return [];

  const config = parseKubeconfig(text, path);
  const isCopy = ({ certificate: field }: UserEntry): boolean => {
    if (!field || !("data" in field)) return false;
    try {
      const [certificate] = parseCertificates(decodeBase64(field.data, path), path);
      return (
        certificate.subject === admin.certificate.subject &&
        trusted.certificates.some((ca) => certificate.isSignedBy(ca))
      );
    } catch {
      // Another cluster's entry is not ours to judge.
      return false;
    }
  };
  const contexts = config.contexts.flatMap((context) => {
    const user = config.users.find((each) => each.name === context.user);
    const cluster = config.clusters.find((each) => each.name === context.cluster);
    return user && cluster && isCopy(user) ? [{ user, cluster, context }] : [];
  });
  if (contexts.length === 0) {
    throw new InputError(`no context of ${path} embeds a copy of this cluster's admin.conf`, {
      fix: `copy ${admin.location.path} there once, or merge it in with: kubectl config view --flatten`,
    });
  }
  return contexts.map(({ user, cluster, context }) => {
    const name = contexts.length > 1 ? `${path}#${context.name}` : path;
    return linkClient(site, apiServer, { name, path, cluster, user }, name, { copyOf: "admin.conf" });
  });
}
