// Fetches the certificate that each server really presents, and adds it to the graph for the usual checks.

import { formatTime } from "../../../core/base/duration.ts";
import { InputError, messageOf } from "../../../core/base/errors.ts";
import { formatServer, parseServer, serverPrefix, verifiedName } from "../../../core/kubeconfig/read.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { faultsBetween, linkFaults } from "../../../core/trust/links.ts";
import { allOf, type Bundle, type Credential, find, type Link, withMaterials } from "../../../core/trust/model.ts";
import { type Certificates, formatCertificates } from "../../../core/x509/certificate.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { type Dial, handshake, verifiedStatusOf } from "../../../system/host/handshake.ts";
import { readHostStore } from "../../../system/host/host-store.ts";
import { proxyFor } from "../../../system/host/route.ts";
import type { ProxyRoute } from "../../../system/host/tunnel.ts";
import type { Client } from "../../../system/layouts/clients.ts";
import { remoteCredential, withLink } from "../../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { commandLineOf, podOf } from "../../../system/layouts/machine.ts";
import { type Server, serversOf } from "../../../system/layouts/servers.ts";
import { flagOf, httpsUrls, pathOnNode } from "../../../system/layouts/static-pod.ts";
import { isFromThisNode } from "../../../system/node/health.ts";
import { LOOPBACK, readLoopback } from "../../../system/node/loopback.ts";
import { type Diagnosis, type Examination, HOST_STORE } from "../examination.ts";
import { command, isOurs, kubeletFix, newKubeconfigFix, renewFix } from "../fixes.ts";
import { checkJoining } from "./joining.ts";
import { checkLoopback } from "./lifetimes.ts";
import { checkProcesses, downComponent } from "./processes.ts";

/** A connection that a client of this node makes. */
interface Route {
  readonly link: Omit<Link, "credential">;
  readonly dial: Dial;
  readonly client?: Client;
}

type Answer = Certificates | string;

export interface LiveResult {
  /** The graph, with the links as the handshakes showed them. */
  readonly node: NodeGraph;
  readonly diagnoses: readonly Diagnosis[];
  readonly unchecked: readonly Unchecked[];
  /** What was seen, and is no fault. */
  readonly notes: readonly string[];
}

export async function probeServers(exam: Examination, timeout: number): Promise<LiveResult> {
  const notes: string[] = [];
  const unchecked: Unchecked[] = [];
  const diagnoses: Diagnosis[] = [];
  const [servers, routes] = [serversOf(exam.node), [...clientRoutes(exam, unchecked), ...etcdRoutes(exam.node)]];
  const ask = ({ dial }: Route | Server): Promise<Answer> => handshake({ ...dial, timeout }).catch(messageOf);
  const [own, answers] = await Promise.all([Promise.all(servers.map(ask)), Promise.all(routes.map(ask))]);

  const stale = new Set<string>();
  for (const [index, server] of servers.entries()) {
    const answer = own[index] ?? "";
    if (typeof answer === "string") diagnoses.push(unreachableServer(exam, server, answer));
    else if (answer[0].equals(server.credential.certificate)) continue;
    else if (exam.node.files.root !== "/" && !isFromThisNode(exam.node, answer)) {
      unchecked.push({
        subject: server.consumer,
        reason: `port ${server.dial.port} is served by a different cluster from the one under --root`,
      });
    } else {
      stale.add(answer[0].fingerprint);
      diagnoses.push(staleServer(exam, server, answer));
    }
  }

  diagnoses.push(...(await checkProcesses(exam, diagnoses)), ...(await checkJoining(exam, timeout, unchecked)));

  const loopback = await readLoopback(exam.node, timeout);
  if (loopback) {
    notes.push(
      `${LOOPBACK}, in the API server's memory, expires at ${formatTime(loopback.notAfter)}; a restart renews it`,
    );
    diagnoses.push(...checkLoopback(exam, loopback));
  }

  let { node } = exam;
  if (routes.some(({ link }) => link.bundle === HOST_STORE)) {
    const certificates = readHostStore(node.files).flatMap((file) => file.certificates);
    node = withMaterials(node, [{ kind: "bundle", name: HOST_STORE, location: { path: HOST_STORE }, certificates }]);
  }
  const asked: Promise<Diagnosis[]>[] = [];
  for (const [index, route] of routes.entries()) {
    const answer = answers[index] ?? "";
    if (typeof answer === "string") {
      diagnoses.push(unreachableRoute(exam, route, answer));
      continue;
    }
    if (stale.has(answer[0].fingerprint) || route.client?.cluster.insecureSkipTlsVerify) continue;
    const { host, port, serverName = host } = route.dial;
    const source = `${formatServer({ host, port })}${serverName === host ? "" : ` as ${serverName}`}`;
    const sent = remoteCredential({ source, certificates: answer });
    const known = allOf(exam.node, "credential").find(({ certificate }) => certificate.equals(answer[0]));
    const credential = known?.chain.length === sent.chain.length ? known : sent;
    node = withLink(node, route.link, credential);
    if (linkFaults(node, { ...route.link, credential: credential.name }, exam.now).length === 0) {
      asked.push(checkAccepted({ ...exam, node }, route, timeout));
    }
  }
  return { node, diagnoses: [...diagnoses, ...(await Promise.all(asked)).flat()], unchecked, notes };
}

