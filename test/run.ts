// The test runner: npm test [-- [--test-name-pattern P] [--jobs N] [--patience SECONDS] [--verbose] [--long] [--node-24] FILE…]
import { statSync } from "node:fs";
import { availableParallelism } from "node:os";
import { relative, resolve } from "node:path";
import { parseArgs } from "node:util";
import { repository } from "./harness/context.ts";
import { Missing, provide } from "./harness/needs.ts";
import { findFiles, launch, prepare, readSuite, type Suite, workspace } from "./harness/suite.ts";

/** Beside the unit tests, these are repeated on Node 24: they lean most on Node's own crypto, TLS and modules. */
const ON_NODE_24 = [
  "test/renewal/renew.test.ts",
  "test/doctor/kubectl-verdict.test.ts",
  "test/webhook/library.test.ts",
];

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    "test-name-pattern": { type: "string", multiple: true, default: [] },
    jobs: { type: "string", default: String(Math.min(8, availableParallelism() + 2)) },
    patience: { type: "string" },
    verbose: { type: "boolean" },
    long: { type: "boolean", default: false },
    "node-24": { type: "boolean" },
  },
});
const total = { passed: 0, failed: 0 };
const failedFiles: string[] = [];
const skipped: string[] = [];
const leftForLongRun: string[] = [];

function chooseSuites(): Suite[] {
  const named = positionals.map((path) => relative(repository, resolve(path)));
  const files = (named.length > 0 ? named : ["src", "test"]).flatMap((path) =>
    statSync(resolve(repository, path), { throwIfNoEntry: false })?.isFile() ? path : testsUnder(path),
  );
  const suites = files.map(readSuite).sort((a, b) => b.seconds - a.seconds);
  if (flags["node-24"] && named.length === 0) {
    return suites.filter((suite) => !suite.isolated || ON_NODE_24.includes(suite.file));
  }
  const chosen = suites.filter((suite) => suite.long === flags.long || named.includes(suite.file));
  leftForLongRun.push(...suites.filter((suite) => suite.long && !chosen.includes(suite)).map(({ file }) => file));
  return chosen;
}

function testsUnder(folder: string): string[] {
  const files = findFiles(folder, ".test.ts");
  if (files.length === 0 && positionals.length > 0) fail(folder, 1, "no such test file or folder of tests");
  return files;
}

function fail(file: string, count: number, why: string): void {
  total.failed += count;
  failedFiles.push(file);
  console.log(`FAIL  ${file}  ${why}`);
}

function canRun(suite: Suite): boolean {
  try {
    prepare(suite);
    return true;
  } catch (error) {
    if (error instanceof Missing) skipped.push(`${suite.file}: ${error.message}`);
    else fail(suite.file, 1, (error as Error).message);
    return false;
  }
}

function nodeOptions(report: string): string[] {
  return [
    ...["--import", new URL("harness/each-test.ts", import.meta.url).href],
    ...["--test-reporter=spec", "--test-reporter-destination=stdout"],
    ...["--test-reporter=tap", `--test-reporter-destination=${report}`],
    ...flags["test-name-pattern"].map((pattern) => `--test-name-pattern=${pattern}`),
  ];
}

async function runSuite(suite: Suite, node?: string): Promise<void> {
  const { fault, output, report, logs, seconds, cpuSeconds } = await launch(suite, {
    node,
    nodeOptions,
    patience: Number(flags.patience) || undefined,
    storage: suite.needs.includes("machines") ? "disk" : "memory",
  });
  const count = (name: string) => Number(new RegExp(`^# ${name} (\\d+)$`, "m").exec(report)?.[1] ?? 0);
  const [passed, failed] = [count("pass"), count("fail") + count("cancelled")];
  const filtered = flags["test-name-pattern"].length > 0;
  const skips = [...report.matchAll(/^ *(?:not )?ok \d+ - (.* # (?:SKIP|TODO).*)$/gm)]
    .map((match) => `${suite.file}: ${match[1]}`)
    .filter((line) => !line.endsWith("test name does not match pattern"));
  skipped.push(...skips);
  total.passed += passed;

  const time = `${seconds.toFixed(1)} s${cpuSeconds ? ` (processor: ${cpuSeconds.toFixed(0)} s)` : ""}`;
  const empty = passed + skips.length === 0 && !filtered;
  if (failed > 0 || fault || empty) {
    console.log(`\n===== ${suite.file}\n${logs}${logs && "--- output\n"}${output}`);
    const why = failed > 0 ? `${failed} failed` : (fault ?? "ran no test");
    fail(suite.file, Math.max(failed, 1), `${passed} passed, ${why}, ${time}`);
    return;
  }
  if (flags.verbose) console.log(output);
  console.log(`ok    ${suite.file}  ${passed} passed, ${time}`);
}

const node = flags["node-24"] ? provide(["node-24"], workspace)["node-24"] : undefined;
const queue = chooseSuites().filter(canRun);
await Promise.all(
  Array.from({ length: Math.max(1, Number(flags.jobs) || 1) }, async () => {
    for (let suite = queue.shift(); suite; suite = queue.shift()) await runSuite(suite, node);
  }),
);

if (skipped.length > 0) {
  const rule = "!".repeat(100);
  const strict = process.env.CI === "true";
  if (strict) total.failed += skipped.length;
  console.log(`\n${rule}\n${skipped.length} SKIPPED${strict ? ", which is a failure when CI=true" : ""}:`);
  console.log(`${skipped.map((line) => `  ${line}\n`).join("")}${rule}`);
}
if (leftForLongRun.length > 0)
  console.log(`\nlong suites that are left to npm run test:long: ${leftForLongRun.length}`);
if (failedFiles.length > 0) console.log(`\nto run the failed files again: npm test -- ${failedFiles.join(" ")}`);
console.log(`\n${total.passed} passed, ${total.failed} failed`);
process.exitCode = total.failed > 0 || total.passed === 0 ? 1 : 0;
