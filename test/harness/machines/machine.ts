// A whole Debian machine with its own kernel: a User-Mode Linux process on the suite's bridge.
import { execFileSync, spawn as spawnChild } from "node:child_process";
import { once } from "node:events";
import { openSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { shellQuote } from "../../../src/core/base/text.ts";
import { cache, logFile, scratch } from "../context.ts";
import { plugInTap } from "../network.ts";
import { ok, type Process, type Result, type RunOptions, run, spawn } from "../process.ts";
import { progress } from "../progress.ts";
import { until } from "../until.ts";

/** Every machine that a scenario may start. A machine's pods are in 10.244.N.0/24, where N ends its address. */
export const ADDRESSES = {
  cp1: "198.51.100.11",
  cp2: "198.51.100.12",
  w1: "198.51.100.21",
  w2: "198.51.100.22",
  w3: "198.51.100.23",
} as const;

export type MachineName = keyof typeof ADDRESSES;

/** How long a command or a wait may go without progress. Everything takes several times longer than on hardware. */
export const PATIENCE = 600_000;

// Each system call inside is a switch between two host processes, which costs far less when both stay on one core.
// A machine takes the first core that no other holds, in any run, or else shares the last.
const ON_OWN_CORE = `
  locks=$1; shift
  for range in $(sed -n 's/^Cpus_allowed_list://p' /proc/self/status | tr , ' '); do
    for core in $(seq "\${range%-*}" "\${range#*-}"); do
      exec 9>"$locks-$core.lock"
      if flock --nonblock 9; then break 2; fi
    done
  done
  exec taskset --cpu-list "$core" linux.uml "$@"`;

export const switchedOn = new Set<Machine>();

export class Machine {
  readonly name: MachineName;
  readonly address: string;
  readonly disk: string;
  /** When it was last switched on, by its own clock. */
  bootedAt = 0;
  readonly #folder = scratch("m");
  readonly #key: string;
  readonly #drive: string;
  #kernel: { pid: number; ended: Promise<unknown> } | undefined;

  /**
   * The machine starts from `disk`, which stays as it is, and lets root in with the SSH key in the file `key`. Its own
   * disk holds only what it writes, unless it `isWhole`.
   */
  constructor(name: MachineName, disk: string, key: string, isWhole: boolean) {
    this.name = name;
    this.address = ADDRESSES[name];
    this.disk = join(this.#folder, "disk");
    this.#key = key;
    this.#drive = isWhole ? this.disk : `${this.disk},${disk}`;
    if (isWhole) execFileSync("cp", ["--sparse=always", disk, this.disk]);
    plugInTap(name, this.address, `10.244.${this.#number}.0/24`);
  }

  /** A command line that logs in from the host, for as long as the machine runs. */
  get login(): string {
    return `ssh -S ${join(this.#folder, "ssh")} ${this.name}`;
  }

  get #number(): string {
    return this.address.split(".").at(-1)!;
  }

  /** Returns once root can log in. The suite's scratch folders are then at the same paths inside. */
  async boot({ clock }: { clock?: Date } = {}): Promise<this> {
    this.bootedAt = clock?.getTime() ?? Date.now();
    const args = [
      ...["mem=3G", `ubd0=${this.#drive}`, "root=/dev/ubda", "rw", `uml_dir=${this.#folder}`, `hostfs=${tmpdir()}`],
      ...["con=null", "ssl=null", "con0=null,fd:1", `systemd.hostname=${this.name}`],
      `vec0:transport=tap,gro=1,ifname=${this.name},mac=02:00:00:00:01:${this.#number}`,
      ...(clock ? [`systemd.clock_usec=${clock.getTime()}000`] : []),
    ];
    const console = openSync(logFile(`${this.name}-console`), "a");
    // The machine's memory is a file in TMPDIR. It leads a process group, so that a power cut ends all its processes.
    const env = { ...process.env, TMPDIR: "/dev/shm" };
    const kernel = spawnChild("sh", ["-ec", ON_OWN_CORE, "boot", join(cache, "core"), ...args], {
      env,
      detached: true,
      stdio: ["ignore", console, console],
    });
    kernel.unref();
    switchedOn.add(this);
    this.#kernel = { pid: kernel.pid!, ended: once(kernel, "exit") };
    await until(async () => kernel.exitCode !== null || (await this.#connect()), `${this.name} to boot`, PATIENCE);
    await this.sh(`mkdir -p "$1" && mount -t hostfs none "$1"`, tmpdir());
    progress(`boot ${kernel.pid} of ${this.name}`);
    return this;
  }

  /** One connection carries all commands, because a login costs the machine a second. */
  async #connect(): Promise<boolean> {
    const master = ["-i", this.#key, "-o", "ControlMaster=yes", "-o", "ControlPersist=yes", "-o", "ConnectTimeout=30"];
    return (await run(["sh", "-c", 'exec "$@" >/dev/null 2>&1', "ssh", ...this.#ssh(master), "true"])).status === 0;
  }

  #ssh(options: string[]): string[] {
    const anyHostKey = ["-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"];
    const control = ["-F", "none", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR", "-S", join(this.#folder, "ssh")];
    return ["ssh", ...control, ...anyHostKey, ...options, `root@${this.address}`];
  }

  /** Pulls the plug: what the machine has not written to its disk is lost. `boot` starts it again. */
  async cutPower(): Promise<void> {
    if (!this.#kernel) return;
    const { pid, ended } = this.#kernel;
    this.#kernel = undefined;
    switchedOn.delete(this);
    process.kill(-pid, "SIGKILL");
    await run(this.#ssh(["-O", "exit"]));
    let gone = false;
    void ended.then(() => (gone = true));
    await until(() => gone, `${this.name} to be off`);
  }

  /** Ends the kubelet and all containers, and leaves the disk consistent. */
  async shutDown(): Promise<void> {
    await this.sh(`
      systemctl stop kubelet containerd
      [ ! -d /sys/fs/cgroup/kubepods.slice ] || echo 1 >/sys/fs/cgroup/kubepods.slice/cgroup.kill
      exec fsfreeze --freeze /`);
    await this.cutPower();
  }

  /** Starts a program as root. `env` and `cwd` apply inside the machine. */
  spawn(argv: string[], { env = {}, cwd = "/root", ...options }: RunOptions = {}): Process {
    const variables = Object.entries(env).map(([name, value]) => `export ${name}=${shellQuote(value ?? "")}; `);
    const command = `${variables.join("")}cd ${shellQuote(cwd)} && exec ${argv.map(shellQuote).join(" ")}`;
    return spawn([...this.#ssh([]), command], options);
  }

  run(argv: string[], options: RunOptions = {}): Promise<Result> {
    return this.spawn(argv, options).wait(options.timeout ?? PATIENCE);
  }

  /** The output of a shell script that must succeed. `args` are its `$1` and so on. */
  sh(script: string, ...args: string[]): Promise<string> {
    return ok(this.run(["bash", "-eo", "pipefail", "-c", script, "script", ...args]));
  }

  kubetrust(args: string[], options?: RunOptions): Promise<Result> {
    return this.run(["kubetrust", ...args], { log: `${this.name}-kubetrust`, ...options });
  }

  read(path: string): Promise<string> {
    return ok(this.run(["cat", path]));
  }

  async write(path: string, content: string, mode = "600"): Promise<void> {
    await ok(this.run(["sh", "-c", 'install -D -m "$1" /dev/stdin "$0"', path, mode], { stdin: content }));
  }

  /** Adds the images of an archive in a scratch folder to the container runtime. */
  async importImages(archive: string): Promise<void> {
    await ok(this.run(["ctr", "--namespace", "k8s.io", "images", "import", archive]));
    progress(`the import of ${archive}`);
  }
}
