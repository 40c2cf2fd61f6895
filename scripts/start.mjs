// A first look, without root: makes a sample node in a scratch folder, renews it to 15 minutes, and shows the result.
import { spawnSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const cli = fileURLToPath(new URL("../dist/kubetrust.cjs", import.meta.url));
const root = mkdtempSync(join(tmpdir(), "kubetrust-sample-"));

function show(...args) {
  console.log(`\n$ kubetrust ${args.join(" ")} --root ${root}`);
  const { status } = spawnSync(process.execPath, [cli, ...args, "--root", root], { stdio: "inherit" });
  if (status !== 0) process.exit(status ?? 1);
}

show("init", "--node-name", "sample", "--advertise-address", "192.0.2.10");
console.log("\nThe sample node is files alone, so `true` stands in for the restarts of its components.");
show("renew", "--validity", "15m", "--restart-command", "true");
show("status");
console.log(`\nThe sample node is in ${root}; nothing else was changed. For more: node dist/kubetrust.cjs --help`);
