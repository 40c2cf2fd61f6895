// Closes a TCP port to new connections with nftables. The rule expires by itself, so the port can't stay closed.

import { execFile } from "node:child_process";
import { isIPv4, isIPv6 } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { SECOND } from "../../core/base/duration.ts";
import { codeOf, KubetrustError } from "../../core/base/errors.ts";
import type { Endpoint } from "../../core/kubeconfig/read.ts";
import { childEnvironment } from "./child-environment.ts";

/**
 * The kernel reopens the port this long after the last renewal, so a killed or suspended process can't keep it closed.
 */
const LEASE_SECONDS = 6;
const RENEWAL_INTERVAL = SECOND;

/**
 * Our own table keeps kube-proxy's and the host's rules intact. It is added first, since deleting a missing table
 * fails.
 */
const REMOVE_TABLE = "add table inet kubetrust\ndelete table inet kubetrust\n";

export interface ClosedPort {
  /** It never rejects: if the table can't be removed, the rule expires by itself. */
  reopen(): Promise<void>;
}

/**
 * The rules for traffic that stays allowed. The server connects to itself at `host`, and so do our health checks. A
 * load balancer on this machine connects to the node's address, so it is blocked too if that differs from `host`.
 * Another program may listen on the same port at another address.
 */
function exemptions(host: string): string {
  if (host === "127.0.0.1" || host === "::1") return "ip daddr 127.0.0.0/8 return; ip6 daddr ::1 return";
  if (isIPv4(host)) return `iif lo return; meta nfproto ipv6 return; ip daddr != ${host} return`;
  if (isIPv6(host)) return `iif lo return; meta nfproto ipv4 return; ip6 daddr != ${host} return`;
  throw new KubetrustError("the server's bind address is not an IP address");
}

/** nft applies a script as one transaction, so replacing the table leaves no gap. */
function closingScript({ host, port }: Endpoint): string {
  return `${REMOVE_TABLE}table inet kubetrust {
  set closed { type inet_service; flags timeout; elements = { ${port} timeout ${LEASE_SECONDS}s }; }
  chain input {
    type filter hook input priority -10; policy accept;
    ${exemptions(host)}
    tcp dport @closed tcp flags & (syn | ack) == syn reject with tcp reset
  }
}\n`;
}

function nft(script: string): Promise<void> {
  // cron's PATH lacks the folders that nft is in.
  const env = childEnvironment({ PATH: [process.env.PATH, "/usr/sbin", "/sbin"].filter(Boolean).join(":") });
  return new Promise((resolve, reject) => {
    execFile("nft", [script], { env, timeout: LEASE_SECONDS * SECOND }, (error, _, stderr) => {
      if (!error) return resolve();
      const cause = codeOf(error) === "ENOENT" ? "it is not installed" : stderr.split("\n")[0] || "it did not finish";
      reject(new KubetrustError(`cannot run nft: ${cause}`));
    });
  });
}

/**
 * Refuses new connections to a server on this machine for at most `longest` milliseconds. Open connections continue.
 */
export async function refuseNewConnections(server: Endpoint, longest: number): Promise<ClosedPort> {
  const script = closingScript(server);
  await nft(script);
  const [reopening, end] = [new AbortController(), performance.now() + longest];
  const renew = async (): Promise<void> => {
    const { signal } = reopening;
    while ((await sleep(RENEWAL_INTERVAL, true, { signal }).catch(() => false)) && performance.now() < end) {
      await nft(script).catch(() => undefined);
    }
    await nft(REMOVE_TABLE).catch(() => undefined);
  };
  const removed = renew();
  return {
    reopen(): Promise<void> {
      reopening.abort();
      return removed;
    },
  };
}
