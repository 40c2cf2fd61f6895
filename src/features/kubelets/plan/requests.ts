// The CertificateSigningRequest object, and the checks that Kubernetes makes of one for each of its own signers.
import { InputError } from "../../../core/base/errors.ts";
import { SIGNER_NAMES, type SignerName } from "../../../core/trust/signer-names.ts";
import { type RequestContent, readRequestContent } from "./request-content.ts";

export const NODES_GROUP = "system:nodes";
export const NODE_USER_PREFIX = "system:node:";

export type RequestCondition = {
  readonly type: string;
  readonly status?: string | undefined;
  readonly reason?: string | undefined;
  readonly message?: string | undefined;
  readonly lastUpdateTime?: string | undefined;
};

/** It is a type and not an interface, so that it counts as an `ApiObject`. */
export type CertificateSigningRequest = {
  readonly metadata: {
    readonly name: string;
    readonly uid?: string | undefined;
    readonly resourceVersion?: string | undefined;
    readonly creationTimestamp?: string | undefined;
    readonly annotations?: Readonly<Record<string, string>> | undefined;
  };
  readonly spec: {
    /** PEM, in base64. */
    readonly request: string;
    readonly signerName?: string | undefined;
    readonly usages?: readonly string[] | undefined;
    readonly expirationSeconds?: number | undefined;
    /** The API server sets the requester's name and groups, and nobody can change them. */
    readonly username?: string | undefined;
    readonly groups?: readonly string[] | undefined;
  };
  readonly status?: {
    readonly conditions?: readonly RequestCondition[] | undefined;
    /** PEM, in base64. */
    readonly certificate?: string | undefined;
  };
};

/** A request is "pending" until someone decides, and then "approved" until a signer has answered. */
export type RequestState = "pending" | "approved" | "denied" | "failed" | "issued";

export function stateOf({ status }: CertificateSigningRequest): RequestState {
  // Before 1.19, a condition had no status.
  const has = (type: string): boolean =>
    (status?.conditions ?? []).some((each) => each.type === type && (each.status || "True") === "True");
  if (status?.certificate) return "issued";
  if (has("Denied")) return "denied";
  if (has("Failed")) return "failed";
  return has("Approved") ? "approved" : "pending";
}

/** Whether the request is approved for one of these signers, and has no answer yet. */
export function isWaiting(request: CertificateSigningRequest, signers: readonly SignerName[]): boolean {
  return stateOf(request) === "approved" && signers.some((name) => name === request.spec.signerName);
}

/** When the request was approved, in milliseconds since the epoch. */
export function approvedAt({ metadata, status }: CertificateSigningRequest): number {
  const approval = status?.conditions?.find(({ type }) => type === "Approved");
  return Date.parse(approval?.lastUpdateTime ?? metadata.creationTimestamp ?? "");
}

export type CheckedRequest =
  | { readonly content: RequestContent; readonly fault?: undefined }
  | { readonly content?: undefined; readonly fault: string };

/** Verifies a request's signature, and checks its subject, kinds of SAN and usages for this signer. It never throws. */
export function checkRequest({ spec }: CertificateSigningRequest, signer: SignerName): CheckedRequest {
  try {
    const content = readRequestContent(spec.request);
    const fault = CHECKS[signer](content, new Set(spec.usages));
    return fault === undefined ? { content } : { fault };
  } catch (error) {
    if (error instanceof InputError) return { fault: error.message };
    throw error;
  }
}

type Check = (content: RequestContent, usages: ReadonlySet<string>) => string | undefined;

const CHECKS: Readonly<Record<SignerName, Check>> = {
  [SIGNER_NAMES.kubeletServing]: (content, usages) =>
    nodeFault(content) ??
    (content.dnsNames.length + content.ipAddresses.length === 0
      ? "it has neither a DNS name nor an IP address"
      : undefined) ??
    sanFault({ "an email address": content.emailAddresses, "a URI": content.uris }) ??
    usageFault(usages, ["digital signature", "server auth"]),
  [SIGNER_NAMES.kubeletClient]: (content, usages) =>
    nodeFault(content) ??
    sanFault({
      "a DNS name": content.dnsNames,
      "an email address": content.emailAddresses,
      "an IP address": content.ipAddresses,
      "a URI": content.uris,
    }) ??
    usageFault(usages, ["digital signature", "client auth"]),
  [SIGNER_NAMES.client]: (_, usages) => usageFault(usages, ["client auth"]),
};

function nodeFault({ organizations, commonName }: RequestContent): string | undefined {
  if (organizations.length !== 1 || organizations[0] !== NODES_GROUP)
    return `its subject must have the one organization ${NODES_GROUP}`;
  return commonName.startsWith(NODE_USER_PREFIX) ? undefined : `its common name must begin with ${NODE_USER_PREFIX}`;
}

function sanFault(forbidden: Readonly<Record<string, readonly string[]>>): string | undefined {
  const [kind] = Object.entries(forbidden).find(([, names]) => names.length > 0) ?? [];
  return kind && `it has ${kind} as an alternative name, which this signer does not allow`;
}

/** Key encipherment has been optional since 1.27, for any type of key. */
function usageFault(usages: ReadonlySet<string>, required: readonly string[]): string | undefined {
  const allowed = ["digital signature", "key encipherment", ...required];
  const other = [...usages].find((usage) => !allowed.includes(usage));
  if (other !== undefined) return `it asks for the usage "${other}", which this signer does not allow`;
  const missing = required.find((usage) => !usages.has(usage));
  return missing && `it lacks the usage "${missing}"`;
}
