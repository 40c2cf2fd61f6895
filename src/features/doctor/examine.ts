// Builds the graph that `doctor` examines, and runs the checks over it.

import { SECOND } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { verifiedName } from "../../core/kubeconfig/read.ts";
import { type Distribution, distributionByNames } from "../../core/trust/distribution.ts";
import type { Unchecked } from "../../core/trust/findings.ts";
import { allOf, type Link } from "../../core/trust/model.ts";
import { type ServerTrustInputs, serverTrust } from "../../core/trust/server-trust.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import { detailsOf } from "../../core/x509/details.ts";
import { readHostStore, type StoreFile } from "../../system/host/host-store.ts";
import { readStandaloneClient } from "../../system/layouts/clients.ts";
import { clusterTrust, distributionOf, withServerLink } from "../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { GraphReader, materialName } from "../../system/layouts/reader.ts";
import { checkHazards, withOwnProcedures } from "./checks/custody.ts";
import { checkAdminKubeconfig, checkDamage, checkModes } from "./checks/files.ts";
import { checkProxyName, checkSharedCa, checkSigningFlags, checkStartup, checkUnsetFlags } from "./checks/flags.ts";
import { checkKubelet } from "./checks/kubelet.ts";
import { checkHorizon, checkOutlives, checkUserCopies } from "./checks/lifetimes.ts";
import { checkCredentials, checkLinks } from "./checks/links.ts";
import type { LiveResult } from "./checks/live.ts";
import { examineRequestSigning } from "./checks/request-signing.ts";
import { checkRetiring, checkRotation } from "./checks/rotation.ts";
import { checkKeysBesideSigners, checkSignerSecrets, probeSigners } from "./checks/signers.ts";
import { askForRights, checkSubjects } from "./checks/subjects.ts";
import {
  checkClientTrust,
  checkCrossSigned,
  checkDrift,
  checkHostStoreClients,
  checkInsecure,
  checkKeyIdentifiers,
} from "./checks/trust.ts";
import type { Check, Diagnosis, Examination } from "./examination.ts";
import { isOurs } from "./fixes.ts";
import { withRemedies } from "./remedies.ts";
import { withStartupAdvice } from "./still-starting.ts";
import { uncheckedOf } from "./unchecked.ts";

/** Findings of the same severity are listed in the order of these checks. */
const CHECKS: readonly Check[] = [
  checkHazards,
  checkRotation,
  checkUnsetFlags,
  checkDamage,
  checkAdminKubeconfig,
  checkLinks,
  checkHostStoreClients,
  checkCredentials,
  checkKubelet,
  checkSubjects,
  checkProxyName,
  checkSharedCa,
  checkSigningFlags,
  checkClientTrust,
  checkInsecure,
  checkHorizon,
  checkUserCopies,
  checkRetiring,
  checkOutlives,
  checkDrift,
  checkKeyIdentifiers,
  checkCrossSigned,
  checkKeysBesideSigners,
  checkModes,
  checkSignerSecrets,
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
  readonly unchecked: readonly Unchecked[];
  /** What was seen, and is no fault. */
  readonly notes: readonly string[];
}

export async function examine(discovered: NodeGraph, options: ExamineOptions): Promise<DoctorReport> {
  const { timeout = 5 * SECOND } = options;
  const offline = examinationOf(discovered, options);
  let exam = offline;
  let live: LiveResult | undefined;
  if (offline.isLive) {
    const { probeServers } = await import("./checks/live.ts");
    live = await probeServers(offline, timeout);
    const seen = allOf(live.node, "credential").map(({ certificate }) => distributionByNames(certificate));
    const distribution =
      options.distribution ?? (offline.lone ? seen.find(Boolean) : undefined) ?? offline.distribution;
    exam = { ...offline, node: live.node, distribution, granted: await askForRights(offline.node, timeout) };
  }
  const found = diagnose(exam);
  const { granted, hostStore } = exam;
  const diagnoseCopy = (node: NodeGraph): Diagnosis[] =>
    diagnose({ ...examinationOf(node, options), granted, hostStore });
  const seeksCause = isOurs(exam) && found.some(({ severity }) => severity === "error");
  const diagnoses = seeksCause ? withRemedies(exam, discovered, found, diagnoseCopy) : found;
  const signing = await examineRequestSigning({ ...exam, node: offline.node }, timeout);
  const all = withOwnProcedures(exam, [
    ...diagnoses,
    ...(live?.diagnoses ?? []),
    ...signing.diagnoses,
    ...(await probeSigners(offline)),
  ]);
  return {
    graph: exam.node,
    diagnoses: merge(withStartupAdvice(exam, all)),
    unchecked: [...(live?.unchecked ?? []), ...signing.unchecked, ...uncheckedOf(exam)],
    notes: live?.notes ?? [],
  };
}

function examinationOf(discovered: NodeGraph, options: ExamineOptions): Examination {
  const machine = withoutDamagedCertificates(discovered);
  const { now, horizon, given = { clusterCa: [], named: [] }, trustFlags = [], kubeconfig } = options;
  const lone = kubeconfig !== undefined;
  // A lone kubeconfig may belong to another cluster, so the node's CAs are used only if no flag names any.
  const trust = lone && trustFlags.length > 0 ? given : clusterTrust(machine, given);
  let store: StoreFile[] | undefined;
  return {
    node: lone ? loneGraph(machine, kubeconfig, options.context) : withNamedLinks(machine, given),
    lone,
    isLive: lone || (options.live ?? false),
    now,
    horizon,
    distribution: options.distribution ?? distributionOf(machine),
    trust,
    wanted: knownTrust(trust),
    trustFlags,
    hostStore: () => (store ??= readHostStore(machine.files, true)),
  };
}

function diagnose(exam: Examination): Diagnosis[] {
  const found = CHECKS.flatMap((check) => check(exam));
  return [...found, ...checkStartup(exam, found)];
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
  return {
    ...machine,
    ...graph,
    damage,
    clients: [client],
    pods: new Map(),
    unitFlags: undefined,
    apiServer: undefined,
    signingFlags: [],
  };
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
