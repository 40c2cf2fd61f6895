// Runs the ```sh blocks of a Markdown page word for word, with the `kubetrust` of a packed install, or a machine's own.
import { readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { program, repository, scratch } from "./context.ts";
import type { Machine } from "./machines/machine.ts";
import { LabNode } from "./node.ts";
import { type Result, type RunOptions, run } from "./process.ts";

interface Block {
  /** The nearest heading above. */
  heading: string;
  line: number;
  script: string;
}

interface GuideOptions extends Pick<RunOptions, "cwd" | "env" | "timeout"> {
  /** Type the commands on this node. Otherwise they run in `cwd`, by default a new folder. */
  node?: LabNode | Machine | ((block: Block) => LabNode);
  /** Chooses blocks; all by default. */
  only?: (block: Block) => boolean;
  /** Called before each block, to make true what the text says has happened by then. */
  before?: (block: Block) => unknown;
}

function readBlocks(page: string): Block[] {
  const text = readFileSync(resolve(repository, page), "utf8");
  const blocks: Block[] = [];
  let heading = "";
  for (const match of text.matchAll(/^#+ (.*)$|^( *)(`{3,})(.*)\n([\s\S]*?)^ *\3$/gm)) {
    const [, title, indent, , language, body] = match;
    heading = title ?? heading;
    if (language !== "sh") continue;
    const line = text.slice(0, match.index).split("\n").length;
    blocks.push({ heading, line, script: body!.replace(new RegExp(`^${indent}`, "gm"), "") });
  }
  return blocks;
}

// Variables and the working folder carry over from block to block, as in the reader's terminal.
const SHELL = `. "$0"; trap '{ export -p; printf "cd %q\\n" "$PWD"; } >"$0"' EXIT; set -aeo pipefail; . "$1"`;

/** Runs the page's blocks in order. Throws at the first command that fails, and when there is no block. */
export async function runGuide(page: string, options: GuideOptions = {}): Promise<(Block & Result)[]> {
  const blocks = readBlocks(page).filter(options.only ?? (() => true));
  if (blocks.length === 0) throw new Error(`${page} has no sh block to run`);
  const [folder, home] = [scratch("guide"), scratch("home")];
  const results: (Block & Result)[] = [];
  for (const block of blocks) {
    await options.before?.(block);
    const node = typeof options.node === "function" ? options.node(block) : options.node;
    if (node instanceof LabNode) node.install("kubetrust", `exec "${program("kubetrust")}" "$@"`);
    else if (!node) program("kubetrust");
    const [state, script] = [
      join(folder, `${node instanceof LabNode ? node.pid : (node?.name ?? "local")}.state`),
      join(folder, `line-${block.line}.sh`),
    ];
    writeFileSync(state, "", { flag: "a" });
    writeFileSync(script, block.script);
    const argv = ["bash", "-c", SHELL, state, script];
    const { cwd, env, timeout } = options;
    const result = await (node
      ? node.run(argv, { cwd, env, timeout })
      : run(argv, { cwd: cwd ?? home, env: { HOME: home, ...env }, timeout }));
    if (result.status !== 0) {
      throw new Error(
        `${page}:${block.line} ended with ${result.status}\n${block.script}\n${result.stdout}${result.stderr}`,
      );
    }
    results.push({ ...block, ...result });
  }
  return results;
}
