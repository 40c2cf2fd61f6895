import { formatDuration, MINUTE, SECOND, YEAR } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import { parseSan, type San } from "../../../core/x509/names.ts";
import { requireSecretKeys, type SecretKeys } from "./key-names.ts";
import { targetsIn, type WebhookTarget } from "./targets.ts";

export const DEFAULT_SECRET = "manager-serving-cert";
export const DEFAULT_CA_SECRET = "webhook-serving-ca";
export const DEFAULT_VALIDITY: number = YEAR;
export const DEFAULT_CA_VALIDITY: number = 10 * YEAR;
export const DEFAULT_KEY_TYPE: KeyType = "ECDSA-P256";
/** Three times the longest that a kubelet takes, by default, to update a mounted Secret. */
const DEFAULT_GRACE = 5 * MINUTE;
/** The time allowed for every API server's watch to deliver a changed caBundle. */
const PROPAGATION = 10 * SECOND;

/**
 * The user's settings. If a lifetime or key type is given, a stored certificate that lasts longer or has another key
 * type is replaced.
 */
export interface WebhookRequest {
  readonly namespace: string;
  readonly service: string;
  readonly secret?: string | undefined;
  readonly caSecret?: string | undefined;
  /** Someone else supplies the CA in `caSecret`, so kubetrust waits for it and never makes one. */
  readonly requireCa?: boolean | undefined;
  readonly secretKeys?: SecretKeys | undefined;
  /** Names besides the Service's and those of opted-in URLs. */
  readonly sans?: readonly string[] | undefined;
  readonly validity?: number | undefined;
  readonly caValidity?: number | undefined;
  /** The longest that the server may go on presenting a replaced certificate. */
  readonly grace?: number | undefined;
  readonly keyType?: KeyType | undefined;
  /** Replace service-ca and kube-webhook-certgen. */
  readonly takeOver?: boolean | undefined;
  /** Replace cert-manager, and delete its Certificate. `takeOver` never implies this. */
  readonly fromCertManager?: boolean | undefined;
  /** The user confirms that the server presents the stored certificate. This is for a server that is unreachable. */
  readonly dropForeignCas?: boolean | undefined;
}

export interface WebhookSettings extends WebhookRequest {
  readonly secret: string;
  readonly caSecret: string;
  readonly grace: number;
  /** The pause between publishing a CA and using it. */
  readonly propagation: number;
  readonly names: readonly San[];
}

const LABEL = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/;
const SUBDOMAIN = /^(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*$/;
const MAX_SANS = 100;

function requireName(what: string, name: unknown, pattern: RegExp): void {
  if (typeof name === "string" && pattern.test(name)) return;
  throw new InputError(`"${String(name).slice(0, 80)}" cannot be the name of a ${what}`, {
    fix: "give the name alone, in lower-case letters, digits and dashes",
  });
}

function requireRoom(what: string, lifetime: number, periods: number, grace: number): void {
  if (Number.isFinite(lifetime) && lifetime >= periods * grace) return;
  throw new InputError(
    `a ${what} of ${formatDuration(lifetime)} is too short for a grace period of ${formatDuration(grace)}: the old certificate would expire while still in use`,
    { fix: `make it at least ${formatDuration(periods * grace)}, or shorten the grace period` },
  );
}

/** Checks a request and fills in its defaults. */
export function webhookSettings(request: WebhookRequest): WebhookSettings {
  const { namespace, service, secret = DEFAULT_SECRET, caSecret = DEFAULT_CA_SECRET } = request;
  const { sans = [], grace = DEFAULT_GRACE } = request;
  requireName("namespace", namespace, LABEL);
  requireName("Service", service, LABEL);
  for (const name of [secret, caSecret]) requireName("Secret", name, SUBDOMAIN);
  if (secret === caSecret) {
    throw new InputError(`the CA and the serving certificate cannot share the Secret ${secret}`, {
      fix: "name two Secrets, so that the pod never mounts the CA's key",
    });
  }
  if (request.secretKeys) requireSecretKeys(request.secretKeys);
  if (sans.length > MAX_SANS) throw new InputError(`${sans.length} SANs are more than the limit of ${MAX_SANS}`);
  if (!(grace >= SECOND)) throw new InputError("the grace period must be at least 1s");
  // Renewal starts with a third of the lifetime left. That must cover two grace periods for a CA, and one for a leaf.
  requireRoom("validity", request.validity ?? DEFAULT_VALIDITY, 3, grace);
  requireRoom("CA validity", request.caValidity ?? DEFAULT_CA_VALIDITY, 6, grace);
  const inCluster = `${service}.${namespace}.svc`;
  const names = [
    ...[inCluster, `${inCluster}.cluster.local`, `${service}.${namespace}`, service].map(
      (value): San => ({ type: "dns", value }),
    ),
    ...sans.map(parseSan),
  ];
  return { ...request, secret, caSecret, grace, propagation: Math.min(PROPAGATION, grace / 2), names };
}

/** Returns `NAMESPACE/NAME`, the form of a target's `service`. */
export function serviceKey({ namespace, service }: Pick<WebhookRequest, "namespace" | "service">): string {
  return `${namespace}/${service}`;
}

/** The flags that select the same Service and Secrets in another run. */
export function namingFlags({ namespace, service, secret, caSecret }: WebhookSettings): string {
  return `-n ${namespace} --service ${service} --secret ${secret} --ca-secret ${caSecret}`;
}

/** The targets in these objects that point at the Service. */
export function ownTargets(objects: readonly unknown[], settings: WebhookSettings): WebhookTarget[] {
  return objects.flatMap(targetsIn).filter(({ service }) => service === serviceKey(settings));
}
