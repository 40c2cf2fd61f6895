import { statSync } from "node:fs";
import { resolve } from "node:path";
import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { readExtraAuthorities } from "../../../features/bundles/duty.ts";
import { installingChanges, installUnits } from "../../../features/renewal/install-units.ts";
import { ineffectiveSettings, serviceOnlySettings, settingNotices } from "../../../features/renewal/settings.ts";
import { type Schedule, unitsFor } from "../../../features/renewal/units.ts";
import { sampleUris } from "../../../features/rotation/keys/allowed.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { readKeyRecord } from "../../../system/signers/record.ts";
import { unattendedNotices } from "../../../system/signers/unattended.ts";
import { addExamples, outputOption } from "../options/common.ts";
import { changeFields, printResult } from "../output/result.ts";
import { note, type OutputFormat, warn } from "../output/terminal.ts";
import { type AgentFlags, addAgentOptions, agentFlagsOf, PATH_SETTINGS } from "./options.ts";

interface Options extends AgentFlags {
  readonly timer?: boolean;
  readonly install?: boolean;
  readonly uninstall?: boolean;
  readonly dryRun?: boolean;
  readonly output: OutputFormat;
}

/** A setting as the user typed it. */
type Typed = readonly [Option, string | undefined];

export function define(command: Command): void {
  const settings = addAgentOptions(command);
  const typed: Typed[] = [];
  for (const option of settings) command.on(`option:${option.name()}`, (value?: string) => typed.push([option, value]));
  command
    .option("--timer", "run the agent from a timer, instead of as a service that keeps running")
    .option("--install", "write the units, enable them and start them")
    .addOption(new Option("--uninstall", "stop the agent and remove its units").conflicts(["install", "dryRun"]))
    .option("--dry-run", "run the checks of --install, and only print the units")
    .addOption(outputOption())
    .action(() => run(agentFlagsOf<Options>(command, settings), typed));
  addExamples(
    command,
    "kubetrust schedule --every 2h --validity 6h --install",
    "kubetrust schedule --every 7d --validity 30d --timer",
    "kubetrust schedule --config /etc/kubetrust/agent.yaml --install",
  );
}

async function run(options: Options, typed: readonly Typed[]): Promise<void> {
  const files = new NodeFiles(options.root);
  if (options.uninstall) {
    const unused = [...typed.map(([{ long }]) => long), options.timer && "--timer"];
    for (const flag of new Set(unused)) if (flag && flag !== "--root") warn(`${flag} does nothing with --uninstall`);
    const changes = changeFields(false, installingChanges(files, []));
    await installUnits(files, [], note);
    warn("nothing renews this node's certificates now", "give them a long life with: kubetrust renew --validity 1y");
    return printResult(options.output, { units: [], installed: false, ...changes }, () => "");
  }
  const [unsupported] = options.timer ? serviceOnlySettings(options) : [];
  if (unsupported) throw new InputError(unsupported.message, unsupported);
  for (const { message, fix } of ineffectiveSettings(options)) warn(message, fix);
  const launcher = launcherOf();
  const runtime = process.env.KUBETRUST_RUNTIME_DIR;
  const keyUris = [
    ...Object.values(options.caKeys ?? {}),
    ...sampleUris(options.allowSigner ?? []),
    ...readKeyRecord(files).values(),
  ];
  for (const { message, fix } of unattendedNotices(files, keyUris)) warn(message, fix);
  const units = unitsFor({
    launcher,
    flags: typed.flatMap((each) => wordsOf(files, each)),
    environment: runtime ? [`KUBETRUST_RUNTIME_DIR=${resolve(runtime)}`] : [],
    usesSigner: keyUris.length > 0,
    timer: options.timer ? options : undefined,
  });
  // The running agent tolerates a file that it cannot use, so such a file is refused now, at install time.
  const node = options.install || options.dryRun ? discoverNode(files, options) : undefined;
  if (node) readExtraAuthorities(files, options.ca);
  for (const { message, fix } of node ? settingNotices(node, options) : []) warn(message, fix);
  for (const path of launcher.filter((each) => each.includes("/_npx/") || statSync(each).uid !== 0)) {
    const why = path.includes("/_npx/") ? "is in a cache" : "another user can change";
    warn(`the units run ${path} as root, which ${why}`, "install kubetrust as root, and run this again from there");
  }
  const installed = options.install === true && !options.dryRun;
  const hasChanges = node !== undefined && installingChanges(files, units);
  if (options.dryRun)
    note(`Dry run: nothing was changed. --install would ${hasChanges ? "install these units" : "change nothing"}.`);
  if (installed) await installUnits(files, units, note);
  const text = (): string => (installed ? "" : units.map(({ path, content }) => `# ${path}\n${content}`).join("\n"));
  printResult(options.output, { units, installed, ...changeFields(options.dryRun, hasChanges) }, text);
}

/**
 * The command that starts kubetrust. The air-gap file sets KUBETRUST_LAUNCHER to its own path, because its bundled
 * Node.js can only be started through it.
 */
function launcherOf(): Schedule["launcher"] {
  const file = process.env.KUBETRUST_LAUNCHER;
  return file ? [file] : [process.execPath, resolve(process.argv[1] ?? "")];
}

/** The units run on the node itself from another folder, so paths become absolute and lose the --root prefix. */
function wordsOf(files: NodeFiles, [option, value]: Typed): string[] {
  const [flag = "", name] = [option.long, option.attributeName()];
  if (name === "root") return [];
  if (value === undefined) return [flag];
  return [flag, PATH_SETTINGS.includes(name) ? files.nodePath(value) : value];
}
