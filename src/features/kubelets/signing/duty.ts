import type { Duty, DutyContext } from "../../../system/runtime/agent/duty.ts";

export type RequestSigningSettings = object;

export function requestSigningDuties(_context: DutyContext<RequestSigningSettings>): Duty[] {
  return [];
}
