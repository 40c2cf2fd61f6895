// How other commands see that the controller approves kubelets' serving requests.

import { MINUTE } from "../../../core/base/duration.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { PART } from "../../../core/trust/labels.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { LEASES } from "../../../system/kube/lease.ts";
import { type ApiObject, describeObject } from "../../../system/kube/resources.ts";
import { type AddressRange, type AddressRange, parseRanges, parseRanges } from "../plan/approval/hosts.ts";

/** Its value is the holder's identity, so it lapses when a replica without the approver leads. */
const APPROVER: string = "kubetrust.dev/kubelet-approver";
const RANGES: string = "kubetrust.dev/kubelet-ranges";

/** What a leader that approves puts on its Lease. */
export function approverAnnotations(identity: string, ranges: readonly AddressRange[]): Record<string, string> {
  return { [APPROVER]: identity, [RANGES]: ranges.map(({ text }) => text).join(",") };
}

async function approverLease(client: ApiClient): Promise<ApiObject | undefined> {
  const { items } = await client.list(LEASES, { labelSelector: `${PART}=controller` });
  const now: number = (client.serverTime() ?? new Date()).getTime();
  return items.find((each: ApiObject): boolean => {
    const holder: string | undefined = stringAt(each, "spec", "holderIdentity");
    const age: number = now - Date.parse(stringAt(each, "spec", "renewTime") ?? "");
    return holder !== undefined && holder === each.metadata.annotations?.[APPROVER] && age < MINUTE;
  });
}

/** The Lease of a controller that leads and approves, as `Lease NAMESPACE/NAME`. Other approvers leave no such sign. */
export async function runningApprover(client: ApiClient): Promise<string | undefined> {
  const lease: ApiObject | undefined = await approverLease(client);
  return lease && describeObject(LEASES, lease.metadata);
}

/** The ranges within which that controller approves addresses, or undefined if none leads. */
export async function approverRanges(client: ApiClient): Promise<AddressRange[] | undefined> {
  const ranges: string | undefined = (await approverLease(client))?.metadata.annotations?.[RANGES];
  return ranges ? parseRanges(ranges) : undefined;
}
