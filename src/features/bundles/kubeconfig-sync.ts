// Plans `kubeconfig sync`. It finds the entries that belong to this cluster, and the CAs that each one lacks.
import { InputError } from "../../core/base/errors.ts";
import { suggestion } from "../../core/base/suggest.ts";
import { type ClusterEntry, type PemField, parseKubeconfig, verifiedName } from "../../core/kubeconfig/read.ts";
import { canonicalBundle, distinct, missingFrom } from "../../core/trust/bundle.ts";
import { linkFaults } from "../../core/trust/links.ts";
import { type Bundle, find, withMaterials } from "../../core/trust/model.ts";
import type { Notice, Plan, Step } from "../../core/trust/plan.ts";
import { type ServerTrustInputs, serverTrust } from "../../core/trust/server-trust.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import type { Client } from "../../system/layouts/clients.ts";
import { clusterTrust, isForeign, withServerLink } from "../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { GraphReader, sourceOf } from "../../system/layouts/reader.ts";

export interface SyncRequest {
  /** The paths as the user typed them. An empty list selects the node's own kubeconfigs. */
  readonly paths: readonly string[];
  /** A kubeconfig that is not a file, in place of `paths`. */
  readonly stored?: { readonly source: string; readonly text: string } | undefined;
  /** The cluster entries that the user names. They are used in place of those that can be recognised. */
  readonly entries?: readonly string[] | undefined;
  readonly given: ServerTrustInputs;
  /** Also remove every CA that is not in the set. */
  readonly prune?: boolean | undefined;
}

export interface SyncedEntry {
  readonly path: string;
  readonly entry: string;
  readonly changed: boolean;
  /** The subjects of the CAs that are added and removed. */
  readonly added: readonly string[];
  readonly removed: readonly string[];
}

export interface SyncPlan extends Plan {
  /** The node with the entries and their links, for the plan check. */
  readonly graph: NodeGraph;
  readonly entries: readonly SyncedEntry[];
  /** The CAs that any entry gains. */
  readonly gained: readonly Certificate[];
  readonly warnings: readonly Notice[];
}

/** One cluster of one kubeconfig. */
interface Entry {
  readonly path: string;
  readonly cluster: ClusterEntry;
  /** The node's client that uses this entry, if any. */
  readonly client: Client | undefined;
  readonly trusted: readonly Certificate[];
  /** Why its CA data must be rewritten, whatever it holds. */
  readonly damage: string | undefined;
  /** Whether the entry trusts the cluster's CA, or is used with a client certificate from that CA. */
  readonly isRecognised: boolean;
}

export function planSync(node: NodeGraph, request: SyncRequest): SyncPlan {
  const { files } = node;
  const { given, entries: named, stored } = request;
  const isNodes = request.paths.length === 0 && !stored;
  const trust = clusterTrust(node, given);
  const isGiven = given.clusterCa.length + given.named.length + (given.extra?.length ?? 0) > 0;
  if (isNodes) requireOwnCluster(node, given);
  if (!isGiven && trust.clusterCa.length === 0 && !named) {
    throw new InputError("the cluster's CA is not on this machine", { fix: "give --cluster-ca, --named-cert or --ca" });
  }

  const paths = isNodes ? node.clients.map(({ path }) => path) : request.paths.map((typed) => files.nodePath(typed));
  const distinctPaths = new Map(paths.map((path) => [files.realPath(path), path]));
  const found = (stored ? [stored.source] : [...distinctPaths.values()]).flatMap((path) =>
    choose(path, readEntries(node, path, stored?.text ?? files.readText(path), trust), named),
  );
  const warnings: Notice[] = isNodes ? unreadKubeconfigs(node) : [];
  const entries: SyncedEntry[] = [];
  const materials: Bundle[] = [];
  const gained: Certificate[] = [];
  const readers = new Set<string | undefined>();
  let graph = node;

  for (const entry of found) {
    const { path, cluster, client, trusted, damage } = entry;
    const skipped = skipNotice(entry, named !== undefined);
    if (skipped) {
      warnings.push(skipped);
      continue;
    }
    // An entry that is not known as this node's cluster gains only what the user gave for it.
    const isOwn = entry.isRecognised || client !== undefined || !isGiven;
    const inputs = isOwn ? trust : given;
    const wanted = serverTrust({ ...inputs, clusterCa: inputs.clusterCa.length > 0 ? inputs.clusterCa : trusted });
    const replaces = request.prune || (cluster.authorities !== undefined && trusted.length === 0);
    if (wanted.length === 0 || (replaces && inputs.clusterCa.length === 0)) throw needsClusterCa(entry);
    const certificates = request.prune ? wanted : canonicalBundle([...wanted, ...trusted]);
    const [added, removed] = [missingFrom(trusted, certificates), missingFrom(certificates, trusted)];
    const changed = added.length + removed.length > 0 || damage !== undefined;
    entries.push({ path, entry: cluster.name, changed, added: subjects(added), removed: subjects(removed) });
    if (!changed) continue;
    if (damage) warnings.push({ message: `replacing the CA data of ${path}: ${damage}` });

    const isInGraph = client?.bundle !== undefined && find(node, "bundle", client.bundle)?.location.entry !== undefined;
    const name = isInGraph ? (client.bundle ?? "") : `${path}#${cluster.name}`;
    const bundle: Bundle = { kind: "bundle", name, location: { path, entry: cluster.name }, certificates };
    if (removed.length > 0) graph = withCheckedLink(graph, entry, bundle, given);
    materials.push(bundle);
    gained.push(...added);
    readers.add(client?.consumer);
  }

  const restarts = node.consumers
    .filter(
      ({ name, reloads }) =>
        readers.has(name) || (node.otherPods.has(name) && materials.some((each) => reloads.has(each.name))),
    )
    .map(({ name }): Step => ({ action: "restart", consumer: name, reason: "it does not reload its kubeconfig" }));
  const write: Step = { action: "write", materials, reason: "every client trusts the same CAs" };
  return {
    steps: materials.length > 0 ? [write, ...restarts] : [],
    graph,
    entries,
    gained: distinct(gained),
    warnings,
  };
}

