// Prints doctor's findings and what it did not check, for a node, a kubeconfig or a cluster.

import { count, printable } from "../../../core/base/text.ts";
import type { Finding, Unchecked } from "../../../core/trust/findings.ts";
import { failOnErrors, printResult } from "../output/result.ts";
import { type OutputFormat, paint } from "../output/terminal.ts";
import { formatUnchecked } from "../output/unchecked.ts";

export interface Verdict {
  readonly findings: readonly Finding[];
  readonly unchecked: readonly Unchecked[];
}

/** `checked` says what was examined, such as "12 certificates and 30 links". */
export function printVerdict(format: OutputFormat, { findings, unchecked }: Verdict, checked: string): void {
  printResult(format, { findings, unchecked }, () => formatFindings(findings, checked) + formatUnchecked(unchecked));
}

/** Sets the exit status to 1 if a finding is at least as severe as `--fail-on`. */
export function failOnFindings(findings: readonly Finding[], threshold: Finding["severity"]): void {
  const failing = findings.filter(({ severity }) => severity === "error" || threshold === "warning");
  failOnErrors("findings", failing);
}

function formatFindings(findings: readonly Finding[], checked: string): string {
  const blocks = findings.map(({ severity, code, subject, message, fix }) => {
    const label = paint(severity === "error" ? "red" : "yellow", `${severity} ${code}`);
    return `${label} ${paint("bold", subject)}\n  ${printable(message)}\n  fix: ${printable(fix)}\n\n`;
  });
  const errors = findings.filter(({ severity }) => severity === "error").length;
  const total =
    findings.length > 0 ? `${count(errors, "error")}, ${count(findings.length - errors, "warning")}` : "no findings";
  return `${blocks.join("")}Checked ${checked}: ${total}.\n`;
}
