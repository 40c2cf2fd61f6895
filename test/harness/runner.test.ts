// needs: actionlint
// takes: 30s
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ok, repository, run, scratch, until } from "./lab.ts";
import { missingDebianPackages } from "./needs.ts";
import { progress } from "./progress.ts";
import { buildRelease } from "./releases.ts";

const PASS = 'test("passes", () => {});';

async function runFiles(files: Record<string, string>, env = {}, flags = []) {
  const folder = scratch();
  writeFileSync(join(folder, "package.json"), '{ "type": "module" }');
  for (const [name, body] of Object.entries(files)) {
    writeFileSync(join(folder, `${name}.test.ts`), `import { test } from "node:test";\n${body}\n`);
  }
  const argv = [process.execPath, "--import", "tsx", "test/run.ts", ...flags, folder];
  const { status, stdout } = await run(argv, { cwd: repository, env: { CI: undefined, ...env } });
  return { status, stdout, total: stdout.trimEnd().split("\n").at(-1) };
}

test("a failing test, a crash and a file without tests each count as failed", async () => {
  const { status, stdout, total } = await runFiles({
    fails: `${PASS} test("fails", () => { throw new Error("the cause"); });`,
    crashes: 'test("crashes", () => { process.kill(process.pid, "SIGKILL"); });',
    empty: "",
  });
  assert.deepEqual([status, total], [1, "1 passed, 3 failed"]);
  assert.match(stdout, /the cause/);
});

test("a skipped test or file is announced, and is a failure in CI", async () => {
  const files = { skips: `${PASS} test.skip("later", () => {});`, lacks: `// needs: helm\n${PASS}` };
  const bare = { PATH: scratch(), XDG_CACHE_HOME: scratch() };
  const local = await runFiles(files, bare);
  assert.deepEqual([local.status, local.total], [0, "1 passed, 0 failed"]);
  assert.match(local.stdout, /2 SKIPPED:\n.*lacks.test.ts: put micromamba on PATH/);
  const ci = await runFiles(files, { ...bare, CI: "true" });
  assert.deepEqual([ci.status, ci.total], [1, "1 passed, 2 failed"]);
});

test("each suite belongs to either the usual run or the long one, and the usual run says what it left", async () => {
  const files = { usual: PASS, slow: `// run by: test:long\n${PASS} ${PASS}` };
  const [usual, long] = await Promise.all([runFiles(files), runFiles(files, {}, ["--long"])]);
  assert.deepEqual([usual.total, long.total], ["1 passed, 0 failed", "2 passed, 0 failed"]);
  assert.match(usual.stdout, /left to npm run test:long: 1$/m);
});

const HARNESS = `
  import { setTimeout as sleep } from "node:timers/promises";
  import { progress } from "${repository}test/harness/progress.ts";`;

test("a file lives while tests end or it advances, and ends as hung when it only chatters or spins", async () => {
  const { status, stdout, total } = await runFiles(
    {
      ends: `${HARNESS} for (let i = 0; i < 8; i++) test("same name", () => sleep(1000));`,
      advances: `${HARNESS} test("long", async () => { for (let i = 0; i < 8; i++) progress(await sleep(1000, "" + i)); });`,
      chatters: `${HARNESS} test("polls", async () => { for (;;) { progress("Held"); console.log(await sleep(200, "no")); } });`,
      spins: `${PASS} test("spins", () => { for (;;); });`,
    },
    {},
    ["--patience", "4", "--jobs", "4"],
  );
  assert.match(stdout, /chatters.test.ts .* hung: no progress for 4 s after Held,/);
  assert.match(stdout, /spins.test.ts .* hung: no progress for 4 s after the end of "passes",/);
  assert.match(stdout, /ok .*ends.test.ts {2}8 passed/);
  assert.match(stdout, /ok .*advances.test.ts {2}1 passed/);
  assert.equal(status, 1, total);
});

test("a wait outlasts its limit while the suite advances, and no longer", async (t) => {
  let steps = 0;
  const advancing = setInterval(() => progress(`step ${++steps}`), 20);
  t.after(() => clearInterval(advancing));
  await Promise.all([until(() => steps > 100, "many steps", 200), ok(run(["sleep", "2"], { timeout: 200 }))]);
  clearInterval(advancing);
  await assert.rejects(
    until(() => progress("the same state"), "nothing", 200),
    /waited 0.2 s in vain for nothing/,
  );
  await assert.rejects(run(["sleep", "100"], { timeout: 200 }), /still running after 0.2 s: sleep 100/);
});

test("CI installs the Debian packages whose programs are missing, and no others", (t) => {
  const { PATH } = process.env;
  t.after(() => Object.assign(process.env, { PATH }));
  process.env.PATH = scratch();
  assert.ok(missingDebianPackages().includes("prometheus"));
  writeFileSync(join(process.env.PATH, "promtool"), "");
  assert.ok(!missingDebianPackages().includes("prometheus"));
});

test("a release is built once from its own commit, also for a shallow clone that lacks it", async () => {
  const [origin, clone, cache] = [scratch(), scratch(), scratch()];
  const identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"];
  const git = (line) => ok(run(["git", ...identity, ...line.split(" ")], { cwd: origin }));
  mkdirSync(join(origin, "scripts"));
  writeFileSync(join(origin, "package.json"), "{}");
  writeFileSync(join(origin, "package-lock.json"), '{ "lockfileVersion": 3, "packages": { "": {} } }');
  await git("init -q");
  for (const version of ["released", "later"]) {
    const build = `import fs from "node:fs"; fs.mkdirSync("dist"); fs.writeFileSync("dist/kubetrust.cjs", "${version}");`;
    writeFileSync(join(origin, "scripts/build.mjs"), build);
    await git("add -A");
    await git(`commit -qm ${version}`);
  }
  await git(`clone -q --depth 1 file://${origin} ${clone}`);
  const commit = (await git("rev-parse HEAD~")).trim();
  assert.equal(readFileSync(buildRelease(commit, cache, clone), "utf8"), "released");
  assert.ok(buildRelease(commit, cache, scratch()));
  assert.equal(buildRelease("1".repeat(40), cache, clone), undefined);
});

test("actionlint accepts the workflow", async () => {
  assert.equal(await ok(run(["actionlint", ".github/workflows/ci.yml"], { cwd: repository })), "");
});
