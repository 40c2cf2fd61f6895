// Judges kubelets by what they present, as an API server would.

import { formatTime } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { handshake } from "../../../system/host/handshake.ts";
import { dialledAddress, type ServingNode } from "../plan/serving/nodes.ts";

/** How many nodes are dialled, read or written at once. */
export const CONCURRENCY: number = 16;

export interface KubeletFault {
  readonly message: string;
  /** False if the kubelet showed no certificate. */
  readonly hasCertificate: boolean;
}

/** Why a serving certificate does not verify for one of these names and addresses. */
export function certificateFault(
  [leaf, ...intermediates]: readonly [Certificate, ...Certificate[]],
  roots: readonly Certificate[],
  hosts: readonly string[],
): string | undefined {
  const now: Date = new Date();
  const names: readonly (string | undefined)[] = hosts.length > 0 ? hosts : [undefined];
  const [fault] = names.flatMap(
    (name) => verifyChain(leaf, { intermediates, roots, usage: "server", name, now }).faults,
  );
  if (fault?.code !== "expired" && fault?.code !== "not-yet-valid") return fault?.message;
  // A report is written whenever its words change, so they must not say how long ago something was.
  const { subject, notBefore, notAfter } = fault.certificate;
  return `"${subject}" is valid only from ${formatTime(notBefore)} to ${formatTime(notAfter)}`;
}

export async function servingFault(
  endpoint: Endpoint,
  roots: readonly Certificate[],
  hosts: readonly string[],
): Promise<KubeletFault | undefined> {
  try {
    const message: string | undefined = certificateFault(await handshake(endpoint), roots, hosts);
    return message === undefined ? undefined : { message, hasCertificate: true };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { message: error.message, hasCertificate: false };
  }
}

/** Dials a kubelet where an API server with these `--kubelet-preferred-address-types` does. */
export async function dialledFault(
  node: ServingNode,
  addressTypes: readonly string[],
  roots: readonly Certificate[],
): Promise<KubeletFault | undefined> {
  const [host, { port }] = [dialledAddress(node, addressTypes), node];
  if (host && port > 0 && port < 65_536) return await servingFault({ host, port }, roots, [host]);
  return {
    message: `its Node has no usable port and address of type ${addressTypes.join(", ")}`,
    hasCertificate: false,
  };
}

/** The path at which an API server asks a kubelet for its health, over the connection that `kubectl logs` uses. */
export function proxyPath(node: string): string {
  return `/api/v1/nodes/${encodeURIComponent(node)}/proxy/healthz`;
}
