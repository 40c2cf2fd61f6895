// The state of one webhook's certificates, and the plan steps that change it.

import type { KeyObject } from "node:crypto";
import type { Finding } from "../../../core/trust/findings.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { San } from "../../../core/x509/names.ts";
import type { PresentedChain } from "./retiring.ts";
import type { KeyPair, SecretReading, WebhookCa } from "./secrets.ts";
import type { WebhookSettings } from "./settings.ts";
import type { WebhookTarget } from "./targets.ts";
/** One step of a webhook's plan, which is a write or a wait. */
export type WebhookStep = {
  readonly reason: string;
  /**
   * Whether the step records the time at which the earlier steps were complete. The caller must plan again after
   * applying those, so that the time is current.
   */
  readonly stamps?: boolean;
} & (
  | { readonly action: "store-ca"; readonly ca: WebhookCa }
  | {
      readonly action: "store-leaf";
      readonly leaf: KeyPair;
      readonly ca: WebhookCa;
      readonly caBundle: string;
      readonly issued: boolean;
    }
  | { readonly action: "inject"; readonly targets: readonly WebhookTarget[]; readonly caBundle: string }
  | { readonly action: "wait"; readonly duration: number }
);

/** One webhook certificate, as it is stored or as a plan would leave it. */
export interface WebhookState {
  readonly ca: SecretReading<WebhookCa>;
  readonly leaf: SecretReading<KeyPair>;
  /** The serving Secret's `ca.crt`, if nothing else in that Secret needs a write. */
  readonly leafBundle: string | undefined;
  /** The targets that may be written. */
  readonly targets: readonly WebhookTarget[];
  /** The caBundle that this plan has written to all the targets. */
  readonly injected?: string;
}

export interface WebhookPlanContext {
  readonly settings: WebhookSettings;
  /** The names from the settings, and the hosts of the targets. */
  readonly names: readonly San[];
  /** The CAs that the targets and Secrets held at the start. They include the issuer of the served certificate. */
  readonly knownAuthorities: () => readonly Certificate[];
  /** The certificates that the server is known to present at that time. The list may be empty. */
  readonly presented: (now: Date) => readonly PresentedChain[];
  /** The API server's time at the start, if it is known. */
  readonly serverTime: Date | undefined;
  readonly newKey: (owner: "ca" | "leaf") => Promise<KeyObject>;
  /** Signs or previews a draft. That happens at once, because later steps hold the bytes of the new certificate. */
  readonly complete: (draft: Certificate) => Promise<Certificate>;
  /** When set, the planner neither starts nor advances a CA rotation. */
  readonly hold: boolean;
}

export function afterWebhookStep(state: WebhookState, move: WebhookStep): WebhookState {
  if (move.action === "store-ca") return { ...state, ca: { value: move.ca } };
  if (move.action === "store-leaf")
    return { ...state, ca: { value: move.ca }, leaf: { value: move.leaf }, leafBundle: move.caBundle };
  return move.action === "inject" ? { ...state, injected: move.caBundle } : state;
}

/** What was read, from a cluster or from manifests. A Secret is undefined only when it is known not to exist. */
export interface WebhookObjects {
  readonly caSecret: unknown;
  readonly secret: unknown;
  /** The targets that point at the Service. */
  readonly targets: readonly WebhookTarget[];
  /** The targets of other Services, if they were listed. */
  readonly otherTargets?: readonly WebhookTarget[] | undefined;
  /** The certificates that the server presented, if it was dialled. */
  readonly presented?: readonly PresentedChain[] | undefined;
  /** The API server's time, if it is known. */
  readonly serverTime?: Date | undefined;
}

/** Why a caller refuses to let an object be written. */
export type WriteRefusal = Pick<Finding, "code" | "message" | "fix">;
