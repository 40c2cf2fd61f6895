import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { parse } from "yaml";
import { kubetrust, ok, repository } from "../harness/lab.ts";

const read = (path: string) => fs.readFileSync(join(repository, path), "utf8");
const { version } = JSON.parse(read("package.json"));

test("the command, the lock file and the chart have the package's version", async () => {
  const [lock, chart] = [JSON.parse(read("package-lock.json")), parse(read("deploy/chart/Chart.yaml"))];
  const printed = (await ok(kubetrust(["--version"]))).trim();
  const found = [printed, lock.version, lock.packages[""].version, chart.version, chart.appVersion];
  assert.deepEqual(found, Array(5).fill(version));
});

test("the manual's image tags and file names have the package's version", () => {
  const pages = ["docs", "examples"].flatMap((folder) =>
    fs.readdirSync(join(repository, folder), { recursive: true }).map((name) => `${folder}/${name}`),
  );
  const text = ["README.md", ...pages.filter((name) => /\.(md|ya?ml)$/.test(name))].map(read).join("\n");
  const named = text.match(/(?<=IMAGE:|image\.tag=|kubetrust[-:])\d+\.\d+\.\d+/g);
  assert.deepEqual([...new Set(named)], [version]);
});

test("the lock file names no registry", () => {
  assert.doesNotMatch(read("package-lock.json"), /"resolved":/);
});
