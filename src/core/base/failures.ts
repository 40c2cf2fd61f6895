// The stable codes by which a script tells failures apart. docs/reference/output.md explains each.

export const FAILURE_CODES = [
  // What was asked for
  "usage",
  "bad-input",
  "not-confirmed",
  "no-node",
  "no-cluster",
  // This machine
  "locked",
  "permission-denied",
  "write-failed",
  "damaged",
  "newer-format",
  "changed-meanwhile",
  // Other programs
  "api-unreachable",
  "api-denied",
  "api-error",
  "signer-unavailable",
  "request-denied",
  "timeout",
  // Refusals
  "ca-unusable",
  "clock-wrong",
  "would-break-trust",
  "unsupported-layout",
  "refused",
  // Restarts
  "restart-pending",
  "restart-failed",
  "rolled-back",
  // Rotations
  "rotation-in-progress",
  "no-rotation",
  "waiting",
  "needs-action",
  // Results that exit with status 1
  "findings",
  "differences",
  "unrecognised",
  "incomplete",
  // The rest
  "interrupted",
  "failed",
  "unexpected",
] as const;

export type FailureCode = (typeof FAILURE_CODES)[number];
