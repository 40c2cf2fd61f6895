// The released versions, built from the repository's own history.
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { repository } from "./context.ts";

/** Each release's full commit hash. The suites of test/compatibility/ run against every one. */
export const RELEASES: readonly string[] = ["d978fd67d0d1dada35ff4d1cb044111281e217d6"];

// A shallow clone lacks the commit, so it is fetched from the clone's origin into a repository that is thrown away.
// The commit's own lock file and build script are used. The folder appears by one rename.
const BUILD = `
  folder=$1 commit=$2
  [ -d "$folder" ] && exit
  rm -rf "$folder.partial"
  mkdir "$folder.partial"
  git() { command git -c safe.directory='*' "$@"; }
  if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
    origin=$(git remote get-url origin)
    git init --quiet --bare "$folder.partial/history"
    export GIT_DIR=$folder.partial/history GIT_TERMINAL_PROMPT=0
    git fetch --quiet --depth 1 "$origin" "$commit"
  fi
  git archive "$commit" | tar -x -C "$folder.partial"
  cd "$folder.partial"
  npm ci --ignore-scripts --no-audit --no-fund --prefer-offline --include=dev --loglevel=error
  node scripts/build.mjs
  rm -rf node_modules history
  mv "$folder.partial" "$folder"`;

/** The name under which a suite finds a release's command. */
export function releaseProgram(commit: string): string {
  return `kubetrust-${commit.slice(0, 7)}`;
}

/** The path of the commit's built command, which is built once into `cache`. Undefined if that failed. */
export function buildRelease(commit: string, cache: string, checkout = repository): string | undefined {
  const folder = join(cache, `release-${commit}`);
  if (!existsSync(folder)) {
    console.log(`building release ${commit} into ${folder}`);
    mkdirSync(cache, { recursive: true });
    const args = [`${folder}.lock`, "bash", "-e", "-o", "pipefail", "-c", BUILD, "build", folder, commit];
    spawnSync("flock", args, { cwd: checkout, stdio: ["ignore", "inherit", "inherit"] });
  }
  return existsSync(folder) ? join(folder, "dist/kubetrust.cjs") : undefined;
}