/** A node's processes follow the proxy-url of their kubeconfigs, but they do not have this shell's environment. */
function routeOf(node: NodeGraph, { cluster, path, bundle }: Client, lone: boolean): ProxyRoute {
  const trusted: Bundle | undefined = find(node, "bundle", bundle);
  const { proxy, whyDirect } = proxyFor(cluster, path, node.files.root, lone ? process.env : {});
  const { tlsServerName, insecureSkipTlsVerify } = cluster;
  return {
    proxy,
    whyDirect,
    ca: proxy && trusted && formatCertificates(trusted.certificates),
    tlsServerName,
    insecureSkipTlsVerify,
  };
}

function clientRoutes({ node, lone }: Examination, unchecked: Unchecked[]): Route[] {
  return node.clients.flatMap((client): Route[] => {
    const { cluster, path } = client;
    try {
      const name = verifiedName(cluster);
      const bundle = client.bundle ?? HOST_STORE;
      const link = { presenter: "kube-apiserver", verifier: client.consumer ?? client.name, bundle, name };
      const dial = { ...parseServer(cluster.server), serverName: name, via: routeOf(node, client, lone) };
      return [{ link: { ...link, usage: "server" }, dial, client }];
    } catch (error) {
      if (lone || !(error instanceof InputError)) throw error;
      unchecked.push({ subject: path, reason: `its server was not contacted: ${error.message}` });
      return [];
    }
  });
}

/**
 * The routes from the API server to each etcd server, and from etcd to each peer. etcd completes no handshake without a
 * client certificate.
 */
function etcdRoutes(node: NodeGraph): Route[] {
  const kinds = [
    ["kube-apiserver", "etcd-servers", "etcd-cafile", node.roles.etcdClient],
    ["etcd", "initial-cluster", "peer-trusted-ca-file", node.roles.etcdPeer],
  ] as const;
  return kinds.flatMap(([verifier, urls, caFlag, credential]) => {
    const pod = podOf(node, verifier);
    const process = commandLineOf(node, verifier);
    const caFile = pod ? pathOnNode(pod, flagOf(pod, caFlag) ?? "") : flagOf(process, caFlag);
    const bundle = allOf(node, "bundle").find(({ location }) => location.path === caFile);
    if (!bundle) return [];
    return httpsUrls(flagOf(process, urls)?.replace(/(^|,)[^,=]*=/g, "$1")).map((url): Route => {
      const endpoint = parseServer(url.href);
      return {
        link: { presenter: "etcd", verifier, bundle: bundle.name, usage: "server", name: endpoint.host },
        dial: { ...endpoint, credential: find(node, "credential", credential) },
      };
    });
  });
}

