// Compares the output that a page shows with the output of a run.
import { distance } from "fastest-levenshtein";

/** A line that stands for any number of omitted lines. */
const OMISSION = "...";

export const BOOTSTRAP_TOKEN = /\b[a-z0-9]{6}\.[a-z0-9]{16}\b/g;

/** What differs from run to run, and the word that stands for it. */
const VARYING: [RegExp, string][] = [
  [/^([IWEF])\d{4} [\d:.]+ +\d+ /g, "$1 "],
  [/\b2\d{3}-?\d\d-?\d\d(?:[T -]\d\d[:-]?\d\d(?:[:-]?\d\d(?:[.-]?\d+)?)?(?:Z| UTC)?)?\b/g, "TIME"],
  [/\b[A-Z][a-z]{2} +\d\d?,? (?:\d{4} [\d:]{5,8}|[\d:]{8} \d{4})/g, "TIME"],
  [/\b[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? [\d:]{8} UTC \d{4}/g, "TIME"],
  [/\b\d\d:\d\d:\d\d\b/g, "TIME"],
  [BOOTSTRAP_TOKEN, "TOKEN"],
  [/\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?:[0-9a-f]{2}:){3,}[0-9a-f]{2}\b|\b[0-9a-f]{8,}\b/gi, "ID"],
  [/\b\d{4}-TIME\b|\bTIME-[0-9a-z]+\b/g, "ID"],
  [/\bcsr-[a-z0-9]{5}\b/g, "ID"],
  [/\b(?:\d+(?:\.\d+)? ?(?:ms|[smhdy]|(?:second|minute|hour|day|month|year)s?)(?![a-z]) ?)+/g, "DURATION "],
  [/([-─])\1{2,}/g, "$1"],
  [/\s+/g, " "],
];

/** Components restart together, so adjacent lines about restarts come in any order. */
const CONCURRENT = /restart/i;

const split = (text: string): string[] => (text.trim() === "" ? [] : text.replace(/^\n+/, "").trimEnd().split("\n"));

function normalise(lines: string[], varies: RegExp[]): string[] {
  const rules = [...varies.map((pattern): [RegExp, string] => [new RegExp(pattern, "g"), "VARIES"]), ...VARYING];
  const plain = lines.map((line) => rules.reduce((text, [from, to]) => text.replace(from, to), line).trim());
  const runs: string[][] = [];
  for (const line of plain) {
    if (CONCURRENT.test(line) && CONCURRENT.test(runs.at(-1)?.[0] ?? "")) runs.at(-1)!.push(line);
    else runs.push([line]);
  }
  return runs.flatMap((run) => run.sort());
}

/** The stretches of lines between omissions. The first or last is empty where the text begins or ends with one. */
function stretchesOf(shown: string): string[][] {
  const stretches: string[][] = [[]];
  for (const line of split(shown)) {
    if (line.trim() === OMISSION) stretches.push([]);
    else stretches.at(-1)!.push(line);
  }
  return stretches;
}

/** `real` with the omissions of `shown`: each stretch is replaced by the lines of `real` that are most like it. */
export function abridge(real: string, shown: string, varies: RegExp[] = []): string {
  const lines = split(real).map((line) => line.trimEnd());
  const stretches = stretchesOf(shown);
  if (stretches.length === 1 || stretches.flat().length > lines.length) return lines.join("\n");
  const kept: string[] = [];
  let next = 0;
  for (const [index, stretch] of stretches.entries()) {
    const latest = lines.length - stretches.slice(index).flat().length;
    const wanted = normalise(stretch, varies).join("\n");
    const unlikeness = (at: number) =>
      distance(wanted, normalise(lines.slice(at, at + stretch.length), varies).join("\n"));
    let best = index === stretches.length - 1 ? latest : next;
    for (let at = best + 1; index > 0 && at <= latest; at++) if (unlikeness(at) < unlikeness(best)) best = at;
    kept.push(...(index > 0 ? [OMISSION] : []), ...lines.slice(best, best + stretch.length));
    next = best + stretch.length;
  }
  return kept.join("\n");
}

/** Whether `shown` is `real`, but for omissions and what differs from run to run. */
export function matches(real: string, shown: string, varies: RegExp[] = []): boolean {
  const plain = (text: string) => normalise(split(text), varies).join("\n");
  return plain(abridge(real, shown, varies)) === plain(shown);
}
