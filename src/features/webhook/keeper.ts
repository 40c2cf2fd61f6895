import { MINUTE, SECOND } from "../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../core/base/errors.ts";
import { coversHost } from "../../core/x509/names.ts";
import type { ApiClient } from "../../system/kube/client.ts";
import { Informer } from "../../system/kube/informer.ts";
import { type ApiObject, describeObject, SECRETS, type Secret } from "../../system/kube/resources.ts";
import { WorkQueue } from "../../system/runtime/queue.ts";
import { listTargets, type Pass, reconcileWebhook, TARGET_RESOURCES } from "./ensure.ts";
import { caBundleOf, type KeyPair, readServingSecret } from "./plan/secrets.ts";
import { ownTargets, type WebhookSettings } from "./plan/settings.ts";
import { trimToTargets } from "./plan/targets.ts";
import { WriteLimit } from "./write-limit.ts";

/** Something that was done, or that went wrong. It never holds a key. */
export interface WebhookEvent {
  readonly level: "info" | "warn" | "error";
  readonly message: string;
  /** What a person can do about it. */
  readonly fix?: string | undefined;
}

export interface KeeperOptions {
  readonly onEvent: (event: WebhookEvent) => void;
  readonly onPass?: ((pass: Pass) => void) | undefined;
  /** This is called with each servable certificate, whoever stored it, even while the targets cannot be read. */
  readonly onLeaf?: ((leaf: KeyPair) => void) | undefined;
  /** How often everything is read again, even if the watches report no change. */
  readonly resync?: number | undefined;
}

const KEY = "webhook";
const LONGEST_RETRY = 30 * SECOND;

/**
 * Keeps one webhook certificate current until `signal` aborts, and never rejects. Any number of replicas may run it
 * without a leader: every write is conditional, and the loser of a race adopts what the winner stored.
 */
export async function keepWebhook(
  client: ApiClient,
  settings: WebhookSettings,
  options: KeeperOptions,
  signal: AbortSignal,
): Promise<void> {
  const { onEvent, onPass, onLeaf, resync = 10 * MINUTE } = options;
  const onError = (error: unknown): void => {
    const fix = error instanceof KubetrustError ? error.fix : undefined;
    if (!signal.aborted) onEvent({ level: "error", message: messageOf(error), fix });
  };
  const keep = (object: ApiObject): ApiObject | undefined =>
    ownTargets([object], settings).length > 0 ? trimToTargets(object) : undefined;
  const targets = TARGET_RESOURCES.map((resource) => new Informer(client, resource, { keep, onError }));
  // Each Secret is watched by name, so that a Role with resourceNames is enough.
  const watchSecret = (name: string): Informer<Secret> =>
    new Informer<Secret>(client, SECRETS, {
      namespace: settings.namespace,
      fieldSelector: `metadata.name=${name}`,
      onError,
    });
  const serving = watchSecret(settings.secret);
  const informers = [...targets, serving, watchSecret(settings.caSecret)];

  let offered: KeyPair | undefined;
  const offer = (leaf: KeyPair | undefined): void => {
    if (!leaf || offered?.certificate.equals(leaf.certificate) || !canServe(leaf, settings)) return;
    try {
      onLeaf?.(leaf);
      offered = leaf;
    } catch (error) {
      onError(error);
    }
  };
  const writeLimit = new WriteLimit(settings);
  let reported = new Set<string>();
  let needsRelist = false;

  async function work(): Promise<number | undefined> {
    const isRelist = needsRelist;
    needsRelist = false;
    const seen = serving.get({ namespace: settings.namespace, name: settings.secret });
    const pass = await reconcileWebhook(client, settings, {
      targets: isRelist
        ? await listTargets(client, settings)
        : targets.flatMap((each) => ownTargets(each.values(), settings)),
      allTargets: () => listTargets(client),
      signal,
      refuseSecret: (secret) => writeLimit.refuseSecret(secret),
      refuseTarget: (target) => writeLimit.refuseTarget(target),
      onWrite(resource, object, { message }): void {
        targets.find((each) => each.resource === resource)?.remember(object);
        writeLimit.recordWrite(describeObject(resource, object.metadata));
        onEvent({ level: "info", message });
      },
    });
    // The watch may have stalled, so offer the pass's leaf, unless the watch delivered a newer Secret during the pass.
    if (seen === serving.get({ namespace: settings.namespace, name: settings.secret })) offer(pass.leaf);
    if (pass.ca) writeLimit.caBundle = caBundleOf(pass.ca);
    for (const { severity, message, fix } of pass.problems) {
      if (isRelist || !reported.has(message)) onEvent({ level: severity === "error" ? "error" : "warn", message, fix });
    }
    reported = new Set(pass.problems.map(({ message }) => message));
    onPass?.(pass);
    const isContested = pass.problems.some(({ code }) => code === "contested");
    return Math.min(pass.next ? pass.next.getTime() - Date.now() : resync, isContested ? MINUTE : resync);
  }

  const queue = new WorkQueue({
    work,
    onError(_, error): void {
      onError(error);
      queue.addAfter(KEY, LONGEST_RETRY);
    },
  });
  // A pass that knew only some of the targets could drop a CA that the others still need.
  let timer: NodeJS.Timeout | undefined;
  void Promise.all(targets.map(({ synced }) => synced)).then(() => {
    if (signal.aborted) return;
    for (const informer of informers) informer.subscribe(() => queue.add(KEY));
    queue.add(KEY);
    timer = setInterval(() => {
      needsRelist = true;
      queue.add(KEY);
    }, resync);
  });
  serving.subscribe((secret) => offer(readServingSecret(secret).value));
  await Promise.all(informers.map((informer) => informer.run(signal)));
  clearInterval(timer);
  await queue.stop();
}

function canServe({ certificate }: KeyPair, { service, namespace }: WebhookSettings): boolean {
  return certificate.notAfter > new Date() && coversHost(certificate.sans, `${service}.${namespace}.svc`);
}
