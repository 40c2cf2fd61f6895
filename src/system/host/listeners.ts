import { closeSync, existsSync, openSync, readFileSync, readSync } from "node:fs";

const FAMILIES = ["", "6"];
/** The local port, the state and the inode. */
const ROW = /^ *\d+: \w+:(\w+) \S+ (\w+)(?: +\S+){5} +(\d+)/;
const LISTEN = "0A";

/**
 * Reading a socket table takes milliseconds, so the result is cached until the current synchronous code has finished.
 */
let inodes: Map<number, number> | undefined;

/**
 * Identifies the process that listens on a local TCP port, or returns undefined if none does. The identifier is the
 * boot ID and the socket's inode: it changes with every restart, and needs neither a container runtime nor access to
 * the host's processes.
 */
export function listenerOn(port: number | undefined): string | undefined {
  if (!port) return undefined;
  if (!inodes) {
    // If several sockets listen on one port, the oldest is used.
    inodes = new Map(
      FAMILIES.filter(hasSockets)
        .flatMap(listeningIn)
        .sort(([, a], [, b]) => b - a),
    );
    queueMicrotask(() => {
      inodes = undefined;
    });
  }
  const inode = inodes.get(port);
  return inode === undefined ? undefined : `${bootId()}/${inode}`;
}

function bootId(): string {
  return readFileSync("/proc/sys/kernel/random/boot_id", "latin1").trim();
}

/** Whether an identifier from `listenerOn` belongs to the current boot. */
export function isOfThisBoot(process: string): boolean {
  return process.startsWith(`${bootId()}/`);
}

/** An empty table is the slowest to read: the kernel walks all its buckets to find that out. */
function hasSockets(family: string): boolean {
  const summary = `/proc/net/sockstat${family}`;
  return (
    existsSync(`/proc/net/tcp${family}`) &&
    !(existsSync(summary) && /^TCP6?: inuse 0\b/m.test(readFileSync(summary, "latin1")))
  );
}

/** Listening sockets come first, so a busy node's thousands of connections are not read. */
function listeningIn(family: string): [port: number, inode: number][] {
  const found: [number, number][] = [];
  const [descriptor, buffer] = [openSync(`/proc/net/tcp${family}`, "r"), Buffer.allocUnsafe(4096)];
  try {
    for (let rest = "", length = readSync(descriptor, buffer); length > 0; length = readSync(descriptor, buffer)) {
      const lines = (rest + buffer.toString("latin1", 0, length)).split("\n");
      rest = lines.pop() ?? "";
      for (const [, port = "", state, inode] of lines.map((line) => ROW.exec(line)).filter((row) => row !== null)) {
        if (state !== LISTEN) return found;
        found.push([Number.parseInt(port, 16), Number(inode)]);
      }
    }
    return found;
  } finally {
    closeSync(descriptor);
  }
}
