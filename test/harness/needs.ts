// What a suite may name in its `// needs:` line, and how the runner provides it.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync } from "node:fs";
import { delimiter, join } from "node:path";
import { cache, repository } from "./context.ts";
import { debianFolder, installDebian } from "./debian.ts";
import { buildRelease, RELEASES, releaseProgram } from "./releases.ts";

/** Program name to absolute path. */
export type Programs = Record<string, string>;

interface Pinned {
  folder: string;
  packages: string[];
  /** For each program: the arguments that make it print its version, and what it must print. */
  programs: Record<string, [args: string, version: string]>;
  /** Added to the programs' names, to tell them from the default version's. */
  suffix?: string;
  /** Take builds that run on this glibc, whatever the machine has. */
  glibc?: string;
}

function servers(version: string): Pinned["programs"] {
  const names = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
  return Object.fromEntries(names.map((name) => [name, ["--version", `v${version}`]]));
}

function olderKubeadm(version: string): Pinned {
  return {
    folder: `k8s-${version}`,
    packages: [`kubernetes-server=${version}`],
    programs: { kubeadm: ["version", `v${version}`], ...servers(version) },
    suffix: `-${version}`,
  };
}

const PINNED: Record<string, Pinned> = {
  kubernetes: {
    folder: "k8s-1.34.3",
    packages: ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"],
    programs: {
      kubeadm: ["version", "v1.34.3"],
      kubectl: ["version --client", "v1.34.3"],
      kubelet: ["--version", "v1.34.3"],
      etcd: ["--version", "3.4.16"],
      etcdctl: ["version", "3.4.16"],
      ...servers("1.34.3"),
    },
  },
  "kubernetes-1.33": olderKubeadm("1.33.4"),
  "kubernetes-1.29": olderKubeadm("1.29.4"),
  "kubernetes-1.25": olderKubeadm("1.25.3"),
  "kubernetes-1.15": {
    folder: "k8s-1.15.4",
    packages: ["kubernetes=1.15.4"],
    programs: servers("1.15.4"),
    suffix: "-1.15.4",
  },
  helm: { folder: "helm-4.2.0", packages: ["kubernetes-helm=4.2.0"], programs: { helm: ["version", "v4.2.0"] } },
  vault: { folder: "vault-1.21.4", packages: ["vault=1.21.4"], programs: { vault: ["version", "v1.21.4"] } },
  actionlint: {
    folder: "actionlint-1.7.12",
    packages: ["actionlint=1.7.12"],
    programs: { actionlint: ["-version", "1.7.12"] },
  },
  // Enough of an old Linux to chroot into. Its root is two folders above the program.
  "glibc-2.17": {
    folder: "glibc-2.17",
    packages: ["sysroot_linux-64=2.17", "bash=5.2.37", "coreutils=9.11", "tar=1.35", "gzip=1.14", "util-linux=2.40.4"],
    programs: { flock: ["--version", "2.40.4"] },
    suffix: "-glibc-2.17",
    glibc: "2.17",
  },
  "node-24": {
    folder: "node-24.16.0",
    packages: ["nodejs=24.16.0"],
    programs: { node: ["--version", "v24.16.0"] },
    suffix: "-24",
  },
};

/** Programs that are taken from PATH in any version, with their Debian packages. */
const DEBIAN: Record<string, string> = {
  "ansible-playbook": "ansible-core",
  chromium: "chromium",
  "cloud-init": "cloud-init",
  curl: "curl",
  debootstrap: "debootstrap",
  haproxy: "haproxy",
  "ignition-validate": "ignition",
  ip: "iproute2",
  java: "default-jdk-headless",
  "linux.uml": "user-mode-linux",
  "mkfs.ext4": "e2fsprogs",
  nft: "nftables",
  openssl: "openssl",
  "pkcs11-tool": "opensc",
  promtool: "prometheus",
  python3: "python3",
  "softhsm2-util": "softhsm2",
  ssh: "openssh-client",
  "systemd-analyze": "systemd",
  time: "time",
};

const IMPLIED: Record<string, string[]> = {
  "control-plane": ["kubernetes"],
  kubernetes: ["openssl"],
  softhsm: ["softhsm2-util", "pkcs11-tool"],
  machines: ["kubernetes", "etcd-3.5", "node-24", "linux.uml", "mkfs.ext4", "ssh"],
  "etcd-3.5": ["debootstrap"],
  "kubernetes-1.29": ["kubernetes"],
  "kubernetes-1.25": ["kubernetes"],
  "kubernetes-1.15": ["kubernetes-1.25"],
};

/** Something that this machine lacks. The message says how to get it. */
export class Missing extends Error {}

function onPath(name: string): string | undefined {
  const folders = [...(process.env.PATH ?? "").split(delimiter), "/usr/sbin", "/sbin"];
  return folders.map((folder) => join(folder, name)).find((path) => existsSync(path));
}

/** The packages of those `programs` that are not on PATH, for `.ci/run` and `test:nodes` to install. */
export function missingDebianPackages(programs = Object.keys(DEBIAN)): string[] {
  return programs.flatMap((name) => (onPath(name) ? [] : [DEBIAN[name]!]));
}

