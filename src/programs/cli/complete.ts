// Computes the shell completions for the last word of a command line.

import { KEY_TYPES } from "../../core/x509/key.ts";
import { TARGETS } from "../../features/rotation/plan/targets.ts";
import { LAYOUTS } from "../../system/layouts/discover.ts";
import { COMPONENTS } from "../../system/layouts/static-pod.ts";
import { buildProgram } from "./program.ts";

const CERTIFICATES = [
  ...new Set(LAYOUTS.flatMap(({ names }) => [...names.certificates, ...names.kubeconfigs])),
  "kubelet",
  "kubelet-serving",
];
const ARGUMENTS: Readonly<Record<string, readonly string[]>> = {
  renew: CERTIFICATES,
  csr: CERTIFICATES,
  restart: [...COMPONENTS, "kubelet"],
  "rotate-ca": [...TARGETS, "all"],
};

export async function completions(words: readonly string[]): Promise<string[]> {
  const [before, current = ""] = [words.slice(0, -1), words.at(-1)];
  const program = await buildProgram((name) => name === before[0]);
  const command = before.reduce(
    (parent, word) => parent.commands.find((each) => each.name() === word) ?? parent,
    program,
  );
  const taking = command.options.find(
    ({ long, short, required }) => required && [long, short].includes(before.at(-1) ?? ""),
  );
  let offered: readonly string[];
  if (taking) offered = taking.argChoices ?? (taking.long === "--key-type" ? KEY_TYPES : []);
  else if (current.startsWith("-"))
    offered = command
      .createHelp()
      .visibleOptions(command)
      .flatMap(({ long }) => long ?? []);
  else {
    const choices = command.registeredArguments.flatMap(({ argChoices }) => argChoices ?? []);
    offered = [...command.commands.map((each) => each.name()), ...choices, ...(ARGUMENTS[command.name()] ?? [])];
  }
  return offered.filter((word) => word.startsWith(current));
}
