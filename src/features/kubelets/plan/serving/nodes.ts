// What a Node object says about its kubelet, and where an API server dials that kubelet.

import { listAt, stringAt, valueAt } from "../../../../core/base/yaml.ts";
import { nodeClaims } from "../approval/claims.ts";
import { parseReport, REPORT_ANNOTATION, type Report } from "./messages.ts";

/** The API server's own default. kubeadm puts InternalIP first. */
export const DEFAULT_ADDRESS_TYPES: readonly string[] = [
  "Hostname",
  "InternalDNS",
  "InternalIP",
  "ExternalDNS",
  "ExternalIP",
];

export interface ServingNode {
  readonly name: string;
  readonly isReady: boolean;
  readonly isControlPlane: boolean;
  readonly addresses: readonly { readonly type: string; readonly address: string }[];
  /** The same addresses and names, each once and in its canonical form. */
  readonly hosts: readonly string[];
  readonly port: number;
  /** The last report of its agent, if one has run with `--kubelet-serving`. */
  readonly report: Report | undefined;
}

export function servingNodeOf(node: unknown): ServingNode {
  const ready: unknown = listAt(node, "status", "conditions").find(
    (each: unknown) => valueAt(each, "type") === "Ready",
  );
  return {
    name: stringAt(node, "metadata", "name") ?? "",
    isReady: valueAt(ready, "status") === "True",
    ...nodeClaims(node),
    addresses: listAt(node, "status", "addresses").map((each: unknown) => ({
      type: stringAt(each, "type") ?? "",
      address: stringAt(each, "address") ?? "",
    })),
    port: Number(valueAt(node, "status", "daemonEndpoints", "kubeletEndpoint", "Port")) || 10250,
    report: parseReport(stringAt(node, "metadata", "annotations", REPORT_ANNOTATION)),
  };
}

/** The first address of the first type that the Node has. The API server tries no other. */
export function dialledAddress({ addresses }: ServingNode, types: readonly string[]): string | undefined {
  return types.flatMap((wanted: string) => addresses.find(({ type }) => type === wanted)?.address ?? [])[0];
}

/** A list of names or messages that stays short in a large cluster. */
export function listed(items: readonly string[], separator: string = ", "): string {
  const rest: string = items.length > 10 ? `${separator}and ${items.length - 10} more` : "";
  return items.slice(0, 10).join(separator) + rest;
}
