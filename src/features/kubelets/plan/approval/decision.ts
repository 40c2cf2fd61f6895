// Whether a node may have the names and addresses that it asks for. What depends on the cluster never denies a request:
// the cluster may change, and a denial would also keep a person from approving it.

import { MINUTE } from "../../../../core/base/duration.ts";
import type { ApiHosts } from "./api-hosts.ts";
import { type Claimant, type NodeClaims, type ServiceClaims, termsCovering } from "./claims.ts";
import type { Grants } from "./grants.ts";
import { type AddressRange, canonicalHost, reservedNameFault, specialKindOf } from "./hosts.ts";
import { isOwnApiHost } from "./own-hosts.ts";
import { type Decision, type NodeRequest, pending } from "./request.ts";

/** The most addresses that one node gets, over all of its requests that the cluster still has. */
export const MAX_ADDRESSES: number = 16;
/** A kubelet gives up on a request after this long. */
const KUBELET_WAIT: number = 15 * MINUTE;

/** What the administrator has set. */
export interface ApprovalPolicy {
  readonly ranges: readonly AddressRange[];
  /** Canonical names, and ranges, that no node gets. */
  readonly reserved: readonly (string | AddressRange)[];
  /** Services, as `namespace/name`, whose short names and external addresses may also be a node's. */
  readonly sharedServices: readonly string[];
}

/** The cluster. No look-up depends on the number of Nodes or Services. */
export interface ClusterView {
  readonly node: Claimant<NodeClaims> | undefined;
  readonly api: ApiHosts;
  /** The cluster addresses of the Service default/kubernetes. */
  readonly apiServiceAddresses: readonly string[];
  readonly controlPlaneCount: number;
  readonly grants: Pick<Grants, "addressesOf" | "holdersOf">;
  nodesWith(term: string): readonly Claimant<NodeClaims>[];
  servicesWith(term: string): readonly Claimant<ServiceClaims>[];
}

interface Case extends ClusterView {
  readonly node: Claimant<NodeClaims>;
  readonly policy: ApprovalPolicy;
}

export function decide(request: NodeRequest, cluster: ClusterView, policy: ApprovalPolicy): Decision {
  const { node } = cluster;
  const { nodeName, names, addresses } = request;
  if (!node) return pending("NodeNotFound", `there is no Node ${nodeName}`);
  if (Date.parse(node.metadata.creationTimestamp ?? "") - request.createdAt > KUBELET_WAIT) {
    return pending("OlderThanNode", `the request is much older than Node ${nodeName}, so it may be another machine's`);
  }
  const given: Case = { ...cluster, node, policy };
  for (const name of names) {
    const fault: Decision | undefined = nameFault(name, given);
    if (fault) return fault;
  }
  const held: string[] = cluster.grants.addressesOf(nodeName);
  const total: number = new Set([...held, ...addresses]).size;
  if (total > Math.max(MAX_ADDRESSES, held.length)) {
    const message: string = `Node ${nodeName} would have certificates for ${total} addresses, and the limit is ${MAX_ADDRESSES}`;
    return pending("TooManyAddresses", message);
  }
  for (const address of addresses) {
    const fault: Decision | undefined = addressFault(address, given);
    if (fault) return fault;
  }
  return approval(request, cluster);
}

/** The earlier holder of an address is no reason to refuse: that would punish the node that has it now. */
function approval({ nodeName, names, addresses }: NodeRequest, { grants }: ClusterView): Decision {
  const message: string = `Node ${nodeName} may serve as ${[...names, ...addresses].join(", ")}`;
  for (const address of addresses) {
    const earlier: string | undefined = grants.holdersOf(address).find((each: string) => each !== nodeName);
    if (earlier === undefined) continue;
    const warning: string = `Node ${earlier} was also approved for ${address}, and its certificate can't be revoked`;
    return { verdict: "approved", reason: "AddressReused", message: `${message}. ${warning}` };
  }
  return { verdict: "approved", reason: "Approved", message };
}

function nameFault(name: string, given: Case): Decision | undefined {
  const { node, policy } = given;
  if (name !== canonicalHost(node.metadata.name)) {
    const fix: string =
      "a kubelet asks for each name in its Node's status.addresses, so those must all be the Node's name";
    return pending("NotNodeName", `${name} is not the name of Node ${node.metadata.name}; ${fix}`);
  }
  const reserved: string | undefined = reservedNameFault(name);
  if (reserved) return pending("Reserved", `${name} ${reserved}; give the node another name`);
  const terms: string[] = termsCovering(name);
  if (terms.some((term: string) => policy.reserved.includes(term))) {
    return pending("Reserved", `${name} is reserved by --kubelet-reserved`);
  }
  return apiFault(name, terms, given) ?? serviceFault(name, terms, given);
}

