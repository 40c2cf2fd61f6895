// A reference such as secret:ns/name is also a valid file name. Arguments that take only files refuse it.
import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { looksLikeReference, shellQuote } from "../../../core/base/text.ts";

/** The placeholders of the options and arguments that name something on disk. */
const ON_DISK = /^(file|dir|path|kubeconfig)s?$/;

export function refuseReferencesAsFiles(command: Command): void {
  const options = command.options
    .filter(({ flags }) => ON_DISK.test(/<(\w+)>/.exec(flags)?.[1] ?? ""))
    .map((option): [string, unknown] => [`${option.long}`, command.getOptionValue(option.attributeName())]);
  const operands = command.registeredArguments.flatMap((argument, index): [string, unknown][] =>
    ON_DISK.test(argument.name()) ? [[command.name(), command.processedArgs[index]]] : [],
  );
  for (const [name, values] of [...options, ...operands]) {
    const value = [values].flat().find((each): each is string => typeof each === "string" && looksLikeReference(each));
    if (value === undefined) continue;
    throw new InputError(`${name} takes a path on this machine, but "${value}" names an object in a cluster`, {
      fix: `move the content with kubectl; if a file of that name is meant, write ${shellQuote(`./${value}`)}`,
    });
  }
}
