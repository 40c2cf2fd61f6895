// Builds the graph that `doctor` examines, and runs the checks over it.

import { SECOND } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { verifiedName } from "../../core/kubeconfig/read.ts";
import { type Distribution, distributionByIssuer } from "../../core/trust/distribution.ts";
import { allOf, type Link } from "../../core/trust/model.ts";
import { type ServerTrustInputs, serverTrust } from "../../core/trust/server-trust.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import { detailsOf } from "../../core/x509/details.ts";
import { readHostStore, type StoreFile } from "../../system/host/host-store.ts";
import { readStandaloneClient } from "../../system/layouts/clients.ts";
import { clusterTrust, distributionOf, withServerLink } from "../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { GraphReader, materialName } from "../../system/layouts/reader.ts";
import { checkDamage, checkModes, checkProxyName, checkSigningFlags } from "./checks/files.ts";
import { checkHorizon, checkOutlives, checkUserCopies } from "./checks/lifetimes.ts";
import { checkCredentials, checkLinks } from "./checks/links.ts";
import { checkRotation } from "./checks/rotation.ts";
import { checkClientTrust, checkCrossSigned, checkDrift, checkInsecure } from "./checks/trust.ts";
import type { Check, Diagnosis, Examination } from "./examination.ts";

/** Findings of the same severity are listed in the order of these checks. */
const CHECKS: readonly Check[] = [
  checkRotation,
  checkDamage,
  checkLinks,
  checkCredentials,
  checkProxyName,
  checkSigningFlags,
  checkClientTrust,
  checkInsecure,
  checkHorizon,
  checkUserCopies,
  checkOutlives,
  checkDrift,
  checkCrossSigned,
  checkModes,
];

export interface ExamineOptions {
  readonly now: Date;
  readonly given?: ServerTrustInputs | undefined;
  readonly trustFlags?: readonly string[] | undefined;
  readonly horizon?: number | undefined;
  readonly distribution?: Distribution | undefined;
  readonly live?: boolean | undefined;
  /** The timeout of each handshake. */
  readonly timeout?: number | undefined;
  /** Examine this file and its server alone. The node then only helps to find the right CA. */
  readonly kubeconfig?: string | undefined;
  readonly context?: string | undefined;
}

export interface DoctorReport {
  readonly graph: NodeGraph;
  readonly diagnoses: readonly Diagnosis[];
  /** What could not be checked. */
  readonly notes: readonly string[];
}

export async function examine(discovered: NodeGraph, options: ExamineOptions): Promise<DoctorReport> {
  const machine = withoutDamagedCertificates(discovered);
  const {
    now,
    horizon,
    given = { clusterCa: [], named: [] },
    trustFlags = [],
    kubeconfig,
    timeout = 5 * SECOND,
  } = options;
  const lone = kubeconfig !== undefined;
  // A lone kubeconfig may belong to another cluster, so the node's CAs are used only if no flag names any.
  const trust = lone && trustFlags.length > 0 ? given : clusterTrust(machine, given);
  let store: StoreFile[] | undefined;
  let exam: Examination = {
    node: lone ? loneGraph(machine, kubeconfig, options.context) : withNamedLinks(machine, given),
    lone,
    now,
    horizon,
    distribution: options.distribution ?? distributionOf(machine),
    trust,
    wanted: knownTrust(trust),
    trustFlags,
    hostStore: () => (store ??= readHostStore(machine.files, true)),
  };
  if (!lone && !options.live) {
    return {
      graph: exam.node,
      diagnoses: merge(CHECKS.flatMap((check) => check(exam))),
      notes: unseenServers(exam.node),
    };
  }
  const { probeServers } = await import("./checks/live.ts");
  const { node, diagnoses, notes } = await probeServers(exam, timeout);
  const seen = allOf(node, "credential").map(({ certificate }) => distributionByIssuer(certificate.issuer));
  exam = {
    ...exam,
    node,
    distribution: options.distribution ?? (lone ? seen.find(Boolean) : undefined) ?? exam.distribution,
  };
  return { graph: node, diagnoses: merge([...CHECKS.flatMap((check) => check(exam)), ...diagnoses]), notes };
}

