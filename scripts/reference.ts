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

function section(command: Command): string {
  const help = command.createHelp();
  const row = (term: string, text: string): string =>
    `| \`${term.replaceAll("|", "\\|")}\` | ${text.replace(/[|<*]/g, "\\$&")} |`;
  const rows = [
    ...help.visibleArguments(command).map((each) => row(each.name(), help.argumentDescription(each))),
    ...command.options.filter(({ hidden }) => !hidden).map((each) => row(each.flags, help.optionDescription(each))),
  ];
  const description = command
    .description()
    .replace(/^./, (first) => first.toUpperCase())
    .replace(/\.?$/, ".");
  return [
    `## ${fullName(command)}`,
    description,
    `\`\`\`text\n${help.commandUsage(command)}\n\`\`\``,
    ["| argument or option | meaning |", "| --- | --- |", ...rows].join("\n"),
    `\`\`\`sh\n${examplesOf(command).join("\n")}\n\`\`\``,
  ].join("\n\n");
}

export async function reference(): Promise<string> {
  const head = `# Commands

Generated from the code by \`npm run reference\`. \`kubectl trust\` is the same program.

- Data goes to standard output; progress, warnings and errors go to standard error.
- The exit status is 0 for done or healthy, 1 for failed or an error found, and 2 for bad usage or input.
- Durations are Go's (\`15m\`, \`1h30m\`), and also \`d\` (24 hours) and \`y\` (365 days).
- \`KUBECONFIG\`, \`--kubeconfig\`, \`--context\` and \`-n\` work as in kubectl.
- Colour is used on a terminal only, and never with \`NO_COLOR\` set.`;
  return `${[head, ...(await leafCommands()).map(section)].join("\n\n")}\n`;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) writeFileSync(REFERENCE, await reference());
