// One machine: a folder laid out like its disk, and namespaces in which that folder's parts are at their real paths.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { dirname, join, resolve } from "node:path";
import { parseDocument, type YAMLSeq } from "yaml";
import { assertIsolated, cli, program, scratch } from "./context.ts";
import { addAddress, plugIn } from "./network.ts";
import { type Process, type Result, type RunOptions, spawn } from "./process.ts";

export const DEFAULT_VERSION = "1.34.3";

export interface MachineOptions {
  /** The hostname; `cp1` by default. */
  name?: string;
  /** `192.0.2.10` by default. With `ownNetwork`, one of 198.51.100.0/24. */
  address?: string;
  /** A network namespace on the bridge. Otherwise the node shares the suite's network, loopback included. */
  ownNetwork?: boolean;
  /** An existing tree; a new scratch folder by default. */
  root?: string;
  /** Which kubeadm `kubeadm()` runs. */
  version?: string;
}

const ENTER = `
  root=$1
  hostname "$2"
  for path in "$root"/etc/*/; do
    path=\${path#"$root"}
    mkdir -p "$path"
    mount -n --bind "$root$path" "$path"
  done
  mount -n --bind "$root/var/lib" /var/lib
  mount -n --bind "$root/run" /run
  sleep infinity >/dev/null 2>&1 &
  echo $!`;

export class LabNode {
  readonly name: string;
  readonly address: string;
  readonly root: string;
  readonly version: string;
  /** The process that holds the node's namespaces. */
  readonly pid: number;
  /** The configuration that kubeadm made the tree from, for `--config`. The path is the same on and off the node. */
  readonly kubeadmConfig: string;
  /** Holds what belongs to the lab and not to the node's disk. */
  readonly #aside = scratch("aside");

