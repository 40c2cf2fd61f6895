import type { Option } from "commander";

export function requestSigningOptions(): Option[] {
  return [];
}
