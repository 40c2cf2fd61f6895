import { valueAt } from "../input/yaml.ts";
import type { Finding } from "./findings.ts";
import { certificatesIn, secretOwner } from "./webhook-secrets.ts";
import type { WebhookSettings } from "./webhook-settings.ts";
import { describeTarget, type Injector, type Target } from "./webhook-targets.ts";

/** What was read, from a cluster or from manifests. A Secret is undefined only when it is known not to exist. */
export interface WebhookObjects {
  readonly caSecret: unknown;
  readonly secret: unknown;
  /** Those that point at the Service. */
  readonly targets: readonly Target[];
}

/** Why a caller will not have an object written. */
export type Refusal = Pick<Finding, "code" | "message" | "fix">;

export interface Restrictions {
  /** Asked about each Secret that exists. A refusal stops everything: that Secret's content is not even used. */
  readonly refuseSecret?: ((secret: unknown) => Refusal | undefined) | undefined;
  /** A refused target is left as it is, and holds back a CA rotation for as long as that would break it. */
  readonly refuseTarget?: ((target: Target) => Refusal | undefined) | undefined;
}

export interface Claims {
  readonly writable: Target[];
  /** A Secret is somebody else's, so nothing at all may be written. */
  readonly blocked: boolean;
  readonly problems: Finding[];
}

function ownedBy(owner: Injector | undefined, subject: string, { takeOver }: WebhookSettings): Refusal | undefined {
  if (owner === undefined || (takeOver && owner !== "cert-manager")) return undefined;
  return {
    code: "other-injector",
    message: `${subject} belongs to ${owner}, and is left alone`,
    fix:
      owner === "cert-manager"
        ? "delete cert-manager's Certificate, and remove the cert-manager.io annotations from the Secret and the targets"
        : `to replace ${owner}, ask for a take-over (--take-over)`,
  };
}

/** kube-webhook-certgen leaves no mark on a target but its CA, whose whole subject is `O=nil1`. */
function injectorOf({ injector, caBundle }: Target, stored: unknown): Injector | undefined {
  if (injector || caBundle === stored) return injector;
  const authorities = certificatesIn(caBundle);
  return authorities.length === 1 && authorities[0]?.subject === "O=nil1" ? "kube-webhook-certgen" : undefined;
}

/** Sorts out what is kubetrust's to write, and what is another's. */
export function claims(settings: WebhookSettings, objects: WebhookObjects, restrictions: Restrictions): Claims {
  const problems: Finding[] = [];
  const secrets = [
    [settings.caSecret, objects.caSecret],
    [settings.secret, objects.secret],
  ] as const;
  for (const [name, secret] of secrets.filter(([, each]) => each !== undefined)) {
    const subject = `Secret ${settings.namespace}/${name}`;
    const immutable = valueAt(secret, "immutable") === true && {
      code: "immutable-secret",
      message: `${subject} is immutable, so its certificate cannot be renewed`,
      fix: `kubectl delete secret -n ${settings.namespace} ${name}`,
    };
    const refusal = restrictions.refuseSecret?.(secret) ?? ownedBy(secretOwner(secret), subject, settings) ?? immutable;
    if (refusal) problems.push({ ...refusal, severity: "error", subject });
  }
  const blocked = problems.length > 0;
  const stored = valueAt(objects.secret, "data", "ca.crt");
  const writable = objects.targets.filter((target) => {
    const subject = describeTarget(target);
    if (target.unverified) {
      const message = `${subject} has insecureSkipTLSVerify, so it cannot take a caBundle`;
      problems.push({ code: "unverified-target", severity: "warning", subject, message, fix: "remove that field" });
      return false;
    }
    const refusal = restrictions.refuseTarget?.(target) ?? ownedBy(injectorOf(target, stored), subject, settings);
    if (refusal) problems.push({ ...refusal, severity: "error", subject });
    return !refusal;
  });
  return { writable, blocked, problems };
}
