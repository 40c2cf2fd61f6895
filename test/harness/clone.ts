import * as fs from "node:fs";
import { join } from "node:path";
import { repository, scratch } from "./context.ts";
import { ok, run } from "./process.ts";

/** What a clone of the checkout would hold if its changes were committed: no dependencies and no build. */
export async function freshClone(): Promise<string> {
  const folder = scratch("clone");
  const git = ["git", "-c", "safe.directory=*", "ls-files", "-z", "--cached", "--others", "--exclude-standard"];
  for (const path of (await ok(run(git, { cwd: repository }))).split("\0")) {
    const source = join(repository, path);
    if (fs.lstatSync(source, { throwIfNoEntry: false })?.isFile()) fs.cpSync(source, join(folder, path));
  }
  return folder;
}