function loneGraph(machine: NodeGraph, typed: string, context: string | undefined): NodeGraph {
  const { files } = machine;
  const reader = new GraphReader(files);
  const site = {
    reader,
    roles: {},
    moved: (path: string): string => path,
    nameOf: (path: string): string => materialName(machine.certDir, path),
  };
  const client = readStandaloneClient(site, files.nodePath(typed), context);
  const graph = reader.graph([], machine.roles);
  const damage = graph.damage.filter(({ name }) => [client.name, client.bundle, client.credential].includes(name));
  return { ...machine, ...graph, damage, clients: [client], pods: new Map(), apiServer: undefined, signingFlags: [] };
}

/** Discovery does not read extensions. One that is damaged must not end the examination of the other files. */
function withoutDamagedCertificates(node: NodeGraph): NodeGraph {
  const reader = new GraphReader(node.files);
  const sound = [...node.materials].filter(([name, material]) => {
    if (material.kind !== "credential" && material.kind !== "bundle") return true;
    const certificates = material.kind === "bundle" ? material.certificates : [material.certificate, ...material.chain];
    return reader.attempt(name, material.location, () => certificates.map(detailsOf));
  });
  return { ...node, materials: new Map(sound), damage: [...node.damage, ...reader.graph([]).damage] };
}

/** On a worker, only `--named-cert` says which certificates the API server will present to its clients. */
function withNamedLinks(node: NodeGraph, { named }: ServerTrustInputs): NodeGraph {
  if (named.length === 0) return node;
  return node.clients.reduce((graph, { name, consumer, cluster, bundle }) => {
    if (!bundle || node.damage.some((each) => each.name === name)) return graph;
    return withServerLink(graph, { verifier: consumer ?? name, bundle, name: verifiedName(cluster) }, named);
  }, node);
}

/** A named certificate that comes without its CA adds nothing, and does not hide what the others add. */
function knownTrust(trust: ServerTrustInputs): Certificate[] {
  const named = trust.named.filter((each) => {
    try {
      return serverTrust({ ...trust, named: [each] }).length > 0;
    } catch (error) {
      if (error instanceof InputError) return false;
      throw error;
    }
  });
  return serverTrust({ ...trust, named });
}

function unseenServers({ clients, links }: NodeGraph): string[] {
  return clients
    .filter(({ bundle }) => !links.some((link) => link.usage === "server" && link.bundle === bundle))
    .map(({ path }) => `${path} was not checked against its server's certificate; add --live or --named-cert`);
}

/** Merges the diagnoses into one for each cause, whose message begins with the affected clients. */
function merge(diagnoses: readonly Diagnosis[]): Diagnosis[] {
  const merged = new Map<string, Diagnosis>();
  for (const each of diagnoses) {
    const key = JSON.stringify({ ...each, links: undefined });
    merged.set(key, { ...each, links: [...(merged.get(key)?.links ?? []), ...(each.links ?? [])] });
  }
  return [...merged.values()].map((each) => {
    const who = describeParties(each.links ?? []);
    return who ? { ...each, message: `${who}: ${each.message}` } : each;
  });
}

/** Such as `kubelet, admin.conf -> kube-apiserver`: the clients, then the server that they dial. */
function describeParties(links: readonly Link[]): string {
  const clientsOf = new Map<string, Set<string>>();
  for (const { usage, presenter, verifier } of links) {
    const [client, server] = usage === "server" ? [verifier, presenter] : [presenter, verifier];
    clientsOf.set(server, (clientsOf.get(server) ?? new Set()).add(client === server ? `${client} peers` : client));
  }
  return [...clientsOf].map(([server, clients]) => `${[...clients].join(", ")} -> ${server}`).join("; ");
}
