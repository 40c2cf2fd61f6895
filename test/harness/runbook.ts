// Runs a page of docs/runbooks word for word, and holds the output that it shows against the real one.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { after } from "node:test";
import { repository } from "./context.ts";
import { type Block, readBlocks, Terminals } from "./guide.ts";
import type { Machine } from "./machines/machine.ts";
import { LabNode } from "./node.ts";
import type { RunOptions } from "./process.ts";
import { progress } from "./progress.ts";
import { abridge, BOOTSTRAP_TOKEN, matches } from "./transcript.ts";

interface FollowOptions extends Pick<RunOptions, "cwd" | "env" | "timeout"> {
  /** Where the commands are typed. Of several nodes, a block's tag `on=NAME` chooses one, and the first is the default. */
  node?: LabNode | Machine | (LabNode | Machine)[];
  /** Chooses among the blocks under the heading; all by default. */
  only?: (block: Block) => boolean;
  /** Called before each block, to make true what the text says has happened by then. */
  before?: (block: Block) => unknown;
  /** More that differs from run to run. */
  varies?: RegExp[];
  /** Example values of the page, and what the reader types in their place. The output is translated back. */
  values?: Record<string, string>;
}

/** A page shows this in place of a real bootstrap token. */
export const EXAMPLE_TOKEN = "abcdef.0123456789abcdef";

/** Replaces in one pass, so that two values may change places. */
function replaceAll(text: string, pairs: string[][]): string {
  if (pairs.length === 0) return text;
  const any = new RegExp(pairs.map(([from]) => from!.replace(/\W/g, "\\$&")).join("|"), "g");
  return text.replace(any, (found) => pairs.find(([from]) => from === found)![1]!);
}

export class Runbook {
  readonly #page: string;
  /** As they were when the page was opened. An update changes no block's index. */
  readonly #blocks: Block[];
  readonly #seen = new Set<Block>();
  readonly #stale: string[] = [];
  readonly #terminals = new Terminals();

  /** `name` is a page of docs/runbooks without its ending. */
  constructor(name: string) {
    this.#page = `docs/runbooks/${name}.md`;
    this.#blocks = readBlocks(this.#page);
  }

  /**
   * Runs the `sh` blocks under a heading, and gives the output of each. A block with the tag `fails` must fail, and one
   * with `real-node` runs only on a machine. Output is not compared on a machine, since the page shows the lab's.
   */
  async follow(heading: string | RegExp, options: FollowOptions = {}): Promise<string[]> {
    const values = Object.entries(options.values ?? {});
    const nodes = [options.node ?? []].flat();
    const inLab = nodes.every((node) => node instanceof LabNode);
    const outputs: string[] = [];
    for (const block of this.#under(heading, "sh")) {
      if ((inLab && block.tags.includes("real-node")) || options.only?.(block) === false) continue;
      const on = block.tags.find((tag) => tag.startsWith("on="))?.slice(3);
      const node = on ? nodes.find(({ name }) => name === replaceAll(on, values)) : nodes[0];
      assert.ok(node || !on, `${this.#where(block)} is for ${on}, which is not among the nodes`);
      await options.before?.(block);
      const script = `exec 2>&1; LC_ALL=C.UTF-8\n${replaceAll(block.script, values)}`;
      const { status, stdout } = await this.#terminals.run(script, node, options);
      const asShown = status !== 127 && (status !== 0) === block.tags.includes("fails");
      assert.ok(asShown, `${this.#where(block)} ended with ${status}\n${block.script}\n${stdout}`);
      progress(this.#where(block));
      this.#seen.add(block);
      outputs.push(stdout);

      const next = this.#blocks[this.#blocks.indexOf(block) + 1];
      if (!inLab || next?.language !== "text" || next.heading !== block.heading) continue;
      const homes = nodes.map((each) => [(each as LabNode).path("/root"), "/root"]);
      const real = replaceAll(stdout, [...homes, ...values.map((pair) => pair.toReversed())]);
      this.#compare(next, real.replace(BOOTSTRAP_TOKEN, EXAMPLE_TOKEN), options.varies);
    }
    assert.ok(outputs.length > 0, `${this.#page} has no sh block to run under ${heading}`);
    return outputs;
  }

  /** The first command under a heading, for a node whose output the page does not show. */
  script(heading: string | RegExp): string {
    const [block] = this.#under(heading, "sh");
    assert.ok(block, `${this.#page} has no sh block under ${heading}`);
    return block.script;
  }

  /** Holds the `log` block under a heading against what a component has logged. `index` chooses among several. */
  quotes(heading: string | RegExp, log: string, { index = 0, varies = [] as RegExp[] } = {}): void {
    const block = this.#under(heading, "log")[index];
    assert.ok(block, `${this.#page} has no log block under ${heading}`);
    this.#compare(block, log, varies);
  }

  /** Fails if the page shows output that no run gave, or has a block that no test reached. */
  assertTrue(): void {
    assert.ok(this.#stale.length === 0, `${this.#stale.join("\n\n")}\n\nUPDATE_RUNBOOKS=1 writes the real output.`);
    if (process.execArgv.some((word) => word.startsWith("--test-name-pattern"))) return;
    const missed = this.#blocks.filter((block) => !this.#seen.has(block) && !block.tags.includes("real-node"));
    assert.ok(missed.length === 0, `no test reached ${missed.map((block) => this.#where(block)).join(", ")}`);
  }

  #under(heading: string | RegExp, language: string): Block[] {
    const isChosen = (title: string) => (typeof heading === "string" ? title === heading : heading.test(title));
    return this.#blocks.filter((block) => block.language === language && isChosen(block.heading));
  }

  #where(block: Block): string {
    return `${this.#page}:${block.line}`;
  }

  /** A block that is run twice is written by its first run only. */
  #compare(block: Block, real: string, varies?: RegExp[]): void {
    if (process.env.UPDATE_RUNBOOKS && !this.#seen.has(block)) this.#write(block, abridge(real, block.script, varies));
    else if (!matches(real, block.script, varies)) {
      this.#stale.push(`${this.#where(block)} shows\n${block.script}\nbut the run gave\n${real.slice(-6000)}`);
    }
    this.#seen.add(block);
  }

  #write(block: Block, text: string): void {
    const path = resolve(repository, this.#page);
    const { line, script, indent } = readBlocks(this.#page)[this.#blocks.indexOf(block)]!;
    const lines = readFileSync(path, "utf8").split("\n");
    lines.splice(line, script.split("\n").length - 1, ...text.split("\n").map((each) => each && indent + each));
    writeFileSync(path, lines.join("\n"));
    block.script = text;
  }
}

/** The page that a file of test/runbooks is for. When the file ends, it fails unless the whole page was found true. */
export function openRunbook(name: string): Runbook {
  const runbook = new Runbook(name);
  after(() => runbook.assertTrue());
  return runbook;
}
