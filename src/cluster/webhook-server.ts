// What the server behind a webhook really presents.
import { isIP } from "node:net";
import { SECOND } from "../input/duration.ts";
import { stringAt } from "../input/yaml.ts";
import { handshake } from "../node/handshake.ts";
import type { Presented } from "../trust/webhook-retiring.ts";
import type { WebhookSettings } from "../trust/webhook-settings.ts";
import type { Target } from "../trust/webhook-targets.ts";
import { type ApiClient, ApiError } from "./client.ts";
import { SERVICES } from "./resources.ts";

/** A Service picks a pod for each connection, so one handshake says little about several replicas. */
const HANDSHAKES = 6;
const TIMEOUT = 2 * SECOND;

/**
 * Dials the Service's cluster IP, and the opted-in URLs, as the API server would, and sends nothing after the
 * handshake. The result is empty where none can be reached, as from outside the cluster.
 */
export async function presentedCertificates(
  client: Pick<ApiClient, "get">,
  { namespace, service }: WebhookSettings,
  targets: readonly Target[],
): Promise<Presented[]> {
  const object = await client.get(SERVICES, { namespace, name: service }).catch((error: unknown) => {
    // The right to read the Service is optional.
    if (!(error instanceof ApiError && error.status === 403)) throw error;
  });
  const clusterIp = stringAt(object, "spec", "clusterIP") ?? "";
  const endpoints = new Map(targets.map((target) => [`${target.host}:${target.port}`, target]));
  const dials = [...endpoints.values()].flatMap(({ host: serverName, port }) => {
    const isService = serverName === `${service}.${namespace}.svc`;
    if (isService && !isIP(clusterIp)) return [];
    const dial = { host: isService ? clusterIp : serverName, port, serverName, timeout: TIMEOUT };
    return Array.from({ length: HANDSHAKES }, () => handshake(dial));
  });
  const seen = new Map<string, Presented>();
  for (const result of await Promise.allSettled(dials)) {
    if (result.status === "rejected") continue;
    const [certificate, ...chain] = result.value;
    seen.set(certificate.fingerprint, { certificate, chain });
  }
  return [...seen.values()];
}
