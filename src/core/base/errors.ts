export interface ErrorDetails {
  /** What the user can do about it. */
  readonly fix?: string | undefined;
  readonly cause?: unknown;
}

/** A failure whose message is written for the user: it says what, where and why, and holds no secret. */
export class KubetrustError extends Error {
  override readonly name: string = "KubetrustError";
  readonly code: "failed" | "bad-input" = "failed";
  readonly fix: string | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super(message, { cause: details.cause });
    this.fix = details.fix;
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
