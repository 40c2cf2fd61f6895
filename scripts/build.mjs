// Builds dist/: the command in self-contained files, the library, and its types.
import { chmodSync, copyFileSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";
import { bundledPackages, bundleNotices } from "./notices.mjs";

process.chdir(new URL("..", import.meta.url).pathname);
rmSync("dist", { recursive: true, force: true });
mkdirSync("dist");

// Of node-forge, only PKCS#12's key derivation is used. Its module also loads these, which would slow every start.
const withoutForgeCiphers = {
  name: "without-forge-ciphers",
  setup(bundler) {
    const filter = /node-forge\/lib\/(aes|des|rc2|rsa|random|pem|pbkdf2)\.js$/;
    // While it loads, it reads one field of what rsa.js would have added.
    bundler.onLoad({ filter }, () => ({ contents: 'require("./forge").jsbn = {};' }));
  },
};
const shared = {
  plugins: [withoutForgeCiphers],
  bundle: true,
  metafile: true,
  platform: "node",
  target: "node20.19",
  logLevel: "warning",
  mainFields: ["module", "main"],
};

/** Much of these commands' time is start-up, so each also gets a file without the others. The paths are in commands.ts. */
const SHORT_COMMANDS = {
  status: "./inventory/status.ts",
  renew: "./renewal/renew.ts",
  doctor: "./doctor/doctor.ts",
  bootstrap: "./bootstrap/bootstrap.ts",
};

/** Leaves out the other commands and shell completion. bin.cjs starts the whole program for those. */
function withoutOtherCommands(kept) {
  return {
    name: "without-other-commands",
    setup(bundler) {
      let isFound = false;
      bundler.onResolve({ filter: /^\.\/.*\.ts$/ }, ({ path, importer, kind }) => {
        const isCommand = kind === "dynamic-import" && importer.endsWith("src/programs/cli/commands.ts");
        const isCompletion = path === "./complete.ts" && importer.endsWith("src/programs/cli/main.ts");
        if (!isCommand && !isCompletion) return undefined;
        isFound ||= path === kept;
        return path === kept ? undefined : { external: true };
      });
      bundler.onEnd(() => (isFound ? undefined : { errors: [{ text: `commands.ts does not import ${kept}` }] }));
    },
  };
}

/**
 * esbuild escapes strings, but not regular expressions, tagged templates or comments. One such character would make
 * Node decode the whole file into two bytes a character, at every start.
 */
function asAscii(code) {
  return code.replace(/[\u0080-\uffff]/g, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** A process reads all of its code from one file, so an upgrade can't take a part away from it while it runs. */
async function buildCommand(outfile, options) {
  const result = await build({
    ...shared,
    entryPoints: ["src/programs/cli/main.ts"],
    outfile,
    format: "cjs",
    // Node's own modules are then loaded by require(), which does not start its loader of ES modules.
    supported: { "dynamic-import": false },
    write: false,
    ...options,
  });
  writeFileSync(outfile, asAscii(result.outputFiles[0].text));
  return result;
}

const results = await Promise.all([
  buildCommand("dist/kubetrust.cjs", { banner: { js: "#!/usr/bin/env node" } }),
  ...Object.entries(SHORT_COMMANDS).map(([name, path]) =>
    buildCommand(`dist/kubetrust-${name}.cjs`, { plugins: [...shared.plugins, withoutOtherCommands(path)] }),
  ),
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
writeFileSync("dist/bundled-packages.json", bundledPackages(results));
copyFileSync("scripts/bin.cjs", "dist/bin.cjs");
for (const name of ["bin", "kubetrust"]) chmodSync(`dist/${name}.cjs`, 0o755);
// `npm run api` writes this file, and a test keeps it true.
copyFileSync("api/index.d.ts", "dist/index.d.ts");
