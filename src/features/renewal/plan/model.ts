// What a renewal is asked to do, and what it replaces.

import type { SanChanges } from "../../../core/issuance/selection.ts";
import type { Credential } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import type { KeyType } from "../../../core/x509/key.ts";

export interface RenewalRequest extends SanChanges {
  /** None for all. */
  readonly names?: readonly string[] | undefined;
  /** One year by default. */
  readonly validity?: ((credential: Credential) => number) | undefined;
  readonly keepKey?: ((credential: Credential) => boolean) | undefined;
  readonly keyType?: KeyType | undefined;
  readonly ifDue?: boolean | undefined;
  /** With `ifDue`: a further reason to renew a credential now. */
  readonly alsoDue?: ((credential: Credential) => string | undefined) | undefined;
  /** By name: what has been decided elsewhere, and is only folded into the plan. */
  readonly decided?: ReadonlyMap<string, Decided> | undefined;
  readonly now: Date;
}

export type Decided = Renewal | { readonly skip: string } | Notice;

export interface Renewal {
  readonly before: Credential;
  readonly after: Credential;
  readonly reason: string;
}
