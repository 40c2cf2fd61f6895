import { printable } from "../../../core/base/text.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { paint } from "./terminal.ts";

/** The end of a report, which says what it could not see. It is empty if the report saw everything. */
export function formatUnchecked(unchecked: readonly Unchecked[]): string {
  const lines = unchecked.map(({ subject, reason }) => `  ${printable(subject)}: ${printable(reason)}\n`);
  return lines.length > 0 ? `\n${paint("bold", "Not checked:")}\n${lines.join("")}` : "";
}
