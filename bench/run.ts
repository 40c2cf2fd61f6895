// The benchmark runner: npm run bench [-- [--node-24] NAME…]. Files run one at a time, so that none disturbs another.
import { execFileSync } from "node:child_process";
import { availableParallelism, cpus } from "node:os";
import { basename } from "node:path";
import { parseArgs } from "node:util";
import { provide } from "../test/harness/needs.ts";
import { findFiles, launch, readSuite, workspace } from "../test/harness/suite.ts";
import type { Row } from "./measure.ts";

const nameOf = (file: string) => basename(file, ".bench.ts");
const round = (value: number) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));

function isMissed({ ours, baseline, max, maxRatio }: Row): boolean {
  return ours > (max ?? Infinity) || (maxRatio !== undefined && ours > maxRatio * baseline!.value);
}

function cells(row: Row): string[] {
  const { what, ours, unit = "ms", baseline, max, maxRatio } = row;
  const targets = [maxRatio !== undefined && `≤ ${maxRatio}x`, max !== undefined && `≤ ${max} ${unit}`].filter(Boolean);
  return [
    what,
    `${round(ours)} ${unit}`,
    baseline ? `${round(baseline.value)} ${unit} (${baseline.name})` : "",
    baseline?.value ? `${(ours / baseline.value).toFixed(2)}x` : "",
    targets.join(", "),
    targets.length === 0 ? "" : isMissed(row) ? "MISSED" : "met",
  ];
}

/** As Markdown, which reads well in a terminal too. */
function table(rows: Row[]): string {
  const head = ["what", "ours", "baseline", "ratio", "target", "result"];
  const body = rows.map(cells);
  const widths = head.map((title, column) => Math.max(title.length, ...body.map((line) => line[column]!.length)));
  const lines = [head, widths.map((width) => "-".repeat(width)), ...body];
  return lines.map((line) => `| ${line.map((cell, column) => cell.padEnd(widths[column]!)).join(" | ")} |`).join("\n");
}

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: { "node-24": { type: "boolean" } },
});
const all = findFiles("bench", ".bench.ts");
const names = positionals.map(nameOf);
const unknown = names.find((name) => !all.map(nameOf).includes(name));
if (unknown) {
  console.error(`no benchmark "${unknown}"; there are: ${all.map(nameOf).join(", ")}`);
  process.exit(2);
}

const node = flags["node-24"] ? provide(["node-24"], workspace)["node-24"]! : process.execPath;
const rows: Row[] = [];
const broken: string[] = [];
/** These take from twenty minutes to an hour, so they run only when they are named. */
const LONG = ["soak", "real-node"];
const isChosen = (name: string) => (names.length === 0 ? !LONG.includes(name) : names.includes(name));
for (const file of all.filter((file) => isChosen(nameOf(file)))) {
  console.error(`running ${file}`);
  try {
    const { fault, output, report, logs } = await launch(readSuite(file), { node, storage: "disk" });
    rows.push(...(report.match(/.+/g) ?? []).map((line) => JSON.parse(line)));
    process.stderr.write(fault ? logs + output : output);
    if (fault || !report) broken.push(`${file}: ${fault ?? "reported nothing"}`);
  } catch (error) {
    broken.push(`${file}: ${(error as Error).message}`);
  }
}

const version = execFileSync(node, ["--version"], { encoding: "utf8" }).trim();
console.log(`\nNode ${version}, ${availableParallelism()} cores of ${cpus()[0]?.model}\n\n${table(rows)}`);
for (const line of broken) console.log(`NOT MEASURED ${line}`);
process.exitCode = broken.length > 0 || rows.some(isMissed) ? 1 : 0;
