// needs: actionlint
// takes: 10s
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ok, repository, run, scratch } from "./lab.ts";
import { missingDebianPackages } from "./needs.ts";

const PASS = 'test("passes", () => {});';

async function runFiles(files: Record<string, string>, env = {}) {
  const folder = scratch();
  for (const [name, body] of Object.entries(files)) {
    writeFileSync(join(folder, `${name}.test.ts`), `import { test } from "node:test";\n${body}\n`);
  }
  const argv = [process.execPath, "--import", "tsx", "test/run.ts", folder];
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

test("CI installs the Debian packages whose programs are missing, and no others", (t) => {
  const { PATH } = process.env;
  t.after(() => Object.assign(process.env, { PATH }));
  process.env.PATH = scratch();
  assert.ok(missingDebianPackages().includes("prometheus"));
  writeFileSync(join(process.env.PATH, "promtool"), "");
  assert.ok(!missingDebianPackages().includes("prometheus"));
});

test("actionlint accepts the workflow", async () => {
  assert.equal(await ok(run(["actionlint", ".github/workflows/ci.yml"], { cwd: repository })), "");
});
