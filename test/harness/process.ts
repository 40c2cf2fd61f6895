// Running programs. Nothing here keeps a suite alive unless a test is waiting for it.
import { type ChildProcess, spawn as spawnChild } from "node:child_process";
import { appendFileSync } from "node:fs";
import type { Socket } from "node:net";
import { constants } from "node:os";
import { cli, logFile } from "./context.ts";
import { watchForStall } from "./progress.ts";
import { until } from "./until.ts";

export interface RunOptions {
  stdin?: string | Buffer;
  /** Added to the suite's environment; `undefined` removes a variable. */
  env?: NodeJS.ProcessEnv;
  cwd?: string;
  /** Milliseconds without progress after which `run` kills the program and throws. Two minutes by default. */
  timeout?: number;
  /** Also keep the output under this name, to be shown when the suite fails. */
  log?: string;
}

export interface Result {
  /** The exit status; as in a shell, 128 plus the signal's number for a killed program. */
  status: number;
  stdout: string;
  stderr: string;
}

/** A started program. `stdout` and `stderr` grow as it runs. */
export class Process {
  stdout = "";
  stderr = "";
  /** Undefined while it runs. */
  status: number | undefined;
  readonly #child: ChildProcess;
  readonly #name: string;
  readonly #closed: Promise<void>;

  constructor(argv: string[], options: RunOptions) {
    this.#name = argv.join(" ").slice(0, 300);
    this.#child = spawnChild(argv[0]!, argv.slice(1), { cwd: options.cwd, env: { ...process.env, ...options.env } });
    this.#child.unref();
    // A program may end without reading its input.
    this.#child.stdin!.on("error", () => {}).end(options.stdin);
    for (const name of ["stdout", "stderr"] as const) {
      (this.#child[name] as Socket).unref();
      this.#child[name]!.setEncoding("utf8").on("data", (text: string) => {
        this[name] += text;
        if (options.log) appendFileSync(logFile(options.log), text);
      });
    }
    this.#child.on("error", (error) => {
      this.stderr += error.message;
    });
    this.#closed = new Promise((resolve) => {
      this.#child.on("close", (code, signal) => {
        this.status = signal ? 128 + constants.signals[signal] : code! < 0 ? 127 : code!;
        resolve();
      });
    });
  }

  get pid(): number {
    return this.#child.pid!;
  }

  get running(): boolean {
    return this.status === undefined;
  }

  kill(signal: NodeJS.Signals = "SIGKILL"): void {
    this.#child.kill(signal);
  }

  /** Waits for the end. After `timeout` milliseconds without progress, kills the program and throws. */
  async wait(timeout = 120_000): Promise<Result> {
    const stalled = watchForStall(timeout);
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<void>((resolve) => {
      timer = setInterval(() => stalled() && resolve(), 250);
    });
    await Promise.race([this.#closed, late]);
    clearInterval(timer);
    if (this.status !== undefined) return { status: this.status, stdout: this.stdout, stderr: this.stderr };
    this.kill();
    throw new Error(`still running after ${timeout / 1000} s: ${this.#name}\n${this.#tail()}`);
  }

  /** SIGTERM, then SIGKILL after `grace` milliseconds. */
  async stop(grace = 10_000): Promise<Result> {
    this.kill("SIGTERM");
    const timer = setTimeout(() => this.kill(), grace);
    return this.wait(grace + 30_000).finally(() => clearTimeout(timer));
  }

  /** Waits until either output matches `pattern`. Throws if the program ends first. */
  async printed(pattern: RegExp, timeout?: number): Promise<RegExpMatchArray> {
    const match = () => this.stdout.match(pattern) ?? this.stderr.match(pattern);
    await until(() => match() ?? !this.running, `${pattern} from ${this.#name}`, timeout).catch((error) => {
      throw new Error(`${error.message}\n${this.#tail()}`);
    });
    const found = match();
    if (!found) throw new Error(`ended with ${this.status} before printing ${pattern}: ${this.#name}\n${this.#tail()}`);
    return found;
  }

  #tail(): string {
    return this.stdout.slice(-2000) + this.stderr.slice(-2000);
  }
}

export function spawn(argv: string[], options: RunOptions = {}): Process {
  return new Process(argv, options);
}

/** Runs a program to its end. A failing status is returned, not thrown: see `ok`. */
export function run(argv: string[], options: RunOptions = {}): Promise<Result> {
  return spawn(argv, options).wait(options.timeout);
}

/** The standard output of a program that must succeed: `await ok(node.kubectl([...]))`. */
export async function ok(pending: Result | Promise<Result>): Promise<string> {
  const { status, stdout, stderr } = await pending;
  if (status !== 0) throw new Error(`exit status ${status}\n${stderr}${stdout}`);
  return stdout;
}

/** Runs the built command outside any node. Pass `--root` to point it at one. */
export function kubetrust(args: string[], options?: RunOptions): Promise<Result> {
  return run([process.execPath, cli, ...args], options);
}

export function spawnKubetrust(args: string[], options?: RunOptions): Process {
  return spawn([process.execPath, cli, ...args], options);
}