  /** A node with an empty disk, or with a tree that someone else wrote. `createNode` gives one that kubeadm wrote. */
  constructor(options: MachineOptions = {}) {
    assertIsolated();
    this.name = options.name ?? "cp1";
    this.address = options.address ?? (options.ownNetwork ? "198.51.100.10" : "192.0.2.10");
    this.root = options.root ?? scratch(this.name);
    this.version = options.version ?? DEFAULT_VERSION;
    this.kubeadmConfig = join(this.#aside, "kubeadm.yaml");
    for (const path of ["/etc/kubernetes", "/etc/kubetrust", "/etc/systemd/system", "/var/lib", "/run", "/root"]) {
      fs.mkdirSync(this.path(path), { recursive: true });
    }
    const namespaces = ["--mount", "--uts", ...(options.ownNetwork ? ["--net"] : [])];
    this.pid = Number(execFileSync("unshare", [...namespaces, "sh", "-ec", ENTER, "enter", this.root, this.name]));
    if (options.ownNetwork) plugIn(this.pid, this.address);
    else addAddress(this.address);

    this.install("kubetrust", `exec "${process.execPath}" "${cli}" "$@"`);
    this.install("sudo", 'exec "$@"');
    const show = `[ "$1" != show ] || exec cat "${this.#aside}/unit"`;
    const record = `echo "$*" >>"${this.#aside}/systemctl"; [ "$1" != is-active ] || echo active`;
    this.install("systemctl", `${show}; ${record}`);
    this.setKubeletUnit("active");
    fs.writeFileSync(join(this.#aside, "systemctl"), "");
  }

  /** Where the node's `path` is for the test. */
  path(path: string): string {
    return join(this.root, path);
  }

  exists(path: string): boolean {
    return fs.existsSync(this.#follow(path));
  }

  /** Reads a file. A symlink leads where it does on the node. */
  read(path: string): string {
    return fs.readFileSync(this.#follow(path), "utf8");
  }

  /** Replaces a file by one rename, and makes its folder. */
  write(path: string, content: string | Buffer, mode = 0o600): void {
    const target = this.#follow(path);
    const staged = join(dirname(target), ".lab-write");
    fs.mkdirSync(dirname(target), { recursive: true });
    fs.writeFileSync(staged, content, { mode });
    fs.renameSync(staged, target);
  }

  #follow(path: string): string {
    const local = this.path(path);
    if (!fs.lstatSync(local, { throwIfNoEntry: false })?.isSymbolicLink()) return local;
    return this.#follow(resolve(dirname(path), fs.readlinkSync(local)));
  }

  /** Sets flags in a static pod's manifest. A list repeats the flag, and `undefined` removes it. */
  setFlags(component: string, flags: Record<string, string | string[] | undefined>): void {
    const path = `/etc/kubernetes/manifests/${component}.yaml`;
    const manifest = parseDocument(this.read(path));
    const where = ["spec", "containers", 0, "command"];
    const command: string[] = (manifest.getIn(where) as YAMLSeq).toJSON() as string[];
    const kept = command.filter((word) => !(word.slice(2).split("=")[0]! in flags));
    const added = Object.entries(flags).flatMap(([name, value]) => [value ?? []].flat().map((v) => `--${name}=${v}`));
    manifest.setIn(where, [...kept, ...added]);
    this.write(path, manifest.toString({ indentSeq: false, lineWidth: 0 }));
  }

  /** Puts a shell script first on the node's PATH. */
  install(name: string, script: string): void {
    fs.mkdirSync(join(this.#aside, "bin"), { recursive: true });
    fs.writeFileSync(join(this.#aside, "bin", name), `#!/bin/sh\n${script}\n`, { mode: 0o755 });
  }

  /** What the node's `systemctl show` says of the kubelet. "not started" is the state early in a boot. */
  setKubeletUnit(state: "active" | "stopped" | "not started"): void {
    const properties = [
      "LoadState=loaded",
      `ActiveState=${state === "active" ? "active" : "inactive"}`,
      `InactiveExitTimestampMonotonic=${state === "not started" ? 0 : 9_000_000}`,
    ];
    fs.writeFileSync(join(this.#aside, "unit"), `${properties.join("\n")}\n`);
  }

  /** The arguments of each call so far to the node's `systemctl`, a stand-in that only succeeds. `show` is left out. */
  get systemctlCalls(): string[] {
    return fs.readFileSync(join(this.#aside, "systemctl"), "utf8").split("\n").slice(0, -1);
  }

  /** The node path of the strongest kubeconfig here. admin.conf of 1.29 and later works only in a filled cluster. */
  get adminKubeconfig(): string {
    return `/etc/kubernetes/${this.exists("/etc/kubernetes/super-admin.conf") ? "super-admin" : "admin"}.conf`;
  }

  /** The command line that runs `argv` on the node. It ends in an exec, so the process id is the program's. */
  command(argv: string[], cwd = this.path("/root")): string[] {
    return ["nsenter", "--target", `${this.pid}`, "--mount", "--uts", "--net", "env", `--chdir=${cwd}`, ...argv];
  }

  spawn(argv: string[], options: RunOptions = {}): Process {
    const env = { HOME: this.path("/root"), PATH: `${this.#aside}/bin:${process.env.PATH}`, ...options.env };
    return spawn(this.command(argv, options.cwd), { ...options, cwd: undefined, env });
  }

  run(argv: string[], options: RunOptions = {}): Promise<Result> {
    return this.spawn(argv, options).wait(options.timeout);
  }

  kubetrust(args: string[], options?: RunOptions): Promise<Result> {
    return this.run(["kubetrust", ...args], options);
  }

  kubeadm(args: string[], options?: RunOptions): Promise<Result> {
    return this.run(
      [program(this.version === DEFAULT_VERSION ? "kubeadm" : `kubeadm-${this.version}`), ...args],
      options,
    );
  }

  /** kubectl as administrator, unless `args` has a `--kubeconfig`. */
  kubectl(args: string[], options: RunOptions = {}): Promise<Result> {
    const env = { KUBECONFIG: this.adminKubeconfig, ...options.env };
    return this.run([program("kubectl"), ...args], { ...options, env });
  }

  /** etcdctl against the node's own member, with the health-check client's certificate. */
  etcdctl(args: string[], options?: RunOptions): Promise<Result> {
    const pki = "/etc/kubernetes/pki/etcd";
    const tls = [
      `--cacert=${pki}/ca.crt`,
      `--cert=${pki}/healthcheck-client.crt`,
      `--key=${pki}/healthcheck-client.key`,
    ];
    return this.run([program("etcdctl"), "--endpoints=https://127.0.0.1:2379", ...tls, ...args], options);
  }

  /** A node with the same name, address and files: far quicker than making RSA keys again. */
  clone(): LabNode {
    const root = scratch(this.name);
    execFileSync("cp", ["-a", `${this.root}/.`, root]);
    const copy = new LabNode({ name: this.name, address: this.address, version: this.version, root });
    if (fs.existsSync(this.kubeadmConfig)) fs.copyFileSync(this.kubeadmConfig, copy.kubeadmConfig);
    return copy;
  }

  /** Every file's mode and content (for a symlink, its target) by node path, to compare before and after. */
  snapshot(folder = "/"): Record<string, string> {
    const files: Record<string, string> = {};
    for (const entry of fs.readdirSync(this.path(folder), { withFileTypes: true })) {
      const path = join(folder, entry.name);
      if (entry.isSymbolicLink()) files[path] = `-> ${fs.readlinkSync(this.path(path))}`;
      else if (entry.isFile()) files[path] = `${fs.statSync(this.path(path)).mode.toString(8)} ${this.read(path)}`;
      else if (entry.isDirectory() && path !== "/var/lib/etcd") Object.assign(files, this.snapshot(path));
    }
    return files;
  }
}
