// Builds dist/: the command as one self-contained file, the library, and its types.
import { createHash } from "node:crypto";
import { copyFileSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build, transform } from "esbuild";
import { bundleNotices } from "./notices.mjs";
import { warm } from "./warm.mjs";

process.chdir(new URL("..", import.meta.url).pathname);
rmSync("dist", { recursive: true, force: true });

const shared = {
  bundle: true,
  metafile: true,
  platform: "node",
  target: "node20.19",
  logLevel: "warning",
  mainFields: ["module", "main"],
};
const results = await Promise.all([
  build({
    ...shared,
    entryPoints: ["src/programs/cli/main.ts"],
    outdir: "dist",
    format: "esm",
    splitting: true,
    write: false,
  }),
  build({
    ...shared,
    entryPoints: ["src/index.ts"],
    outdir: "dist",
    chunkNames: "chunks/[name]-[hash]",
    format: "esm",
    splitting: true,
    // Bundled CommonJS dependencies call require() for Node's own modules.
    banner: {
      js: 'import { createRequire as __createRequire } from "node:module"; const require = __createRequire(import.meta.url);',
    },
  }),
]);
writeFileSync("dist/THIRD-PARTY-NOTICES.txt", bundleNotices(results));
writeFileSync("dist/kubetrust.cjs", await oneFile(results[0].outputFiles), { mode: 0o755 });
warm();
// `npm run api` writes this file, and a test keeps it true.
copyFileSync("api/index.d.ts", "dist/index.d.ts");

/**
 * Each chunk is a comment line, and is compiled on first use: parsing all of them would take longer than a short command
 * runs. They share one file, read at the start, so that an upgrade can't take chunks away from a running agent.
 */
async function oneFile(chunks) {
  const options = { format: "cjs", minifyWhitespace: true, supported: { "dynamic-import": false } };
  const codes = await Promise.all(chunks.map(({ text }) => transform(text, options)));
  const places = {};
  let lines = "";
  for (const [index, { code }] of codes.entries()) {
    const line = JSON.stringify(code).replace(
      /[^ -~]/g,
      (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`,
    );
    // V8 checks only the length of the source against its bytecode, so the file is named by the content.
    const hash = createHash("sha256").update(line).digest("hex").slice(0, 16);
    places[`./${basename(chunks[index].path)}`] = [lines.length + 2, lines.length + 2 + line.length, hash];
    lines += `//${line}\n`;
  }
  return `#!/usr/bin/env node
// The lines at the end of this file are the program's modules, as JSON strings. scripts/build.mjs makes it from src/.
const places = ${JSON.stringify(places)};
const { existsSync, readFileSync } = require("node:fs");
const lines = readFileSync(__filename).subarray(-${lines.length});
const modules = {};
function load(name) {
  if (!(name in places)) return require(name);
  if (!modules[name]) {
    const module = (modules[name] = { exports: {} });
    const [start, end, filename] = places[name];
    const source = "(function (module, exports, require) {" + JSON.parse(lines.toString("latin1", start, end)) + "})";
    const bytecode = __dirname + "/bytecode/" + filename;
    const cachedData = existsSync(bytecode) ? readFileSync(bytecode) : undefined;
    new (require("node:vm").Script)(source, { filename, cachedData }).runInThisContext()(module, module.exports, load);
  }
  return modules[name].exports;
}
load("./main.js");
${lines}`;
}
