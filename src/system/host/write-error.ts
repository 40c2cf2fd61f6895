import { failureOf, KubetrustError } from "../../core/base/errors.ts";
import { causeOf } from "./read-file.ts";

/** The error for a failed write. `what` says what could not be done, and the cause follows it in plain words. */
export function writeError(what: string, cause: unknown, fix?: string): KubetrustError {
  return new KubetrustError(`${what}: ${causeOf(cause)}`, { cause, fix, failure: failureOf(cause) ?? "write-failed" });
}