function unreachableServer(exam: Examination, { consumer }: Server, cause: string): Diagnosis {
  return downComponent(exam, "unreachable", consumer, `${consumer} does not answer: ${cause}`);
}

/** On a node, many clients dial one address, so their failures share a subject and merge into one finding. */
function unreachableRoute({ lone }: Examination, { link, dial, client }: Route, message: string): Diagnosis {
  // --initial-cluster goes on listing a member that has since been removed.
  const severity = link.verifier === "etcd" ? "warning" : "error";
  const subject = lone && client ? client.path : formatServer(dial);
  const fix = "check that this address is right, and that the server and any load balancer in front of it are running";
  return { code: "unreachable", severity, subject, message, fix, links: [{ ...link, credential: subject }] };
}

function staleServer(
  exam: Examination,
  { consumer, credential }: Server,
  [certificate, ...chain]: Certificates,
): Diagnosis {
  const { node, now } = exam;
  const served = { ...credential, certificate, chain, key: undefined };
  const [fault] = node.links
    .filter((link) => link.credential === credential.name)
    .flatMap((link) => faultsBetween(link, served, node.materials.get(link.bundle), now));
  const age = certificate.notBefore <= credential.certificate.notBefore ? "an older" : "another";
  const state = fault ? `which is refused: ${fault.message}` : `which expires at ${formatTime(certificate.notAfter)}`;
  return {
    code: "stale-in-memory",
    severity: fault ? "error" : "warning",
    subject: credential.location.path,
    message: `${consumer} serves ${age} certificate than the one in ${credential.location.path}, ${state}`,
    fix: command(exam, "restart", consumer),
  };
}

/** Checks that the API server accepts the credential. It is sent only to a server that has been verified. */
async function checkAccepted(exam: Examination, { link, dial, client }: Route, timeout: number): Promise<Diagnosis[]> {
  const { node, now } = exam;
  const credential = find(node, "credential", client?.credential);
  const usable = credential?.key && credential.certificate.matchesKey(credential.key) ? credential : undefined;
  if (!client || !(usable || client.token)) return [];
  // A fault that is visible in the files is reported by the link check, with its cause.
  const own = node.links.filter((each) => each.credential === credential?.name);
  if (own.some((each) => linkFaults(node, each, now).length > 0) || (usable && usable.certificate.notAfter < now))
    return [];

  const roots: Bundle["certificates"] = find(node, "bundle", link.bundle)?.certificates ?? [];
  const accepts = ([leaf, ...intermediates]: Certificates): boolean =>
    verifyChain(leaf, { intermediates, roots, usage: "server", name: link.name, now }).faults.length === 0;
  const path = `${serverPrefix(client.cluster.server)}/api`;
  try {
    if ((await verifiedStatusOf({ ...dial, credential: usable, timeout }, path, client.token, accepts)) !== 401)
      return [];
  } catch (error) {
    return [unreachableRoute(exam, { link, dial, client }, messageOf(error))];
  }
  const what = usable ? `certificate "${usable.certificate.subject}" from "${usable.certificate.issuer}"` : "token";
  return [
    {
      code: "unauthorized",
      severity: "error",
      subject: client.path,
      message: `the API server is trusted, but refuses the ${what} of ${usable?.location.path ?? client.path}`,
      // If a link exists, the files say that the credential is accepted, so the API server has not loaded them.
      fix:
        own.length > 0
          ? `${command(exam, "restart", "kube-apiserver")} # behind a load balancer, also run doctor on the other nodes`
          : refusedFix(exam, client, usable),
    },
  ];
}

function refusedFix(exam: Examination, { consumer }: Client, credential: Credential | undefined): string {
  if (!credential || exam.lone) return newKubeconfigFix(exam);
  // A renewal would authenticate with the very certificate that is refused.
  return consumer === "kubelet" && isOurs(exam) ? kubeletFix(exam) : renewFix(exam, credential);
}
