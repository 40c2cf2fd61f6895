// Builds every file of a release into out/. docs/design/releasing.md describes them.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { machine } from "node:os";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { billOfMaterials } from "./release/bill-of-materials.mjs";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));
const manifest = JSON.parse(fs.readFileSync("package.json", "utf8"));
const stem = `${manifest.name}-${manifest.version}`;
const FILES = {
  npm: `${stem}.tgz`,
  airGap: `${stem}-linux-${machine()}`,
  // Helm's own name for the archive would be the same as npm's.
  chart: `${stem}-chart.tgz`,
  bom: `${stem}.cdx.json`,
};
const inOut = (name) => resolve("out", name);
const sha256Of = (path) => createHash("sha256").update(fs.readFileSync(path)).digest("hex");
const run = (program, ...args) => execFileSync(program, args, { stdio: ["ignore", "ignore", "inherit"] });

/** A chart archive is the chart's folder under the chart's name. tar makes it, so that a release needs no Helm. */
function packChart(path) {
  const fixed = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX,a-s"];
  run("tar", "-cf", path, "-I", "gzip -n", ...fixed, "--transform=s,^chart,kubetrust,", "-C", "deploy", "chart");
}

function release() {
  const { values } = parseArgs({ options: { node: { type: "string" } } });
  // npm runs a script in the checkout, wherever it was typed.
  const node = values.node ? resolve(process.env.INIT_CWD ?? "", values.node) : process.execPath;
  fs.mkdirSync("out", { recursive: true });
  // The checksums are written last, so a build that fails leaves none.
  fs.rmSync(inOut("SHA256SUMS"), { force: true });

  run(process.execPath, "scripts/air-gap.mjs", "--node", node, "--out", inOut(FILES.airGap));
  run("npm", "pack", "--ignore-scripts", "--loglevel=error", "--pack-destination", "out");
  packChart(inOut(FILES.chart));
  const [npm, airGap, chart] = [FILES.npm, FILES.airGap, FILES.chart].map(inOut);
  const bom = billOfMaterials({ manifest, npm, airGap, chart, node, sha256Of });
  fs.writeFileSync(inOut(FILES.bom), `${JSON.stringify(bom, null, 2)}\n`);

  const names = Object.values(FILES);
  fs.writeFileSync(inOut("SHA256SUMS"), names.map((name) => `${sha256Of(inOut(name))}  ${name}\n`).join(""));
  for (const name of [...names, "SHA256SUMS"]) console.log(join("out", name));
}

try {
  release();
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
}
