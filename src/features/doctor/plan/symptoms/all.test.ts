import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { KEYWORDS, SYMPTOMS } from "./all.ts";

/** The parts of a pattern between those `|` that are outside all brackets. */
function alternatives(source: string): string[] {
  const found = [""];
  let depth = 0;
  for (const [token] of source.matchAll(/\\.|\[(?:\\.|[^\]])*\]|./g)) {
    depth += Number(token === "(") - Number(token === ")");
    if (token === "|" && depth === 0) found.push("");
    else found[found.length - 1] += token;
  }
  return found;
}

test("no wording lacks a keyword, which would keep its lines from being read", () => {
  const wordings = SYMPTOMS.flatMap(({ pattern }) => alternatives(pattern.source));
  assert.ok(wordings.length > SYMPTOMS.length);
  assert.deepEqual(
    wordings.filter((wording) => !KEYWORDS.test(wording.replaceAll("[ _]", " "))),
    [],
  );
});

test("a symptom without a fix of its own is about a certificate, so that its connection gives one", () => {
  const lacking = SYMPTOMS.filter(({ fix, about = "" }) => !fix && !["own", "peer", "client"].includes(about));
  assert.deepEqual(lacking, []);
});

test("the manual lists every code", () => {
  const manual = ["doctor", "explain"].map((page) => readFileSync(`docs/reference/${page}.md`, "utf8")).join();
  const codes = new Set(SYMPTOMS.map(({ code }) => code));
  assert.deepEqual(
    [...codes].filter((code) => !manual.includes(`| \`${code}\` `)),
    [],
  );
});
