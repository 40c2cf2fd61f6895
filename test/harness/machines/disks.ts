// The disks that machines start from. Each is built once, and kept in the cache until its recipe changes.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { cache, program, scratch } from "../context.ts";
import { commonImages, debianRoot, kubernetesImages, writeArchive } from "./images.ts";
import { ADDRESSES, Machine, type MachineName } from "./machine.ts";

export const VERSION = "1.34.3";

const HERE = dirname(fileURLToPath(import.meta.url));
const MODULES = "/usr/lib/uml/modules";

/** Raise this with a change to how a disk is built that the guest's files do not show. */
const RECIPE = 1;

/** A disk's certificates age, so none is kept for more than about a month. */
const MONTH = 30 * 86_400_000;

function folderOfDisks(): string {
  const guest = execFileSync("sh", ["-c", "find . -type f | sort | xargs sha256sum"], { cwd: join(HERE, "guest") });
  const inputs = [RECIPE, VERSION, guest, debianRoot(), fs.readdirSync(MODULES), JSON.stringify(ADDRESSES)].join();
  const name = `${createHash("sha256").update(inputs).digest("hex").slice(0, 8)}-${Math.floor(Date.now() / MONTH)}`;
  const top = join(cache, "machines");
  fs.mkdirSync(join(top, name), { recursive: true, mode: 0o700 });
  for (const other of fs.readdirSync(top)) if (other !== name) fs.rmSync(join(top, other), { recursive: true });
  return join(top, name);
}

const folder = folderOfDisks();
const KEY = join(folder, "key");

/** The folder with a version's kubeadm, kubelet and the rest. Other versions than the default must be needed by name. */
export function programsOf(version: string): string {
  return dirname(fs.realpathSync(program(version === VERSION ? "kubeadm" : `kubeadm-${version}`)));
}

/** How many snapshots are being built. Their machines need whole disks, which are slow to copy. */
let building = 0;

/** A machine that is switched off, and will start from `disk`. */
export function machineFrom(name: MachineName, disk: string): Machine {
  return new Machine(name, disk, KEY, building > 0);
}

/**
 * The disks of some machines, by name. Unless they are in the cache, `build` makes them: it gives the machines, which
 * are then shut down.
 */
export async function snapshot(name: string, build: () => Promise<Machine[]>): Promise<Record<string, string>> {
  const path = join(folder, name);
  if (!fs.existsSync(path)) {
    console.log(`building the snapshot "${name}"`);
    building++;
    const machines = await build().finally(() => building--);
    const partial = fs.mkdtempSync(`${path}.partial-`);
    for (const machine of machines.toReversed()) {
      await machine.shutDown();
      execFileSync("mv", [machine.disk, join(partial, machine.name)]);
    }
    // Another run may have built the same meanwhile.
    if (fs.existsSync(path)) fs.rmSync(partial, { recursive: true });
    else fs.renameSync(partial, path);
  }
  return Object.fromEntries(fs.readdirSync(path).map((machine) => [machine, join(path, machine)]));
}

/** What a machine has beside Debian's own files. */
function additions(): string {
  const root = scratch("guest");
  const place = (path: string) => {
    fs.mkdirSync(dirname(join(root, path)), { recursive: true });
    return join(root, path);
  };
  fs.chmodSync(root, 0o755);
  fs.cpSync(join(HERE, "guest"), root, { recursive: true });
  fs.cpSync(MODULES, place("usr/lib/modules"), { recursive: true });
  for (const name of ["kubeadm", "kubelet", "kubectl"]) {
    fs.copyFileSync(join(programsOf(VERSION), name), place(`usr/bin/${name}`));
  }
  if (!fs.existsSync(KEY)) execFileSync("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-C", "tests", "-f", KEY]);
  fs.copyFileSync(`${KEY}.pub`, place("root/.ssh/authorized_keys"));
  const hosts = Object.entries({ localhost: "127.0.0.1", ...ADDRESSES });
  fs.writeFileSync(place("etc/hosts"), hosts.map(([name, address]) => `${address} ${name}\n`).join(""));
  // No name server runs, and a query to the loopback is refused at once.
  fs.writeFileSync(place("etc/resolv.conf"), "nameserver 127.0.0.1\n");
  fs.writeFileSync(place("etc/machine-id"), "");
  fs.mkdirSync(place("etc/kubernetes/manifests"));
  for (const unit of ["kubelet.service", "prepare-machine.service"]) {
    fs.symlinkSync(`../${unit}`, place(`etc/systemd/system/multi-user.target.wants/${unit}`));
  }
  for (const name of ["iptables", "ip6tables"]) fs.symlinkSync(`${name}-legacy`, place(`usr/sbin/${name}`));
  fs.symlinkSync("/dev/null", place("etc/systemd/system/getty.target"));
  return root;
}

/** A machine that has Kubernetes' programs and images, and belongs to no cluster. */
export async function blankDisk(): Promise<string> {
  const disks = await snapshot("blank", async () => {
    const [merged, disk] = [scratch("root"), join(scratch("disk"), "disk")];
    execFileSync("mount", ["-t", "overlay", "overlay", "-o", `lowerdir=${additions()}:${debianRoot()}`, merged]);
    execFileSync("mkfs.ext4", ["-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", "-d", merged, disk, "12G"]);
    execFileSync("umount", [merged]);
    const archive = writeArchive([...commonImages(), ...kubernetesImages(VERSION, programsOf(VERSION))]);
    const machine = await machineFrom("w3", disk).boot();
    await machine.sh("systemctl stop kubelet; systemctl start containerd");
    await machine.importImages(archive);
    // Each copy makes an id of its own at its first boot.
    await machine.sh("rm /var/lib/dbus/machine-id; : >/etc/machine-id");
    return [machine];
  });
  return disks.w3!;
}
