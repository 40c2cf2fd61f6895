import { HOUR, later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Authority, find } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { publishedCrossSigned } from "../cluster/cross-signed.ts";
import { planChainRepair } from "../node/cross-signed.ts";
import { readRotation } from "../node/state.ts";
import { CLUSTER_CA } from "../plan/targets.ts";

const RETRY = 15 * SECOND;

/** Gives a control-plane node that joined after a rotation the cross-signed CA, which kubeadm does not copy. */
export function crossSignedDuty({ node, log }: DutyContext): Duty {
  /** When to ask the API next, on the monotonic clock. */
  let askAt = 0;

  /** The agent does not depend on the API server, so an outage is not a failure. */
  async function ask(graph: NodeGraph, authority: Authority): Promise<Certificate[] | undefined> {
    try {
      const client = nodeClient(graph, "administrator");
      return await publishedCrossSigned(client, authority).finally(() => client.close());
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      log.debug({ error }, "cannot tell whether the cluster has a cross-signed CA");
      return undefined;
    }
  }

  async function run(): Promise<DutyResult> {
    const { graph } = node;
    const authority = find(graph, "authority", CLUSTER_CA);
    if (!graph.apiServer || !authority || authority.crossSigned || readRotation(node.files)) return {};
    if (performance.now() >= askAt) {
      const published = await ask(graph, authority);
      if (published?.length) {
        const { steps } = await node.change((current) => planChainRepair(current, published, new Date()));
        if (steps.length > 0) log.info({ issuer: published[0]?.issuer }, "took the cross-signed CA from the cluster");
      }
      askAt = performance.now() + (published ? HOUR : RETRY);
    }
    return { next: later(new Date(), askAt - performance.now()) };
  }

  return { name: "cross-signed", run };
}
