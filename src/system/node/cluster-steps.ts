// Reads the bundles that a cluster publishes, and carries out the steps of a plan that go through the API.

import { KubetrustError } from "../../core/base/errors.ts";
import { decodeBase64 } from "../../core/base/text.ts";
import { parseKubeconfig } from "../../core/kubeconfig/read.ts";
import { editKubeconfig } from "../../core/kubeconfig/write.ts";
import type { TrustGraph } from "../../core/trust/model.ts";
import type { ConfigEdit, Plan, Write } from "../../core/trust/plan.ts";
import { requireNoBrokenLinks } from "../../core/trust/plan.ts";
import type { PublishedBundle } from "../../core/trust/published.ts";
import { withPublished } from "../../core/trust/published.ts";
import { formatCertificates, parseCertificates } from "../../core/x509/certificate.ts";
import type { ApiClient } from "../kube/client.ts";
import type { ConfigMap, ObjectRef } from "../kube/resources.ts";
import { CONFIG_MAPS } from "../kube/resources.ts";
import type { ConfigResult } from "../layouts/installer.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { nodeClient } from "./api-client.ts";
import { processOf } from "./restart/request.ts";

export const CLUSTER_INFO: ObjectRef = { namespace: "kube-public", name: "cluster-info" };
export const AUTHENTICATION: ObjectRef = { namespace: "kube-system", name: "extension-apiserver-authentication" };

const AUTHENTICATION_KEYS = { client: "client-ca-file", "front-proxy": "requestheader-client-ca-file" } as const;

/** Some of the cluster's published bundles, with the ConfigMaps that they were read from. */
export interface Published {
  readonly bundles: readonly PublishedBundle[];
  readonly objects: readonly ConfigMap[];
}

export const NOTHING_PUBLISHED: Published = { bundles: [], objects: [] };

const pathOf = ({ namespace, name }: ObjectRef): string => `configmap:${namespace}/${name}`;

function bundlesIn({ metadata, data = {} }: ConfigMap): PublishedBundle[] {
  const source = metadata.name;
  const bundle = (use: PublishedBundle["use"], entry: string, pem: string | Buffer): PublishedBundle => ({
    kind: "bundle",
    use,
    name: `${metadata.namespace}/${source}${entry && `:${entry}`}`,
    location: { path: pathOf(metadata), entry },
    certificates: parseCertificates(pem, source),
  });
  if (source === CLUSTER_INFO.name) {
    const clusters = data.kubeconfig ? parseKubeconfig(data.kubeconfig, source).clusters : [];
    return clusters.flatMap(({ name, authorities }) =>
      authorities && "data" in authorities ? bundle("joining", name, decodeBase64(authorities.data, source)) : [],
    );
  }
  return (["client", "front-proxy"] as const).flatMap((use) => {
    const pem = data[AUTHENTICATION_KEYS[use]];
    return pem ? bundle(use, AUTHENTICATION_KEYS[use], pem) : [];
  });
}

/** Reads `CLUSTER_INFO`, `AUTHENTICATION` or both. One that the cluster lacks is left out. */
export async function readPublished(client: ApiClient, refs: readonly ObjectRef[]): Promise<Published> {
  const objects: ConfigMap[] = [];
  for (const ref of refs) {
    const stored = await client.get<ConfigMap>(CONFIG_MAPS, ref);
    if (stored) objects.push(stored);
  }
  return { bundles: objects.flatMap(bundlesIn), objects };
}

/** Makes one attempt, for a dry run. Returns undefined if this node's API server is not running or does not answer. */
export async function tryReadPublished(node: NodeGraph, refs: readonly ObjectRef[]): Promise<Published | undefined> {
  if (processOf(node, "kube-apiserver") === undefined) return undefined;
  try {
    const client = nodeClient(node, "administrator");
    return await readPublished(client, refs).finally(() => client.close());
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}

/** Refuses cluster steps that would break a working link. `node` is the graph after the plan's node steps. */
export function requireSafeInCluster(
  node: TrustGraph,
  bundles: readonly PublishedBundle[],
  plan: Plan,
  now: Date,
): void {
  requireNoBrokenLinks(withPublished(node, bundles), { ...plan, steps: [] }, now);
}

/** Checks a plan's cluster steps and carries them out. A ConfigMap that has changed since it was read is a conflict. */
export async function applyClusterSteps(
  client: ApiClient,
  node: NodeGraph,
  published: Published,
  plan: Plan,
): Promise<void> {
  requireSafeInCluster(node, published.bundles, plan, new Date());
  for (const step of plan.clusterSteps ?? []) {
    if (step.action === "record") await applyConfigEdit(client, node, step);
    else for (const stored of published.objects) await writeBundles(client, stored, step);
  }
}

/** The controller-manager signs the new cluster-info again for each bootstrap token, so this writes no signatures. */
async function writeBundles(client: ApiClient, { metadata, data }: ConfigMap, { materials }: Write): Promise<void> {
  const changes = materials.flatMap((each) =>
    each.kind === "bundle" && each.location.path === pathOf(metadata)
      ? {
          entry: each.location.entry ?? "",
          field: "certificate-authority" as const,
          pem: formatCertificates(each.certificates),
        }
      : [],
  );
  if (changes.length === 0) return;
  const after =
    metadata.name === CLUSTER_INFO.name
      ? { kubeconfig: editKubeconfig(data?.kubeconfig ?? "", metadata.name, changes) }
      : Object.fromEntries(changes.map(({ entry, pem }) => [entry, pem]));
  const { namespace, name, resourceVersion } = metadata;
  await client.mergePatch(CONFIG_MAPS, { namespace, name }, { metadata: { resourceVersion }, data: after });
}

/** With `dryRun`, it only finds out whether the edit would change anything. */
export async function applyConfigEdit(
  client: ApiClient,
  node: NodeGraph,
  edit: ConfigEdit,
  dryRun = false,
): Promise<ConfigResult> {
  const config = await node.layout.loadStoredConfig?.();
  return config ? await config.apply(client, edit, dryRun) : "absent";
}

/** Whether a dry run should show this edit. It does, unless the API server reports that nothing would change. */
export async function isEditNeeded(node: NodeGraph, edit: ConfigEdit): Promise<boolean> {
  if (processOf(node, "kube-apiserver") === undefined) return true;
  try {
    const client = nodeClient(node, "administrator");
    return (await applyConfigEdit(client, node, edit, true).finally(() => client.close())) === "changed";
  } catch (error) {
    if (error instanceof KubetrustError) return true;
    throw error;
  }
}
