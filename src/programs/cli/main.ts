import { basename } from "node:path";
import { CommanderError } from "commander";
import { codeOf, InputError, KubetrustError } from "../../core/base/errors.ts";
import { printable } from "../../core/base/text.ts";
import { reportSignalsWith } from "../../system/host/run-record.ts";
import { endOutput, recordError } from "./output/result.ts";
import { printError } from "./output/terminal.ts";
import { buildProgram, withoutOptionValue } from "./program.ts";

async function main(): Promise<void> {
  const [first, second] = process.argv.slice(2);
  const calledAs = basename(process.argv[1] ?? "");
  const asPlugin = calledAs === "kubectl-trust";
  // kubectl runs a program of this name to complete its plugin. The last line is a Cobra directive: 4 is "no files".
  const forKubectl = calledAs === "kubectl_complete-trust";
  if (forKubectl || first === "__complete") {
    const words = await (await import("./complete.ts")).completions(process.argv.slice(forKubectl ? 2 : 3));
    for (const line of forKubectl ? [...words, words.length > 0 ? ":4" : ":0"] : words) console.log(printable(line));
    return;
  }
  const wanted = first === "help" ? second : first;
  const program = await buildProgram((name) => name === wanted, asPlugin ? "kubectl trust" : "kubetrust");
  await program.parseAsync();
}

// A reader that has gone away, as in `kubetrust renew | head -1`, must not stop a change half-way.
for (const stream of [process.stdout, process.stderr]) {
  stream.on("error", (error: Error) => {
    if (codeOf(error) !== "EPIPE") process.exitCode = 1;
  });
}

function fail(error: unknown): void {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : 2;
    // Commander has printed its message, or the help of a command that lacks its subcommand.
    const message =
      error.code === "commander.help"
        ? "a command is missing"
        : withoutOptionValue(error.message).replace(/^error: /, "");
    if (error.exitCode !== 0) recordError(new InputError(message, { failure: "usage" }));
    return;
  }
  printError(error);
  recordError(error);
  process.exitCode = error instanceof InputError ? 2 : 1;
}

let ending: Promise<void> | undefined;

/** Standard output holds one document, even if a signal or a stray error comes as the command ends. */
function end(): Promise<void> {
  ending ??= endOutput(process.argv.slice(2));
  return ending;
}

// Node still prints the error and ends the process.
process.on("uncaughtExceptionMonitor", (error: Error) => {
  recordError(error);
  void end();
});
reportSignalsWith((signal) => {
  recordError(new KubetrustError(`stopped by ${signal}`, { failure: "interrupted" }));
  return end();
});

void main().catch(fail).then(end);
