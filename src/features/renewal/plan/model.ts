// Defines the request for a renewal, and its result.

import type { SanChanges } from "../../../core/issuance/selection.ts";
import type { Credential } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import type { KeyType } from "../../../core/x509/key.ts";

export interface RenewalRequest extends SanChanges {
  /** The credentials to renew. If none is named, all are selected. */
  readonly names?: readonly string[] | undefined;
  /** The lifetime of each new certificate; one year by default. */
  readonly validity?: ((credential: Credential) => number) | undefined;
  readonly keepKey?: ((credential: Credential) => boolean) | undefined;
  readonly keyType?: KeyType | undefined;
  readonly ifDue?: boolean | undefined;
  /** With `ifDue`: a further reason to renew a credential now. */
  readonly alsoDue?: ((credential: Credential) => string | undefined) | undefined;
  /** Also warn about a certificate that is not renewed, if it can't have the lifetime or the key type. */
  readonly warnsOfUnmet?: boolean | undefined;
  /** Decisions that were made elsewhere, by credential name. The planner only merges them into the plan. */
  readonly decided?: ReadonlyMap<string, RenewalDecision> | undefined;
  readonly now: Date;
}

export type RenewalDecision = Renewal | { readonly skip: string } | Notice;

export interface Renewal {
  readonly before: Credential;
  readonly after: Credential;
  readonly reason: string;
}
