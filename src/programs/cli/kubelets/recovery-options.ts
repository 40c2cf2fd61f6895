import type { Option } from "commander";

export function workerRecoveryOptions(): Option[] {
  return [];
}
