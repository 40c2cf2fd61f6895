// Decides whose key is recorded and who gets a certificate. It does no I/O, and the time is an argument.

import { formatDuration, formatTime, later, MINUTE } from "../../../core/base/duration.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import type { ApiObject } from "../../../system/kube/resources.ts";
import { NODE_USER_PREFIX, NODES_GROUP } from "../plan/requests.ts";
import { deleteCommand, type KeyRecord, predatesLeak } from "./record.ts";

/** The values of the metric's `result` label for a request that is refused. */
export const REASONS = [
  "malformed",
  "wrong-challenge",
  "unknown-ca",
  "not-a-kubelet",
  "bad-signature",
  "busy",
  "no-node",
  "no-record",
  "wrong-key",
  "superseded",
  "retired-ca",
  "compromised",
  "ready",
  "not-expired",
  "too-late",
  "clock",
  "bad-request",
  "failed",
] as const;

export interface Refusal extends Notice {
  readonly reason: (typeof REASONS)[number];
}

/** What a control-plane node knows of the cluster's keys. */
export interface Trust {
  /** The CAs whose clients the API server accepts. */
  readonly roots: readonly Certificate[];
  readonly intermediates: readonly Certificate[];
  /** The ids of the keys that a rotation with `--compromised` replaces or has replaced. */
  readonly leaked: readonly string[];
  readonly now: Date;
}

/** A request by the holder of `certificate`, with what the API says about its node. */
export interface Claim {
  readonly certificate: Certificate;
  readonly node: ApiObject;
  readonly record: KeyRecord | undefined;
  readonly hasRecordedKey: boolean;
}

export const TOKEN_FIX = "on the worker, run: kubetrust renew kubelet --token TOKEN # from: kubeadm token create";

/** The API servers stamp a heartbeat a moment after they have checked its certificate. */
const HEARTBEAT_MARGIN = MINUTE;

export const refusal = (reason: Refusal["reason"], message: string, fix?: string): Refusal => ({
  reason,
  message,
  fix,
});

/** The node whose kubelet the API server takes this certificate for, if any. */
export function nodeOf(certificate: Certificate): string | undefined {
  const { commonName, organizations } = detailsOf(certificate);
  if (!commonName.startsWith(NODE_USER_PREFIX) || !organizations.includes(NODES_GROUP)) return undefined;
  return /^[a-z0-9][a-z0-9.-]{0,252}$/.exec(commonName.slice(NODE_USER_PREFIX.length))?.[0];
}

/** Whether the API server would accept the certificate, but for its own dates. */
export function standingOf(certificate: Certificate, trust: Trust): "accepted" | "leaked" | "unknown" {
  // Anyone can send a certificate, and decoding a large one takes long enough to hold up the agent's renewals.
  if (![...trust.roots, ...trust.intermediates].some((ca) => certificate.isSignedBy(ca))) return "unknown";
  const { chain, faults } = verifyChain(certificate, { ...trust, usage: "client" });
  const isSound = faults.every(
    (each) => each.certificate === certificate && /^(expired|not-yet-valid)$/.test(each.code),
  );
  if (!isSound) return "unknown";
  return chain.some(({ keyId }) => trust.leaked.includes(keyId)) ? "leaked" : "accepted";
}

function leakRefusal(certificate: Certificate, trust: Trust): Refusal | undefined {
  if (standingOf(certificate, trust) !== "leaked") return undefined;
  return refusal(
    "compromised",
    `the key of "${certificate.issuer}" has leaked, so its certificates prove nothing`,
    "finish the rotation; if it was aborted, run it again with --compromised",
  );
}

function clockRefusal(certificate: Certificate, { now }: Trust): Refusal | undefined {
  if (now >= certificate.notBefore) return undefined;
  const message = `the certificate is not valid until ${formatTime(certificate.notBefore)}, and the control plane's clock says ${formatTime(now)}`;
  return refusal("clock", message, `check that clock; if it is right: ${TOKEN_FIX}`);
}

/**
 * Why the certificate may not be recorded. Only the recorded key can name its successor, because a bootstrap token
 * gets a valid certificate for any node's name.
 */
export function recordingRefusal(claim: Claim, trust: Trust): Refusal | undefined {
  const { certificate, node, record, hasRecordedKey } = claim;
  const fault = leakRefusal(certificate, trust) ?? clockRefusal(certificate, trust);
  if (fault) return fault;
  if (trust.now > certificate.notAfter) return refusal("bad-request", "a certificate that has expired is not recorded");
  if (!record || hasRecordedKey || predatesLeak(record, trust.leaked)) return undefined;
  return refusal(
    "wrong-key",
    "another key is recorded for this node, and it has not signed the request",
    `if the worker was reinstalled or has lost /var/lib/kubetrust, run: ${deleteCommand(node)}; otherwise someone else has a certificate for its name`,
  );
}

/** Why the holder of an expired certificate gets no new one. `lease` is the Node's, which its kubelet renews. */
export function recoveryRefusal(
  { certificate, node, record, hasRecordedKey }: Claim,
  lease: ApiObject | undefined,
  limit: number,
  trust: Trust,
): Refusal | undefined {
  const { now } = trust;
  if (!record) return refusal("no-record", "no key is recorded for this Node", TOKEN_FIX);
  if (!hasRecordedKey) return refusal("wrong-key", "the recorded key has not signed the request", TOKEN_FIX);
  if (predatesLeak(record, trust.leaked) || leakRefusal(certificate, trust) || leakRefusal(record.certificate, trust))
    return refusal("compromised", "the key is from before a rotation with --compromised", TOKEN_FIX);
  if (standingOf(record.certificate, trust) !== "accepted" || nodeOf(record.certificate) !== node.metadata.name)
    return refusal("retired-ca", "the recorded certificate is not for this node, or its CA is not in use", TOKEN_FIX);
  const early = clockRefusal(certificate, trust) ?? clockRefusal(record.certificate, trust);
  if (early) return early;
  if (now <= certificate.notAfter)
    return refusal("not-expired", `the certificate is valid until ${formatTime(certificate.notAfter)}`);

  const end = new Date(Math.max(certificate.notAfter.getTime(), record.certificate.notAfter.getTime()));
  if (now > later(end, limit)) {
    const ago = formatDuration(now.getTime() - end.getTime());
    const fix = `raise --worker-recovery on the control plane; or ${TOKEN_FIX}`;
    return refusal("too-late", `the certificate expired ${ago} ago, and the limit is ${formatDuration(limit)}`, fix);
  }
  const heartbeat = lastHeartbeat(lease);
  if (heartbeat && heartbeat > later(end, HEARTBEAT_MARGIN)) {
    const message = `the kubelet still ran at ${formatTime(heartbeat)}, so it had a later certificate than this one`;
    return refusal("superseded", message, TOKEN_FIX);
  }
  if (!isReady(node)) return undefined;
  return refusal("ready", "the Node is Ready", "wait until the controller-manager has marked the Node as NotReady");
}

function isReady(node: ApiObject): boolean {
  const conditions = listAt(node, "status", "conditions");
  return conditions.some((each) => stringAt(each, "type") === "Ready" && stringAt(each, "status") === "True");
}

/** The API server's own stamp is preferred, because `renewTime` is by the worker's clock. */
function lastHeartbeat(lease: ApiObject | undefined): Date | undefined {
  const renewer = listAt(lease, "metadata", "managedFields").find(
    (each) => valueAt(each, "fieldsV1", "f:spec", "f:renewTime") !== undefined,
  );
  const time = stringAt(renewer, "time") ?? stringAt(lease, "spec", "renewTime");
  return time === undefined ? undefined : new Date(time);
}
