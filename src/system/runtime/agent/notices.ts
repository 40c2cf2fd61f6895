import type { Notice } from "../../../core/trust/plan.ts";
import type { Log } from "../log.ts";

/** Returns a function that takes the current notices, and logs those that were absent from its previous call. */
export function createNoticeLogger(log: Log): (notices: readonly Notice[]) => void {
  let logged = new Set<string>();
  return (notices) => {
    for (const { message, fix } of notices) if (!logged.has(message)) log.warn({ fix }, message);
    logged = new Set(notices.map(({ message }) => message));
  };
}
