// Makes a fresh clone ready for the scripts of package.json: dependencies, then the build.
import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

function step(command, ...args) {
  const { status, error } = spawnSync(command, args, { stdio: "inherit" });
  if (status === 0) return;
  console.error(`set-up failed at: ${command} ${args.join(" ")}${error ? ` (${error.message})` : ""}`);
  process.exit(1);
}

if (!existsSync("node_modules")) step("npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund");
step(process.execPath, "scripts/build.mjs");
