// Reads a whole cluster into one graph. `inventory`, `status --cluster`, `doctor --cluster` and the metrics all use it.

import { SECOND } from "../../../core/base/duration.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import type { ApiClient, Connection } from "../../../system/kube/client.ts";
import {
  type ApiObject,
  CONFIG_MAPS,
  CRDS,
  describeObject,
  NAMESPACES,
  type Resource,
  resource,
  SECRETS,
} from "../../../system/kube/resources.ts";
import { AUTHENTICATION, CLUSTER_INFO } from "../../../system/node/cluster-steps.ts";
import { TARGET_RESOURCES } from "../../webhook/ensure.ts";
import { targetsIn } from "../../webhook/plan/targets.ts";
import { clusterCas, replacedCas } from "../graph/anchors.ts";
import { ContentReader } from "../graph/content.ts";
import { linkCluster } from "../graph/links.ts";
import { type ClusterGraph, GraphDraft } from "../graph/model.ts";
import { ObjectReader } from "../graph/objects.ts";
import { addLocalNode, belongsTo, type LocalNode } from "../nodes/local.ts";
import { NODE_INVENTORIES } from "../nodes/report.ts";
import { readBackends } from "./backends.ts";
import { readRefusedKubelets } from "./kubelets.ts";
import { isForbidden, Lister } from "./lists.ts";
import { listNodes, readReports } from "./nodes.ts";
import { readApiServer, readServers } from "./servers.ts";

const WEBHOOK_CERTIFICATES = resource("kubetrust.dev/v1alpha1", "WebhookCertificate");

export interface ClusterAccess {
  /** The name of the context. */
  readonly name: string;
  readonly client: ApiClient;
  readonly connection: Connection;
  /** The context's namespace. */
  readonly namespace?: string | undefined;
}

export interface ReadOptions {
  /** Reads only this namespace's objects and the caBundles that point at its Services, and no node. */
  readonly namespace?: string | undefined;
  /** Reads only Secrets, ConfigMaps and caBundles. */
  readonly objectsOnly?: boolean | undefined;
  /** Loads each Secret's pair as a server would, so that the graph can be judged. */
  readonly checksPairs?: boolean | undefined;
  readonly live?: boolean | undefined;
  /** The time limit of each handshake. */
  readonly timeout?: number | undefined;
  /** The node that this runs on. Its files are added if it is in this cluster, in place of its report. */
  readonly local?: LocalNode | undefined;
}

/** Whatever the caller may not see is in the graph's `unchecked`. Any other failure of the API is thrown. */
export async function readCluster(access: ClusterAccess, options: ReadOptions = {}): Promise<ClusterGraph> {
  const { client, connection } = access;
  const { namespace, objectsOnly, local, checksPairs = false, live = false, timeout = 5 * SECOND } = options;
  const graph = new GraphDraft(access.name);
  const content = new ContentReader();
  const lister = new Lister(client, graph, access.namespace);
  const isWhole = namespace === undefined && !objectsOnly;
  const [mayHave, nodes] = await Promise.all([
    readObjects(graph, client, lister, new ObjectReader(graph, content, checksPairs), namespace),
    isWhole ? listNodes(lister, live) : undefined,
  ]);
  if (!objectsOnly) {
    const declare = (object: ApiObject): unknown =>
      graph.declared.set(`${object.metadata.namespace}/${stringAt(object, "spec", "service")}`, object.metadata.name);
    await Promise.all([
      (checksPairs || live) && readBackends(graph, client, lister),
      checksPairs &&
        mayHave(WEBHOOK_CERTIFICATES) &&
        lister.listIfInstalled(WEBHOOK_CERTIFICATES, { namespace }, declare),
      isWhole && readApiServer(graph, connection, live, timeout),
    ]);
    await readServers(graph, nodes, { live, timeout });
    if (live && checksPairs && nodes) await readRefusedKubelets(graph, client, [...nodes.keys()], timeout);
  }
  if (isWhole) {
    if (local && belongsTo(local, [...clusterCas(graph), ...content.read(connection.ca ?? "").certificates]))
      addLocalNode(graph, content, local);
    const now = client.serverTime() ?? new Date();
    await readReports({ graph, content, lister, nodes, mayHaveReports: mayHave(NODE_INVENTORIES), now });
    const hasSwitched = [...(nodes?.values() ?? [])].some((node) => node.isControlPlane && node.hasSwitched);
    if (hasSwitched && graph.retiring.length === 0) graph.retiring.push(...replacedCas(graph));
  } else if (namespace !== undefined && !objectsOnly) {
    const absence = (await isAbsent(client, namespace)) ? ", and the cluster has no such namespace" : "";
    graph.skip("the nodes, and all other namespaces", `only ${namespace} was asked for${absence}`);
  }
  return finish(graph);
}

