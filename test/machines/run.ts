// npm run test:nodes [-- [--if-bootable] [OPTIONS OF npm test] NAME…]. Scenarios run one at a time, unless --jobs says more.
import { execFileSync, spawnSync } from "node:child_process";
import { basename } from "node:path";
import { parseArgs } from "node:util";
import { debianFolder } from "../harness/debian.ts";
import { missingDebianPackages, provide } from "../harness/needs.ts";
import { findFiles, workspace } from "../harness/suite.ts";

const nameOf = (file: string) => basename(file, ".scenario.ts");

function stop(status: number, message: string): never {
  console.log(message);
  process.exit(status);
}

/** Why the kernel can't run a program on this host, if it can't. Some processors have more registers than it saves. */
function bootFailure(kernel: string): string | undefined {
  const root = ["rootfstype=hostfs", `rootflags=${debianFolder}`, "ro", `uml_dir=${workspace}`];
  const init = ["init=/usr/bin/busybox", "--", "sh", "-c", '"echo $((6 * 7)) works; sleep 1"'];
  const args = ["timeout", "-s", "KILL", "120", "setsid", "--wait", kernel, "mem=64M", "con=null", "con0=null,fd:1"];
  const { stdout, stderr } = spawnSync("unshare", ["--net", "--pid", "--fork", ...args, ...root, ...init], {
    encoding: "utf8",
    env: { ...process.env, TMPDIR: "/dev/shm" },
  });
  if (stdout.includes("42 works")) return undefined;
  const lines = `${stderr}\n${stdout}`.split(/\r?\n/).filter(Boolean);
  return lines.find((line) => /panic|failed/i.test(line)) ?? lines.at(-1) ?? "it printed nothing";
}

const { values: flags, positionals: names } = parseArgs({
  allowPositionals: true,
  options: {
    "if-bootable": { type: "boolean" },
    jobs: { type: "string", default: "1" },
    "test-name-pattern": { type: "string", multiple: true, default: [] },
  },
});
const all = findFiles("test/machines", ".scenario.ts");
const unknown = names.find((name) => !all.map(nameOf).includes(name));
if (unknown) stop(2, `There is no scenario "${unknown}". There are: ${all.map(nameOf).join(", ")}.`);
if (process.getuid?.() !== 0) stop(1, "The scenarios need root, to install Debian and to make the machines' network.");

const missing = missingDebianPackages(["ip", "debootstrap", "linux.uml", "mkfs.ext4", "ssh", "openssl"]);
if (missing.length > 0) {
  console.log(`installing Debian's ${missing.join(", ")}`);
  const install = 'apt-get update -qq && apt-get install -qq --yes --no-install-recommends "$@"';
  execFileSync("sh", ["-c", install, "install", ...missing], { stdio: "inherit" });
}

const failure = bootFailure(provide(["machines"], workspace)["linux.uml"]!);
if (failure) {
  const message = `NOT RUN: the scenarios on real nodes, because User-Mode Linux does not boot on this host (${failure}).`;
  stop(flags["if-bootable"] ? 0 : 1, message);
}

const files = all.filter((file) => names.length === 0 || names.includes(nameOf(file)));
const patterns = flags["test-name-pattern"].map((pattern) => `--test-name-pattern=${pattern}`);
const args = ["--import", "tsx", "test/run.ts", "--verbose", `--jobs=${flags.jobs}`, ...patterns, ...files];
process.exitCode = spawnSync(process.execPath, args, { stdio: "inherit" }).status ?? 1;
