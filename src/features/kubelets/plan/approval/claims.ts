// The names and addresses that Nodes and Services have. Each is cut down to those, and found by them through an index.

import { listAt, stringAt, valueAt } from "../../../../core/base/yaml.ts";
import { CONTROL_PLANE_LABELS } from "../../../../core/trust/labels.ts";
import { canonicalHost } from "./hosts.ts";

export interface NodeClaims {
  /** What its status lists. Its kubelet writes that. */
  readonly hosts: readonly string[];
  readonly isControlPlane: boolean;
}

export interface ServiceClaims {
  readonly clusterAddresses: readonly string[];
  /** External and load-balancer addresses, and a load balancer's names. */
  readonly externalHosts: readonly string[];
  readonly isHeadless: boolean;
}

export interface Claimant<Claims> {
  readonly metadata: {
    readonly name: string;
    readonly namespace?: string | undefined;
    readonly creationTimestamp?: string | undefined;
  };
  readonly claims: Claims;
}

export function hostsAmong(values: readonly unknown[]): string[] {
  return [...new Set(values.flatMap((each: unknown) => (typeof each === "string" && each ? canonicalHost(each) : [])))];
}

export function nodeClaims(node: unknown): NodeClaims {
  return {
    hosts: hostsAmong(listAt(node, "status", "addresses").map((each: unknown) => valueAt(each, "address"))),
    isControlPlane: CONTROL_PLANE_LABELS.some((key: string) => valueAt(node, "metadata", "labels", key) !== undefined),
  };
}

export function serviceClaims(service: unknown): ServiceClaims {
  const first: string | undefined = stringAt(service, "spec", "clusterIP");
  const isHeadless: boolean = first === "None";
  const ingress: unknown[] = listAt(service, "status", "loadBalancer", "ingress");
  return {
    clusterAddresses: isHeadless ? [] : hostsAmong([first, ...listAt(service, "spec", "clusterIPs")]),
    externalHosts: hostsAmong([
      ...listAt(service, "spec", "externalIPs"),
      valueAt(service, "spec", "loadBalancerIP"),
      ...ingress.flatMap((each: unknown) => [valueAt(each, "ip"), valueAt(each, "hostname")]),
    ]),
    isHeadless,
  };
}

/** The terms under which a Node is indexed. */
export function nodeTerms({ metadata, claims }: Claimant<NodeClaims>): string[] {
  return [canonicalHost(metadata.name), ...claims.hosts];
}

/**
 * The terms under which a Service is indexed: the short names that a pod's search path completes, and its addresses.
 * The names with `svc` in them need no index, since none is ever allowed. Each pod of a headless Service has a name below it.
 */
export function serviceTerms({ metadata: { name, namespace }, claims }: Claimant<ServiceClaims>): string[] {
  const names: string[] = [name, `${name}.${namespace}`];
  const below: string[] = claims.isHeadless ? names.map((each: string) => `*.${each}`) : [];
  return [...names, ...below, ...claims.clusterAddresses, ...claims.externalHosts];
}

/** A name, and the wildcard that would cover it. */
export function termsCovering(name: string): string[] {
  return name.includes(".") ? [name, name.replace(/^[^.]*/, "*")] : [name];
}
