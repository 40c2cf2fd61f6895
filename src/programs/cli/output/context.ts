// What a result or a failure must know about its run. It is read from the command line itself, since a usage error
// stops commander before it has seen every option.
import { hostname } from "node:os";
import { resolve } from "node:path";
import { NodeFiles } from "../../../system/host/files.ts";
import { notedNodeName } from "../../../system/host/run-record.ts";

/** The last value of an option. `spelling` matches the option, and captures a value that is attached to it. */
function lastValue(args: readonly string[], spelling: RegExp): string | undefined {
  const end = args.indexOf("--");
  return (end < 0 ? args : args.slice(0, end))
    .flatMap((word, index) => {
      const match = spelling.exec(word);
      return match ? (match[1] ?? match[2] ?? args[index + 1] ?? []) : [];
    })
    .at(-1);
}

/** The value of `-o`. In the commands that have it, only `-y` can come before the o in one word. */
export function formatAskedFor(args: readonly string[]): string | undefined {
  return lastValue(args, /^(?:--output(?:=(.*))?|-y*o(.+)?)$/);
}

/**
 * The name of the Node that was read. Without one it is the machine's host name, in lower case as the kubelet has it.
 * Under `--root`, that machine is the one whose files are there.
 */
export function nameOfNode(args: readonly string[]): string | undefined {
  const root = resolve(lastValue(args, /^--root(?:=(.*))?$/) ?? "/");
  return unlessUnreadable(notedNodeName) ?? (root === "/" ? hostname() : hostnameUnder(root))?.toLowerCase();
}

function hostnameUnder(root: string): string | undefined {
  const text = unlessUnreadable(() => new NodeFiles(root).readText("/etc/hostname"));
  return /^[ \t]*([\w.-]{1,253})\s*$/m.exec(text ?? "")?.[1];
}

/** The report may be about the very fault that hides the name, and must still be printed. */
function unlessUnreadable(read: () => string | undefined): string | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}
