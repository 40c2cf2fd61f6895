// Cluster API notes once when a machine's API server certificate expires, and replaces the machine ahead of that date.
// Once the note is removed, it reads the date anew from what that API server presents.
import { DAY, formatTime, later, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { stringAt, valueAt } from "../../../core/base/yaml.ts";
import { credentialDueAt } from "../../../core/issuance/lifetime.ts";
import { type Credential, find } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { handshake } from "../../host/handshake.ts";
import { bootstrapConfigOf, type ClusterObjects, titleOf } from "../../kube/cluster-api/objects.ts";
import { type ApiObject, describeObject } from "../../kube/resources.ts";
import { nodeNameOf } from "../../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { endpointOf } from "../../layouts/servers.ts";
import { pollUntilHealthy, processOf } from "../restart/request.ts";
import { type Management, withManagement } from "./management.ts";

export const EXPIRY = "machine.cluster.x-k8s.io/certificates-expiry";

const RELOAD_TIMEOUT = 10 * SECOND;

export interface ExpiryResult {
  /** The KubeadmConfig that has lost the annotation, or would in a dry run. */
  readonly cleared?: string | undefined;
  readonly warnings: readonly Notice[];
}

/** Removes the annotation from the KubeadmConfig of the node's Machine, unless it has the present certificate's date. */
export async function clearStaleExpiry(node: NodeGraph, management: Management, dryRun = false): Promise<ExpiryResult> {
  const serving = find(node, "credential", node.roles.apiServer);
  if (!serving) return { warnings: [] };
  const end = serving.certificate.notAfter;
  const staleDateOn = ({ metadata }: ApiObject): string | undefined => {
    const noted = metadata.annotations?.[EXPIRY];
    return noted === undefined || Math.abs(Date.parse(noted) - end.getTime()) < SECOND ? undefined : noted;
  };

  return await withManagement(node, management, async (objects) => {
    const machine = await machineOf(objects, nodeNameOf(node));
    const config = await bootstrapConfigOf(objects, valueAt(machine, "spec"));
    const days = rolloutDays((await objects.controlPlane()).object);
    const isTooShort = days > 0 && later(end, -days * DAY) <= credentialDueAt(node, serving);
    const noted = config && staleDateOn(config.object);
    // With the true date of a short-lived certificate, the machine would be replaced sooner than with the stale one.
    const keeps = isTooShort && noted !== undefined && Date.parse(noted) > end.getTime();
    const override = staleDateOn(machine);
    const warnings = [
      ...(isTooShort ? [tooShortNotice(serving, days, keeps ? noted : undefined)] : []),
      ...(override === undefined ? [] : [overrideNotice(machine, override)]),
    ];
    if (!config || noted === undefined || keeps) return { warnings };
    if (!dryRun) await requireServed(node, serving);
    const { metadata } = config.object;
    const patch = { metadata: { resourceVersion: metadata.resourceVersion, annotations: { [EXPIRY]: null } } };
    await objects.client.mergePatch(config.resource, metadata, patch, { dryRun });
    return { cleared: titleOf(config), warnings };
  });
}

async function machineOf(objects: ClusterObjects, nodeName: string): Promise<ApiObject> {
  const machines = await objects.list("Machine");
  const machine = machines.find((each) => stringAt(each, "status", "nodeRef", "name") === nodeName);
  if (machine) return machine;
  throw new KubetrustError(`no Machine of ${titleOf(await objects.cluster())} has the node ${nodeName}`);
}

/** How many days before the date a machine is replaced, from the field of v1beta2 or v1beta1. Zero means never. */
function rolloutDays(controlPlane: ApiObject): number {
  const spec = valueAt(controlPlane, "spec");
  const before = valueAt(spec, "rollout", "before") ?? valueAt(spec, "rolloutBefore");
  return Number(valueAt(before, "certificatesExpiryDays") ?? 0);
}

/** Cluster API would note the old date again if the API server still presented the old certificate. */
async function requireServed(node: NodeGraph, { name, certificate }: Credential): Promise<void> {
  const endpoint = endpointOf(node, "kube-apiserver");
  if (!endpoint || processOf(node, "kube-apiserver") === undefined) return;
  const failure = await pollUntilHealthy(async () => {
    // A named certificate may be selected by the address, but none has this name.
    const [presented] = await handshake({ ...endpoint, serverName: "default-certificate.invalid" });
    return presented.equals(certificate) ? undefined : "it presents another certificate";
  }, RELOAD_TIMEOUT);
  if (failure) throw new KubetrustError(`kube-apiserver does not serve the new ${name} yet: ${failure}`);
}

function tooShortNotice({ name, certificate }: Credential, days: number, kept: string | undefined): Notice {
  const cause = `Cluster API replaces a machine ${days} days before ${name} expires, which is before its next renewal`;
  const effect = `, so the date ${kept} was left in place; the certificate expires at ${formatTime(certificate.notAfter)}`;
  return {
    message: cause + (kept === undefined ? "" : effect),
    fix: `renew with a lifetime of more than ${3 * days}d, or remove certificatesExpiryDays from the KubeadmControlPlane`,
  };
}

/** Only a person, or a template that a person wrote, puts the annotation on a Machine. */
function overrideNotice({ metadata }: ApiObject, date: string): Notice {
  const { namespace = "", name } = metadata;
  const words = ["kubectl", "annotate", "machines.cluster.x-k8s.io", "-n", namespace, name, `${EXPIRY}-`];
  return {
    message: `Cluster API uses the expiry date ${date}, which someone has set on ${describeObject({ kind: "Machine" }, metadata)}`,
    fix: `unless that is intended, run in the management cluster: ${words.map(shellQuote).join(" ")}`,
  };
}
