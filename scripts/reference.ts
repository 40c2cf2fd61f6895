// Writes docs/reference/commands.md from the commands' own definitions: node --import tsx scripts/reference.ts
import { writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import type { Command } from "commander";
import { examplesOf } from "../src/programs/cli/options/common.ts";
import { buildProgram } from "../src/programs/cli/program.ts";

export const REFERENCE: string = fileURLToPath(new URL("../docs/reference/commands.md", import.meta.url));

/** The commands that do something, as opposed to those that only group others. */
export async function leafCommands(): Promise<Command[]> {
  const leaves = (command: Command): Command[] =>
    command.commands.length > 0 ? command.commands.flatMap(leaves) : [command];
  return leaves(await buildProgram(() => true));
}

export function fullName(command: Command): string {
  return command.parent ? `${fullName(command.parent)} ${command.name()}` : command.name();
}

/** An option that at least this many commands describe in the same words is listed once, at the top. */
const SHARED_BY = 5;

function row(term: string, text: string): string {
  return `| \`${term.replaceAll("|", "\\|")}\` | ${text.replace(/[|<*]/g, "\\$&")} |`;
}

function table(heading: string, rows: readonly string[]): string {
  return rows.length > 0 ? [`| ${heading} | meaning |`, "| --- | --- |", ...rows].join("\n") : "";
}

/** A command's options in the order of its help, each as its name and its row of a table. */
function optionRows(command: Command): [name: string, text: string][] {
  const help = command.createHelp();
  const options = command.options.filter(({ hidden }) => !hidden);
  const groups = help.groupItems(options, options, (each) => each.helpGroupHeading ?? "Options:");
  return [...groups.values()].flat().map((each) => [`--${each.name()}`, row(each.flags, help.optionDescription(each))]);
}

/** The rows that many commands share, by the option's name. */
function sharedRows(commands: readonly Command[]): Map<string, string> {
  const all = commands.flatMap(optionRows);
  return new Map(all.filter(([, text]) => all.filter(([, other]) => other === text).length >= SHARED_BY));
}

function section(command: Command, shared: ReadonlyMap<string, string>): string {
  const help = command.createHelp();
  const options = optionRows(command);
  const rows = [
    ...help.visibleArguments(command).map((each) => row(each.name(), help.argumentDescription(each))),
    ...options.filter(([name, text]) => shared.get(name) !== text).map(([, text]) => text),
  ];
  const names = options.filter(([name, text]) => shared.get(name) === text).map(([name]) => `\`${name}\``);
  const description = command
    .description()
    .replace(/^./, (first) => first.toUpperCase())
    .replace(/\.?$/, ".");
  return [
    `## ${fullName(command)}`,
    description,
    `\`\`\`text\n${help.commandUsage(command)}\n\`\`\``,
    table("argument or option", rows),
    names.length > 0 ? `[Shared options](#shared-options): ${names.join(", ")}.` : "",
    `\`\`\`sh\n${examplesOf(command).join("\n")}\n\`\`\``,
  ]
    .filter(Boolean)
    .join("\n\n");
}

export async function reference(): Promise<string> {
  const head = `# Commands

Generated from the code by \`npm run reference\`. \`kubectl trust\` is the same program.

- Data goes to standard output; progress, warnings and errors go to standard error.
- The exit status is 0 for done or healthy, 1 for failed or an error found, and 2 for bad usage or input.
- Durations are Go's (\`15m\`, \`1h30m\`), and also \`d\` (24 hours) and \`y\` (365 days).
- \`KUBECONFIG\`, \`--kubeconfig\`, \`--context\` and \`-n\` work as in kubectl.
- Colour is used on a terminal only, and never with \`NO_COLOR\` set.`;
  const commands = await leafCommands();
  const shared = sharedRows(commands);
  const top = [
    head,
    "## Shared options",
    "Each command lists which of these it takes.",
    table("option", [...shared.values()]),
  ];
  return `${[...top, ...commands.map((each) => section(each, shared))].join("\n\n")}\n`;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) writeFileSync(REFERENCE, await reference());
