// How other commands see that the controller approves kubelets' serving requests.

import { MINUTE } from "../../../core/base/duration.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { PART } from "../../../core/trust/labels.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { LEASES } from "../../../system/kube/lease.ts";
import type { ApiObject } from "../../../system/kube/resources.ts";
import { type AddressRange, parseRanges } from "../plan/approval/hosts.ts";

/** On the controller's Lease. Its value is the holder's identity, so it lapses when a replica without the approver leads. */
const APPROVER_ANNOTATION: string = "kubetrust.dev/kubelet-approver";
/** Beside it: the approver's ranges, with commas between them. */
const RANGES_ANNOTATION: string = "kubetrust.dev/kubelet-ranges";

/** What a leader that approves puts on its Lease. */
export function approverAnnotations(identity: string, ranges: readonly AddressRange[]): Record<string, string> {
  return { [APPROVER_ANNOTATION]: identity, [RANGES_ANNOTATION]: ranges.map(({ text }) => text).join(",") };
}

async function approversLease(client: ApiClient): Promise<ApiObject | undefined> {
  const { items } = await client.list(LEASES, { labelSelector: `${PART}=controller` });
  const now: number = (client.serverTime() ?? new Date()).getTime();
  return items.find((each: ApiObject): boolean => {
    const holder: string | undefined = stringAt(each, "spec", "holderIdentity");
    const age: number = now - Date.parse(stringAt(each, "spec", "renewTime") ?? "");
    return holder !== undefined && holder === each.metadata.annotations?.[APPROVER_ANNOTATION] && age < MINUTE;
  });
}

/** The ranges of a controller that leads and approves, or undefined. Other approvers leave no such sign. */
export async function approverRanges(client: ApiClient): Promise<AddressRange[] | undefined> {
  const text: string | undefined = (await approversLease(client))?.metadata.annotations?.[RANGES_ANNOTATION];
  return text ? parseRanges(text) : undefined;
}
