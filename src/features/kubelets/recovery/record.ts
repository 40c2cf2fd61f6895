// The record of a worker's latest kubelet certificate. It is a ConfigMap, since the Node authorizer lets no kubelet
// write one. Its name holds the Node's UID, so a Node that registers again under the same name has no record.

import { KubetrustError } from "../../../core/base/errors.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { type Certificate, parseCertificates } from "../../../core/x509/certificate.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import {
  type ApiObject,
  CONFIG_MAPS,
  type ConfigMap,
  describeObject,
  type ObjectRef,
} from "../../../system/kube/resources.ts";

const VERSION = "1";
const NAMESPACE = "kube-system";
/** The label's value is the Node's UID. A node's name may be too long for a label. */
const LABEL = "kubetrust.dev/recovery";
const LEAKS: ObjectRef = { namespace: NAMESPACE, name: "kubetrust-recovery-leaked-keys" };

export interface KeyRecord {
  readonly certificate: Certificate;
  /** The ids of the keys that were known to have leaked when this was written. */
  readonly leaked: readonly string[];
  readonly object: ConfigMap;
}

function refOf({ metadata }: ApiObject): ObjectRef {
  return { namespace: NAMESPACE, name: `kubetrust-recovery-${metadata.uid}` };
}

/** The command with which an administrator lets a worker be recorded afresh. */
export function deleteCommand(node: ApiObject): string {
  return `kubectl -n ${NAMESPACE} delete configmap ${refOf(node).name}`;
}

const leakedIn = ({ data }: ConfigMap): string[] => (data?.leaked ?? "").split("\n").filter(Boolean);

/** Whether a key has leaked since the record was written. Whoever had that key could have written it. */
export function predatesLeak(record: Pick<KeyRecord, "leaked">, leaked: readonly string[]): boolean {
  return leaked.some((id) => !record.leaked.includes(id));
}

function requireVersion({ metadata, data }: ConfigMap): void {
  const { version = VERSION } = data ?? {};
  if (version === VERSION) return;
  const source = describeObject(CONFIG_MAPS, metadata);
  throw new KubetrustError(`${source} has format version ${version}, and this kubetrust reads version ${VERSION}`, {
    fix: "use the kubetrust that wrote it, or a newer one",
  });
}

export async function readRecord(client: ApiClient, node: ApiObject): Promise<KeyRecord | undefined> {
  const object = await client.get<ConfigMap>(CONFIG_MAPS, refOf(node));
  if (!object) return undefined;
  const source = describeObject(CONFIG_MAPS, object.metadata);
  requireVersion(object);
  try {
    return {
      certificate: parseCertificates(object.data?.certificate ?? "", source)[0],
      leaked: leakedIn(object),
      object,
    };
  } catch (cause) {
    throw new KubetrustError(`${source} is damaged`, { cause, fix: deleteCommand(node) });
  }
}

/** Fails with a conflict if another control-plane node has written the record since `earlier` was read. */
export async function writeRecord(
  client: ApiClient,
  node: ApiObject,
  { certificate, leaked }: Omit<KeyRecord, "object">,
  earlier: KeyRecord | undefined,
): Promise<void> {
  const { name, uid = "" } = node.metadata;
  const ownerReferences = [{ apiVersion: "v1", kind: "Node", name, uid }];
  const { resourceVersion } = earlier?.object.metadata ?? {};
  const metadata = labelled({ ...refOf(node), labels: { [LABEL]: uid }, ownerReferences, resourceVersion }, "agent");
  const known = [...new Set([...(earlier?.leaked ?? []), ...leaked])].join("\n");
  const object = { metadata, data: { version: VERSION, node: name, certificate: certificate.pem, leaked: known } };
  await (earlier ? client.replace(CONFIG_MAPS, object) : client.create(CONFIG_MAPS, object));
}

/**
 * Adds the leaks that this node knows of to the cluster's list, and returns the whole list. A control-plane node that
 * joins after a rotation learns of them only here. One that took part restores a list that was lost.
 */
export async function shareLeaks(client: ApiClient, own: readonly string[]): Promise<string[]> {
  const object = await client.get<ConfigMap>(CONFIG_MAPS, LEAKS);
  if (object) requireVersion(object);
  const listed = object ? leakedIn(object) : [];
  const all = [...new Set([...listed, ...own])];
  if (own.every((id) => listed.includes(id))) return all;
  const metadata = labelled({ ...LEAKS, resourceVersion: object?.metadata.resourceVersion }, "agent");
  const longer = { metadata, data: { version: VERSION, leaked: all.join("\n") } };
  await (object ? client.replace(CONFIG_MAPS, longer) : client.create(CONFIG_MAPS, longer));
  return all;
}
