// Gets a kubelet's first serving certificate while the kubelet still serves its old one. A kubelet that starts with
// serverTLSBootstrap and has none fails every handshake until its own request is approved.

import type { KeyObject } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { Certificates } from "../../../core/x509/certificate.ts";
import { generateKey } from "../../../core/x509/key.ts";
import { parseSan } from "../../../core/x509/names.ts";
import { requestKubeletCertificate } from "../../../system/kube/kubelet-csr.ts";
import { servingIdentity } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import type { ServingNode } from "../plan/serving/nodes.ts";
import { certificateFault } from "./handshakes.ts";
import { kubeletRoots } from "./report.ts";

export interface ServingPair {
  readonly certificates: Certificates;
  readonly key: KeyObject;
}

interface Attempt {
  readonly order: string;
  readonly stop: AbortController;
  message: string;
  failure?: { readonly error: unknown };
}

/** The key stays in memory until the kubelet changes over, so a move that is given up leaves none behind. */
export class FirstCertificate {
  #held: (ServingPair & { readonly halfway: number }) | undefined;
  #attempt: Attempt | undefined;

  /** Returns the pair, or what it waits for. The request goes on in the background, so other duties are not held up. */
  obtain(node: NodeGraph, own: ServingNode, order: string, timeout: number): ServingPair | string {
    const held = this.#held;
    if (held && Date.now() < held.halfway && !certificateFault(held.certificates, kubeletRoots(node), own.hosts))
      return held;
    if (this.#attempt?.order !== order || held) {
      this.discard();
      const attempt: Attempt = { order, stop: new AbortController(), message: "requesting a certificate" };
      this.#attempt = attempt;
      this.#request(node, own, attempt, timeout).catch((error: unknown) => {
        attempt.failure = { error };
      });
    }
    if (this.#attempt?.failure) throw this.#attempt.failure.error;
    return this.#attempt?.message ?? "";
  }

  discard(): void {
    this.#attempt?.stop.abort();
    [this.#held, this.#attempt] = [undefined, undefined];
  }

  /** The names are those that the kubelet itself would ask for. With fewer, it would ask again at once. */
  async #request(node: NodeGraph, { name, hosts }: ServingNode, attempt: Attempt, timeout: number): Promise<void> {
    const { signal } = attempt.stop;
    const key: KeyObject = await generateKey("ECDSA-P256");
    const identity = servingIdentity(name, hosts.map(parseSan));
    const progress = (message: string): void => {
      attempt.message = message;
    };
    const client = nodeClient(node, "kubelet");
    const request = { usage: "server", key, identity, timeout, progress, signal } as const;
    const certificates = await requestKubeletCertificate(client, request).finally(() => client.close());
    const fault: string | undefined = certificateFault(certificates, kubeletRoots(node), hosts);
    if (fault) throw new KubetrustError(`no API server would accept the certificate that the cluster issued: ${fault}`);
    if (!signal.aborted)
      this.#held = { certificates, key, halfway: (Date.now() + certificates[0].notAfter.getTime()) / 2 };
  }
}
