// Reads a person's kubeconfig, and the files that it refers to, with no more rights than that person has.
import { isUtf8 } from "node:buffer";
import { dirname, resolve } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { decodeBase64, decodeText, requireText, shellQuote } from "../../../core/base/text.ts";
import { type Kubeconfig, type PemField, parseKubeconfig } from "../../../core/kubeconfig/read.ts";
import type { PemFieldName } from "../../../core/kubeconfig/write.ts";
import { asUser, ownersOf } from "../../../system/host/account.ts";
import type { NodeFiles } from "../../../system/host/files.ts";

/** A file that may be replaced. */
export interface Target {
  /** The node path, with every link followed. */
  readonly path: string;
  readonly bytes: Buffer;
  /** The user with whose rights it must be replaced, if someone other than root controls its path. */
  readonly user: number | undefined;
}

/** The PEM that a field embeds or refers to. */
export interface FieldContent {
  readonly bytes: Buffer;
  readonly source: string;
  /** The file that it refers to, if that belongs to the kubeconfig's owner. */
  readonly target?: Target | undefined;
}

const isRoot = (): boolean => process.geteuid?.() === 0;

export class UserKubeconfig {
  /** The node path as it was given. As in kubectl, references are relative to this, even if it is a link. */
  readonly path: string;
  readonly target: Target;
  readonly config: Kubeconfig;
  readonly #files: NodeFiles;
  readonly #referents = new Map<string, string>();
  readonly #owner: number;
  readonly #isOpenToOthers: boolean;

  constructor(files: NodeFiles, typed: string) {
    if (typed === "-") throw new InputError("a kubeconfig is renewed in place, so it can't come from standard input");
    const path = files.nodePath(typed);
    const { file, controllers } = ownersOf(files, path);
    if (!file) throw new InputError(`${path} does not exist${files.root === "/" ? "" : ` under ${files.root}`}`);
    const stranger = isRoot() ? controllers.find((uid) => uid !== file.uid) : undefined;
    if (stranger !== undefined) {
      throw new InputError(
        `${path} belongs to user ${file.uid}, but user ${stranger} owns a folder or link in its path, and could point it at another file`,
        {
          fix: "name the file by a path that only root and its owner control; if it is meant for that user, give it to them with chown",
        },
      );
    }
    const user = isRoot() ? controllers[0] : undefined;
    const [real, bytes] = asUser(user, () => [files.realPath(path), files.read(path)] as const);
    if (!bytes) throw new InputError(`${path} does not exist`);
    requireText(decodeText(bytes), path);
    if (!isUtf8(bytes)) throw new InputError(`${path} is not UTF-8 text`, { fix: "save it as UTF-8" });
    this.path = path;
    this.target = { path: real, bytes, user };
    this.config = parseKubeconfig(decodeText(bytes), path);
    this.#files = files;
    this.#owner = file.uid;
    this.#isOpenToOthers = file.uid === 0 && (file.mode & 0o022) !== 0;
  }

  /** The file that a field refers to, with every link followed, or undefined if it has no such file. */
  referent(field: PemField | undefined): string | undefined {
    if (!field || "data" in field) return undefined;
    try {
      const real = this.#referents.get(field.path) ?? this.#files.realPath(resolve(dirname(this.path), field.path));
      this.#referents.set(field.path, real);
      return real;
    } catch (error) {
      if (error instanceof InputError) return undefined;
      throw error;
    }
  }

  read(field: PemField, name: PemFieldName): FieldContent {
    if ("data" in field) {
      const source = `${name}-data in ${this.path}`;
      return { bytes: decodeBase64(field.data, source), source };
    }
    const [files, source] = [this.#files, resolve(dirname(this.path), field.path)];
    if (this.#isOpenToOthers && isRoot()) {
      throw new InputError(`others may write to ${this.path}, so root does not follow its reference to ${source}`, {
        fix: `check its content, and run: chmod go-w ${shellQuote(files.hostPath(this.path))}`,
      });
    }
    const { file, controllers } = ownersOf(files, source);
    if (this.#owner === 0 && controllers.length > 1 && isRoot())
      throw new InputError(`the path ${source} is controlled by several users: ${controllers.join(", ")}`);
    const reader = this.#owner || controllers[0];
    const [path, bytes] = this.#readAs(reader, source);
    if (!bytes) throw new InputError(`${source}, the ${name} of ${this.path}, does not exist`);
    const isOwn = file?.uid === this.#owner && controllers.every((uid) => uid === this.#owner);
    return { bytes, source, target: isOwn ? { path, bytes, user: isRoot() ? controllers[0] : undefined } : undefined };
  }

  #readAs(reader: number | undefined, path: string): readonly [string, Buffer | undefined] {
    try {
      return asUser(reader, () => [this.#files.realPath(path), this.#files.read(path)]);
    } catch (cause) {
      if (!(cause instanceof InputError && reader && isRoot())) throw cause;
      throw new InputError(`${cause.message} (as user ${reader}, who controls what ${this.path} refers to)`, {
        cause,
        fix: "a kubeconfig is renewed only with the files that this user can read",
      });
    }
  }
}
