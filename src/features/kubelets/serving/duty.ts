import type { Duty, DutyContext } from "../../../system/runtime/agent/duty.ts";

export type ServingSettings = object;

export function servingDuties(_context: DutyContext<ServingSettings>): Duty[] {
  return [];
}
