// Whether this node's etcd member can be spared, asked of the members themselves through etcd's JSON gateway.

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

async function ask(node: NodeGraph, path: string, body: object = {}): Promise<unknown> {
  const dial = { ...etcdGateway(node), credential: etcdClient(node) };
  let answer = await postJson(dial, `/v3/${path}`, body);
  // Before 3.4.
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
  const [list, status] = await Promise.all([ask(node, "cluster/member/list"), ask(node, "maintenance/status")]);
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

/** Set if the members say that this one can't be spared. With one or two, any restart is a pause, so all must be well. */
export async function quorumLoss(node: NodeGraph): Promise<string | undefined> {
  const { others } = await membership(node);
  const sick = others.filter((member) => !member.isHealthy).map(({ name }) => name);
  const quorum = Math.floor((others.length + 1) / 2) + 1;
  if (sick.length === 0 || others.length - sick.length >= quorum) return undefined;
  return `etcd would have no quorum without this node, since these members are not healthy: ${sick.join(", ")}`;
}

/** Why this node's member must not stop now. Not knowing is a reason too. */
export async function quorumObstacle(node: NodeGraph): Promise<string | undefined> {
  if (!hasMaterial(node, "etcdServer") || processOf(node, "etcd") === undefined) return undefined;
  return await quorumLoss(node).catch(
    (error: unknown) => `cannot tell whether etcd's quorum is safe: ${messageOf(error)}`,
  );
}

/**
 * If this node's member leads, makes another the leader. One that is stopped hands over only after its clients have
 * left, and writes that were forwarded to a leader that is killed before then time out. It never rejects.
 */
export async function handOverLeadership(node: NodeGraph, progress?: (message: string) => void): Promise<void> {
  try {
    const { name, isLeader, others } = await membership(node);
    // Each change of leader can lose a write, and nodes take their turns by name. The member before this one has had
    // its restart, and can hand over once in the next round. Otherwise the last is the furthest from its own.
    const healthy = others.filter((member) => member.isHealthy);
    const heir = healthy.findLast((member) => member.name < name) ?? healthy.at(-1);
    if (!isLeader || !heir) return;
    await ask(node, "maintenance/transfer-leadership", { targetID: heir.id });
    progress?.(`made ${heir.name} the leader of etcd`);
  } catch (error) {
    progress?.(`etcd may have to elect its next leader: ${messageOf(error)}`);
  }
}
