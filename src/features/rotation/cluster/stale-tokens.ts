// Detects clients that never reread their service-account token.
//
// The API server extends a pod's default token from an hour to a year, and counts each authentication with one that is
// over an hour old. A kubelet has replaced the file by then. Each API server has its own count, since its last start.
import { formatDuration, MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { formatServer } from "../../../core/kubeconfig/read.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { ENDPOINT_SLICES } from "../../../system/kube/resources.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import type { NodeAccess } from "./api.ts";
import type { Hold } from "./hold.ts";

/** This entry in `ignore` skips the check for these clients. */
export const STALE_TOKENS = "stale-tokens";

const METRIC = "serviceaccount_stale_tokens_total";
/** A client that only watches opens a new watch within this time. */
const QUIET_PERIOD = 10 * MINUTE;

/** A counter never falls, so the clients are gone only if it stops rising. `since` is on the monotonic clock. */
let watched: { readonly counts: string; readonly since: number } | undefined;

/** Every API server that is ready, as the Service `kubernetes` lists them. */
async function apiServers(client: ApiClient): Promise<string[]> {
  const slice = await client.get(ENDPOINT_SLICES, { namespace: "default", name: "kubernetes" });
  const port = Number(valueAt(slice, "ports", 0, "port"));
  const hosts = listAt(slice, "endpoints").flatMap((endpoint) => stringAt(endpoint, "addresses", 0) ?? []);
  return hosts.sort().map((host) => formatServer({ host, port }));
}

/** A server that lacks the metric extends no tokens, or is configured to hide the metric. */
async function countOf(client: ApiClient): Promise<number> {
  const text = await client.text({ method: "GET", path: "/metrics", accept: "text/plain", timeout: MINUTE });
  return Number(new RegExp(`^${METRIC} (\\S+)$`, "m").exec(text)?.[1] ?? 0);
}

async function countsOf({ graph, api }: NodeAccess): Promise<[server: string, count: number][]> {
  const servers = await api(apiServers);
  if (servers.length <= 1) return [[servers[0] ?? "the API server", await api(countOf)]];
  return await Promise.all(
    servers.map(async (server): Promise<[string, number]> => {
      const client = nodeClient(graph, "administrator", { server, tlsServerName: undefined });
      return [server, await countOf(client).finally(() => client.close())];
    }),
  );
}

/** Why the old service-account key must stay. `switch` has restarted every API server, so the counts are since then. */
export async function staleTokenHold(node: NodeAccess, rotation: string): Promise<Hold | undefined> {
  const ignoreHint = `skip this check with --ignore ${STALE_TOKENS}`;
  let counts: [server: string, count: number][];
  try {
    counts = (await countsOf(node)).filter(([, count]) => count > 0);
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    const message = `cannot tell whether clients use stale tokens (${STALE_TOKENS}): ${error.message}`;
    return {
      brief: true,
      setting: "ignore",
      message,
      fix: `run this again once every API server answers, or ${ignoreHint}`,
    };
  }
  if (counts.length === 0) return undefined;
  const seen = JSON.stringify([rotation, counts]);
  if (watched?.counts !== seen) watched = { counts: seen, since: performance.now() };
  if (performance.now() - watched.since >= QUIET_PERIOD) return undefined;
  const servers = counts.map(([server]) => server).join(", ");
  return {
    setting: "ignore",
    // Such clients go on until someone restarts them, and only a run that stays sees the count stop.
    needsAction: true,
    message: `clients that do not reread their token (${STALE_TOKENS}) have called ${servers} since switch, and may hold one from the key to be removed. The rotation continues once ${METRIC} has not risen for ${formatDuration(QUIET_PERIOD)}`,
    fix: `find them by authentication.k8s.io/stale-token in the audit log, restart them, and run kubetrust rotate-ca --resume --wait; or ${ignoreHint}`,
  };
}
