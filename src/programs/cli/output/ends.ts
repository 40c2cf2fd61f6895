// Reports when the certificates and CAs that a command has installed expire.
import { formatTime } from "../../../core/base/duration.ts";
import { describeExpiry, type Expiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { type Installed, installedBetween } from "../../../core/issuance/installed.ts";
import type { TrustGraph } from "../../../core/trust/model.ts";
import { afterSteps, type Notice, type Plan } from "../../../core/trust/plan.ts";
import { note, warn } from "./terminal.ts";

export function installedBy(graph: TrustGraph, plan: Plan): Installed[] {
  return installedBetween(graph, afterSteps(graph, plan.steps));
}

/** Groups the items that expire at the same time and have the same fix, so that they share a line. */
function grouped(installed: readonly Installed[]): Expiry[] {
  const isAlike = (a: Expiry, b: Expiry): boolean => a.end.getTime() === b.end.getTime() && a.fix === b.fix;
  return installed.flatMap((each) => {
    const group = installed.filter((other) => isAlike(each, other));
    const names = group.map(({ name }) => name).join(", ");
    return group[0] === each ? { ...each, name: group.length > 1 ? `each of ${names}` : names } : [];
  });
}

export function expiryWarnings(installed: readonly Installed[], now: Date): Notice[] {
  return grouped(installed).flatMap((each) => expiryNotice(each, now) ?? []);
}

/** The JSON field `ends`. */
export function expiryResults(installed: readonly Installed[], now: Date): object[] {
  return installed.map((each) => {
    const { name, kind, subject, end } = each;
    return { name, kind, subject, end: formatTime(end), soon: expiryNotice(each, now) !== undefined };
  });
}

/** A command's own warnings, and any further JSON fields. */
interface Remarks {
  readonly warnings: readonly Notice[];
}

/** The JSON fields `ends` and `warnings`, with the command's own `remarks`. */
export function expiryFields(installed: readonly Installed[], now: Date, remarks: Remarks = { warnings: [] }): object {
  const warnings = [
    ...expiryWarnings(installed, now),
    ...remarks.warnings.map(({ message, fix }) => ({ message, fix })),
  ];
  return { ...remarks, ends: expiryResults(installed, now), warnings };
}

/** Prints each expiry on standard error, as a warning if it is soon, and then the command's own warnings. */
export function reportExpiries(installed: readonly Installed[], now: Date, remarks: Remarks = { warnings: [] }): void {
  for (const each of grouped(installed)) {
    const notice = expiryNotice(each, now);
    if (notice) warn(notice.message, notice.fix);
    else note(`${each.name} expires at ${describeExpiry(each.end, now)}`);
  }
  for (const { message, fix } of remarks.warnings) warn(message, fix);
}
