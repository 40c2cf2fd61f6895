import type { FailureCode } from "./failures.ts";

export interface ErrorDetails {
  /** What the user can do about it. */
  readonly fix?: string | undefined;
  readonly cause?: unknown;
  /** The code that scripts see. By default it is that of the cause. */
  readonly failure?: FailureCode | undefined;
}

/** A failure whose message is written for the user: it says what, where and why, and holds no secret. */
export class KubetrustError extends Error {
  override readonly name: string = "KubetrustError";
  readonly code: "failed" | "bad-input" = "failed";
  readonly fix: string | undefined;
  /** A finer code than `code`, where the cause has one. */
  readonly failure: FailureCode | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super(message, { cause: details.cause });
    this.fix = details.fix;
    this.failure = details.failure ?? failureOf(details.cause);
  }
}

/** Bad usage or bad input: the command exits with status 2. */
export class InputError extends KubetrustError {
  override readonly code = "bad-input";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The `code` of a system error, such as ENOENT. */
export function codeOf(error: unknown): string | undefined {
  return error instanceof Error && "code" in error && typeof error.code === "string" ? error.code : undefined;
}

/** The code that an error passes on to one that wraps it. */
export function failureOf(error: unknown): FailureCode | undefined {
  if (error instanceof KubetrustError) return error.failure;
  return codeOf(error) === "EACCES" || codeOf(error) === "EPERM" ? "permission-denied" : undefined;
}

/** The code of an error that ends a command. */
export function failureCodeOf(error: unknown): FailureCode {
  return failureOf(error) ?? (error instanceof KubetrustError ? error.code : "unexpected");
}
