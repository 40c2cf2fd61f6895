// needs: helm
// takes: 60s
// run by: test:long
// Every install here is offline, from the cache that `npm ci` filled.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { machine } from "node:os";
import { dirname, join, resolve } from "node:path";
import { test } from "node:test";
import { Spec, Validation } from "@cyclonedx/cyclonedx-library";
import { freshClone } from "../harness/clone.ts";
import { ok, program, repository, run, scratch } from "../harness/lab.ts";

const env = { npm_config_offline: "true", npm_config_audit: "false", npm_config_update_notifier: "false" };
const release = (cwd: string) => ok(run(["npm", "run", "release"], { cwd, env, timeout: 480_000 }));
const read = (...path: string[]) => fs.readFileSync(join(...path), "utf8");
const sha256Of = (path: string) => createHash("sha256").update(fs.readFileSync(path)).digest("hex");
const filesIn = (folder: string) =>
  fs
    .readdirSync(folder, { recursive: true, encoding: "utf8" })
    .filter((name) => fs.lstatSync(join(folder, name)).isFile());

const clone = await freshClone();
await release(clone);
const out = join(clone, "out");
const { version } = JSON.parse(read(clone, "package.json"));
const [npm, airGap, chart, bomFile] = [".tgz", `-linux-${machine()}`, "-chart.tgz", ".cdx.json"].map(
  (ending) => `kubetrust-${version}${ending}`,
);
const bom = JSON.parse(read(out, bomFile));
const contentsOf = (name: string) =>
  bom.dependencies
    .find(({ ref }) => ref === `file:${name}`)
    .dependsOn.map((ref) => bom.components.find((each) => each["bom-ref"] === ref));

const prefix = scratch("prefix");
await ok(run(["npm", "install", "--global", "--prefix", prefix, join(out, npm)], { env }));
const installed = join(prefix, "lib/node_modules/kubetrust");
const place = scratch("place");
const launched = await ok(run([join(out, airGap), "--version"], { env: { KUBETRUST_RUNTIME_DIR: place } }));
const runtime = join(place, "kubetrust-runtime", fs.readdirSync(join(place, "kubetrust-runtime"))[0]);

test("sha256sum accepts the four files, and both programs run", async () => {
  const checked = await ok(run(["sha256sum", "--check", "--strict", "SHA256SUMS"], { cwd: out }));
  assert.equal(checked, [npm, airGap, chart, bomFile].map((name) => `${name}: OK\n`).join(""));
  assert.equal(launched, `${version}\n`);
  assert.equal(await ok(run([join(prefix, "bin/kubetrust"), "--version"])), `${version}\n`);
});

test("the package has every file that its pages link to", () => {
  const pages = filesIn(installed).filter((name) => name.endsWith(".md"));
  const targets = pages.flatMap((page) =>
    [...read(installed, page).matchAll(/\]\((?!https?:)([^)#]+)/g)].map(([, to]) =>
      resolve(installed, dirname(page), to),
    ),
  );
  assert.ok(targets.includes(join(installed, "examples/ansible/renew.yml")));
  assert.deepEqual(
    targets.filter((path) => !fs.existsSync(path)),
    [],
  );
});

test("Helm lints the chart archive, and renders from it what it does from the folder", async () => {
  const values = ["--set", "image.repository=registry.example.com/kubetrust,agent.enabled=true"];
  const helm = (...args: string[]) => ok(run([program("helm"), ...args, ...values], { env: { HOME: scratch() } }));
  await helm("lint", "--strict", join(out, chart));
  const rendered = await helm("template", "kubetrust", join(out, chart));
  assert.equal(rendered, await helm("template", "kubetrust", join(repository, "deploy/chart")));
  assert.ok(rendered.includes(`registry.example.com/kubetrust:${version}`));
});

test("the bill of materials is valid CycloneDX", async () => {
  const validator = new Validation.JsonStrictValidator(Spec.Version.v1dot6);
  assert.equal(await validator.validate(read(out, bomFile)), null);
  assert.notEqual(await validator.validate(read(out, bomFile).replace('"library"', '"libary"')), null);
});

test("the bill of materials lists the packages whose code is in each file, and no others", () => {
  for (const [name, folder] of [
    [npm, join(installed, "dist")],
    [airGap, join(runtime, "bin")],
  ]) {
    // esbuild heads the code of each module with its path.
    const code = filesIn(folder)
      .filter((file) => /\.c?js$/.test(file))
      .map((file) => read(folder, file));
    const folders = new Set(code.join("").match(/(?<=^ *\/\/ )(node_modules\/(@[^/]+\/)?[^/]+\/)+/gm));
    const found = [...folders].map((each) => JSON.parse(read(clone, each, "package.json")));
    const ids = (packages) => [...new Set(packages.map((each) => `${each.name}@${each.version}`))].sort();
    assert.ok(found.some((each) => each.name === "commander"));
    assert.deepEqual(ids(contentsOf(name).filter(({ purl }) => purl)), ids(found));
  }
});

test("the bill of materials has the hash of each file, and of Node and each library in the air-gap file", () => {
  const hashes = (files) => Object.fromEntries(files.map(({ name, hashes }) => [name, hashes[0].content]));
  const actual = (folder, names) => Object.fromEntries(names.map((name) => [name, sha256Of(join(folder, name))]));
  assert.deepEqual(hashes(bom.components.filter(({ type }) => type === "file")), actual(out, [npm, airGap, chart]));
  const carried = filesIn(runtime).filter((name) => name === "bin/node" || name.startsWith("lib/"));
  assert.deepEqual(hashes(contentsOf(airGap).flatMap(({ components = [] }) => components)), actual(runtime, carried));
  assert.equal(contentsOf(airGap).find(({ type }) => type === "platform").version, process.versions.node);
});

test("a build in another folder, from files with other times, gives the same bytes", async () => {
  const other = await freshClone();
  fs.renameSync(join(clone, "node_modules"), join(other, "node_modules"));
  await release(other);
  assert.equal(read(other, "out/SHA256SUMS"), read(out, "SHA256SUMS"));
});
