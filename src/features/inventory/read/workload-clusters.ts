// Checks what Cluster API's Secrets can't show: the server of a kubeconfig, and the pauses that kubetrust has set.

import { KubetrustError } from "../../../core/base/errors.ts";
import type { Finding, Unchecked } from "../../../core/trust/findings.ts";
import { formatCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { handshake } from "../../../system/host/handshake.ts";
import { proxyFor } from "../../../system/host/route.ts";
import type { ProxyRoute } from "../../../system/host/tunnel.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { ClusterObjects, type Served, titleOf } from "../../../system/kube/cluster-api/objects.ts";
import { claimOn, isPaused, resumeCommand } from "../../../system/kube/cluster-api/pause.ts";
import { secretOf } from "../../../system/kube/cluster-api/secrets.ts";
import { describeObject, SECRETS } from "../../../system/kube/resources.ts";
import { certificatesAt, endpointAt, isIssuedBy } from "../graph/anchors.ts";
import type { ClusterGraph, KubeconfigContext } from "../graph/model.ts";
import type { Judging } from "../judge/problems.ts";

export interface Probing extends Judging {
  readonly live?: boolean | undefined;
  readonly timeout: number;
}

export interface Probed {
  readonly findings: Finding[];
  readonly unchecked: Unchecked[];
}

export async function probeWorkloadClusters(client: ApiClient, graph: ClusterGraph, options: Probing): Promise<Probed> {
  const probed: Probed = { findings: [], unchecked: [] };
  async function attempt(subject: string, check: () => Promise<Finding[]>): Promise<void> {
    try {
      probed.findings.push(...(await check()));
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      probed.unchecked.push({ subject, reason: error.message });
    }
  }
  for (const { cluster } of graph.clusterApi.filter(({ purpose }) => purpose === "ca")) {
    const objects = new ClusterObjects(client, cluster);
    await attempt(`whether ${describeObject({ kind: "Cluster" }, cluster)} is paused`, async () =>
      [await objects.cluster(), await objects.controlPlane()].flatMap((each) => leftPaused(each, options)),
    );
  }
  for (const context of graph.contexts) {
    const subject = `the server of ${context.holder.title}`;
    if (options.live) await attempt(subject, () => checkServer(graph, context, options));
    else probed.unchecked.push({ subject, reason: "--live compares it with what the Secrets hold" });
  }
  return probed;
}

function leftPaused(target: Served, { now, clusterFlags }: Judging): Finding[] {
  const claim = claimOn(target);
  if (!claim || !isPaused(target)) return [];
  const isAbandoned = claim.until !== undefined && claim.until < now;
  return [
    {
      code: "paused-by-rotation",
      severity: isAbandoned ? "error" : "warning",
      subject: titleOf(target),
      message: `a rotation on ${claim.node} has paused it${isAbandoned ? " and was interrupted" : ""}, so no machine of it is made or replaced`,
      fix: `${resumeCommand(target, clusterFlags)} # only if kubetrust rotate-ca --resume can't be run there`,
    },
  ];
}

async function checkServer(graph: ClusterGraph, context: KubeconfigContext, options: Probing): Promise<Finding[]> {
  const { holder, server, bundle } = context;
  const [endpoint, roots] = [endpointAt(server), certificatesAt(graph, bundle)];
  if (!endpoint || roots.length === 0) throw new KubetrustError("it lacks an https address or embedded CAs");
  const via: ProxyRoute = { ...proxyFor({ server }, holder.title), ca: formatCertificates(roots) };
  const [leaf, ...intermediates] = await handshake({ ...endpoint, timeout: options.timeout, via });
  const { faults } = verifyChain(leaf, { intermediates, roots, usage: "server", now: options.now });
  const findings = faults.map(({ code, message }): Finding => {
    const fix =
      "on a control-plane node of that cluster, run: kubetrust doctor --live; if it finds no fault, store its CA here";
    return { code, severity: "error", subject: holder.title, message: `it does not accept ${server}: ${message}`, fix };
  });
  const cluster = graph.clusterApi.find((each) => each.holder.title === holder.title)?.cluster;
  const ca = cluster && graph.pairs.get(describeObject(SECRETS, secretOf(cluster, "ca")));
  // A cross-signed CA would hide the difference from a client, but a new machine signs with what the Secret holds.
  if (
    ca &&
    detailsOf(leaf).commonName === "kube-apiserver" &&
    !ca.certificates.some((each) => isIssuedBy(leaf, each))
  ) {
    findings.push({
      code: "unknown-authority",
      severity: "error",
      subject: ca.holder.title,
      message: `it lacks "${leaf.issuer}", which signs for ${server}, so no new machine can join`,
      fix: "if a rotation is under way there, resume it with --management-kubeconfig; otherwise store that cluster's ca.crt and ca.key in it",
    });
  }
  return findings;
}
