// Records the file contents that a plan was based on. They can change, since planning and restarts take time and
// kubeadm takes no lock.
import { KubetrustError } from "../../core/base/errors.ts";
import type { FileWrite } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { hashOf } from "./journal.ts";

export class ExpectedContents {
  readonly #files: NodeFiles;
  /** By node path, the hash of a file's content; undefined where there was no file. */
  readonly #hashes: Map<string, string | undefined>;

  /** Records every file that discovery read or looked for, and the current content of the other files in `paths`. */
  constructor({ files, contents }: NodeGraph, paths: readonly string[]) {
    this.#files = files;
    this.#hashes = new Map([...contents].map(([path, bytes]) => [path, hashOf(bytes)]));
    this.accept(paths.filter((path) => !contents.has(path)));
  }

  /** Throws if any of the files is no longer as it was. */
  require(): void {
    for (const [path, hash] of this.#hashes) {
      if (hashOf(this.#files.read(path)) === hash) continue;
      throw new KubetrustError(`another program has changed ${path} since it was read`, {
        fix: "run this again",
        failure: "changed-meanwhile",
      });
    }
  }

  /** Takes this run's own writes into account. */
  written(writes: readonly FileWrite[]): void {
    const files = this.#files;
    const hashes = new Map(writes.map(({ path, content }) => [files.realPath(path), hashOf(content)]));
    for (const path of this.#hashes.keys()) {
      const real = files.realPath(path);
      if (hashes.has(real)) this.#hashes.set(path, hashes.get(real));
    }
  }

  /** Accepts the current content of these files as the expected content. */
  accept(paths: readonly string[]): void {
    for (const path of paths) this.#hashes.set(path, hashOf(this.#files.read(path)));
  }
}
