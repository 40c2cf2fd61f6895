// Prints a command's result. In JSON and YAML that is one document, which is held until the command ends so that it
// can also tell of a later failure. docs/reference/output.md describes its common fields.
import { formatTime } from "../../../core/base/duration.ts";
import { failureCodeOf, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import type { FailureCode } from "../../../core/base/failures.ts";
import { formatJson } from "../../../core/base/text.ts";
import { formatYaml } from "../../../core/base/yaml.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { hasChanged } from "../../../system/host/run-record.ts";
import { formatAskedFor, nameOfNode } from "./context.ts";
import { type OutputFormat, printParts } from "./terminal.ts";

interface Failure extends Notice {
  readonly code: FailureCode;
}

interface Result {
  readonly format: OutputFormat;
  readonly data: object;
  /** Formats the whole document as JSON, a part at a time. */
  readonly jsonParts?: ((document: object) => Iterable<string>) | undefined;
}

let result: Result | undefined;
let failure: Failure | undefined;
let isChangePlanned = false;

/** Prints `data` as JSON or YAML, or else what `human` makes. A command calls this once. */
export function printResult(
  format: OutputFormat,
  data: object,
  human: () => string | Buffer,
  jsonParts?: Result["jsonParts"],
): void {
  result = { format, data, jsonParts };
  if (format === "table") process.stdout.write(human());
}

/** Prints a document for another program as it is, whatever `-o` says. */
export function printDocument(text: string): void {
  printResult("table", {}, () => text);
}

/** The fields that every changing command has. In a real run, whatever else the process has changed is added. */
export function changeFields(dryRun: boolean | undefined, hasChanges: boolean): object {
  return { dryRun: dryRun === true, hasChanges };
}

/** For a change that a dry run finds outside the plan that it prints. */
export function notePlannedChange(): void {
  isChangePlanned = true;
}

/** Makes the command exit with status 1 although it has a result. The first reason is the one that is reported. */
export function failWith(code: FailureCode, { message, fix }: Notice): void {
  process.exitCode = 1;
  failure ??= { code, message, fix };
}

/** Fails with the first of `errors`, if there is one: under its own code, or else under `code`. */
export function failOnErrors(code: FailureCode, errors: readonly Notice[]): void {
  const [first] = errors;
  if (first) failWith(first.failure ?? code, first);
}

/** Records the error that ends the command. It takes the place of a failure in the result. */
export function recordError(error: unknown): void {
  const fix = error instanceof KubetrustError ? error.fix : undefined;
  failure = { code: failureCodeOf(error), message: messageOf(error), fix };
}

/** Writes the JSON or YAML document of the command that `args` have run, if they asked for one, and forgets it. */
export async function endOutput(args: readonly string[]): Promise<void> {
  if (process.exitCode) failure ??= { code: "failed", message: "the command failed; see its standard error" };
  const format = result?.format ?? (failure && formatAskedFor(args));
  const document = format === "json" || format === "yaml" ? documentOf(result?.data, args) : undefined;
  const jsonParts = result?.jsonParts;
  [result, failure, isChangePlanned] = [undefined, undefined, false];
  if (!document) return;
  if (format === "yaml") await printParts([formatYaml(document)]);
  else await printParts(jsonParts?.(document) ?? [`${formatJson(document, 2)}\n`]);
}

function documentOf(data: object | undefined, args: readonly string[]): object {
  const error = failure ? { ...failure, fix: failure.fix ?? null } : null;
  // A result that has a time of its own keeps it.
  const time = data && "time" in data ? data.time : formatTime(new Date());
  return { ...data, ...changesIn(data), node: nameOfNode(args) ?? null, time, error };
}

function changesIn(data: object | undefined): object {
  if (!data) return { hasChanges: hasChanged() ?? null };
  if (!("hasChanges" in data)) return failure ? { hasChanges: hasChanged() ?? null } : {};
  return { hasChanges: data.hasChanges === true || isChangePlanned || (hasChanged() ?? (failure ? null : true)) };
}
