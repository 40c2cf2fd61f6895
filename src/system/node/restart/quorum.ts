// Checks whether etcd keeps quorum without this node's member, by querying the members through etcd's JSON gateway.

import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { parseServer } from "../../../core/kubeconfig/read.ts";
import { hasMaterial } from "../../../core/trust/model.ts";
import { memberHealthError } from "../../host/etcd-client.ts";
import { postJson } from "../../host/handshake.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { etcdClient, etcdGateway } from "../../layouts/servers.ts";
import { processOf } from "./request.ts";

interface Voter {
  readonly id: string;
  readonly name: string;
  readonly isHealthy: boolean;
}

interface Membership {
  readonly isLeader: boolean;
  /** The voting members on other nodes, by name. */
  readonly others: readonly Voter[];
  readonly name: string;
}

async function callGateway(node: NodeGraph, path: string, body: object = {}): Promise<unknown> {
  const dial = { ...etcdGateway(node), credential: etcdClient(node) };
  let answer = await postJson(dial, `/v3/${path}`, body);
  // Before 3.4, etcd serves the gateway under /v3beta.
  if (answer.status === 404) answer = await postJson(dial, `/v3beta/${path}`, body);
  if (answer.status !== 200) throw new KubetrustError(`etcd answers ${answer.status} to ${path}`);
  return answer.body;
}

async function isHealthy(node: NodeGraph, member: unknown): Promise<boolean> {
  for (const url of listAt(member, "clientURLs")) {
    const dial = { ...parseServer(String(url)), credential: etcdClient(node) };
    if ((await memberHealthError(dial).catch(messageOf)) === undefined) return true;
  }
  return false;
}

async function membership(node: NodeGraph): Promise<Membership> {
  const [list, status] = await Promise.all([
    callGateway(node, "cluster/member/list"),
    callGateway(node, "maintenance/status"),
  ]);
  const own = stringAt(status, "header", "member_id");
  const voters = listAt(list, "members").filter((member) => valueAt(member, "isLearner") !== true);
  const others = await Promise.all(
    voters
      .filter((member) => stringAt(member, "ID") !== own)
      .map(async (member): Promise<Voter> => {
        const id = stringAt(member, "ID") ?? "";
        return { id, name: stringAt(member, "name") || `member ${id}`, isHealthy: await isHealthy(node, member) };
      }),
  );
  const self = voters.find((member) => stringAt(member, "ID") === own);
  return {
    name: stringAt(self, "name") ?? "",
    isLeader: stringAt(status, "leader") === own,
    others: others.sort((a, b) => (a.name < b.name ? -1 : 1)),
  };
}

/**
 * Why stopping this member would lose quorum, if it would. A cluster of one or two members pauses during any restart,
 * so there it is enough that all members are healthy.
 */
export async function quorumLoss(node: NodeGraph): Promise<string | undefined> {
  const { others } = await membership(node);
  const unhealthy = others.filter((member) => !member.isHealthy).map(({ name }) => name);
  const quorum = Math.floor((others.length + 1) / 2) + 1;
  if (unhealthy.length === 0 || others.length - unhealthy.length >= quorum) return undefined;
  return `etcd would have no quorum without this node, since these members are not healthy: ${unhealthy.join(", ")}`;
}

/** Why this node's member must not stop now. A failure to query the members also counts as a reason. */
export async function etcdRestartBlocker(node: NodeGraph): Promise<string | undefined> {
  if (!hasMaterial(node, "etcdServer") || processOf(node, "etcd") === undefined) return undefined;
  return await quorumLoss(node).catch(
    (error: unknown) => `cannot tell whether etcd's quorum is safe: ${messageOf(error)}`,
  );
}

/**
 * Transfers leadership to another member if this node's member is the leader. A stopping leader transfers it only after
 * its clients have left, and writes forwarded to it time out if it is killed before then. It never rejects.
 */
export async function handOverLeadership(node: NodeGraph, progress?: (message: string) => void): Promise<void> {
  try {
    const { name, isLeader, others } = await membership(node);
    // Each change of leader can lose a write, and nodes restart in name order. The member before this one has already
    // restarted, so it transfers only once, in the next round. Otherwise the last member is the furthest from a
    // restart.
    const healthy = others.filter((member) => member.isHealthy);
    const transferee = healthy.findLast((member) => member.name < name) ?? healthy.at(-1);
    if (!isLeader || !transferee) return;
    await callGateway(node, "maintenance/transfer-leadership", { targetID: transferee.id });
    progress?.(`made ${transferee.name} the leader of etcd`);
  } catch (error) {
    progress?.(`etcd may have to elect its next leader: ${messageOf(error)}`);
  }
}
