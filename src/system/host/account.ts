// Lets root handle another user's files with that user's rights. The kernel then judges every path, so no link or
// reference that the user has made, or makes meanwhile, leads to a file that is closed to them.
import { lstatSync, readlinkSync, type Stats } from "node:fs";
import { userInfo } from "node:os";
import { dirname, isAbsolute, join } from "node:path";
import { InputError } from "../../core/base/errors.ts";
import type { NodeFiles } from "./files.ts";
import { causeOf } from "./read-file.ts";

const NO_GROUP = 65534;

/**
 * Runs `use` with the rights of the user `uid`, if this process is root. `use` must be synchronous, since the rights
 * are the whole process's.
 */
export function asUser<T>(uid: number | undefined, use: () => T): T {
  if (!uid || process.geteuid?.() !== 0) return use();
  const [gid, groups] = [process.getegid?.() ?? 0, process.getgroups?.() ?? []];
  try {
    becomeUser(uid);
    return use();
  } finally {
    process.seteuid?.(0);
    process.setegid?.(gid);
    process.setgroups?.(groups);
  }
}

function becomeUser(uid: number): void {
  const own = process as typeof process & { initgroups(user: string, group: number): void };
  try {
    const account = withEffectiveUser(uid, currentAccount);
    if (account) own.initgroups(account.username, account.gid);
    else own.setgroups?.([]);
    own.setegid?.(account?.gid ?? NO_GROUP);
    own.seteuid?.(uid);
  } catch (cause) {
    throw new InputError(`cannot switch to user ${uid}: ${causeOf(cause)}`, { cause });
  }
}

/** A file's owner need not have an account on this machine. */
function currentAccount(): { username: string; gid: number } | undefined {
  try {
    return userInfo();
  } catch {
    return undefined;
  }
}

function withEffectiveUser<T>(uid: number, use: () => T): T {
  const before = process.geteuid?.() ?? 0;
  process.seteuid?.(uid);
  try {
    return use();
  } finally {
    process.seteuid?.(before);
  }
}

/** Inside `asUser`, runs `use` with the process's own rights. It must use only descriptors, and no path. */
export function withOwnRights<T>(use: () => T): T {
  const uid = process.getuid?.() ?? 0;
  return process.geteuid?.() === uid ? use() : withEffectiveUser(uid, use);
}

export interface PathOwners {
  /** Undefined if the file does not exist. */
  readonly file: Stats | undefined;
  /** The users, other than root, who can make the path lead elsewhere: by a folder or a link that is theirs. */
  readonly controllers: readonly number[];
}

/** Who owns the file at a node path, and the folders and links on the way to it. */
export function ownersOf(files: NodeFiles, path: string): PathOwners {
  // This refuses a loop of links, which also bounds the walk unless the links change meanwhile.
  files.realPath(path);
  const controllers = new Set<number>();
  const pending = path.split("/").filter(Boolean);
  let [current, file]: [string, Stats | undefined] = ["/", undefined];
  for (let steps = 0, part = pending.shift(); part !== undefined; part = pending.shift()) {
    const next = join(current, part);
    try {
      if (++steps > 4096) throw new RangeError("its symbolic links form a loop");
      file = lstatSync(join(files.root, next), { throwIfNoEntry: false });
      if (!file) break;
      // In a folder such as /tmp, the owner of a file can replace it.
      const isShared = (lstatSync(join(files.root, dirname(next))).mode & 0o022) !== 0;
      if (file.uid !== 0 && (isShared || !file.isFile())) controllers.add(file.uid);
      if (!file.isSymbolicLink()) current = next;
      else {
        const target = readlinkSync(join(files.root, next));
        if (isAbsolute(target)) current = "/";
        const inside = target.startsWith(`${files.root}/`) ? target.slice(files.root.length) : target;
        pending.unshift(...inside.split("/").filter(Boolean));
      }
    } catch (cause) {
      throw new InputError(`cannot read ${path}: ${causeOf(cause)}`, { cause });
    }
  }
  return { file, controllers: [...controllers] };
}
