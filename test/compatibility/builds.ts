// Today's build and the released ones, as things to run side by side.
import { realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { type LabNode, program, repository } from "../harness/lab.ts";
import type { Process, Result, RunOptions } from "../harness/process.ts";
import { RELEASES, releaseProgram } from "../harness/releases.ts";

/** A checkout with its dist/. */
export class Build {
  readonly name: string;
  readonly #folder: string;

  constructor(name: string, folder: string) {
    this.name = name;
    this.#folder = folder;
  }

  path(path: string): string {
    return join(this.#folder, path);
  }

  command(args: string[]): string[] {
    return [process.execPath, this.path("dist/kubetrust.cjs"), ...args];
  }

  run(node: LabNode, args: string[], options?: RunOptions): Promise<Result> {
    return node.run(this.command(args), options);
  }

  spawn(node: LabNode, args: string[], options?: RunOptions): Process {
    return node.spawn(this.command(args), { log: `${this.name}-${node.name}-${args[0]}`, ...options });
  }
}

export const today = new Build("today", repository);

export const releases: Build[] = RELEASES.map(releaseProgram).map(
  (name) => new Build(name, dirname(dirname(realpathSync(program(name))))),
);
