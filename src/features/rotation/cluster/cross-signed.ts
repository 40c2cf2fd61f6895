// Two things stay in the API after a rotation of the cluster CA: the cross-signed CA, for control-plane nodes that join
// later, and the time since which pods are given the new CA. Both are public.

import { statSync } from "node:fs";
import { earliest, formatTime, later, MINUTE } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { RELOADS_CA } from "../../../core/trust/annotations.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { type Authority, find } from "../../../core/trust/model.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { keyOf } from "../../../system/kube/informer.ts";
import { CONFIG_MAPS, type ConfigMap, type ObjectRef, PODS } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { crossSignedPath } from "../../../system/layouts/reader.ts";
import type { RotationState } from "../node/state.ts";
import { mayHoldCaFromBefore } from "../plan/pods.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";
import { type Hold, type HoldOptions, listed } from "./hold.ts";

const PUBLISHED: ObjectRef = { namespace: "kube-system", name: "kubetrust-cross-signed" };
const CERTIFICATES = "ca-cross-signed.crt";

/** A restarted controller-manager publishes kube-root-ca.crt once it is the leader, and a kubelet syncs each minute. */
const PROPAGATION = 2 * MINUTE;

/** The ConfigMap's data, if it is about this CA. */
async function recordOf(client: ApiClient, ca: Certificate): Promise<ConfigMap["data"]> {
  const data = (await client.get<ConfigMap>(CONFIG_MAPS, PUBLISHED))?.data;
  return data?.keyId === ca.keyId ? data : undefined;
}

/** Each control-plane node calls this once it has completed `retire` and kube-root-ca.crt has been updated. */
export async function publishCrossSigned(client: ApiClient, { rotation, trustedAt }: RotationState): Promise<void> {
  const next = ofClusterCa(rotation.authorities)?.next;
  if (!next) return;
  if (!next.crossSigned) return void (await client.delete(CONFIG_MAPS, PUBLISHED));
  const now = new Date();
  const since = trustedAt === undefined ? now : earliest(now, later(new Date(trustedAt), PROPAGATION));
  const stored = await client.get<ConfigMap>(CONFIG_MAPS, PUBLISHED);
  const { keyId } = next.certificate;
  // Another node may have published first, and the certificates may have been dropped since.
  const known = stored?.data?.keyId === keyId ? stored.data : undefined;
  if (Date.parse(known?.trustedSince ?? "") >= since.getTime()) return;
  const first = { keyId, [CERTIFICATES]: formatCertificates(next.crossSigned) };
  const data = { ...(known ?? first), trustedSince: formatTime(since) };
  if (stored) await client.replace(CONFIG_MAPS, { ...stored, metadata: labelled(stored.metadata, "rotation"), data });
  else {
    const labels = { "app.kubernetes.io/managed-by": "kubetrust" };
    await client.create(CONFIG_MAPS, { metadata: labelled({ ...PUBLISHED, labels }, "rotation"), data });
  }
}

/** The published cross-signed chain of `authority`, if it is valid now. Other certificates there are ignored. */
export async function publishedCrossSigned(client: ApiClient, authority: Authority): Promise<Certificate[]> {
  const { certificate: ca } = authority;
  const pem = (await recordOf(client, ca))?.[CERTIFICATES];
  if (!pem) return [];
  const [first, ...rest] = parseCertificates(pem, `ConfigMap ${keyOf(PUBLISHED)}`);
  if (first.keyId !== ca.keyId || first.subject !== ca.subject || !first.isCA)
    throw new InputError(`ConfigMap ${keyOf(PUBLISHED)} holds a certificate of a CA other than ${authority.name}`);
  return timeFault(first, new Date()) ? [] : [first, ...issuersOf(first, rest)];
}

export async function isCrossSignedPublished(client: ApiClient): Promise<boolean> {
  return (await client.get<ConfigMap>(CONFIG_MAPS, PUBLISHED))?.data?.[CERTIFICATES] !== undefined;
}

/** Keeps agents from putting the cross-signed CA back. The time stays, for the other control-plane nodes. */
export async function unpublishCrossSigned(client: ApiClient): Promise<void> {
  if (!(await isCrossSignedPublished(client))) return;
  await client.mergePatch(CONFIG_MAPS, PUBLISHED, { data: { [CERTIFICATES]: null } });
}

/** The time since which new containers get the current CA. Undefined if no client can rely on a cross-signed one. */
async function trustedSince(client: ApiClient, node: NodeGraph): Promise<Date | undefined> {
  const authority = find(node, "authority", CLUSTER_CA);
  if (!authority) return undefined;
  const [record, [crossed] = []] = [await recordOf(client, authority.certificate), authority.crossSigned];
  if (crossed ? timeFault(crossed, new Date()) : !record?.[CERTIFICATES]) return undefined;
  const recorded = Date.parse(record?.trustedSince ?? "");
  if (!Number.isNaN(recorded)) return new Date(recorded);
  // A rotation that was made offline, or by kubetrust 0.1.0, left no record. The file was written at switch or later.
  const path = node.files.hostPath(crossSignedPath(authority.location.path));
  return crossed ? later(statSync(path).mtime, PROPAGATION) : new Date();
}

export interface PodHold extends Hold {
  /** Each as NAMESPACE/NAME. */
  readonly pods: readonly string[];
}

/** Why the API server must keep sending the cross-signed CA. */
export async function holdBeforeDrop(
  client: ApiClient,
  node: NodeGraph,
  { ignore, clientsReady }: HoldOptions,
): Promise<PodHold | undefined> {
  const since = clientsReady ? undefined : await trustedSince(client, node);
  if (!since) return undefined;
  const pods: string[] = [];
  for await (const { items } of client.pages(PODS, { fieldSelector: "status.phase!=Succeeded,status.phase!=Failed" })) {
    const names = items.filter((pod) => mayHoldCaFromBefore(pod, since)).map(({ metadata }) => keyOf(metadata));
    pods.push(...names.filter((name) => !ignore?.includes(name)));
  }
  if (pods.length === 0) return undefined;
  return {
    pods,
    setting: "clientsReady",
    needsAction: true,
    message: `these pods have run since before ${formatTime(since)}, and may trust only the earlier CA: ${listed(pods)}`,
    fix: `restart them, as with kubectl rollout restart, and run this again. Skip one with --ignore NAMESPACE/NAME, or all with --clients-ready; annotate those that reread their CA with ${RELOADS_CA}=true`,
  };
}
