// What a kubelet's serving request says by itself, whatever the state of the cluster.

import { SIGNER_NAMES } from "../../../../core/trust/signer-names.ts";
import { type CertificateSigningRequest, checkRequest, NODE_USER_PREFIX, NODES_GROUP } from "../requests.ts";
import { addressOf, canonicalHost } from "./hosts.ts";

/** The reasons of each verdict. They are those of the Events and the metrics too. */
export const REASONS = {
  approved: ["Approved", "AddressReused"],
  denied: ["InvalidRequest", "WrongSubject", "ForbiddenName"],
  pending: [
    "NotFromNode",
    "NodeNotFound",
    "OlderThanNode",
    "NotNodeName",
    "Reserved",
    "ApiEndpoint",
    "NotControlPlane",
    "ServiceConflict",
    "OutsideRanges",
    "AddressClaimed",
    "AddressNotListed",
    "TooManyAddresses",
    "Unchecked",
  ],
} as const;

/** This is narrower than `reservedNameFault`: a machine may well be called localhost, or be in a domain with `svc` in it. */
const NEVER_A_MACHINE: RegExp = /\*|^kubernetes\.default($|\.svc($|\.))|\.svc(\.cluster\.local)?$/;

type Verdict = keyof typeof REASONS;
type Reason<Of extends Verdict> = (typeof REASONS)[Of][number];

export interface Decision {
  readonly verdict: Verdict;
  readonly reason: Reason<Verdict>;
  readonly message: string;
}

export function pending(reason: Reason<"pending">, message: string): Decision {
  return { verdict: "pending", reason, message };
}

function denied(reason: Reason<"denied">, message: string): Decision {
  return { verdict: "denied", reason, message };
}

/** A sound request that a node has made for itself. Its names and addresses are canonical. */
export interface NodeRequest {
  readonly nodeName: string;
  readonly names: readonly string[];
  readonly addresses: readonly string[];
  /** In milliseconds, by the API server's clock. */
  readonly createdAt: number;
}

/** The requester's name as a node, if it is one. Kubernetes wants both the user's prefix and the group. */
export function requestingNode({
  spec: { username = "", groups = [] },
}: CertificateSigningRequest): string | undefined {
  const isNode: boolean = username.startsWith(NODE_USER_PREFIX) && groups.includes(NODES_GROUP);
  return (isNode && username.slice(NODE_USER_PREFIX.length)) || undefined;
}

/** Reads a request, or decides it where the cluster can make no difference. Only what no kubelet would ask is denied. */
export function readNodeRequest(request: CertificateSigningRequest): NodeRequest | Decision {
  const { username } = request.spec;
  const nodeName: string | undefined = requestingNode(request);
  if (nodeName === undefined) {
    return pending("NotFromNode", `${username} is not a node, so this is left to a person or another approver`);
  }
  const { content, fault } = checkRequest(request, SIGNER_NAMES.kubeletServing);
  if (!content) return denied("InvalidRequest", `the request of Node ${nodeName} can't be signed: ${fault}`);
  if (content.commonName !== username) {
    return denied("WrongSubject", `${username} asks for a certificate as ${content.commonName}`);
  }
  const names: string[] = [...new Set(content.dnsNames.map(canonicalHost))];
  // A kubelet that was given such a name asks in good faith, so that request is only left pending.
  const forbidden: string | undefined = names.find((name: string) => name !== nodeName && NEVER_A_MACHINE.test(name));
  if (forbidden !== undefined) {
    return denied("ForbiddenName", `Node ${nodeName} asks for ${forbidden}, which is a wildcard or a Service's name`);
  }
  const addresses: string[] = [...new Set(content.ipAddresses.map((each: string) => addressOf(each) ?? each))];
  return { nodeName, names, addresses, createdAt: Date.parse(request.metadata.creationTimestamp ?? "") };
}
