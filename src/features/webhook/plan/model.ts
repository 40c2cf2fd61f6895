// The state of one webhook's certificates, and the moves that change it.

import type { KeyObject } from "node:crypto";
import type { Finding } from "../../../core/trust/findings.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { San } from "../../../core/x509/names.ts";
import type { Presented } from "./retiring.ts";
import type { KeyPair, SecretReading, WebhookCa } from "./secrets.ts";
import type { WebhookSettings } from "./settings.ts";
import type { WebhookTarget } from "./targets.ts";
/** One write, or a pause. */
export type Move = {
  readonly reason: string;
  /** It records the time by which the moves before it were done. Whoever was slow with those plans again first. */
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
  /** The caBundle that this plan has given them all. */
  readonly injected?: string;
}

export interface MoveContext {
  readonly settings: WebhookSettings;
  /** Those of the settings, and the hosts of the targets. */
  readonly names: readonly San[];
  /** The CAs that the targets and Secrets held at the start, among which is the issuer of whatever is being served. */
  readonly knownAuthorities: () => readonly Certificate[];
  /** What the server is known to present at that time, which may be nothing. */
  readonly presented: (now: Date) => readonly Presented[];
  /** What the API server's clock said at the start, if one was asked. */
  readonly serverTime: Date | undefined;
  readonly newKey: (owner: "ca" | "leaf") => Promise<KeyObject>;
  /** Later moves hold the bytes of a new certificate, so each draft is signed, or previewed, as soon as it is made. */
  readonly complete: (draft: Certificate) => Promise<Certificate>;
  /** Neither start a CA rotation nor move one on. */
  readonly hold: boolean;
}

export function afterMove(state: WebhookState, move: Move): WebhookState {
  if (move.action === "store-ca") return { ...state, ca: { value: move.ca } };
  if (move.action === "store-leaf")
    return { ...state, ca: { value: move.ca }, leaf: { value: move.leaf }, leafBundle: move.caBundle };
  return move.action === "inject" ? { ...state, injected: move.caBundle } : state;
}

/** What was read, from a cluster or from manifests. A Secret is undefined only when it is known not to exist. */
export interface WebhookObjects {
  readonly caSecret: unknown;
  readonly secret: unknown;
  /** Those that point at the Service. */
  readonly targets: readonly WebhookTarget[];
  /** The targets of other Services, where they were looked for. */
  readonly otherTargets?: readonly WebhookTarget[] | undefined;
  /** What the server was seen to present, where it was dialled. */
  readonly presented?: readonly Presented[] | undefined;
  /** What the API server's clock says, where one was asked. */
  readonly serverTime?: Date | undefined;
}

/** Why a caller will not have an object written. */
export type WriteRefusal = Pick<Finding, "code" | "message" | "fix">;
