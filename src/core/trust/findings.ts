/** One thing that is wrong, or soon will be. This is what `doctor -o json` prints. */
export interface Finding {
  /** Listed in docs/reference/doctor.md. */
  readonly code: string;
  /** An error is broken now or will break at a restart. A warning is about something that still works. */
  readonly severity: "error" | "warning";
  /** The file or API object to look at. */
  readonly subject: string;
  /** Who is affected, and the cause. */
  readonly message: string;
  /** A shell command wherever one command can do it. */
  readonly fix: string;
}

/** Something that a report could not see or judge. It is neither a finding nor a sign of health. */
export interface Unchecked {
  /** The file, server, node or kind of API object. */
  readonly subject: string;
  /** Why it was not checked, and how to have it checked if there is a way. */
  readonly reason: string;
}

/** Keeps only the printed fields, removes duplicates, and puts errors first. The order is otherwise unchanged. */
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
