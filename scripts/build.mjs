// Builds dist/: the command as one self-contained file, the library, and its types.
import { copyFileSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build, transform } from "esbuild";
import { bundleNotices } from "./notices.mjs";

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
  build({ ...shared, entryPoints: ["src/cli/main.ts"], outdir: "dist", format: "esm", splitting: true, write: false }),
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
// `npm run api` writes this file, and a test keeps it true.
copyFileSync("api/index.d.ts", "dist/index.d.ts");

/**
 * Each chunk is a string that is compiled on first use, since parsing all of them would take longer than a short
 * command runs. They share one file so that an upgrade can't take chunks away from a running agent.
 */
async function oneFile(chunks) {
  const options = { format: "cjs", minifyWhitespace: true, supported: { "dynamic-import": false } };
  const entries = await Promise.all(
    chunks.map(
      async ({ path, text }) => `"./${basename(path)}": ${JSON.stringify((await transform(text, options)).code)},`,
    ),
  );
  return `#!/usr/bin/env node
const sources = {
${entries.join("\n")}
};
const modules = {};
function load(name) {
  if (!(name in sources)) return require(name);
  if (!modules[name]) {
    const module = (modules[name] = { exports: {} });
    const run = require("node:vm").compileFunction(sources[name], ["module", "exports", "require"], { filename: name });
    run(module, module.exports, load);
  }
  return modules[name].exports;
}
load("./main.js");
`;
}
