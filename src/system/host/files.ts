import { lstatSync, readdirSync, readlinkSync, realpathSync, statSync } from "node:fs";
import { dirname, isAbsolute, join, resolve } from "node:path";
import { codeOf, InputError } from "../../core/base/errors.ts";
import { decodeText } from "../../core/base/text.ts";
import { causeOf, readBytes } from "./read-file.ts";

const MAX_LINKS = 40;

/**
 * A node's file system, seen from `root` as from inside a chroot: no path and no symbolic link leads out of it.
 * A "node path" is an absolute path as the node's own processes see it.
 */
export class NodeFiles {
  readonly root: string;
  readonly #overlay: ReadonlyMap<string, Buffer | undefined>;
  #seen: Map<string, Buffer | undefined> | undefined;

  constructor(root: string, overlay: ReadonlyMap<string, Buffer | undefined> = new Map()) {
    if (root === "" || !statSync(root, { throwIfNoEntry: false })?.isDirectory()) {
      throw new InputError(`--root "${root}" is not a folder`);
    }
    this.root = realpathSync(root);
    this.#overlay = overlay;
  }

  /** A view of this node in which these resolved node paths have this content. Undefined makes a file absent. */
  with(contents: ReadonlyMap<string, Buffer | undefined>): NodeFiles {
    return new NodeFiles(this.root, new Map([...this.#overlay, ...contents]));
  }

  /** A view of this node that records in `seen` each file's content when first read, or undefined if it is missing. */
  recordingReads(seen: Map<string, Buffer | undefined>): NodeFiles {
    const files = new NodeFiles(this.root, this.#overlay);
    files.#seen = seen;
    return files;
  }

  #note(path: string, content: Buffer | undefined): void {
    if (!this.#seen?.has(path)) this.#seen?.set(path, content);
  }

  /** The node path for a path that the user typed: relative to the working folder, and with or without the root. */
  nodePath(typed: string): string {
    const absolute = resolve(typed);
    if (this.root === "/") return absolute;
    return this.#withoutRoot(absolute) ?? resolve("/", typed);
  }

  #withoutRoot(path: string): string | undefined {
    return path === this.root ? "/" : path.startsWith(`${this.root}/`) ? path.slice(this.root.length) : undefined;
  }

  /** The node path with every symbolic link followed. The file need not exist. */
  realPath(path: string): string {
    const pending = path.split("/");
    let current = "/";
    for (let links = 0, part = pending.shift(); part !== undefined; part = pending.shift()) {
      if (part === "" || part === ".") continue;
      const next = part === ".." ? dirname(current) : `${current === "/" ? "" : current}/${part}`;
      const target = this.#linkTarget(next);
      if (target === undefined) {
        current = next;
        continue;
      }
      if (++links > MAX_LINKS) throw new InputError(`cannot read ${path}: its symbolic links form a loop`);
      if (isAbsolute(target)) current = "/";
      pending.unshift(...(this.#withoutRoot(target) ?? target).split("/"));
    }
    return current;
  }

  #linkTarget(path: string): string | undefined {
    const hostPath = this.root + path;
    try {
      return lstatSync(hostPath, { throwIfNoEntry: false })?.isSymbolicLink() ? readlinkSync(hostPath) : undefined;
    } catch {
      // A path that can't be examined can't be opened either, and opening it will report the cause.
      return undefined;
    }
  }

  /** The path at which this process can open a node path. */
  hostPath(path: string): string {
    return join(this.root, this.realPath(path));
  }

  /** Returns false only if the path certainly does not exist. */
  exists(path: string): boolean {
    const exists = this.#exists(path);
    if (!exists) this.#note(path, undefined);
    return exists;
  }

  #exists(path: string): boolean {
    try {
      const real = this.realPath(path);
      if (this.#overlay.has(real)) return this.#overlay.get(real) !== undefined;
      return statSync(join(this.root, real), { throwIfNoEntry: false }) !== undefined;
    } catch (error) {
      return codeOf(error) !== "ENOTDIR";
    }
  }

  /** Returns undefined only if the file does not exist. */
  read(path: string): Buffer | undefined {
    const content = this.#read(path);
    this.#note(path, content);
    return content;
  }

  #read(path: string): Buffer | undefined {
    const real = this.realPath(path);
    if (this.#overlay.has(real)) return this.#overlay.get(real);
    const hostPath = join(this.root, real);
    try {
      const stats = statSync(hostPath, { throwIfNoEntry: false });
      if (!stats) return undefined;
      if (!stats.isFile()) throw new InputError(`cannot read ${path}: it is not a regular file`);
    } catch (error) {
      if (error instanceof InputError) throw error;
      if (codeOf(error) === "ENOTDIR") return undefined;
    }
    return readBytes(hostPath, undefined, path);
  }

  readText(path: string): string | undefined {
    const bytes = this.read(path);
    return bytes && decodeText(bytes);
  }

  /** The names in a folder, sorted; none if it does not exist. */
  list(folder: string): string[] {
    try {
      return readdirSync(this.hostPath(folder)).sort();
    } catch (cause) {
      if (codeOf(cause) === "ENOENT" || codeOf(cause) === "ENOTDIR") return [];
      throw new InputError(`cannot list ${folder}: ${causeOf(cause)}`, { cause });
    }
  }
}
