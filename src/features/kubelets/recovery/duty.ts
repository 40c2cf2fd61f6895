import type { Duty, DutyContext } from "../../../system/runtime/agent/duty.ts";

export type WorkerRecoverySettings = object;

export function workerRecoveryDuties(_context: DutyContext<WorkerRecoverySettings>): Duty[] {
  return [];
}
