// Runs the ```sh blocks of a Markdown page word for word, with the `kubetrust` of a packed install, or a machine's own.
import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { program, repository, scratch } from "./context.ts";
import type { Machine } from "./machines/machine.ts";
import { LabNode } from "./node.ts";
import { type Result, type RunOptions, run } from "./process.ts";

/** A fenced block of a page. */
export interface Block {
  /** The nearest heading above. */
  heading: string;
  line: number;
  language: string;
  /** The words after the language. */
  tags: string[];
  /** What the block holds, without the indentation of its list item. */
  script: string;
  indent: string;
}

interface GuideOptions extends Pick<RunOptions, "cwd" | "env" | "timeout"> {
  /** Type the commands on this node. Otherwise they run in `cwd`, by default a new folder. */
  node?: LabNode | Machine | ((block: Block) => LabNode);
  /** Chooses blocks; all by default. */
  only?: (block: Block) => boolean;
  /** Called before each block, to make true what the text says has happened by then. */
  before?: (block: Block) => unknown;
}

export function readBlocks(page: string): Block[] {
  const text = readFileSync(resolve(repository, page), "utf8");
  const blocks: Block[] = [];
  let heading = "";
  for (const match of text.matchAll(/^#+ (.*)$|^( *)(`{3,})(.*)\n([\s\S]*?)^ *\3$/gm)) {
    const [, title, indent = "", , info, body] = match;
    heading = title ?? heading;
    if (info === undefined) continue;
    const [language = "", ...tags] = info.split(" ");
    const line = text.slice(0, match.index).split("\n").length;
    blocks.push({ heading, line, language, tags, indent, script: body!.replace(new RegExp(`^${indent}`, "gm"), "") });
  }
  return blocks;
}

const SHELL = `. "$0"; trap '{ export -p; printf "cd %q\\n" "$PWD"; } >"$0"' EXIT; set -aeo pipefail; . "$1"`;

/** The reader's terminals, one for each node. Variables and the working folder carry over from script to script. */
export class Terminals {
  readonly #folder = scratch("guide");
  readonly #home = scratch("home");

  run(script: string, node: LabNode | Machine | undefined, { cwd, env, timeout }: RunOptions): Promise<Result> {
    const name = join(this.#folder, `${node instanceof LabNode ? node.pid : (node?.name ?? "local")}`);
    // A machine may cache a file of the host, so each script has a name of its own.
    const [state, file] = [`${name}.state`, `${name}-${randomUUID()}.sh`];
    writeFileSync(state, "", { flag: "a" });
    writeFileSync(file, script);
    const argv = ["bash", "-c", SHELL, state, file];
    return node
      ? node.run(argv, { cwd, env, timeout })
      : run(argv, { cwd: cwd ?? this.#home, env: { HOME: this.#home, ...env }, timeout });
  }
}

/** Runs the page's blocks in order. Throws at the first command that fails, and when there is no block. */
export async function runGuide(page: string, options: GuideOptions = {}): Promise<(Block & Result)[]> {
  const blocks = readBlocks(page).filter((block) => block.language === "sh" && (options.only?.(block) ?? true));
  if (blocks.length === 0) throw new Error(`${page} has no sh block to run`);
  const terminals = new Terminals();
  const results: (Block & Result)[] = [];
  for (const block of blocks) {
    await options.before?.(block);
    const node = typeof options.node === "function" ? options.node(block) : options.node;
    if (node instanceof LabNode) node.install("kubetrust", `exec "${program("kubetrust")}" "$@"`);
    else if (!node) program("kubetrust");
    const result = await terminals.run(block.script, node, options);
    if (result.status !== 0) {
      throw new Error(
        `${page}:${block.line} ended with ${result.status}\n${block.script}\n${result.stdout}${result.stderr}`,
      );
    }
    results.push({ ...block, ...result });
  }
  return results;
}
