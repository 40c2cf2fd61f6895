import { existsSync, readFileSync } from "node:fs";

const TABLES = ["/proc/net/tcp", "/proc/net/tcp6"];
const LISTEN = "0A";

/**
 * Names the process that listens on a TCP port here, or undefined if none does. The name is the boot and the
 * socket's inode: it changes with every restart, and needs no container runtime and no view of the host's processes.
 */
export function listenerOn(port: number | undefined): string | undefined {
  if (!port) return undefined;
  const suffix = `:${port.toString(16).toUpperCase().padStart(4, "0")}`;
  const inodes = TABLES.filter((table) => existsSync(table))
    .flatMap((table) => readFileSync(table, "latin1").split("\n"))
    .filter((line) => line.includes(suffix))
    .map((line) => line.trim().split(/\s+/))
    .filter(([, local, , state]) => local?.endsWith(suffix) && state === LISTEN)
    .map((fields) => Number(fields[9]));
  if (inodes.length === 0) return undefined;
  return `${readFileSync("/proc/sys/kernel/random/boot_id", "latin1").trim()}/${Math.min(...inodes)}`;
}
