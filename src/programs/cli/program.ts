import { Command } from "commander";
import manifest from "../../../package.json" with { type: "json" };
import { printable } from "../../core/base/text.ts";
import { COMMANDS } from "./commands.ts";
import { refuseReferencesAsFiles } from "./options/file-arguments.ts";

/** The command tree. A command's options are defined only if `isNeeded` says so. */
export async function buildProgram(isNeeded: (name: string) => boolean, name = "kubetrust"): Promise<Command> {
  const program = new Command(name)
    .description("Keeps a Kubernetes cluster's certificates and trust working.")
    .version(manifest.version)
    .exitOverride()
    .hook("preAction", (_, command) => refuseReferencesAsFiles(command))
    .configureOutput({ outputError: (text, write) => write(text.split("\n").map(printable).join("\n")) });
  for (const { name, summary, load } of COMMANDS) {
    const command = program.command(name).summary(summary).description(summary);
    if (isNeeded(name)) (await load()).define(command);
  }
  return program;
}
