// takes: 10s
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { test } from "node:test";

const MIB = 1024 * 1024;
const READER = `
  import { readFileSync } from "node:fs";
  import { parseYamlDocuments } from ${JSON.stringify(new URL("./yaml.ts", import.meta.url).href)};
  for (const text of JSON.parse(readFileSync(0, "utf8"))) {
    try {
      console.log("read " + parseYamlDocuments(text, "f", { maxBytes: ${MIB} }).length);
    } catch (error) {
      console.log(error.code + " " + error.message);
    }
  }`;

const lines = (count, line) => Array.from({ length: count }, (_, index) => `${line(index)}\n`).join("");
const tenfold = (item) => Array(10).fill(item).join(",");

const cases = [
  ["one byte too many", "#".repeat(MIB + 1), /larger than the limit of 1 MiB/],
  ["nested lists", "[".repeat(MIB), /limit of 100 levels/],
  ["nested block lists", "- ".repeat(MIB / 2), /limit of 100 levels/],
  ["nested maps", lines(1000, (depth) => `${" ".repeat(depth)}a:`), /limit of 100 levels/],
  [
    "nesting by aliases",
    `a0: &a0 []\n${lines(500, (at) => `a${at + 1}: &a${at + 1} [*a${at}]`)}`,
    /limit of 100 levels/,
  ],
  [
    "aliases of aliases",
    `a0: &a0 []\n${lines(30, (at) => `a${at + 1}: &a${at + 1} [${tenfold(`*a${at}`)}]`)}`,
    /aliases expand past the limit of 1 MiB/,
  ],
  [
    "merges of merges",
    `a0: &a0 {k: v}\n${lines(30, (at) => `a${at + 1}: &a${at + 1} {<<: [${tenfold(`*a${at}`)}]}`)}`,
    /aliases expand/,
  ],
  ["aliases of one long text", `a: &a ${"x".repeat(MIB / 2)}\nb: [${tenfold("*a")}]`, /aliases expand/],
  ["a flood of small values", `[${"1,".repeat(MIB / 2 - 1)}]`, /limit of 250000 YAML tokens/],
  ["a flood of documents", "---\n".repeat(MIB / 4), /limit of 2500 documents/],
  ["a flood of faults", `[${",".repeat(200_000)}]`, /not valid YAML/],
  ["many keys, within the limits", lines(30_000, (at) => `k${at}: v`), /^read 1$/],
  ["many anchors, within the limits", lines(12_000, (at) => `- &a${at} v\n- *a${at}`), /^read 1$/],
  ["a long run of blanks, within the limits", `a: "x${" ".repeat(MIB - 20)}y"`, /^read 1$/],
];

// The cap is on processor time, which a busy machine does not use up. Quadratic work on these takes minutes.
test("hostile YAML is settled within 192 MB of heap and 30 s of processor time in all", () => {
  const node = [process.execPath, "--max-old-space-size=192", "--import=tsx", "--input-type=module", "--eval", READER];
  const input = JSON.stringify(cases.map(([, text]) => text));
  const { status, stdout, stderr } = spawnSync("sh", ["-c", 'ulimit -t 30; exec "$@"', "sh", ...node], {
    input,
    encoding: "utf8",
  });
  assert.equal(status, 0, stdout + stderr);
  const outcomes = stdout.split("\n");
  for (const [index, [situation, , expected]] of cases.entries()) {
    assert.match(outcomes[index], /^(read|bad-input) /, situation);
    assert.match(outcomes[index], expected, `${situation}: ${outcomes[index]}`);
  }
});