/** @public For `.ci/run`, which does this while apt runs. */
export function installPinned(): void {
  Object.values(PINNED).forEach(providePinned);
}

// The folder appears by one rename, so a killed install leaves only a `.partial` that the next one removes.
const INSTALL = `
  folder=$1 programs=$2; shift 2
  whole=yes; for program in $programs; do [ -x "$folder/bin/$program" ] || whole=; done
  [ -n "$whole" ] && exit
  rm -rf "$folder" "$folder.partial"
  micromamba create --quiet --yes --prefix "$folder.partial" --override-channels --channel conda-forge "$@"
  mv "$folder.partial" "$folder"`;

function installed(pinned: Pinned): string {
  const folder = join(cache, pinned.folder);
  const names = Object.keys(pinned.programs);
  const packages = pinned.packages.join(" ");
  if (names.every((name) => existsSync(join(folder, "bin", name)))) return folder;
  if (!onPath("micromamba")) throw new Missing(`put micromamba on PATH, or the programs of ${packages}`);

  console.log(`installing ${packages} from conda-forge into ${folder}`);
  mkdirSync(cache, { recursive: true });
  const args = [`${folder}.lock`, "sh", "-ec", INSTALL, "install", folder, names.join(" "), ...pinned.packages];
  const env = { ...process.env, CONDA_OVERRIDE_GLIBC: pinned.glibc };
  const { status } = spawnSync("flock", args, { env, stdio: ["ignore", "inherit", "inherit"] });
  if (status !== 0) throw new Missing(`micromamba could not install ${packages}; see its output above`);
  return folder;
}

function providePinned(pinned: Pinned): Programs {
  const programs = Object.entries(pinned.programs);
  const pathMatches = programs.every(([name, [args, version]]) => {
    const path = onPath(name);
    const printed = path && spawnSync(path, args.split(" "), { encoding: "utf8" }).stdout;
    return printed?.split(/[^\w.]/).includes(version);
  });
  const folder = pathMatches && !pinned.glibc ? undefined : installed(pinned);
  return Object.fromEntries(
    programs.map(([name]) => [name + (pinned.suffix ?? ""), folder ? join(folder, "bin", name) : onPath(name)!]),
  );
}

/** Packs the checkout and installs the tarball, as a user would. Done before any suite starts: npm may rebuild dist/. */
function providePacked(workspace: string): Programs {
  const prefix = join(workspace, "packed");
  mkdirSync(prefix);
  const npm = (...args: string[]) => execFileSync("npm", args, { cwd: repository, stdio: "pipe" });
  npm("pack", "--ignore-scripts", "--pack-destination", prefix);
  const tarball = join(prefix, readdirSync(prefix)[0]!);
  npm("install", "--global", "--offline", "--no-audit", "--no-fund", "--prefix", prefix, tarball);
  return Object.fromEntries(readdirSync(join(prefix, "bin")).map((name) => [name, join(prefix, "bin", name)]));
}

function provideReleases(): Programs {
  const built = RELEASES.map((commit) => {
    const command = buildRelease(commit, cache);
    if (command) return [releaseProgram(commit), command];
    throw new Missing(
      `release ${commit} could not be built; it needs git, the history (git fetch --unshallow) and npm`,
    );
  });
  return Object.fromEntries(built);
}

function provideDebianEtcd(): Programs {
  if (!installDebian()) throw new Missing("debootstrap could not install Debian 13, which needs root");
  return Object.fromEntries(["etcd", "etcdctl"].map((name) => [`${name}-3.5.16`, join(debianFolder, "usr/bin", name)]));
}

function provideOne(need: string, workspace: string): Programs {
  if (need === "control-plane" || need === "machines" || need === "softhsm") return {};
  if (need === "etcd-3.5") return provideDebianEtcd();
  if (need === "packed") return providePacked(workspace);
  if (need === "releases") return provideReleases();
  if (PINNED[need]) return providePinned(PINNED[need]);
  if (!DEBIAN[need]) {
    const known = new Set(["packed", "releases", ...Object.keys({ ...IMPLIED, ...PINNED, ...DEBIAN })]);
    throw new Error(`unknown need "${need}"; the known ones are ${[...known].join(", ")}`);
  }
  const path = onPath(need);
  if (!path) throw new Missing(`${need} is not on PATH; on Debian: apt-get install ${DEBIAN[need]}`);
  return { [need]: path };
}

const provided = new Map<string, Programs | Error>();

/** The programs behind `needs`, each found or installed once a run. Throws `Missing` for what can't be had. */
export function provide(needs: string[], workspace: string): Programs {
  const programs: Programs = {};
  for (const need of needs) {
    if (!provided.has(need)) {
      try {
        provided.set(need, { ...provide(IMPLIED[need] ?? [], workspace), ...provideOne(need, workspace) });
      } catch (error) {
        provided.set(need, error as Error);
      }
    }
    const result = provided.get(need);
    if (result instanceof Error) throw result;
    Object.assign(programs, result);
  }
  return programs;
}
