// The changes that an agent makes to its node. It judges each itself and puts it back if it fails, because no further
// order can arrive while the only API server is down.

import { forEachLimited } from "../../../core/base/concurrency.ts";
import { SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { type Credential, find } from "../../../core/trust/model.ts";
import type { Step } from "../../../core/trust/plan.ts";
import { handshake, statusOf } from "../../../system/host/handshake.ts";
import { NODES } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { endpointOf } from "../../../system/layouts/servers.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { applyPlan } from "../../../system/node/apply.ts";
import { linkCurrent } from "../../../system/node/kubelet-store.ts";
import { pollUntilHealthy } from "../../../system/node/restart/request.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { pendingRestarts } from "../../../system/transaction/pending-restarts.ts";
import { VERIFY_FLAG } from "../plan/serving/messages.ts";
import { listed, type ServingNode, servingNodeOf } from "../plan/serving/nodes.ts";
import type { ServingPair } from "./first-certificate.ts";
import { CONCURRENCY, dialledFault, proxyPath } from "./handshakes.ts";
import { apiServerOf, kubeletRoots, ownFault, switchOf } from "./report.ts";

const API_SERVER = "kube-apiserver";
/** How long a process that is healthy again may take to pass its judge. */
const SETTLING: number = 15 * SECOND;

interface Change {
  readonly consumer: string;
  steps(node: NodeGraph): Step[];
  /** Why the restarted process is not as it should be. */
  judge(): Promise<string | undefined>;
  /** It returns no step if nothing has been changed. */
  undo(node: NodeGraph): Step[];
}

async function apply(context: DutyContext, consumer: string, steps: (node: NodeGraph) => Step[]): Promise<void> {
  const { node, log, metrics } = context;
  const { restartCommand, restartTimeout, drain } = context.settings;
  const { owed } = await node.locked((options) =>
    applyPlan(
      node.graph,
      { steps: steps(node.graph) },
      {
        ...options,
        ...{ command: "kubelet-serving", restartCommand, restartTimeout, drain, expected: [consumer] },
        inTurn: (batch, perform) => perform(batch.filter((each: string) => each === consumer)),
        onRestart: ({ component, confirmed }) => {
          log.info({ component, confirmed }, "restarted");
          metrics.restarts.inc({ component });
        },
      },
    ),
  );
  const left = owed.find(({ component }) => component === consumer);
  if (left) throw new KubetrustError(`cannot restart ${consumer}: ${left.obstacle}`);
}

async function makeChange(context: DutyContext, { consumer, steps, judge, undo }: Change): Promise<void> {
  try {
    await apply(context, consumer, steps);
    const fault: string | undefined = await pollUntilHealthy(judge, SETTLING);
    if (fault) throw new KubetrustError(`after the restart of ${consumer}, ${fault}`);
  } catch (error) {
    if (undo(context.node.graph).length === 0) throw error;
    const outcome: string = await apply(context, consumer, undo).then(
      () => "the change was rolled back",
      (cause: unknown) => `the rollback failed too: ${messageOf(cause)}`,
    );
    throw new KubetrustError(`${messageOf(error)}; ${outcome}`, { cause: error });
  }
}

function kubeletSteps(node: NodeGraph, isOn: boolean, materials: readonly Credential[] = []): Step[] {
  const files = switchOf(node).edits(isOn);
  if (files.length + materials.length === 0) return [];
  const reason: string = `serverTLSBootstrap is turned ${isOn ? "on" : "off"}`;
  return [
    { action: "write", materials, files, reason },
    { action: "restart", consumer: "kubelet", reason },
  ];
}

/** Makes the link by which the kubelet finds the pair, and returns the credential to write there. */
function storedPair(node: NodeGraph, { certificates: [certificate, ...rest], key }: ServingPair): Credential {
  const location = { path: switchOf(node).store };
  linkCurrent(node.files, location.path, new Date());
  const chain = rest.filter(({ isSelfSigned }) => !isSelfSigned);
  const { kubeletServing: name = "kubelet-serving", serverCa: authority } = node.roles;
  return {
    kind: "credential",
    name,
    location,
    keyLocation: location,
    certificate,
    chain,
    key,
    authority,
    renewer: "kubelet",
  };
}

/** The certificate and the setting are written in one transaction. */
export function turnBootstrapOn(context: DutyContext, own: ServingNode, pair: ServingPair): Promise<void> {
  const wasOn: boolean = context.node.graph.kubelet.rotatesServing;
  return makeChange(context, {
    consumer: "kubelet",
    steps: (node) => kubeletSteps(node, true, [storedPair(node, pair)]),
    judge: () => ownFault(context.node.graph, own.hosts),
    undo: (node) => (wasOn ? [] : kubeletSteps(node, false)),
  });
}

/** The kubelet's store is left in place, so that the change can be put back without a request. */
export async function turnBootstrapOff(context: DutyContext): Promise<void> {
  if (apiServerOf(context.node.graph)?.verifies) throw new KubetrustError("its API server still verifies kubelets");
  await makeChange(context, {
    consumer: "kubelet",
    steps: (node) => kubeletSteps(node, false),
    judge: async () => {
      const { graph } = context.node;
      const endpoint = endpointOf(graph, "kubelet");
      return endpoint && (await handshake(endpoint).then(() => undefined, messageOf));
    },
    undo: (node) => kubeletSteps(node, true),
  });
}

/** The kubelets among `names` that this node's own API server can't reach. A load balancer might ask another. */
async function unreached(node: NodeGraph, names: readonly string[]): Promise<string[]> {
  const [endpoint, credential] = [endpointOf(node, API_SERVER), find(node, "credential", node.roles.admin)];
  const failed: string[] = [];
  await forEachLimited(names, CONCURRENCY, async (name: string) => {
    const status = endpoint && (await statusOf({ ...endpoint, credential }, proxyPath(name)).catch(() => undefined));
    if (status !== 200) failed.push(name);
  });
  return failed.sort();
}

/** Dials every kubelet from the API server's own machine. No report is taken on trust for this. */
async function requireVerifiable(node: NodeGraph, nodes: readonly ServingNode[]): Promise<void> {
  const [types, roots] = [apiServerOf(node)?.addressTypes ?? [], kubeletRoots(node)];
  // Such an API server may reach kubelets only through a tunnel. Its requests after the restart judge those.
  const hasTunnel: boolean = flagOf(node.pods.get(API_SERVER), "egress-selector-config-file") !== undefined;
  const faults: string[] = [];
  await forEachLimited(nodes, CONCURRENCY, async (each: ServingNode) => {
    // A node that is down is known only by its last report.
    if (!each.isReady && each.report?.serverTlsBootstrap && !each.report.fault) return;
    const fault = await dialledFault(each, types, roots);
    if (fault && (fault.hasCertificate || !hasTunnel)) faults.push(`${each.name}: ${fault.message}`);
  });
  if (faults.length > 0) throw new KubetrustError(`its API server could not verify ${listed(faults.sort(), "; ")}`);
}

function flagSteps(node: NodeGraph, value: string | null): Step[] {
  // A restart that has failed is still pending, and would set its flag again.
  const isPending: boolean = pendingRestarts(node.files).some(({ flags }) => flags?.[VERIFY_FLAG] !== undefined);
  if (!isPending && (flagOf(node.pods.get(API_SERVER), VERIFY_FLAG) || null) === value) return [];
  const reason: string = value ? "it verifies kubelets" : "it stops verifying kubelets";
  return [{ action: "restart", consumer: API_SERVER, flags: { [VERIFY_FLAG]: value }, reason }];
}

/** Each kubelet that the API server reached before its restart must be reached after it. */
export async function setVerifying(context: DutyContext, isOn: boolean, ignored: readonly string[]): Promise<void> {
  const { graph } = context.node;
  const server = apiServerOf(graph);
  if (!server) throw new KubetrustError("it has no manifest of an API server");
  if (server.verifies === isOn) return;
  const client = nodeClient(graph, "administrator", { timeout: 30 * SECOND });
  const { items } = await client.list(NODES).finally(() => client.close());
  const nodes: ServingNode[] = items.map(servingNodeOf).filter(({ name }) => !ignored.includes(name));
  if (isOn) await requireVerifiable(graph, nodes);
  const ready: string[] = isOn ? nodes.flatMap(({ name, isReady }) => (isReady ? name : [])) : [];
  const lostBefore: ReadonlySet<string> = new Set(await unreached(graph, ready));
  let unconfirmed: string[] = ready.filter((name: string) => !lostBefore.has(name));
  await makeChange(context, {
    consumer: API_SERVER,
    steps: (node) => flagSteps(node, isOn ? server.caFile : null),
    judge: async () => {
      unconfirmed = await unreached(context.node.graph, unconfirmed);
      return unconfirmed.length > 0 ? `it no longer reaches the kubelet of ${listed(unconfirmed)}` : undefined;
    },
    undo: (node) => flagSteps(node, isOn ? null : server.caFile),
  });
}
