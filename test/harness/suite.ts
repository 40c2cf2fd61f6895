// Runs one test or benchmark file in namespaces of its own. Shared by test/run.ts and bench/run.ts.
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join, resolve } from "node:path";
import { type Context, repository } from "./context.ts";
import { Missing, type Programs, provide } from "./needs.ts";
import { progressFile, watchForStall } from "./progress.ts";

export interface Suite {
  file: string;
  needs: string[];
  /** The declared duration, for the order of starting and for how long it may go without progress. */
  seconds: number;
  isolated: boolean;
  /** Whether the suite belongs to `npm run test:long`, and not to `npm test`. */
  long: boolean;
}

/** Reads a file's `// needs: a, b`, `// takes: 90s` and `// run by: test:long` lines. */
export function readSuite(file: string): Suite {
  const source = fs.readFileSync(resolve(repository, file), "utf8");
  const needs: string[] = /^\/\/ needs:(.*)$/m.exec(source)?.[1]?.match(/[^\s,]+/g) ?? [];
  const takes = /^\/\/ takes: *(\d+) ?s/m.exec(source)?.[1];
  const guess = needs.includes("control-plane") ? 60 : needs.length;
  const long = /^\/\/ run by: test:long$/m.test(source);
  return { file, needs, seconds: Number(takes ?? guess), isolated: /^(test|bench)\//.test(file), long };
}

/** The files under `folder` whose names end in `ending`, relative to the checkout. */
export function findFiles(folder: string, ending: string): string[] {
  if (!fs.existsSync(resolve(repository, folder))) return [];
  const names = fs.readdirSync(resolve(repository, folder), { recursive: true, encoding: "utf8" });
  return names
    .filter((name) => name.endsWith(ending))
    .map((name) => join(folder, name))
    .sort();
}

/** Holds all that this run writes, and goes with it. Its name is short because socket paths under it must be. */
export const workspace = fs.mkdtempSync(join(tmpdir(), "kt-"));
fs.chmodSync(workspace, 0o755);
// The suites share what tsx has compiled.
fs.mkdirSync(join(workspace, "tsx"));
const running = new Set<number>();

function killGroup(pid: number): void {
  try {
    process.kill(-pid, "SIGKILL");
  } catch {
    // It has ended already.
  }
}

process.on("exit", () => {
  running.forEach(killGroup);
  fs.rmSync(workspace, { recursive: true, force: true, maxRetries: 5 });
});
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.exit(130));

// This shell is process 1 of the new PID namespace: it reaps orphans, and its end kills all that the suite started.
// The overlays keep writes off the host, and the fresh /run hides the host's systemd and container runtime.
const ISOLATE = `
  folder=$1 storage=$2; shift 2
  ip link set lo up
  hostname lab
  mount -n -t tmpfs tmpfs "$folder/layers"
  for path in /etc /var/lib; do
    layer=$folder/layers$path
    mkdir -p "$layer/upper" "$layer/work"
    mount -n -t overlay overlay -o "lowerdir=$path,upperdir=$layer/upper,workdir=$layer/work" $path
  done
  for path in /run /etc/kubernetes /etc/kubetrust /var/lib/kubelet /var/lib/etcd /var/lib/kubetrust; do
    if [ -d $path ]; then mount -n -t tmpfs tmpfs $path; fi
  done
  echo "127.0.0.1 localhost lab" >"$folder/hosts"
  mount -n --bind "$folder/hosts" /etc/hosts
  if [ $storage = memory ]; then mount -n -t tmpfs tmpfs "$folder/tmp"; fi
  ln -s "\${folder%/*}/tsx" "$folder/tmp/tsx-cache-$(id -u)"
  status=0
  "$@" || status=$?
  cat /proc/[0-9]*/stat >"$folder/stat" 2>/dev/null || true
  exit $status`;

function isolate(folder: string, storage: string, command: string[]): string[] {
  const user = process.getuid?.() === 0 ? [] : ["--user", "--map-root-user"];
  const namespaces = [...user, "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"];
  const script = ["bash", "-ec", ISOLATE, "isolate", folder, storage, ...command];
  return ["setpriv", "--pdeathsig", "KILL", "unshare", ...namespaces, ...script];
}

function makeFolder(programs: Programs): { folder: string; PATH: string } {
  const folder = fs.mkdtempSync(`${workspace}/`);
  fs.chmodSync(folder, 0o755);
  for (const name of ["bin", "logs", "tmp", "layers"]) fs.mkdirSync(join(folder, name));
  for (const [name, path] of Object.entries(programs)) fs.symlinkSync(path, join(folder, "bin", name));
  return { folder, PATH: [join(folder, "bin"), process.env.PATH].join(delimiter) };
}

