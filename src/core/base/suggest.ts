import { closest, distance } from "fastest-levenshtein";

/** The known name of which `typed` is most likely a misspelling. */
export function nearest(typed: string, known: readonly string[]): string | undefined {
  if (known.length === 0 || typed.length > 200) return undefined;
  const lower = typed.toLowerCase();
  const best = closest(lower, known);
  return distance(lower, best) <= Math.max(2, best.length / 3) ? best : undefined;
}

/** A fix for a mistyped name. */
export function suggestion(typed: string, known: readonly string[]): string {
  const best = nearest(typed, known);
  return best === undefined ? `use one of: ${known.join(", ")}` : `did you mean ${best}?`;
}