const subjects = (certificates: readonly Certificate[]): string[] => certificates.map(({ subject }) => subject);

function needsClusterCa({ path, cluster }: Entry): InputError {
  return new InputError(`cannot replace the CAs of "${cluster.name}" in ${path} without knowing the cluster's own`, {
    fix: "give it with --cluster-ca",
  });
}

function requireOwnCluster(node: NodeGraph, given: ServerTrustInputs): void {
  if (node.clients.length === 0) {
    const cause = unreadKubeconfigs(node)[0];
    throw new InputError(cause?.message ?? "there is no kubeconfig of a node here", {
      fix: cause?.fix ?? "name the files to sync, or check --root",
    });
  }
  if (!isForeign(node, given)) return;
  throw new InputError("--cluster-ca is not the CA of this node's cluster", {
    fix: "name that cluster's kubeconfigs, or add a CA to this node's with --ca",
  });
}

function unreadKubeconfigs({ damage, clients }: NodeGraph): Notice[] {
  return damage.filter(({ name }) => name.endsWith(".conf") && !clients.some((client) => client.name === name));
}

function readEntries(node: NodeGraph, path: string, text: string | undefined, trust: ServerTrustInputs): Entry[] {
  const { files } = node;
  if (text === undefined) throw new InputError(`${path} does not exist`);
  const { clusters, contexts, users } = parseKubeconfig(text, path);
  // A root above the cluster's CA may be other clusters' too.
  const own = trust.clusterCa.filter(
    (ca, index, all) => index === 0 || !all.some((each) => each !== ca && each.isSignedBy(ca)),
  );
  const read = (field: PemField | undefined, kind: string, entry: string): Pick<Entry, "trusted" | "damage"> => {
    const reader = new GraphReader(files);
    if (field) reader.bundle(kind, sourceOf(field, kind, path, entry));
    const graph = reader.graph([]);
    return { trusted: find(graph, "bundle", kind)?.certificates ?? [], damage: graph.damage[0]?.message };
  };

  return clusters.map((cluster) => {
    const { trusted, damage } = read(cluster.authorities, "certificate-authority", cluster.name);
    const usesOwn = (): boolean =>
      contexts
        .flatMap((context) =>
          context.cluster === cluster.name ? (users.find(({ name }) => name === context.user) ?? []) : [],
        )
        .flatMap((user) => read(user.certificate, "client-certificate", user.name).trusted.slice(0, 1))
        .some((certificate) => own.some((ca) => certificate.isSignedBy(ca)));
    const isRecognised = trusted.some(({ keyId }) => own.some((ca) => ca.keyId === keyId)) || usesOwn();
    const client = node.clients.find(
      (each) => each.cluster.name === cluster.name && files.realPath(each.path) === files.realPath(path),
    );
    return { path, cluster, client, trusted, damage, isRecognised };
  });
}

function choose(path: string, entries: readonly Entry[], named: readonly string[] | undefined): Entry[] {
  const names = entries.map(({ cluster }) => cluster.name);
  const absent = named?.find((name) => !names.includes(name));
  if (absent !== undefined)
    throw new InputError(`${path} has no cluster "${absent}"`, { fix: suggestion(absent, names) });
  if (named) return entries.filter(({ cluster }) => named.includes(cluster.name));
  const recognised = entries.filter(({ isRecognised }) => isRecognised);
  const chosen = recognised.length > 0 ? recognised : entries.filter(({ client }) => client);
  if (chosen.length > 0) return chosen;
  throw new InputError(`no entry of ${path} is known as this cluster's: none holds its CA or a certificate from it`, {
    fix: `give the right --cluster-ca, or name the entry with --entry (${names.join(", ")})`,
  });
}

function skipNotice({ path, cluster }: Entry, isNamed: boolean): Notice | undefined {
  const skipped = `skipped "${cluster.name}" in ${path}`;
  if (cluster.insecureSkipTlsVerify) {
    return {
      message: `${skipped}: kubectl refuses a CA beside insecure-skip-tls-verify`,
      fix: "remove that field first",
    };
  }
  if (cluster.authorities || isNamed) return undefined;
  return {
    message: `${skipped}: it uses the host's trust store, which CA data would turn off`,
    fix: "to give it CA data anyway, name it with --entry",
  };
}

/** A CA is removed only where the plan check can see that the server's certificate does not need it. */
function withCheckedLink(graph: NodeGraph, entry: Entry, bundle: Bundle, { named }: ServerTrustInputs): NodeGraph {
  const { path, cluster, client, trusted } = entry;
  const name = verifiedName(cluster);
  const before = withMaterials(graph, [{ ...bundle, certificates: [...trusted, ...bundle.certificates] }]);
  const after = withServerLink(
    before,
    { verifier: client?.consumer ?? client?.name ?? path, bundle: bundle.name, name },
    named,
  );
  const link = after.links.at(-1);
  // If a certificate fails even with the old CAs, it is not the one that the server presents to this client.
  if (after !== before && link && linkFaults(after, link, new Date()).length === 0) return after;
  throw new InputError(`cannot prune ${path}: the certificate that its server presents for ${name} is not known here`, {
    fix: "give that certificate with --named-cert",
  });
}