let refusal: string | undefined;

/** Finds or installs all that `suite` needs. Throws `Missing` when this machine can't run it. */
export function prepare(suite: Suite): Programs {
  if (!suite.isolated) return provide(suite.needs, workspace);
  if (refusal === undefined) {
    const { folder, PATH } = makeFolder(provide(["ip"], workspace));
    const [command, ...args] = isolate(folder, "memory", ["true"]);
    const trial = spawnSync(command!, args, { encoding: "utf8", env: { PATH } });
    refusal = trial.status === 0 ? "" : (trial.error?.message ?? (trial.stderr.trim() || "no reason given"));
  }
  if (refusal)
    throw new Missing(`Linux namespaces are not allowed (${refusal}); run as root, or allow user namespaces`);
  return provide(["ip", ...suite.needs], workspace);
}

interface Launch {
  /** Node's own options, given the path of a file in which to leave results. */
  nodeOptions?: (report: string) => string[];
  node?: string;
  /** Seconds without progress after which the suite counts as hung. */
  patience?: number;
  /** Where scratch folders live. Benchmarks use the disk, so that a sync costs what it costs. */
  storage: "memory" | "disk";
}

export interface Outcome {
  /** How the process ended, unless it exited with 0. */
  fault?: string;
  output: string;
  report: string;
  /** The end of each log of the programs that the suite started. */
  logs: string;
  seconds: number;
  /** The processor time of all that an isolated suite started. On two cores, this is what bounds CI. */
  cpuSeconds: number;
}

function read(path: string): string {
  return fs.existsSync(path) ? fs.readFileSync(path, "utf8") : "";
}

export async function launch(suite: Suite, options: Launch): Promise<Outcome> {
  const node = options.node ?? process.execPath;
  const { folder, PATH } = makeFolder({ ...prepare(suite), node });
  const [report, output] = [join(folder, "report"), join(folder, "output")];
  const context: Context = { folder, needs: suite.needs, isolated: suite.isolated };
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^(KUBECONFIG|KUBERNETES_.*|NODE_EXTRA_CA_CERTS|NODE_TEST_CONTEXT|.*_proxy)$/i.test(name),
  );
  const env = {
    ...Object.fromEntries(inherited),
    PATH,
    TMPDIR: join(folder, "tmp"),
    KUBECACHEDIR: join(folder, "tmp/kubectl-cache"),
    // Tests trade memory for processor time. A benchmark leaves its peers as they are.
    ...(options.storage === "memory" && { GOGC: "400", LAB_LEAN: "1" }),
    KUBETRUST_SUITE: JSON.stringify(context),
  };
  if (!suite.isolated) fs.symlinkSync(join(workspace, "tsx"), join(folder, `tmp/tsx-cache-${process.getuid?.()}`));
  const plain = [node, "--import", "tsx", ...(options.nodeOptions?.(report) ?? []), suite.file];
  const [command, ...args] = suite.isolated ? isolate(folder, options.storage, plain) : plain;

  const started = performance.now();
  const sink = fs.openSync(output, "a");
  const child = spawn(command!, args, { cwd: repository, env, detached: true, stdio: ["ignore", sink, sink] });
  fs.closeSync(sink);
  running.add(child.pid!);
  const patience = options.patience ?? Math.max(300, 2 * suite.seconds);
  const stalled = watchForStall(patience * 1000, () => read(progressFile(folder)));
  let fault: string | undefined;
  const timer = setInterval(() => {
    if (!stalled()) return;
    const step = read(progressFile(folder)).replace(/^\d+ /, "") || "its start";
    fault = `hung: no progress for ${patience} s after ${step}`;
    killGroup(child.pid!);
  }, 500);
  const [status, signal] = await once(child, "exit");
  clearInterval(timer);
  killGroup(child.pid!);
  running.delete(child.pid!);
  if (status !== 0) fault ??= signal ? `killed by ${signal}` : `exit status ${status}`;

  const logs = fs.readdirSync(join(folder, "logs")).map((name) => {
    const lines = read(join(folder, "logs", name))
      .trimEnd()
      .split("\n")
      .slice(-10);
    return `--- end of ${name}\n${lines.map((line) => line.slice(0, 400)).join("\n")}\n`;
  });
  const seconds = (performance.now() - started) / 1000;
  const ticks = read(join(folder, "stat"))
    .split("\n")
    .flatMap((line) => line.split(") ").at(-1)!.split(" ").slice(11, 15));
  const cpuSeconds = ticks.reduce((sum, each) => sum + Number(each), 0) / 100;
  return { fault, output: read(output), report: read(report), logs: logs.join(""), seconds, cpuSeconds };
}