/** A list in a mistyped namespace is empty, and no error. */
async function isAbsent(client: ApiClient, name: string): Promise<boolean> {
  try {
    return (await client.get(NAMESPACES, { name })) === undefined;
  } catch (error) {
    if (isForbidden(error)) return false;
    throw error;
  }
}

/** The graph of a cluster that could not be read. It has only the files of the node that this runs on, if any. */
export function unreadCluster(name: string, reason: string, local: LocalNode | undefined): ClusterGraph {
  const graph = new GraphDraft(name);
  if (local) addLocalNode(graph, new ContentReader(), local);
  graph.skip("the cluster's Secrets, ConfigMaps, caBundles, pods and other nodes", reason);
  return finish(graph);
}

/** The lists arrive in any order, and a report should be the same each time. */
function finish(graph: GraphDraft): ClusterGraph {
  const order = TARGET_RESOURCES.map(({ kind }) => kind);
  graph.caBundles.sort((a, b) => order.indexOf(a.target.kind) - order.indexOf(b.target.kind));
  graph.refused.sort((a, b) => a.resource.plural.localeCompare(b.resource.plural));
  graph.unchecked.sort((a, b) => (a.subject < b.subject ? -1 : Number(a.subject > b.subject)));
  linkCluster(graph);
  return graph;
}

/** Returns a function that tells whether the cluster may have one of kubetrust's own kinds. */
async function readObjects(
  graph: GraphDraft,
  client: ApiClient,
  lister: Lister,
  reader: ObjectReader,
  namespace: string | undefined,
): Promise<(kind: Resource) => boolean> {
  const definitions = new Set<string>();
  const addTargets = (object: ApiObject): void => {
    if (object.kind === CRDS.kind) definitions.add(object.metadata.name);
    for (const target of targetsIn(object))
      if (namespace === undefined || target.service?.startsWith(`${namespace}/`)) reader.addTarget(target);
  };
  // Anyone may read cluster-info, and many may read the other, without the right to list their namespaces.
  const published = new Map([CLUSTER_INFO, AUTHENTICATION].map((ref) => [describeObject(CONFIG_MAPS, ref), ref]));
  async function readConfigMaps(): Promise<void> {
    const isComplete = await lister.listEverywhere(CONFIG_MAPS, { namespace }, (object) => {
      published.delete(describeObject(CONFIG_MAPS, object.metadata));
      reader.add(object);
    });
    for (const ref of isComplete || namespace !== undefined ? [] : published.values()) {
      const object = await client.get(CONFIG_MAPS, ref).catch((error: unknown) => {
        if (!isForbidden(error)) throw error;
      });
      if (object) reader.add(object);
    }
  }
  await Promise.all([
    lister.listEverywhere(SECRETS, { namespace }, (object) => reader.add(object)),
    readConfigMaps(),
    ...TARGET_RESOURCES.map((kind) => lister.list(kind, { pageSize: 100 }, addTargets)),
  ]);
  const seesDefinitions = !graph.refused.some(({ resource: refused }) => refused === CRDS);
  return ({ plural }): boolean => !seesDefinitions || definitions.has(`${plural}.kubetrust.dev`);
}
