// Rolls the declarations behind src/index.ts up into api/index.d.ts, which the build ships as the library's types.
// The file is committed, so a change to the public API shows in a diff. With --check, it is only compared.
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { Extractor, ExtractorConfig } from "@microsoft/api-extractor";

process.chdir(new URL("..", import.meta.url).pathname);
const REPORT = "api/index.d.ts";

function rollUp(folder) {
  const project = join(folder, "tsconfig.json");
  const compilerOptions = {
    noEmit: false,
    declaration: true,
    emitDeclarationOnly: true,
    rootDir: resolve("src"),
    outDir: folder,
  };
  writeFileSync(
    project,
    JSON.stringify({ extends: resolve("tsconfig.json"), compilerOptions, include: [resolve("src/index.ts")] }),
  );
  execFileSync("node_modules/.bin/tsc", ["--project", project], { stdio: "inherit" });

  const [entry, rolled] = [join(folder, "index.d.ts"), join(folder, "rolled.d.ts")];
  const options = { module: "nodenext", target: "es2023", types: ["node"], strict: true, skipLibCheck: true };
  const config = ExtractorConfig.prepare({
    packageJsonFullPath: resolve("package.json"),
    configObject: {
      projectFolder: process.cwd(),
      mainEntryPointFilePath: entry,
      compiler: { overrideTsconfig: { compilerOptions: options, files: [entry] } },
      dtsRollup: { enabled: true, untrimmedFilePath: rolled },
      newlineKind: "lf",
      messages: { compilerMessageReporting: { default: { logLevel: "error" } } },
    },
  });
  const quiet = (message) => {
    message.handled = message.logLevel === "info";
  };
  if (!Extractor.invoke(config, { messageCallback: quiet }).succeeded) throw new Error("api-extractor failed");
  return readFileSync(rolled, "utf8");
}

// Inside the checkout, from where the declarations find the dependencies' types.
mkdirSync("out", { recursive: true });
const folder = resolve(mkdtempSync("out/api-"));
try {
  const types = rollUp(folder);
  const [foreign] = /^import .* from ['"](?!node:).*/m.exec(types) ?? [];
  if (foreign) throw new Error(`the public types name a bundled dependency, which users do not have: ${foreign}`);
  if (!process.argv.includes("--check")) writeFileSync(REPORT, types);
  else if (types !== readFileSync(REPORT, "utf8"))
    throw new Error(`the public API differs from ${REPORT}; if that is meant, run: npm run api`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  rmSync(folder, { recursive: true });
}
