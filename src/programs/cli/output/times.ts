// Times in tables, as kubeadm prints them.
import { DAY, formatDuration, HOUR, MINUTE, SECOND, YEAR } from "../../../core/base/duration.ts";
import type { Cell, Colour } from "./terminal.ts";

const UNITS = [
  [YEAR, "y"],
  [DAY, "d"],
  [HOUR, "h"],
  [MINUTE, "m"],
  [SECOND, "s"],
] as const;

/** `Dec 25, 2027 08:12 UTC`. */
export function formatDate(time: Date | string): string {
  const [, day, month, year, clock = ""] = new Date(time).toUTCString().split(" ");
  return `${month} ${day}, ${year} ${clock.slice(0, 5)} UTC`;
}

/** Formats a duration in its largest unit alone, rounded down. */
export function roughly(duration: number): string {
  const [size, unit] = UNITS.find(([each]) => duration >= each) ?? [SECOND, "s"];
  return `${Math.floor(duration / size)}${unit}`;
}

/** The time that is left, or how long ago it ended, or how long until it starts. */
export function residualCell(notBefore: Date | string, notAfter: Date | string, now: Date, colour?: Colour): Cell {
  const [early, left] = [new Date(notBefore).getTime() - now.getTime(), new Date(notAfter).getTime() - now.getTime()];
  if (left < 0) return { text: `expired ${formatDuration(left)} ago`, colour: "red" };
  if (early > 0) return { text: `not yet valid, for ${formatDuration(early)}`, colour: "red" };
  return { text: roughly(left), colour };
}
