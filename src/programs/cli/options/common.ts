import { type Command, Option } from "commander";
import { parseDuration, parseValidity } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { KEY_TYPES, parseKeyType } from "../../../core/x509/key.ts";
import { parseSan, type San } from "../../../core/x509/names.ts";

/** The headings in `--help` of the options that many commands share. */
export const HELP_GROUPS = {
  general: "Options:",
  restarts: "Restarts:",
  node: "Where the node's files and keys are:",
  cluster: "Connecting to the cluster:",
  trust: "CAs to trust:",
  clusterApi: "Cluster API:",
} as const;

/** `-o`, whose default is the first of its formats. */
export function outputOption(formats: readonly string[] = ["table", "json", "yaml"]): Option {
  return new Option("-o, --output <format>", "output format")
    .choices(formats)
    .default(formats[0])
    .helpGroup(HELP_GROUPS.general);
}

/** An option whose value is read by `parse`, with the flag named in any error. */
export function parsedOption<T>(
  flags: string,
  description: string,
  parse: (text: string, previous: T | undefined) => T,
): Option {
  const option = new Option(flags, description);
  return option.argParser<T | undefined>((text, previous) => {
    try {
      return parse(text, previous);
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      throw new InputError(`${option.long}: ${error.message}`, {
        fix: error.fix,
        cause: error.cause,
        failure: "usage",
      });
    }
  });
}

/** An option whose value becomes milliseconds. */
export function durationOption(flags: string, description: string, fallback?: string): Option {
  const option = parsedOption(flags, description, parseDuration);
  return fallback === undefined ? option : option.default(parseDuration(fallback), fallback);
}

const repeatable = new WeakSet<Option>();

/** An option that may be given several times. `parse` adds each value to those before it. */
export function repeatableOption<T>(
  flags: string,
  description: string,
  parse: (text: string, previous: T | undefined) => T,
): Option {
  const option = parsedOption(flags, `${description} (repeatable)`, parse);
  repeatable.add(option);
  return option;
}

export function isRepeatable(option: Option): boolean {
  return repeatable.has(option);
}

/** An option that may be repeated. Its value is a list, or undefined if it was not given. */
export function listOption(flags: string, description: string): Option {
  return repeatableOption<string[]>(flags, description, (text, previous = []) => [...previous, text]);
}

/** An option for a certificate's lifetime. */
export function validityOption(flags: string, description: string, fallback?: string): Option {
  const option = parsedOption(flags, description, parseValidity);
  return fallback === undefined ? option : option.default(parseValidity(fallback), fallback);
}

/** An option that may be repeated or hold a comma-separated list. */
export function commaListOption<T>(flags: string, description: string, parse: (text: string) => T): Option {
  return repeatableOption<T[]>(flags, description, (text: string, previous: T[] = []) => [
    ...previous,
    ...text.split(",").map((each: string) => parse(each.trim())),
  ]);
}

/** An option for a list of names. */
export function sanOption(flags: string, description: string): Option {
  return commaListOption<San>(flags, description, parseSan);
}

export function addSanOption(): Option {
  return sanOption(
    "--add-san <name>",
    "a DNS name or IP address to add to apiserver, or to the certificates that you name",
  );
}

export function removeSanOption(): Option {
  return sanOption("--remove-san <name>", "a DNS name or IP address to remove");
}

export function alsoUpdateOption(): Option {
  return listOption("--also-update <kubeconfig>", "a copy of admin.conf to update as well");
}

export function keyTypeOption(description: string): Option {
  return parsedOption(
    "--key-type <type>",
    `the type of new keys: ${KEY_TYPES.join(", ")} (default: ${description})`,
    parseKeyType,
  );
}

/** Adds options under one heading of `--help`. */
export function addGroup(command: Command, heading: string, ...options: readonly Option[]): Command {
  for (const option of options) command.addOption(option.helpGroup(heading));
  return command;
}

export interface NodeOptions {
  readonly root: string;
  readonly certDir?: string;
}

/** The options that say where a node's files are. */
export function addNodeOptions(command: Command): Command {
  return addGroup(
    command,
    HELP_GROUPS.node,
    new Option("--root <dir>", "treat this folder as the node's /, also for paths named inside its files").default("/"),
    new Option(
      "--cert-dir <dir>",
      "the node's certificate folder (default: from the manifests, or /etc/kubernetes/pki)",
    ),
  );
}

const examples = new WeakMap<Command, readonly string[]>();

/** Command lines for `--help` and the command reference. Every command has at least one. */
export function addExamples(command: Command, ...lines: readonly string[]): Command {
  examples.set(command, lines);
  return command.addHelpText("after", `\nExamples:\n${lines.map((line) => `  ${line}`).join("\n")}`);
}

export function examplesOf(command: Command): readonly string[] {
  return examples.get(command) ?? [];
}
