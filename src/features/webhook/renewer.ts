import { Counter, Gauge, Registry } from "prom-client";
import { SECOND } from "../../core/base/duration.ts";
import { authorityExpiry } from "../../core/issuance/lifetime.ts";
import { writeKeyPair } from "../../system/host/key-pair-files.ts";
import type { ApiClient } from "../../system/kube/client.ts";
import { createLog } from "../../system/runtime/log.ts";
import { cutOffCheck, type ListenAddress, startServer } from "../../system/runtime/server.ts";
import type { Pass } from "./ensure.ts";
import { keepWebhook } from "./keeper.ts";
import { formatKeyPair, type KeyPair } from "./plan/secrets.ts";
import { serviceKey, type WebhookSettings } from "./plan/settings.ts";

export interface RenewerOptions {
  readonly listen?: ListenAddress | undefined;
  readonly resync?: number | undefined;
  /** How long the API server may be out of reach before /healthz fails. */
  readonly outageLimit?: number | undefined;
  readonly certDir?: string | undefined;
}

/** Runs `webhook ensure --watch`, which is `keepWebhook` with logs, probes and metrics. */
export async function runRenewer(
  client: ApiClient,
  settings: WebhookSettings,
  options: RenewerOptions,
  signal: AbortSignal,
): Promise<void> {
  const { listen, resync, certDir } = options;
  const log = createLog().child({ service: serviceKey(settings) });
  const registry = new Registry();
  const registers = [registry];
  const expiry = new Gauge({
    name: "kubetrust_webhook_not_after_seconds",
    help: "When the certificate in a Secret expires, in Unix time",
    labelNames: ["secret_namespace", "secret_name"],
    registers,
  });
  const problems = new Gauge({
    name: "kubetrust_webhook_problems",
    help: "Problems that the last pass found",
    registers,
  });
  const errors = new Counter({ name: "kubetrust_webhook_errors_total", help: "Errors that were logged", registers });

  let last: Pass | undefined;
  let lastError = "the first pass has not finished";
  let isWritten = certDir === undefined;
  function onPass(pass: Pass): void {
    last = pass;
    problems.set(pass.problems.length);
    for (const [name, pair] of [
      [settings.secret, pass.leaf],
      [settings.caSecret, pass.ca],
    ] as const) {
      if (pair) expiry.labels(settings.namespace, name).set(authorityExpiry(pair).getTime() / SECOND);
    }
  }
  function onLeaf(leaf: KeyPair): void {
    if (certDir !== undefined) writeKeyPair(certDir, formatKeyPair(leaf));
    isWritten = true;
  }
  // An unready sidecar would take the webhook pod out of its Service, so only the lack of a valid certificate counts.
  const unready = (): string | undefined =>
    isWritten && last?.leaf && last.leaf.certificate.notAfter > new Date() ? undefined : lastError;

  const unhealthy = cutOffCheck(client, options.outageLimit);
  const server = listen && (await startServer({ listen, registry, unhealthy, unready }));
  log.info({ port: server?.port }, "started");
  signal.addEventListener("abort", () => client.close());
  await keepWebhook(
    client,
    settings,
    {
      resync,
      onPass,
      onLeaf,
      onEvent({ level, message, fix }): void {
        log[level]({ fix }, message);
        if (level !== "error") return;
        errors.inc();
        lastError = message;
      },
    },
    signal,
  );
  await server?.close();
  log.info("stopped");
}
