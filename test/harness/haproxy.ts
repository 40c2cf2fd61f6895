import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { program, scratch } from "./context.ts";
import type { LabNode } from "./node.ts";
import { type Process, spawn } from "./process.ts";

export interface HAProxyOptions {
  /** `127.0.0.1:8443` by default. */
  listen?: string;
  /** Run on this node, as a worker's local proxy does, and not in the suite's own network. */
  on?: LabNode;
}

export interface HAProxy {
  url: string;
  process: Process;
  /** Whether HAProxy was sending new connections to this node at that time, which is as `Date.now()`. */
  wasUp(node: LabNode, at: number): boolean;
}

/** Real HAProxy in front of the API servers of `backends`: TCP passthrough, with `/readyz` as the health check. */
export async function startHAProxy(
  backends: LabNode[],
  { listen = "127.0.0.1:8443", on }: HAProxyOptions = {},
): Promise<HAProxy> {
  const config = join(scratch("haproxy"), "haproxy.cfg");
  const lines = [
    "global",
    "  maxconn 400",
    "  nbthread 1",
    "  log stdout format iso local0 notice",
    "defaults",
    "  log global",
    "  mode tcp",
    "  retries 3",
    "  option redispatch 1",
    "  timeout connect 5s",
    "  timeout check 10s",
    "  timeout client 1h",
    "  timeout server 1h",
    "listen api",
    `  bind ${listen}`,
    "  balance roundrobin",
    "  option httpchk GET /readyz",
    "  option log-health-checks",
    // A check's handshake must end within its interval, so a short one would flap on a loaded machine.
    "  default-server check check-ssl verify none inter 2s downinter 1s fall 2 rise 1",
    // A refused connection takes a server out at once, so that its successor gets no request before it is ready.
    "  default-server observe layer4 error-limit 1 on-error mark-down",
    ...backends.map((node) => `  server ${node.name} ${node.address}:6443`),
  ];
  writeFileSync(config, `${lines.join("\n")}\n`);
  const argv = [program("haproxy"), "-db", "-f", config];
  const process = spawn(on ? on.command(argv) : argv, { log: "haproxy" });
  for (const node of backends) await process.printed(new RegExp(`server api/${node.name} succeeded.* UP`));
  const wasUp = (node: LabNode, at: number) => {
    const changes = process.stdout.matchAll(new RegExp(`^(\\S+) Server api/${node.name} is (UP|DOWN)`, "gm"));
    return [...changes].findLast(([, time]) => Date.parse(time!) <= at)?.[2] !== "DOWN";
  };
  return { url: `https://${listen}`, process, wasUp };
}
