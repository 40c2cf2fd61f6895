// The option that makes a warning count as a failure.
import { Option } from "commander";
import type { Finding } from "../../../core/trust/findings.ts";

export interface FailOnFlags {
  readonly failOn: Finding["severity"];
}

export function failOnOption(): Option {
  return new Option("--fail-on <severity>", "exit with 1 if something of at least this severity is reported")
    .choices(["error", "warning"])
    .default("error");
}
