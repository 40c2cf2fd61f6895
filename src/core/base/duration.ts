import { InputError } from "./errors.ts";

// Durations are milliseconds throughout.
export const SECOND = 1000;
export const MINUTE: number = 60 * SECOND;
export const HOUR: number = 60 * MINUTE;
export const DAY: number = 24 * HOUR;
export const YEAR: number = 365 * DAY;

const UNITS: Readonly<Record<string, number>> = {
  y: YEAR,
  d: DAY,
  h: HOUR,
  m: MINUTE,
  s: SECOND,
  ms: 1,
  us: 1e-3,
  µs: 1e-3,
  ns: 1e-6,
};
const PART = /(\d+(?:\.\d*)?|\.\d+) ?(ms|us|µs|ns|[ydhms]) ?/gy;

/** Reads Go's durations (`15m`, `1h30m`), and also `d` (24 hours) and `y` (365 days). */
export function parseDuration(text: string): number {
  const trimmed = text.trim().replace(/^\+/, "");
  if (trimmed === "0") return 0;
  const parts = trimmed.length > 64 ? [] : [...trimmed.matchAll(PART)];
  if (parts.length === 0 || parts.map((part) => part[0]).join("") !== trimmed) {
    const cause = /^[\d.]+$/.test(trimmed) ? "it has no unit" : "the units are y, d, h, m and s, in lower case";
    throw new InputError(`"${text.slice(0, 64)}" is not a duration: ${cause}`, {
      fix: "write it like 15m, 1h30m, 90d or 1y",
    });
  }
  const total = parts.reduce((sum, [, amount, unit = ""]) => sum + Number(amount) * (UNITS[unit] ?? 0), 0);
  if (total > 200 * YEAR) throw new InputError(`${trimmed} is longer than the limit of 200y`);
  return Math.round(total);
}

/** A certificate's lifetime: a duration of at least one minute. */
export function parseValidity(text: string): number {
  const validity = parseDuration(text);
  if (validity < MINUTE) throw new InputError(`${text.trim()} is less than the shortest lifetime, 1m`);
  return validity;
}

/** The two largest units of a duration, such as `1h30m` or `364d23h`, to the nearest second. */
export function formatDuration(duration: number): string {
  let rest = Math.round(Math.abs(duration) / SECOND) * SECOND;
  const parts = Object.entries(UNITS)
    .slice(0, 5)
    .map(([unit, size]) => {
      const amount = Math.floor(rest / size);
      rest -= amount * size;
      return amount > 0 ? `${amount}${unit}` : "";
    });
  const first = parts.findIndex((part) => part !== "");
  return first < 0 ? "0s" : parts.slice(first, first + 2).join("");
}

/** RFC 3339 in UTC, to the second, as Kubernetes writes times. */
export function formatTime(time: Date): string {
  return time.toISOString().replace(/\.\d+Z$/, "Z");
}

/** Like `formatTime`, but without separators, for use in a name: `20261225T090000Z`. */
export function formatStamp(time: Date): string {
  return formatTime(time).replace(/[-:]/g, "");
}

export function later(time: Date, duration: number): Date {
  return new Date(time.getTime() + duration);
}

export function earliest(first: Date, ...others: readonly Date[]): Date {
  return new Date(Math.min(first.getTime(), ...others.map(Number)));
}
