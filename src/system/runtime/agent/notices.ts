import type { Notice } from "../../../core/trust/plan.ts";
import type { Log } from "../log.ts";

/** Takes the notices that hold now, and logs those that did not the last time. */
export function createNoticeLogger(log: Log): (notices: readonly Notice[]) => void {
  let told = new Set<string>();
  return (notices) => {
    for (const { message, fix } of notices) if (!told.has(message)) log.warn({ fix }, message);
    told = new Set(notices.map(({ message }) => message));
  };
}
