// What the runner hands to the suite that it starts.
import { existsSync, mkdtempSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

/** The checkout's top folder. */
export const repository = fileURLToPath(new URL("../..", import.meta.url));

/** The built command. */
export const cli = join(repository, "dist/bin.cjs");

/** Holds what is installed or built once. */
export const cache = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "kubetrust");

export interface Context {
  /** Holds bin/ (the declared programs, first on PATH), logs/ and tmp/. */
  folder: string;
  needs: string[];
  isolated: boolean;
}

export function context(): Context {
  const text = process.env.KUBETRUST_SUITE;
  if (!text) throw new Error("this file needs the runner: npm test -- FILE");
  return JSON.parse(text);
}

/** Guards everything that mounts or changes the network, which must never happen in the host's namespaces. */
export function assertIsolated(): void {
  if (!context().isolated)
    throw new Error("the lab is for files under test/ and bench/, which get their own namespaces");
}

/** The path of a declared program, such as `helm` or `kubeadm-1.25.3`. */
export function program(name: string): string {
  const path = join(context().folder, "bin", name);
  if (!existsSync(path)) throw new Error(`${name} is not provided by this file's "// needs:" line`);
  return path;
}

/** A new empty folder, which the runner removes. */
export function scratch(name = "scratch"): string {
  return mkdtempSync(join(tmpdir(), `${name}-`));
}

/** The runner prints the end of each such log when the suite fails. */
export function logFile(name: string): string {
  return join(context().folder, "logs", `${name}.log`);
}