function addressFault(address: string, given: Case): Decision | undefined {
  const { node, policy } = given;
  const { name } = node.metadata;
  const special: string | undefined = specialKindOf(address);
  if (special) return pending("Reserved", `${address} is ${special} address`);
  if (isReserved(address, policy)) return pending("Reserved", `${address} is reserved by --kubelet-reserved`);
  const fault: Decision | undefined =
    apiFault(address, [address], given) ?? serviceFault(address, [address], given) ?? rangeFault(address, given);
  if (fault) return fault;
  const claimants: readonly Claimant<NodeClaims>[] = given.nodesWith(address);
  const other: Claimant<NodeClaims> | undefined = claimants.find(({ metadata }) => metadata.name !== name);
  if (other) {
    const fix: string = "delete whichever Node is stale or has the wrong address";
    return pending(
      "AddressClaimed",
      `Node ${name} asks for ${address}, which Node ${other.metadata.name} claims; ${fix}`,
    );
  }
  if (node.claims.hosts.includes(address)) return undefined;
  return pending("AddressNotListed", `Node ${name} does not list ${address}`);
}

function isReserved(address: string, { reserved }: ApprovalPolicy): boolean {
  return reserved.some((each: string | AddressRange) => typeof each !== "string" && each.has(address));
}

function apiFault(host: string, terms: readonly string[], given: Case): Decision | undefined {
  const { node, api } = given;
  const setting: string | undefined = terms.map((term: string) => api.shared.get(term)).find(Boolean);
  if (setting && !isOwnApiHost(host, given)) {
    return pending("ApiEndpoint", `${host} is an endpoint of the API, by ${setting}`);
  }
  if (node.claims.isControlPlane) return undefined;
  const isServers: boolean =
    api.advertised.has(host) ||
    terms.some((term: string) => api.served.has(term)) ||
    given.nodesWith(host).some(({ claims }) => claims.isControlPlane);
  if (!isServers) return undefined;
  const lack: string = `Node ${node.metadata.name} lacks the label node-role.kubernetes.io/control-plane`;
  return pending("NotControlPlane", `${host} belongs to an API server or its node, and ${lack}`);
}

function serviceFault(host: string, terms: readonly string[], { servicesWith, policy }: Case): Decision | undefined {
  for (const { metadata, claims } of terms.flatMap((term: string) => servicesWith(term))) {
    const service: string = `${metadata.namespace}/${metadata.name}`;
    const message: string = `${host} belongs to Service ${service}`;
    if (claims.clusterAddresses.includes(host)) return pending("ServiceConflict", message);
    if (policy.sharedServices.includes(service)) continue;
    return pending("ServiceConflict", `${message}; if a node may share it, give --kubelet-shared-service ${service}`);
  }
  return undefined;
}

function rangeFault(address: string, { api, apiServiceAddresses, policy }: Case): Decision | undefined {
  const ofServices: AddressRange | undefined = api.serviceRanges.find((range: AddressRange) => range.has(address));
  if (ofServices) return pending("ServiceConflict", `${address} is in the Service range ${ofServices.text}`);
  const ranges: AddressRange[] = policy.ranges.filter((range: AddressRange) => range.has(address));
  if (ranges.length === 0) {
    const allowed: string = policy.ranges.map(({ text }) => text).join(", ");
    return pending("OutsideRanges", `${address} is in none of the ranges of --kubelet-range: ${allowed}`);
  }
  // A range that holds the API server's Service overlaps the Service range, and nothing says how far that goes.
  const unbounded: string[] =
    api.serviceRanges.length > 0 ? [] : apiServiceAddresses.filter((each: string) => !isReserved(each, policy));
  if (ranges.some((range: AddressRange) => !unbounded.some((each: string) => range.has(each)))) return undefined;
  const cause: string = `the cluster does not publish its Service range, and ${ranges[0]?.text} overlaps it`;
  return pending("Unchecked", `${address} may be a Service's: ${cause}; give that range with --kubelet-reserved`);
}
