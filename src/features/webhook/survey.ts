// Gathers what a webhook's plan may need beyond its own objects: the certificates that its server presents, and the
// other Services that use its certificate.

import { isIP } from "node:net";
import { SECOND } from "../../core/base/duration.ts";
import { stringAt } from "../../core/base/yaml.ts";
import { handshake } from "../../system/host/handshake.ts";
import { type ApiClient, ApiError } from "../../system/kube/client.ts";
import { SERVICES } from "../../system/kube/resources.ts";
import type { WebhookObjects } from "./plan/model.ts";
import type { PlanOptions } from "./plan/plan.ts";
import { planWebhook, type WebhookPlan } from "./plan/plan.ts";
import { needsHandshake, type PresentedChain } from "./plan/retiring.ts";
import { readCaSecret, readServingSecret } from "./plan/secrets.ts";
import { serviceKey, type WebhookSettings } from "./plan/settings.ts";
import type { WebhookTarget } from "./plan/targets.ts";

export interface SurveyOptions {
  /** Lists the targets of every Service. It is called only before changing a certificate that may be shared. */
  readonly allTargets?: (() => Promise<readonly WebhookTarget[]>) | undefined;
  readonly clock?: (() => Date) | undefined;
}

/** Plans for these objects, and looks at the server and at other Services' targets where the plan depends on them. */
export async function planInCluster(
  client: Pick<ApiClient, "get" | "serverTime">,
  settings: WebhookSettings,
  read: WebhookObjects,
  options: SurveyOptions & PlanOptions,
): Promise<WebhookPlan> {
  const { allTargets, clock = (): Date => new Date() } = options;
  const plan = (objects: WebhookObjects): Promise<WebhookPlan> =>
    planWebhook(settings, { ...objects, serverTime: client.serverTime() }, clock(), options);
  const first = await plan(read);
  if (!first.ca) return first;
  const names = [...settings.names.map(({ value }) => value), ...read.targets.map(({ host }) => host)];
  const mayBeShared =
    first.moves.length > 0 &&
    readServingSecret(read.secret).value?.certificate.sans.some(({ value }) => !names.includes(value));
  const mustDialServer =
    (first.moves.length > 0 || first.ca.retiring.length > 0) &&
    needsHandshake(readCaSecret(read.caSecret, read.secret).value, first.targets);
  if (!mayBeShared && !mustDialServer) return first;
  const otherTargets = mayBeShared ? await allTargets?.() : undefined;
  return await plan({
    ...read,
    otherTargets: otherTargets?.filter(({ service }) => service !== serviceKey(settings)),
    presented: mustDialServer ? await presentedCertificates(client, settings, first.targets) : undefined,
  });
}

/** A Service picks a pod for each connection, so one handshake says little about several replicas. */
const HANDSHAKES = 6;
const TIMEOUT = 2 * SECOND;

/**
 * Dials the Service's cluster IP, and the opted-in URLs, as the API server would, and sends nothing after the
 * handshake. The result is empty where none can be reached, as from outside the cluster.
 */
async function presentedCertificates(
  client: Pick<ApiClient, "get">,
  { namespace, service }: WebhookSettings,
  targets: readonly WebhookTarget[],
): Promise<PresentedChain[]> {
  const object = await client.get(SERVICES, { namespace, name: service }).catch((error: unknown) => {
    // The RBAC permission to read the Service is optional.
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
  const seen = new Map<string, PresentedChain>();
  for (const result of await Promise.allSettled(dials)) {
    if (result.status === "rejected") continue;
    const [certificate, ...chain] = result.value;
    seen.set(certificate.fingerprint, { certificate, chain });
  }
  return [...seen.values()];
}
