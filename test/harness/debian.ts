// Debian 13's files, installed once into the cache. They are the machines' system, and the source of etcd 3.5.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { cache } from "./context.ts";

const PACKAGES: readonly string[] = [
  ...["systemd", "systemd-sysv", "udev", "dbus", "kmod", "procps", "openssh-server", "busybox-static", "openssl"],
  ...["iproute2", "iptables", "nftables", "conntrack", "containerd", "runc", "containernetworking-plugins"],
  ...["etcd-server", "etcd-client", "softhsm2", "opensc"],
];

// debootstrap mounts /proc and runs the packages' scripts, so it gets namespaces that end with it.
// The folder appears by one rename.
const INSTALL = `
  folder=$1 packages=$2
  [ -d "$folder" ] && exit
  rm -rf "$folder.partial"
  unshare --mount --pid --fork --mount-proc debootstrap --variant=minbase --include="$packages" trixie "$folder.partial" \\
    >"$folder.log" 2>&1 || { tail "$folder.log"; exit 1; }
  cd "$folder.partial"
  rm -rf var/cache/apt var/lib/apt/lists var/lib/etcd usr/share/doc usr/share/locale usr/share/man
  rm -rf etc/hostname etc/resolv.conf etc/systemd/system/timers.target.wants
  rm etc/systemd/system/multi-user.target.wants/etcd.service
  mv "$folder.partial" "$folder"`;

const recipe = createHash("sha256").update(PACKAGES.join() + INSTALL);

/** Where the system is, or will be once `installDebian` has run. */
export const debianFolder = join(cache, `debian-13-${recipe.digest("hex").slice(0, 8)}`);

/** Whether the system is there afterwards. Needs root and debootstrap. */
export function installDebian(): boolean {
  if (!existsSync(debianFolder)) {
    console.log(`installing Debian 13 into ${debianFolder}`);
    mkdirSync(cache, { recursive: true });
    const args = [`${debianFolder}.lock`, "sh", "-ec", INSTALL, "install", debianFolder, PACKAGES.join()];
    spawnSync("flock", args, { stdio: ["ignore", "inherit", "inherit"] });
  }
  return existsSync(debianFolder);
}
