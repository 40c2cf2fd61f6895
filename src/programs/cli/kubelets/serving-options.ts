import type { Option } from "commander";

export function servingOptions(): Option[] {
  return [];
}
