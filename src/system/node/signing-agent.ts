// Finds the agent that signs CertificateSigningRequests, on this node or on another.
import { readFileSync, statSync } from "node:fs";
import { createServer } from "node:net";
import { KubetrustError } from "../../core/base/errors.ts";
import { liveHolderOf } from "../kube/lease.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { nodeClient } from "./api-client.ts";

/** The agent that holds this Lease signs. */
export const SIGNING_LEASE = { namespace: "kube-system", name: "kubetrust-request-signer" } as const;

/** An abstract socket, which vanishes with its process. A folder's inode is the same in a pod that mounts it. */
function agentSocket({ files, certDir }: NodeGraph): string {
  const { dev, ino } = statSync(files.hostPath(certDir), { throwIfNoEntry: false }) ?? {};
  return `kubetrust-agent-${dev}-${ino}.`;
}

/** Lets `findSigningAgent` see that an agent runs on this node, until the returned function is called. */
export function announceAgent(node: NodeGraph): () => void {
  const server = createServer((socket) => socket.destroy());
  // The name is taken if a second agent runs here, and that one's announcement serves.
  server.on("error", () => undefined);
  server.listen(`\0${agentSocket(node)}`).unref();
  return (): void => void server.close();
}

/**
 * The agent that signs requests, or that will once the controller-manager does not: this node's, if it runs
 * continuously, or else the holder of the Lease. It is undefined if there is none, or if the API server can't say.
 */
export async function findSigningAgent(node: NodeGraph): Promise<string | undefined> {
  if (isAgentAnnounced(node)) return "the agent of this node";
  try {
    const client = nodeClient(node, "administrator");
    const holder = await liveHolderOf(client, SIGNING_LEASE).finally(() => client.close());
    return holder && `the agent of ${holder}`;
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}

export function isAgentAnnounced(node: NodeGraph): boolean {
  try {
    return readFileSync("/proc/net/unix", "latin1").includes(`@${agentSocket(node)}`);
  } catch {
    return false;
  }
}
