// needs: kubernetes, packed, glibc-2.17, node-24, vault, softhsm
// takes: 25s

import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { freshClone } from "../harness/clone.ts";
import { createNode, type LabNode, ok, program, repository, run, runGuide, scratch } from "../harness/lab.ts";
import { createToken, startVault } from "../harness/signers.ts";
import { caKeyFlags, importKeys, writeVariables } from "../signers/world.ts";

const GUIDE = "docs/guides/air-gap.md";
const clone = await freshClone();
fs.symlinkSync(join(repository, "node_modules"), join(clone, "node_modules"));
await runGuide(GUIDE, { cwd: clone, only: ({ heading }) => heading === "Build the file" });
const out = join(clone, "out");
const file = join(out, "kubetrust");
const { version } = JSON.parse(fs.readFileSync(join(clone, "package.json"), "utf8"));
const sample = await createNode();

const minutesLeft = (node: LabNode, name: string) =>
  (Date.parse(new X509Certificate(node.read(`/etc/kubernetes/pki/${name}.crt`)).validTo) - Date.now()) / 60_000;
const NAME = "kubetrust-runtime";
const launch = (place: string, args = ["--version"], path = file) =>
  run(["/bin/sh", path, ...args], { env: { KUBETRUST_RUNTIME_DIR: place } });
const mount = (...args: string[]) => ok(run(["mount", "-n", ...args]));

/** A root with glibc 2.17, tools that were built for it, and nothing of this machine's /usr or /lib. */
async function oldLinux(node: LabNode) {
  const tools = dirname(dirname(fs.realpathSync(program("flock-glibc-2.17"))));
  const root = scratch("old-linux");
  for (const [source, target] of [
    [tools, "tools"],
    [join(tools, "x86_64-conda-linux-gnu/sysroot/lib64"), "lib64"],
    [node.path("/etc/kubernetes"), "etc/kubernetes"],
    ["/dev", "dev"],
    ["/proc", "proc"],
  ] as const) {
    fs.mkdirSync(join(root, target), { recursive: true });
    await mount("--rbind", source, join(root, target));
  }
  fs.mkdirSync(join(root, "bin"));
  fs.symlinkSync("/tools/bin/bash", join(root, "bin/sh"));
  for (const name of fs.readdirSync(join(tools, "bin")).filter((name) => name !== "sh")) {
    fs.symlinkSync(`/tools/bin/${name}`, join(root, "bin", name));
  }
  const enter = (script: string) =>
    run(["unshare", "--net", `--root=${root}`, "/bin/env", "-i", "PATH=/bin", "/bin/sh", "-ec", script]);
  return { root, enter };
}

test("the guide's file renews a node", async () => {
  const node = sample.clone();
  await ok(node.run(["mount", "-n", "-t", "tmpfs", "tmpfs", "/usr/local/bin"]));
  const env = { PATH: `/usr/local/bin:${process.env.PATH}` };
  const [block] = await runGuide(GUIDE, { node, cwd: out, env, only: ({ heading }) => heading.startsWith("Install") });
  assert.match(block!.stdout, /^kubetrust: OK$/m);
  assert.match(block!.stdout, /^apiserver /m);
  await ok(node.run(["/usr/local/bin/kubetrust", "renew", "--validity", "15m"], { env }));
  assert.ok(minutesLeft(node, "apiserver") <= 15);
  assert.equal(fs.statSync(node.path("/var/lib/kubetrust-runtime")).mode & 0o777, 0o700);
});

test("the file signs through Vault and a token", async () => {
  const [node, vault, token] = [sample.clone(), await startVault(), await createToken()];
  const uris = await importKeys(node, { ca: vault, "etcd-ca": token });
  for (const name of ["ca", "etcd/ca"]) fs.rmSync(node.path(`/etc/kubernetes/pki/${name}.key`));
  writeVariables(node, { ...vault.env, ...token.env });
  await ok(node.run([file, "renew", "apiserver", "etcd-peer", "--validity", "15m", ...caKeyFlags(uris)]));
  assert.ok(minutesLeft(node, "apiserver") <= 15 && minutesLeft(node, "etcd/peer") <= 15);
  await vault.stop();
});

const onX64 = { skip: process.arch !== "x64" };

