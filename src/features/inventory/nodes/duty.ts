// The agent's duty to publish its node's certificates as a NodeInventory.

import { formatTime, later, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { ApiError } from "../../../system/kube/client.ts";
import { NODES } from "../../../system/kube/resources.ts";
import { nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import type { Duty, DutyContext, DutyResult } from "../../../system/runtime/agent/duty.ts";
import { MAX_PUBLISHED_RECORDS, NODE_INVENTORIES, REPORT_VERSION, reportOf } from "./report.ts";

/** An unchanged report is sent again this often, to show that it is still true. */
const HEARTBEAT = 60 * MINUTE;
/** The records of people's certificates are not watched, so they are read again this often. */
const REREAD = 5 * MINUTE;
const RETRY = 30 * SECOND;

/** The kubelet's identity is used even on a control-plane node, since admission lets it write only this node's report. */
async function publish(graph: NodeGraph, content: string): Promise<void> {
  const client = nodeClient(graph, "kubelet");
  try {
    const name = nodeNameOf(graph);
    const uid = (await client.get(NODES, { name }))?.metadata.uid;
    if (!uid) throw new KubetrustError(`the cluster has no Node ${name}`);
    await client.apply(NODE_INVENTORIES, {
      metadata: labelled({ name, ownerReferences: [{ apiVersion: "v1", kind: "Node", name, uid }] }, "agent"),
      report: { version: REPORT_VERSION, publishedTime: formatTime(client.serverTime() ?? new Date()), content },
    });
  } finally {
    client.close();
  }
}

/** Renewal does not depend on the API server, so a report that can't be sent is a warning, and no failure. */
export function inventoryDuty({ node, log }: DutyContext): Duty {
  /** The times are on the monotonic clock. */
  let sent: { content: string; at: number } | undefined;
  let read: { graph: NodeGraph; until: number } | undefined;
  let lastFault: string | undefined;

  async function run(): Promise<DutyResult> {
    const [{ graph }, now] = [node, performance.now()];
    if (read?.graph !== graph || now >= read.until) {
      read = { graph, until: now + REREAD };
      const content = JSON.stringify(reportOf(graph, MAX_PUBLISHED_RECORDS));
      if (content !== sent?.content || now - sent.at >= HEARTBEAT - REREAD) {
        try {
          await publish(graph, content);
          if (content !== sent?.content) log.info("published this node's inventory");
          [sent, lastFault] = [{ content, at: now }, undefined];
        } catch (error) {
          if (!(error instanceof KubetrustError)) throw error;
          const isUnprepared = error instanceof ApiError && (error.status === 403 || error.status === 404);
          const fix = isUnprepared ? "install the chart with inventory.publish=true" : error.fix;
          if (messageOf(error) !== lastFault) log.warn({ fix }, `cannot publish the inventory: ${error.message}`);
          [read, lastFault] = [{ graph, until: now + RETRY }, messageOf(error)];
        }
      }
    }
    return { next: later(new Date(), read.until - performance.now()) };
  }

  return { name: "inventory", run };
}
