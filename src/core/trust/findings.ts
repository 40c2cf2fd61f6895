/** One thing that is wrong, or soon will be. This is what `doctor -o json` prints. */
export interface Finding {
  /** Listed in docs/doctor.md. */
  readonly code: string;
  /** An error is broken now, or breaks at a restart; a warning still works. */
  readonly severity: "error" | "warning";
  /** The file or API object to look at. */
  readonly subject: string;
  /** Who is affected, and the cause. */
  readonly message: string;
  /** A shell command wherever one command can do it. */
  readonly fix: string;
}

/** The printed fields alone, without repeats: errors first, and otherwise in the order given. */
export function orderFindings(findings: readonly Finding[]): Finding[] {
  const plain = findings.map(({ code, severity, subject, message, fix }) => ({
    code,
    severity,
    subject,
    message,
    fix,
  }));
  const unique = [...new Map(plain.map((finding) => [JSON.stringify(finding), finding])).values()];
  return unique.sort((a, b) => Number(a.severity === "warning") - Number(b.severity === "warning"));
}
