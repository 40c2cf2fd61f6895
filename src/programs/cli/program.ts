import { Command } from "commander";
import manifest from "../../../package.json" with { type: "json" };
import { printable } from "../../core/base/text.ts";
import { COMMAND_GROUPS } from "./commands.ts";
import { refuseReferencesAsFiles } from "./options/file-arguments.ts";

const IF_THE_CLUSTER_IS_DOWN = `
If the cluster is down, run "kubetrust doctor" as root on a control-plane node.
If certificates have expired, run "kubetrust renew" on each control-plane node.
Step-by-step runbooks are in docs/runbooks/ of kubetrust's package and source.`;

/** Commander quotes an unknown option whole. Its value may be a token or a PIN that was meant for another option. */
export function withoutOptionValue(message: string): string {
  return message.replace(/^(error: unknown option '--[^=]*)=.*'/s, "$1'");
}

/** The command tree. A command's options are defined only if `isNeeded` says so. */
export async function buildProgram(isNeeded: (name: string) => boolean, name = "kubetrust"): Promise<Command> {
  const program = new Command(name)
    .description("Keeps a Kubernetes cluster's certificates and trust working.")
    .version(manifest.version)
    .addHelpText("after", IF_THE_CLUSTER_IS_DOWN)
    .configureHelp({ subcommandTerm: (command) => command.name() })
    .exitOverride()
    .hook("preAction", (_, command) => refuseReferencesAsFiles(command))
    .configureOutput({
      outputError: (text, write) => write(withoutOptionValue(text).split("\n").map(printable).join("\n")),
    });
  for (const [heading, commands] of Object.entries(COMMAND_GROUPS)) {
    program.commandsGroup(heading);
    for (const { name, summary, load } of commands) {
      const command = program.command(name).summary(summary).description(summary);
      if (isNeeded(name)) (await load()).define(command);
    }
  }
  // This puts the built-in help command in the last group.
  return program.helpCommand(true);
}