test("on glibc 2.17, with no route and no Node, the file renews a node", onX64, async () => {
  const node = sample.clone();
  const { root, enter } = await oldLinux(node);
  assert.match(await ok(enter("/lib64/libc.so.6")), /version 2\.17/);
  assert.equal(await ok(enter("command -v node nodejs || true; tail -n +2 /proc/net/route")), "");

  fs.copyFileSync(file, join(root, "kubetrust"));
  await ok(enter("/kubetrust renew --validity 15m"));
  const { certificates } = JSON.parse(
    await ok(node.kubeadm(["certs", "check-expiration", "-o", "json", "--config", node.kubeadmConfig])),
  );
  assert.equal(certificates.length, 11);
  for (const { name, residualTime } of certificates) assert.ok(residualTime > 600 && residualTime <= 900, name);

  // A kubeconfig may name its server, and the carried libc has to look that up without the host's modules.
  fs.writeFileSync(join(root, "etc/hosts"), "192.0.2.10 api.lab\n");
  fs.writeFileSync(join(root, "lookup.cjs"), 'require("dns").lookup("api.lab", (_, ip) => console.log(ip));');
  assert.match(await ok(enter("NODE_OPTIONS=--require=/lookup.cjs /kubetrust --version")), /^192\.0\.2\.10$/m);

  const unaided = await enter("LD_LIBRARY_PATH=/tools/lib /var/lib/kubetrust-runtime/*/bin/node --version");
  assert.notEqual(unaided.status, 0, "the same Node must need what the file carries");
  assert.match(unaided.stderr, /GLIBC_2\.\d+' not found|error while loading shared libraries/);
});

test("another Node can be carried, with the libraries of its own package manager", onX64, async () => {
  const node = sample.clone();
  const { root, enter } = await oldLinux(node);
  const args = ["--node", program("node-24"), "--out", join(root, "kubetrust")];
  await ok(run(["node", "scripts/air-gap.mjs", ...args], { cwd: clone }));
  await ok(enter("/kubetrust renew apiserver --validity 15m"));
  assert.ok(minutesLeft(node, "apiserver") <= 15);
  assert.match(await ok(enter("/kubetrust --licenses")), /^unchanged, from conda package nodejs 24\./m);
});

test("first runs at once share one whole copy, whatever a killed run and older versions left", async () => {
  const place = scratch("with space");
  const base = join(place, NAME);
  for (const [index, name] of ["partial/bin", "runtime-older", "runtime-old"].entries()) {
    fs.mkdirSync(join(base, name), { recursive: true });
    fs.utimesSync(join(base, name), index, index);
  }
  const printed = await Promise.all([1, 2, 3].map(() => ok(launch(place))));
  assert.deepEqual(printed, Array(3).fill(`${version}\n`));
  assert.match(fs.readdirSync(base).sort().join(), /^runtime-[0-9a-f]{16},runtime-old$/);

  const plugin = join(scratch(), "kubectl-trust");
  fs.symlinkSync(file, plugin);
  assert.match(await ok(launch(place, ["--help"], plugin)), /^Usage: kubectl trust /);
  assert.equal((await launch(place, ["renew", "--validity", "two words"])).status, 2);
  const licences = await ok(launch(place, ["--licenses"]));
  for (const part of [/^kubetrust .*Apache-2.0/m, /^commander \d/m, /Node\.js contributors/, /LESSER GENERAL PUBLIC/]) {
    assert.match(licences, part);
  }

  const spy = join(scratch(), "spy.cjs");
  fs.writeFileSync(spy, "console.log(JSON.stringify(process.env));");
  const given = {
    PATH: "/nowhere",
    NODE_OPTIONS: `--require=${spy}`,
    KUBETRUST_RUNTIME_DIR: place,
    base: "x",
    name: "y",
  };
  const assignments = Object.entries(given).map((pair) => pair.join("="));
  const seen = JSON.parse((await ok(run(["env", "-i", ...assignments, plugin, "--version"]))).split("\n")[0]!);
  const { PWD, SHLVL, _, ...rest } = seen;
  assert.deepEqual(rest, { ...given, KUBETRUST_LAUNCHER: file });
});

test("a folder that others can change is refused, and nothing is unpacked there", async () => {
  const spoilers: Record<string, (base: string) => void> = {
    "other users can write to .*/kubetrust-runtime\n": (base) => fs.chmodSync(base, 0o1777),
    "other users can write to .*/parent-\\w+\n": (base) => fs.chmodSync(dirname(base), 0o775),
    "it is a symbolic link": (base) => {
      fs.rmdirSync(base);
      fs.symlinkSync(scratch(), base);
    },
    // A user namespace has no second user.
    ...(/^\s*0\s+0\s/.test(fs.readFileSync("/proc/self/uid_map", "utf8")) && {
      "/parent-\\w+ belongs to another user": (base: string) => fs.chownSync(dirname(base), 1234, 1234),
    }),
  };
  for (const [message, spoil] of Object.entries(spoilers)) {
    const base = join(scratch("parent"), NAME);
    fs.mkdirSync(base, 0o700);
    spoil(base);
    const { status, stderr } = await launch(dirname(base));
    assert.equal(status, 1);
    assert.match(stderr, new RegExp(message));
    assert.deepEqual(fs.readdirSync(base), []);
  }
});

test("a cut copy, a full disk and a noexec mount are each named", async () => {
  const cut = join(scratch(), "kubetrust");
  fs.writeFileSync(cut, fs.readFileSync(file).subarray(0, 1e6));
  assert.match((await launch(scratch(), [], cut)).stderr, /is damaged or incomplete/);

  const [full, noexec] = [scratch(), scratch()];
  await mount("-t", "tmpfs", "-o", "size=1m,mode=700", "tmpfs", full);
  assert.match((await launch(full)).stderr, /cannot unpack into .*\n {2}fix: make room there for \d+ MB/);
  assert.deepEqual(fs.readdirSync(join(full, NAME)), []);
  await mount("-t", "tmpfs", "-o", "noexec,mode=700", "tmpfs", noexec);
  assert.match((await launch(noexec)).stderr, /may be mounted noexec/);
});
