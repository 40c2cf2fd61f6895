// takes: 4s
// The smaller files that the build makes for a few commands, and how bin.cjs chooses among them.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { cli, ok, run, scratch } from "../harness/lab.ts";

const SHORT = ["status", "renew", "doctor", "bootstrap"];
const node = (...args: string[]) => run([process.execPath, ...args]);

/** A folder with bin.cjs and one other file of the build. */
function installed(file: string): string {
  const folder = scratch();
  for (const name of ["bin.cjs", file]) fs.copyFileSync(join(dirname(cli), name), join(folder, name));
  return join(folder, "bin.cjs");
}

test("a short command runs from its own file alone, and from the whole program alone", async () => {
  const whole = installed("kubetrust.cjs");
  for (const name of SHORT) {
    const help = await ok(node(installed(`kubetrust-${name}.cjs`), name, "--help"));
    assert.match(help, new RegExp(`^Usage: kubetrust ${name} `));
    assert.equal(help, await ok(node(whole, name, "--help")));
  }
});

test("kubectl completes the flags of a short command", async () => {
  const link = join(scratch(), "kubectl_complete-trust");
  fs.symlinkSync(cli, link);
  assert.equal(await ok(node(link, "renew", "--keep")), "--keep-key\n:4\n");
});

test("a command's name can't select a file in another folder", async () => {
  const bin = installed("kubetrust.cjs");
  fs.mkdirSync(join(dirname(bin), "other"));
  fs.writeFileSync(join(dirname(bin), "other/code.cjs"), "");
  const { status, stderr } = await node(bin, "/../other/code");
  assert.equal(status, 2);
  assert.match(stderr, /unknown command/);
});
