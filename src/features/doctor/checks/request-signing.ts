// Finds a cluster in which nobody signs CertificateSigningRequests. Nothing fails until a node joins or a kubelet renews.
import { formatDuration, MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { count } from "../../../core/base/text.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { SIGNER_NAMES } from "../../../core/trust/signer-names.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { REQUESTS } from "../../../system/kube/kubelet-csr.ts";
import { liveHolderOf } from "../../../system/kube/lease.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { agentSigners, unservedSigners } from "../../../system/node/request-signing.ts";
import { isAgentAnnounced, SIGNING_LEASE } from "../../../system/node/signing-agent.ts";
import { CONTROLLER_MANAGER } from "../../../system/node/signing-duration.ts";
import { approvedAt, type CertificateSigningRequest, isWaiting } from "../../kubelets/plan/requests.ts";
import type { Diagnosis, Examination } from "../examination.ts";

/** This is well over the time in which another agent or controller-manager takes over. */
const PATIENCE = MINUTE;
const SUBJECT = "CertificateSigningRequests";

export interface SigningResult {
  readonly diagnoses: readonly Diagnosis[];
  readonly unchecked: readonly Unchecked[];
}

const unchecked = (reason: string): SigningResult => ({
  diagnoses: [],
  unchecked: [{ subject: `who signs ${SUBJECT}`, reason }],
});

/** It looks only where this node's controller-manager does not sign. */
export async function examineRequestSigning(exam: Examination, timeout: number): Promise<SigningResult> {
  const { node } = exam;
  const isConcerned = !exam.lone && !node.isDetached && !node.custody && node.pods.has(CONTROLLER_MANAGER);
  if (!isConcerned || unservedSigners(node).length === 0) return { diagnoses: [], unchecked: [] };
  if (!exam.isLive)
    return unchecked(`this node's ${CONTROLLER_MANAGER} does not sign them; add --live to look for an agent that does`);
  try {
    const client = nodeClient(node, "administrator", { timeout });
    return await askCluster(exam, client).finally(() => client.close());
  } catch (error) {
    if (error instanceof KubetrustError) return unchecked(error.message);
    throw error;
  }
}

async function askCluster({ node, now }: Examination, client: ApiClient): Promise<SigningResult> {
  const holder = await liveHolderOf(client, SIGNING_LEASE);
  const hasAgent = holder !== undefined || (agentSigners(node).length > 0 && isAgentAnnounced(node));
  const waits: number[] = [];
  for await (const { items } of client.pages<CertificateSigningRequest>(REQUESTS)) {
    const waiting = items.filter((request) => isWaiting(request, Object.values(SIGNER_NAMES)));
    const ages = waiting.map((request) => (client.serverTime() ?? now).getTime() - approvedAt(request));
    waits.push(...ages.filter((age) => age > PATIENCE));
  }
  const finding = (message: string, fix: string): SigningResult => ({
    diagnoses: [{ code: "no-request-signer", severity: "error", subject: SUBJECT, message, fix }],
    unchecked: [],
  });
  const start =
    "run the agent on a control-plane node, with access to the CA's key: kubetrust schedule --ca-key ca=URI";
  const consequence = "so no node can join and no kubelet can renew its certificate";
  if (waits.length > 0) {
    const longest = formatDuration(waits.reduce((a, b) => Math.max(a, b)));
    return finding(
      `nothing has signed ${count(waits.length, "approved request")} for up to ${longest}, ${consequence}`,
      hasAgent ? `the log of the agent of ${holder ?? "this node"} says why its signer fails` : start,
    );
  }
  if (hasAgent) return { diagnoses: [], unchecked: [] };
  return agentSigners(node).length > 0
    ? finding(
        `the CA's key is in a signer, and no agent signs in place of ${CONTROLLER_MANAGER}, ${consequence}`,
        start,
      )
    : unchecked(
        `neither this node's ${CONTROLLER_MANAGER} nor an agent signs them, and no request is waiting to show whether another signer does`,
      );
}
