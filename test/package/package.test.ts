// needs: packed
// takes: 25s
// Every install here is offline, from the cache that `npm ci` filled.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { freshClone } from "../harness/clone.ts";
import { ok, program, repository, run, scratch } from "../harness/lab.ts";

const env = { npm_config_offline: "true", npm_config_audit: "false", npm_config_update_notifier: "false" };
const timeout = 240_000;

async function assertRenews(command: string): Promise<void> {
  const cwd = scratch("node");
  const kubetrust = (...args: string[]) => ok(run([command, ...args, "--root", "."], { cwd }));
  await kubetrust("init", "--advertise-address", "192.0.2.10", "--key-type", "ECDSA-P256");
  await kubetrust("renew", "--validity", "15m");
  const { certificates } = JSON.parse(await kubetrust("status", "-o", "json"));
  const { residualTime } = certificates.find(({ name }: { name: string }) => name === "apiserver");
  assert.ok(residualTime > 600 && residualTime <= 900);
}

test("npm start on a fresh clone renews a sample node to 15 minutes, without root", async () => {
  const clone = await freshClone();
  // Another user id and no capabilities; the machine's own node folders are read-only.
  const readOnly = 'for path in /etc /var/lib; do mount -n --bind -o ro $path $path; done; exec "$@"';
  const asUser = ["unshare", "--mount", "sh", "-ec", readOnly, "sh", "unshare", "--map-user=1000", "--map-group=1000"];
  const output = await ok(run([...asUser, "npm", "start"], { cwd: clone, env, timeout }));
  const status = output.slice(output.indexOf("$ kubetrust status"));
  for (const name of ["apiserver", "admin.conf", "etcd-server"]) {
    assert.match(status, new RegExp(`^${name} .* UTC +1[2-5]m`, "m"));
  }
  const root = /The sample node is in (.*?);/.exec(output)![1]!;
  assert.ok(fs.existsSync(join(root, "etc/kubernetes/pki/apiserver.crt")));
});

test("the packed package runs outside the checkout, under both names, with no dependency", async () => {
  await assertRenews(program("kubetrust"));
  assert.match(await ok(run([program("kubectl-trust"), "--help"])), /^Usage: kubectl trust /);
  const folder = dirname(dirname(fs.realpathSync(program("kubetrust"))));
  for (const absent of ["node_modules", "src", "test"]) assert.ok(!fs.existsSync(join(folder, absent)), absent);
  assert.ok(fs.existsSync(join(folder, "LICENSE")));
});

test("the package has a notice for each package that it bundles", () => {
  const command = fs.realpathSync(program("kubetrust"));
  const notices = fs.readFileSync(join(dirname(command), "THIRD-PARTY-NOTICES.txt"), "utf8");
  const paths = fs.readdirSync(join(repository, "src"), { recursive: true, encoding: "utf8" });
  const sources = paths.filter((path) => /(?<!\.test)\.ts$/.test(path));
  const text = sources.map((path) => fs.readFileSync(join(repository, "src", path), "utf8")).join("");
  const imports = text.matchAll(/^import (?!type )[^;]*? from "((?:@[\w-]+\/)?[\w-]+)["/]/gm);
  const names = new Set([...imports].map((match) => match[1]));
  assert.ok(names.has("commander") && names.has("@peculiar/asn1-x509"));
  // sonic-boom comes in through pino.
  for (const name of [...names, "sonic-boom"]) assert.ok(notices.includes(`=\n${name} `), name);
  assert.ok(!notices.includes("=\nesbuild "));
  assert.match(notices, /^commander [\d.]+ \(MIT\)\n=+\n\n[^=]*Permission is hereby granted/m);
});

test("the package installs from a git URL, and its command and library run", async () => {
  const clone = await freshClone();
  const identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"];
  for (const args of ["init -q", "add -A", "commit -qm all"]) {
    await ok(run(["git", ...identity, ...args.split(" ")], { cwd: clone }));
  }
  const cwd = scratch("project");
  fs.writeFileSync(join(cwd, "package.json"), "{}");
  await ok(run(["npm", "install", `git+${pathToFileURL(clone)}`], { cwd, env, timeout }));
  fs.rmSync(clone, { recursive: true });
  await assertRenews(join(cwd, "node_modules/.bin/kubetrust"));
  const exported = 'import("kubetrust").then((library) => console.log(Object.keys(library).join(" ")))';
  assert.match(await ok(run(["node", "--eval", exported], { cwd })), /\w/);
});
